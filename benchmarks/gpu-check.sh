#!/bin/sh
# Checks and times tcompile on this machine's NVIDIA GPU, the most telling stages first.
# It installs nothing: $PYTHON needs numpy, ml_dtypes, rich, triton, torch and pytest-xdist.
# It stops within eight minutes, and each stage writes its results as it goes.
cd "$(dirname "$0")/.." || exit
PYTHON=${PYTHON:-python3} OUT=${OUT:-gpu-results}
END=$(($(date +%s) + 465))
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 TESTS_NEED_GPU=1
$PYTHON -c '
import tcompile
try:
    print(tcompile.cuda.get_device_name())
except tcompile.cuda.CudaError as error:
    raise SystemExit(error)
' || exit
mkdir -p "$OUT"
: >"$OUT/summary.txt"

# A stage has its own limit in seconds, or what time is left.
stage() {
    name=$1 left=$((END - $(date +%s)))
    seconds=$(($2 < left ? $2 : left))
    shift 2
    if [ "$seconds" -lt 10 ]; then
        echo "$name: not started, for lack of time" >>"$OUT/summary.txt"
        return
    fi
    {
        timeout -k 5 "$seconds" $PYTHON "$@" 2>&1
        case $? in
        0) verdict=passed ;;
        124 | 137) verdict="stopped unfinished after $seconds s" ;;
        *) verdict=FAILED ;;
        esac
        echo "$name: $verdict" >>"$OUT/summary.txt"
    } | tee "$OUT/$name.log"
    ! grep -q FAILED "$OUT/$name.log" || echo "$name: some of it FAILED" >>"$OUT/summary.txt"
}

check() {
    name=$1 seconds=$2
    shift 2
    stage "$name" "$seconds" -m pytest -n logical --maxprocesses 8 -vv --tb=short -m gpu "$@"
}

measure() {
    name=$1 seconds=$2
    shift 2
    stage "$name" "$seconds" -m benchmarks --device cuda --json "$OUT/$name.json" --chart "$OUT/$name.svg" "$@"
}

check sample 90 tests/triton/test_cuda_tensors.py tests/triton/test_kernels.py \
    tests/pytorch/test_backend_gpu.py
measure fusion 150 --group fusion --peers eager,inductor
measure blocks 130 --group block,small --peers eager,inductor,inductor_graphs,chunker,liger
measure models 465 --group model --peers eager,inductor
measure others 465 --group fusion --peers liger,jax
# Only the files that speak of a GPU: others import packages that this machine need not have.
check sweep 465 --long $(grep -rlE --include='test_*.py' '[(,] ?(on_cuda|cuda|anywhere)[,)]|"cuda"\)' tests)
cat "$OUT/summary.txt"
! grep -q FAILED "$OUT/summary.txt" && grep -q "sample: passed" "$OUT/summary.txt"
