#!/usr/bin/env bash
# Installs a wheel, an sdist and the git repository, and runs the example outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --outdir "$scratch/dist" "$root" >"$scratch/log" 2>&1 || {
  cat "$scratch/log"
  exit 1
}
cp "$root/examples/saxpy.py" "$scratch"
cd "$scratch"

for package in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  "$python" -m venv --clear venv
  venv/bin/python -m pip install --quiet --no-cache-dir --disable-pip-version-check "$package"
  output=$(AIOGPU_DEVICE=cpu AIOGPU_CACHE_DIR=$(mktemp -d -p .) venv/bin/python saxpy.py)
  echo "$package: $output"
  [[ $output == "[4. 4. 4. ... 4. 4. 4.]"* ]]
  venv/bin/aiogpu --help >/dev/null
done
