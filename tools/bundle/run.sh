#!/bin/bash
# Runs the CUDA tests and the GPU benchmark, and keeps their output in $OUT (default: results/).
#
#   run.sh             both, on the GPU
#   run.sh tests       only the tests
#   run.sh benchmark   only the benchmark; further arguments go to `python -m benchmarks gpu`
#   run.sh rehearse    with no GPU: the tests on the emulator (needs g++), the benchmark on the CPU
#
# PYTHON names the interpreter that has NumPy, torch and CuPy (default: python3).
set -euo pipefail

mode=${1:-both}
case $mode in
  both | tests | benchmark | rehearse) shift $(($# > 0)) ;;
  *) echo "usage: $0 [tests | benchmark [ARGUMENT...] | rehearse]" >&2; exit 2 ;;
esac
here=$(cd "$(dirname "$0")" && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
out=$(realpath -m "${OUT:-$here/results}")
mkdir -p "$out"
cd "$here"
. ./settings.sh

# A wheel is a zip file, and the machine may have no pip.
tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
shopt -s nullglob
matching=(wheels/*-"$tag"-"$tag"-*.whl wheels/ml_dtypes-*-abi3-*.whl)
if ((!${#matching[@]})); then
  echo "This bundle has no wheels for $tag; set PYTHON, or build it with --python." >&2
  exit 2
fi
rm -rf site
for wheel in wheels/*-none-any.whl wheels/akg_compare-*.whl "${matching[0]}"; do
  "$python" -m zipfile -e "$wheel" site
done
export PYTHONPATH=$here/site${PYTHONPATH:+:$PYTHONPATH} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export AKG_COMPARE_HOME=$here/home AKG_COMPARE_TEST_HOME=$here/home

if [[ $mode == rehearse ]]; then
  "$python" plan.py
  set -- --device cpu --peers torch --seconds 0.01
else
  # With no GPU the tests would turn to the emulator and pass.
  "$python" - <<PYTHON
import akg_compare as ac
from akg_compare.runtime import driver
try:
    found = driver.target_of(0).name
except ac.TargetError as error:
    raise SystemExit(f"{error}. With no GPU, use run.sh rehearse.")
if found != "sm_$EMULATED_ARCHITECTURE":
    raise SystemExit(f"This GPU is {found}; build the bundle with --architecture {found}.")
PYTHON
fi

status=0
if [[ $mode != benchmark ]]; then
  "$python" -m pytest -q -rfEs --tb=short -p no:cacheprovider $BUNDLE_TESTS -k "$BUNDLE_SELECTION" \
    2>&1 | tee "$out/tests.txt" || status=1
fi
if [[ $mode != tests ]]; then
  "$python" -m benchmarks gpu --markdown --scale "$BUNDLE_SCALE" "$@" \
    2>&1 | tee "$out/benchmark.md" || status=1
fi
exit $status
