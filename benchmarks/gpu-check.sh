#!/bin/sh
# Checks and times the kernels on this machine's NVIDIA GPU, the most telling stages first.
# It installs nothing: $PYTHON needs numpy, ml_dtypes, rich, triton, torch and pytest.
# The stages' limits add up to under eight minutes, and each writes its log as it goes.
cd "$(dirname "$0")/.." || exit
PYTHON=${PYTHON:-python3} OUT=${OUT:-gpu-results}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 TESTS_NEED_GPU=1
$PYTHON -c '
from tcompile.runtime import cuda_device, cuda_driver
try:
    print(cuda_device.Gpu(cuda_driver.system_driver()).name)
except cuda_driver.CudaError as error:
    raise SystemExit(error)
' || exit
mkdir -p "$OUT"
: >"$OUT/summary.txt"

stage() {
    name=$1 seconds=$2
    shift 2
    {
        timeout "$seconds" $PYTHON "$@" 2>&1
        case $? in
        0) verdict=passed ;;
        124) verdict="stopped unfinished after $seconds s" ;;
        *) verdict=FAILED ;;
        esac
        echo "$name: $verdict" >>"$OUT/summary.txt"
    } | tee "$OUT/$name.log"
}

tests="-m pytest tests/triton/test_kernels.py -vv --tb=short"
stage sample 90 $tests -k "not interpreter"
stage bfloat16 200 -m benchmarks.gpu --group fusion,block --json "$OUT/bfloat16.json"
stage sweep 180 $tests -k "not interpreter" --long -m long
cat "$OUT/summary.txt"
! grep -q FAILED "$OUT/summary.txt" "$OUT"/*.log && grep -q "sample: passed" "$OUT/summary.txt"
