"""Users' kernels and operators under `torch.compile`, against eager PyTorch."""

import os

import pytest
import torch
from support import ROOT, assert_same, counted, normal, run_python
from user_kernels import PROGRAMS, axpy, softmax_function, train
from user_operators import OPERATOR_PROGRAMS, operators

import tcompile
from tcompile.torch_backend import backend

ALL = PROGRAMS | OPERATOR_PROGRAMS


def compiled(function, target="c", **options):
    return torch.compile(function, backend=backend, options={"backend": target}, **options)


# Dynamo takes no symbols in a tuple of sizes, or in a heuristic.
@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "name, dynamic",
    [(name, False) for name in ALL]
    + [
        pytest.param(name, True, marks=pytest.mark.long)
        for name in ("function", *OPERATOR_PROGRAMS)
    ],
)
def test_programs_equal_eager(name, dynamic, pytorch_launches):
    function = ALL[name](torch)
    ours = compiled(function, fullgraph=True, dynamic=dynamic)
    for shape in [(6, 20), (9, 24), (14, 28)][: 3 if dynamic else 1]:
        expected = train(torch, function, shape)
        pytorch_launches.clear()
        with counted() as rise:
            assert_same(train(torch, ours, shape), expected)
        assert rise["graph_breaks"] == rise["fallbacks"] == 0 and not pytorch_launches


def test_what_a_kernel_leaves_unwritten_in_zeros_is_zero(pytorch_launches):
    def function(x):
        full, empty = torch.zeros(8), torch.empty(8)
        empty[5:] = 3
        return axpy(torch, x, x, out=full), axpy(torch, x, x, out=empty)

    x = normal(torch, 5)
    assert_same(compiled(function, fullgraph=True)(x), function(x))
    with counted() as rise:
        compiled(lambda x: axpy(torch, x, x), fullgraph=True)(x)
    assert (rise["triton"], rise["c"]) == (1, 0)  # nothing fills what comes straight from `empty`


@pytest.mark.long
def test_under_triton_interpret():
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests" / "kernels"]))
    script = """
        import torch
        from support import assert_same
        from user_kernels import PROGRAMS, train
        from tcompile.torch_backend import backend

        plain = {
            "function": lambda x, y: (x * y)[:, 1:].softmax(1).log() * x[:, :-1].softmax(1),
            "tuned": lambda x, y: x * y.exp().sum() + y[0].sum(),
        }
        for name, function in plain.items():
            compiled = torch.compile(PROGRAMS[name](torch), backend=backend, fullgraph=True)
            assert_same(train(torch, compiled, (6, 20)), train(torch, function, (6, 20)))
    """
    run_python(script, env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths})


def test_explain_lists_the_kernels_and_operators_of_pytorchs_functions():
    softmax, wave = softmax_function(torch), operators(torch).wave
    x = torch.empty(8, 16, device="meta", requires_grad=True)
    report = tcompile.explain(lambda x: wave(softmax.apply(x)), x, target="cpu").to_dict()
    (graph,) = report["graphs"]
    assert [[x["name"] for x in graph[half] if x["user"]] for half in ("forward", "backward")] == [
        ["softmax_kernel", "kernel_tests::wave"],
        ["kernel_tests::wave", "softmax_backward_kernel"],
    ]
    assert not report["breaks"]
    torch.compiler.reset()


def test_an_operator_may_keep_its_argument():
    kept = []

    @torch.library.custom_op("kernel_tests::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x.view(-1))
        return x + 1

    keep.register_fake(lambda x: torch.empty_like(x))
    function = compiled(lambda x: keep(keep(x * 2) * 2) * 2, fullgraph=True)
    with counted() as rise:
        assert [function(torch.full((3,), n))[0].item() for n in (1.0, 2.0)] == [14, 22]
    assert [x[0].item() for x in kept] == [2, 6, 4, 10] and not rise["fallbacks"]


@pytest.mark.filterwarnings("ignore:tcompile")
@pytest.mark.parametrize("is_like_its_fake", [True, False])
def test_an_operator_runs_under_the_autocast_of_its_call(is_like_its_fake):
    @torch.library.custom_op("kernel_tests::gram", mutates_args=())
    def gram(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.t()).float() if is_like_its_fake else x @ x.t()

    gram.register_fake(lambda x: x @ x.t())

    def function(x):
        with torch.autocast("cpu"):
            half = gram(x)
        return half, gram(x)

    x = normal(torch, 4, 4)
    with counted() as rise, torch.inference_mode():
        assert_same(compiled(function, "numpy")(x), function(x))
    assert bool(rise["fallbacks"]) != is_like_its_fake


def test_a_second_derivative_through_an_operator_in_a_backward_is_refused():
    x = normal(torch, 5, grad=True)
    wave = operators(torch).wave
    result = compiled(lambda x: wave(x) * x, "numpy")
    (grad,) = torch.autograd.grad(result(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_a_backward_that_needs_values_runs_in_pytorch():
    @torch.library.custom_op("kernel_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: torch.empty_like(x))
    twice.register_autograd(lambda ctx, grad: grad * 2 if grad.any() else None)
    function = lambda x, y: twice(x.sin()) * y  # noqa: E731
    with pytest.warns(UserWarning, match="twice.* runs in PyTorch"):
        assert_same(
            train(torch, compiled(function, "numpy"), (3, 4)), train(torch, function, (3, 4))
        )
