"""Every row of the table in forward mode and under `vmap`, against PyTorch."""

import pytest
import torch
from support import assert_same, counted, dtype_name, normal, sampled
from table import gather
from test_table import gradients, tensors_in

import tcompile

ROWS, _ = gather()
SAMPLES = 3
MAPPABLE = [row for row in ROWS if row.inputs]
DIFFERENTIABLE = [
    row
    for row in ROWS
    if row.order and any(x.requires_grad for x in row.arguments(torch, "float64"))
]


def eagerly(function):
    return function


def compiled(function):
    return tcompile.compile(function, backend="numpy", dynamic=True)


def assert_same_as_either(found, first, second, tolerance):
    try:
        assert_same(found, first(), tolerance)
    except (AssertionError, RuntimeError):
        assert_same(found, second(), tolerance)


def forward_mode(row, library, jvp):
    inputs, function = row.arguments(library, "float64"), row.function(library)
    primals = tuple(x.detach() for x in inputs if x.requires_grad)
    tangents = [
        normal(library, *x.shape, seed=n, dtype=dtype_name(x)) for n, x in enumerate(primals)
    ]

    def of_trained(*given):
        remaining = iter(given)
        result = function(*[next(remaining) if x.requires_grad else x for x in inputs])
        return given[0].sum(), *[y for y in tensors_in(result) if y.is_floating_point()]

    return jvp(of_trained, primals, tuple(tangents))


def jvp_by_rows(function, primals, tangents):
    """From PyTorch's backward, where its forward mode is missing, unstable or gives only zeros."""
    blocks = torch.autograd.functional.jacobian(function, primals)
    outputs = function(*primals)
    return outputs, [
        sum(
            torch.tensordot(block.double(), v.double(), v.ndim) for block, v in zip(row, tangents)
        ).to(y)
        for row, y in zip(blocks, outputs)
    ]


def check_forward_mode(row, wrap):
    assert_same_as_either(
        forward_mode(row, tcompile, wrap(tcompile.func.jvp)),
        lambda: forward_mode(row, torch, torch.func.jvp),
        lambda: forward_mode(row, torch, jvp_by_rows),
        row.tolerance,
    )


def samples_of(row, library, dims):
    """For each input, a stack of samples or the one that they share."""
    inputs = row.arguments(library, "float64")
    for n, (x, dim) in enumerate(zip(row.inputs.values(), dims)):
        if dim is not None:
            samples = [x.make(library, n + 10 * k, "float64", 5).detach() for k in range(SAMPLES)]
            inputs[n] = library.stack(samples, dim).requires_grad_(inputs[n].requires_grad)
    return inputs


def loop(function, dims):
    def looped(*inputs):
        rows, before = [], [x.detach().clone() for x in inputs]
        for k in range(SAMPLES):
            for x, dim, values in zip(inputs, dims, before):
                if dim is None:  # no sample sees what another has written
                    x.data.copy_(values)
            rows.append(
                function(*[x if d is None else x.select(d, k) for x, d in zip(inputs, dims)])
            )
        return [torch.stack(column) for column in zip(*rows)]

    return looped


def mapped(row, library, vmap, dims):
    inputs, function = samples_of(row, library, dims), row.function(library)
    outputs = vmap(lambda *args: tensors_in(function(*args)), dims)(*inputs)
    trained = [x for x in inputs if x.requires_grad and row.order]
    return outputs, inputs, gradients(library, outputs, trained, 3, False)


def check_vmap(row, dims, wrap):
    try:
        found = mapped(row, tcompile, lambda *given: wrap(tcompile.vmap(*given)), dims)
    except RuntimeError as refusal:
        if not str(refusal).startswith("vmap: "):
            raise
        if not row.breaks:  # its shapes depend on no values, so PyTorch must refuse it too
            with pytest.raises(RuntimeError):
                mapped(row, torch, torch.vmap, dims)
        return
    assert_same_as_either(
        found,
        lambda: mapped(row, torch, loop, dims),
        lambda: mapped(row, torch, torch.vmap, dims),  # in which `x[i]` is a copy
        row.tolerance or (1e-6 if "float()" in row.code else None),
    )


@pytest.mark.parametrize("row", sampled(DIFFERENTIABLE, 3))
def test_forward_mode(row):
    check_forward_mode(row, eagerly)


@pytest.mark.parametrize("row", sampled(MAPPABLE, 3))
def test_vmap(row):
    check_vmap(row, (0,) * len(row.inputs), eagerly)


@pytest.mark.parametrize("row", sampled([row for row in MAPPABLE if len(row.inputs) > 1], 5))
def test_vmap_over_each_input_alone(row):
    for n in range(len(row.inputs)):
        check_vmap(row, tuple(0 if k == n else None for k in range(len(row.inputs))), eagerly)


def scaled_by_vmap(jvp):
    """A batch of tangents gives the batch of their results, which here are multiples of one."""

    def batched(function, primals, tangents):
        factors = tcompile.tensor([1.0, 2.0], dtype=tangents[0].dtype)
        values, slopes = tcompile.vmap(
            lambda k: jvp(function, primals, tuple([(t * k).to(t.dtype) for t in tangents]))
        )(factors)
        return [y[1] for y in values], [t[1] / 2 for t in slopes]

    return batched


@pytest.mark.parametrize("row", sampled(DIFFERENTIABLE, 7))
def test_batched_tangents_and_cotangents(row):
    def pulled(library):
        inputs = row.arguments(library, "float64")
        outputs = [y for y in tensors_in(row.function(library)(*inputs)) if y.requires_grad]
        trained = [x for x in inputs if x.requires_grad]
        seeds = [normal(library, 2, *y.shape, dtype=dtype_name(y)) for y in outputs]

        def pull(*given):
            found = library.autograd.grad(outputs, trained, given, True, allow_unused=True)
            return [library.zeros_like(x) + (0 if g is None else g) for g, x in zip(found, trained)]

        if library is tcompile:
            return outputs and tcompile.vmap(pull)(*seeds)
        return outputs and list(map(torch.stack, zip(*[pull(*each) for each in zip(*seeds)])))

    assert_same(pulled(tcompile), pulled(torch), row.tolerance)
    if not any(word in row.code for word in ("normal", "bernoulli")):  # `vmap` refuses draws
        check_forward_mode(row, scaled_by_vmap)


@pytest.mark.parametrize("row", sampled(MAPPABLE, 23))
def test_compiled(row):
    with counted() as rise:
        check_vmap(row, (0,) * len(row.inputs), compiled)
        if row in DIFFERENTIABLE:
            check_forward_mode(row, compiled)
    assert row.breaks or rise["graph_breaks"] == 0
