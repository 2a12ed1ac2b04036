"""Every row of the table against PyTorch: values, gradients, second gradients and errors."""

import pytest
import torch
from support import assert_same, counted, dtype_name, is_tensor, normal, sampled
from table import gather

import tcompile
from tcompile.aot.symbols import Freedom

ROWS, ERRORS = gather()


def tensors_in(result):
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if is_tensor(result) else []


def gradients(library, outputs, inputs, seed, again):
    """Of a random mixture of the outputs. No gradient and a gradient of zeros count as equal."""
    outputs = [y for y in outputs if y.requires_grad]
    weights = [
        normal(library, *y.shape, seed=seed + n, dtype=dtype_name(y)) for n, y in enumerate(outputs)
    ]
    found = [None] * len(inputs)
    if outputs and inputs:
        found = library.autograd.grad(
            outputs, inputs, weights, create_graph=again, allow_unused=True
        )
    return [library.zeros_like(x) + (0 if g is None else g) for g, x in zip(found, inputs)]


def outcome(row, library, dtype, order, function=None, n=5):
    inputs = row.arguments(library, dtype, n)
    result = (function or row.function(library))(*inputs)
    outputs, trained = tensors_in(result), [x for x in inputs if x.requires_grad]
    found = {
        "values": result,
        "inputs": inputs,
        "requires_grad": [y.requires_grad for y in outputs],
    }
    order = min(order, row.order)
    for step in range(1, order + 1):
        outputs = found[f"gradient {step}"] = gradients(
            library, outputs, trained, 10 * step, step < order
        )
    return found


def check(row, dtype, order, function=None, n=5, tolerance=None):
    expected = outcome(row, torch, dtype, order, n=n)
    assert_same(
        outcome(row, tcompile, dtype, order, function, n), expected, row.tolerance or tolerance
    )


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_eager(row):
    check(row, "float64", 2)
    check(row, "float32", 1)
    if row.half:
        check(row, "bfloat16", 0, tolerance=4e-2)


def check_compiled(row, backend, dtype, order, sizes=(5,), dynamic=None):
    function = tcompile.compile(row.function(tcompile), backend=backend, dynamic=dynamic)
    with counted() as rise:
        for n in sizes:
            check(row, dtype, order, function, n)
    assert backend == "numpy" or rise["fallbacks"] == 0
    assert row.breaks or rise["graph_breaks"] == 0


@pytest.mark.parametrize("row", sampled(ROWS, 13))
def test_symbolic_sizes(row):
    check_compiled(row, "numpy", "float64", 2, sizes=(5, 6, 9), dynamic=True)


@pytest.mark.parametrize("row", sampled([row for row in ROWS if row.inputs], 29))
def test_every_number_may_become_a_symbol(row, monkeypatch):
    monkeypatch.setattr("tcompile.capture.programs._freedom", lambda *_: Freedom.ALL)
    check_compiled(row, "numpy", "float64", 1, sizes=(5, 6, 9))


@pytest.mark.parametrize("row", sampled(ROWS, 51))
def test_c(row):
    check_compiled(row, "c", "float32", 1)


@pytest.mark.parametrize("row", sampled(ROWS, 123))
def test_c_second_gradients_at_several_sizes(row):
    check_compiled(row, "c", "float64", 2, sizes=(5, 9), dynamic=True)


@pytest.mark.parametrize("row", sampled(ROWS, 17))
def test_triton(row):
    check_compiled(row, "triton", "float32", 1)


ANYWHERE = [row for row in ROWS if "torch.FloatTensor" not in row.code]  # that type is the CPU's


@pytest.mark.parametrize("row", sampled(ANYWHERE, 389))
def test_eager_on_cuda(row, on_cuda):
    check(row, "float32", 1)


@pytest.mark.parametrize("row", sampled(ANYWHERE, 166))
def test_compiled_on_cuda(row, on_cuda):
    check_compiled(row, "triton", "float32", 1)


@pytest.mark.parametrize("row", sampled(ERRORS, 41))
def test_errors_on_cuda(row, on_cuda):
    check_error(row, wait=tcompile.cuda.synchronize)  # which is when a GPU tells of a bad index


@pytest.mark.parametrize("row", ERRORS, ids=str)
def test_errors(row):
    check_error(row)


def check_error(row, wait=lambda: None):
    with pytest.raises(Exception) as expected:
        row.function(torch)(*row.arguments(torch, "float32"))
    built_in = next(cls for cls in expected.type.__mro__ if cls.__module__ == "builtins")
    assert built_in is not AttributeError, "the row itself is wrong"
    function = row.function(tcompile)
    for run in (function, tcompile.compile(function, backend="numpy")):
        with pytest.raises(built_in):
            run(*row.arguments(tcompile, "float32"))
            wait()
