"""The functions of einops on our tensors. Its layers need `tcompile run`: see test_run.py."""

import einops
import pytest
import torch
from support import assert_same, counted, normal, run_python, sampled

import tcompile

CALLS = [
    "rearrange(x, 'b n (h d) -> b h n d', h=2)",
    "rearrange([x, x * 2], 'two b ... -> (b two) ...')",
    "rearrange(x, '... d -> ... 1 d')",
    "repeat(x, 'b n d -> b (n r) s d', r=2, s=3)",
    *(
        f"reduce(x, 'b (n k) d -> n b', {how!r}, k=2)"
        for how in ("max", "min", "mean", "sum", "prod")
    ),
    "reduce(x, 'b n d -> b', lambda x, axes: x.logsumexp(axes))",
    "reduce(x > 0, 'b n d -> b n 1', 'any') * x",
    "einsum(x, x, 'batch i d, batch j d -> batch i j')",
    "unpack(*pack([x, x[:, 0] * 2], 'b * d'), 'b * d')[1]",
    "x * parse_shape(x, 'b n _')['n']",
]


@pytest.mark.parametrize("call", sampled(CALLS, 2))
def test_a_call_is_pytorchs_eagerly_and_as_one_guarded_graph(call):
    function = eval(f"lambda x: {call}", dict(vars(einops)))

    def outcomes(xp, function):
        for length in (4, 4, 6, 10, 14):
            x = normal(xp, 3, length, 8, grad=True)
            y = function(x)
            y.backward(normal(xp, *y.shape))
            yield y, x.grad

    expected = list(outcomes(torch, function))
    with counted() as rise:
        compiled = tcompile.compile(function, fullgraph=True, backend="numpy")
        assert_same(list(outcomes(tcompile, compiled)), expected)
    assert rise["graphs_compiled"] == 4
    assert_same(list(outcomes(tcompile, function)), expected)


def test_the_pattern_and_the_lengths_are_guarded():
    @tcompile.compile(fullgraph=True, backend="numpy")
    def split(x, pattern, lengths):
        return einops.rearrange(x, pattern, **lengths)

    x = tcompile.arange(12)
    for pattern, h in [("(h d) -> h d", 2), ("(h d) -> d h", 2), ("(h d) -> d h", 3)] * 2:
        assert_same(split(x, pattern, {"h": h}), einops.rearrange(torch.arange(12), pattern, h=h))
    with pytest.raises(einops.EinopsError, match="can't divide"):
        split(x, "(h d) -> h d", {"h": 5})


@pytest.mark.parametrize("imports", sampled(["tcompile, einops", "einops, tcompile"], 2))
def test_either_may_be_imported_first_and_the_first_call_may_be_compiled(imports):
    run_python(f"""
        import sys, {imports}
        flip = tcompile.compile(
            lambda x: einops.rearrange(x, "a b -> (b a)"), fullgraph=True, backend="numpy"
        )
        assert flip(tcompile.tensor([[1, 2], [3, 4]])).tolist() == [1, 3, 2, 4]
        assert "torch" not in sys.modules
    """)
