"""The benchmark workloads, forward and backward, against PyTorch in float64."""

import pytest
import torch
from support import assert_same, counted, dtype_name, sampled

import tcompile
from benchmarks import vision  # noqa: F401 - adds its workloads
from benchmarks.varied import RANDOM
from benchmarks.workloads import WORKLOADS, make_cotangent, step

MAIN = [name for name, workload in WORKLOADS.items() if workload.group not in ("varied", "vision")]
VISION = [name for name, workload in WORKLOADS.items() if workload.group == "vision"]
VARIED = [name for name in WORKLOADS if name not in (*MAIN, *VISION, *RANDOM)]


def check(name, size, backend, **options):
    fn, args = WORKLOADS[name].make(torch, size)
    dtype = next(a.dtype for a in args if a.requires_grad)
    wide = torch.float32 if name == "experts" else torch.float64  # grouped_mm takes no float64
    args = [
        a.detach().to(wide).requires_grad_(a.requires_grad) if a.is_floating_point() else a
        for a in args
    ]
    out, grads = step(torch, fn, args, make_cotangent(torch, fn(*args).to(dtype)).to(wide))
    expected = out.to(dtype), [grad.to(dtype) for grad in grads]

    fn, args = WORKLOADS[name].make(tcompile, size)
    compiled = tcompile.compile(fn, fullgraph=True, backend=backend, **options)
    cotangent = make_cotangent(
        tcompile, tcompile.zeros(out.shape, dtype=getattr(tcompile, dtype_name(expected[0])))
    )
    with counted() as rise:
        for _ in range(2):  # the second call is guarded
            assert_same(step(tcompile, compiled, args, cotangent), expected)
    assert rise[backend] > 0
    assert (rise["graphs_compiled"], rise["graph_breaks"], rise["fallbacks"]) == (2, 0, 0)


@pytest.mark.one_in(7)
@pytest.mark.parametrize("backend", ["c", "triton", "numpy"])
@pytest.mark.parametrize("name", MAIN)
def test_at_awkward_sizes(name, backend):
    check(name, "tiny", backend)


@pytest.mark.parametrize("name", sampled(MAIN, every=13))
def test_with_symbolic_sizes(name):
    check(name, "tiny", "c", dynamic=True)


@pytest.mark.parametrize("name", sampled(MAIN, every=18))
def test_at_sizes_that_use_threads_and_streaming_stores(name):
    check(name, "cpu", "c")


@pytest.mark.parametrize(
    "case", sampled([(n, s) for n in VARIED for s in ("tiny", "symbolic", "cpu")], every=37)
)
def test_programs_of_other_kinds(case):
    name, size = case
    check(name, "cpu" if size == "cpu" else "tiny", "c", dynamic=size == "symbolic")


@pytest.mark.parametrize("name", sampled(VISION, every=3))
def test_blocks_of_image_models(name):
    check(name, "tiny", "c")


FUSED = {  # launches forward and backward
    "bias_gelu": (1, 2),
    "swiglu": (1, 1),
    "layernorm_residual": (1, 2),
    "rmsnorm": (1, 2),
    "rotary": (1, 1),
    "masked_softmax": (1, 1),
    "cross_entropy": (2, 2),
    "lstm_cell": (1, 2),
    "deberta_softmax": (1, 1),
    "min_gru": (1, 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_memory_bound_workloads_fuse(name):
    fn, args = WORKLOADS[name].make(tcompile, "cpu")
    (graph,) = tcompile.explain(fn, *args, target="cpu").to_dict()["graphs"]
    assert len(graph["forward"]) <= FUSED[name][0] and len(graph["backward"]) <= FUSED[name][1]
