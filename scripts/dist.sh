#!/usr/bin/env bash
# Builds an sdist into dist/, and from it a manylinux wheel for each Python named as an argument.
# `make dist` runs this with the tools on PATH. Each wheel is installed and tried.
set -euo pipefail
cd "$(dirname "$0")/.."
for python in "$@"; do
  if ! "$python" -c '' 2>/dev/null; then
    echo "$python cannot be run. Install it, or name your Pythons: make dist PYTHONS=python3.12" >&2
    exit 1
  fi
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

rm -rf dist
python -m build --quiet --sdist

# Zig's clang links against an old glibc and a static libc++, so no container is needed.
zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')/zig
compiler="$zig c++ -target $(uname -m)-linux-gnu.2.28"
# Python ends daemon threads with the system's unwinder, which crashes beside Zig's own. The
# pump's handler for a failed `new` needs its own `new`, even if PyTorch has loaded another.
flags="$(cc -print-file-name=libgcc_s.so.1) -Wl,-Bsymbolic"
# Zig's linker has no --dependency-file.
export SKBUILD_CMAKE_DEFINE="CMAKE_MODULE_LINKER_FLAGS=$flags;CMAKE_LINK_DEPENDS_USE_LINKER=OFF"
for python in "$@"; do
  echo "Building for $python"
  CXX=$compiler pip --python "$(command -v "$python")" wheel --quiet --no-deps --no-cache-dir \
    --wheel-dir "$scratch" dist/*.tar.gz
  auditwheel repair --plat "manylinux_2_28_$(uname -m)" --only-plat --wheel-dir "$scratch/repaired" \
    "$scratch"/*.whl
  PYTHON=$(command -v "$python") bash tests/install.sh "$scratch"/repaired/*.whl
  mv "$scratch"/repaired/*.whl dist
  rm "$scratch"/*.whl
done
twine check --strict dist/*
