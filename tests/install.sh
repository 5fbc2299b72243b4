#!/usr/bin/env bash
# Installs each package that is named, or else a new wheel and the git repository, and runs the
# README's program and an example outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

if (($#)); then
  mapfile -t packages < <(realpath "$@")
else
  # This builds the wheel from an sdist, and so tests both.
  "$python" -m build --outdir "$scratch/dist" "$root" >"$scratch/log" 2>&1 || {
    cat "$scratch/log"
    exit 1
  }
  packages=("$scratch"/dist/*.whl "git+file://$root")
fi
cd "$scratch"
cp "$root/examples/saxpy.py" "$root/tests/support/exit_in_native_code.py" .
sed -n '/^```python/,/^```$/{/^```$/q;/^```/!p}' "$root/README.md" >readme.py

for package in "${packages[@]}"; do
  echo "$package"
  "$python" -m venv --clear venv
  venv/bin/python -m pip install --quiet --no-cache-dir --disable-pip-version-check "$package"
  # Some files, such as kernels, are read only on a GPU.
  git -C "$root" ls-tree -r --name-only HEAD aiogpu | grep -v '^aiogpu/_pump/.*pp$' |
    (cd venv/lib/python*/site-packages && xargs ls >/dev/null)
  export AIOGPU_DEVICE=cpu AIOGPU_CACHE_DIR=$scratch/venv/cache
  venv/bin/python -W error readme.py | grep .
  venv/bin/python saxpy.py | grep -F "[4. 4. 4. ... 4. 4. 4.]"
  venv/bin/python exit_in_native_code.py
  venv/bin/aiogpu info | grep "^cpu "
done
