import json

import pytest
from support import counted

import tcompile
import tcompile.nn.functional as F


def meta(*shape):
    return tcompile.zeros(shape, device="meta", requires_grad=True)


def block(x, weight):
    return F.gelu(F.linear(x, weight)).softmax(-1)


def test_a_gpu_plan_is_compiled_and_nothing_runs():
    with counted() as rise:
        report = tcompile.explain(block, meta(4096, 512), meta(1024, 512))
    assert rise["triton"] == rise["c"] == rise["numpy"] == 0
    (graph,) = json.loads(json.dumps(report.to_dict()))["graphs"]
    product, rows = graph["forward"]
    assert product["flops"] == 2 * 4096 * 512 * 1024
    assert rows["bytes_read"] == 4096 * 1024 * 4 == pytest.approx(rows["bytes_written"], rel=0.01)
    eager_saves = 2 * 4096 * 1024 * 4  # the product and the result; ours has two numbers a row too
    assert graph["saved_bytes"] <= eager_saves + 2 * 4096 * 4 <= graph["peak_bytes"]
    for kernel in graph["forward"] + graph["backward"]:
        assert kernel["kind"] == "triton" and "@triton.jit" in kernel["source"]
        assert kernel["registers"] > 0 and kernel["spill_bytes"] == 0
    assert rows["name"] in str(report)


def test_the_cpu_plan_has_no_gpu_figures():
    (graph,) = tcompile.explain(block, meta(64, 32), meta(16, 32), target="cpu").to_dict()["graphs"]
    assert [(k["kind"], k["registers"]) for k in graph["forward"]] == [
        ("library", None),
        ("c", None),
    ]


def test_it_stops_where_a_value_is_needed():
    def branch(x):
        return x if x.sum() > 0 else -x

    (found,) = tcompile.explain(branch, meta(3), target="cpu").to_dict()["breaks"]
    assert (found["file"], found["line"]) == (__file__, branch.__code__.co_firstlineno + 1)


def test_it_changes_no_tensor_and_draws_no_random_number():
    def step(x):
        F.dropout(x).sum().backward()
        x.detach().add_(1)

    x = tcompile.ones(3, requires_grad=True)
    expected = tcompile.rand(2, generator=tcompile.Generator().manual_seed(1)).tolist()
    tcompile.manual_seed(1)
    tcompile.explain(step, x, target="cpu")
    assert (x.tolist(), x.grad, tcompile.rand(2).tolist()) == ([1, 1, 1], None, expected)


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="sm_90"):
        tcompile.explain(block, target="h100")
