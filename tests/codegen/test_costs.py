"""A chip's figures decide the plan."""

from dataclasses import replace
from unittest.mock import patch

import tcompile as tc
from tcompile.machine.chips import CHIPS


def planned(fn, *args, **figures):
    chip = replace(CHIPS["sm_90"], costs=replace(CHIPS["sm_90"].costs, **figures))
    with (
        patch.dict(CHIPS, sm_90=chip),
        patch("tcompile.report.describe.has_triton", lambda: False),
    ):
        (graph,) = tc.explain(fn, *args, target="sm_90").to_dict()["graphs"]
    return graph


def meta(*shape, grad=False):
    return tc.empty(shape, device="meta", requires_grad=grad)


def test_a_value_is_computed_again_where_arithmetic_is_cheap():
    def fn(x):
        y = x.sin()
        return y + y.flip(0)

    assert len(planned(fn, meta(1 << 24))["forward"]) == 1
    assert len(planned(fn, meta(1 << 24), instructions_per_second=1e12)["forward"]) == 2


def test_a_value_is_saved_where_arithmetic_is_dear():
    def fn(x):
        return x.exp().sum()

    x = meta(1 << 24, grad=True)
    assert planned(fn, x)["saved_bytes"] == 0
    assert planned(fn, x, instructions_per_second=1e11)["saved_bytes"] == 4 << 24


def test_kernels_share_a_launch_where_launches_are_dear():
    def fn(x, y):
        return x + 1, y * 2

    args = meta(1 << 22), meta(1 << 21)
    assert len(planned(fn, *args)["forward"]) == 2
    assert len(planned(fn, *args, launch_seconds=1e-4)["forward"]) == 1
