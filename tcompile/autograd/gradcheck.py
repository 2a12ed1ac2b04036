"""Checking derivatives against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.tensor import Tensor
from ..ir.dtypes import float64
from ..ir.layout import Meta
from ._api import filled_like, grad
from ._modes import enable_grad
from ._tangents import dual_numbers, tangents_of, with_tangent
from .function import Function, FunctionCtx

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]

Array = np.ndarray


class GradcheckError(RuntimeError):
    """A derivative is wrong."""


def gradcheck(
    func: Callable[..., Any],
    inputs: object,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_forward_ad: bool = False,
    fast_mode: bool = False,
) -> bool:
    """Whether the gradients of `func(*inputs)` agree with central differences. Use float64.

    `fast_mode` compares one random projection of each Jacobian, in place of every entry. The engine
    casts gradients, so `check_grad_dtypes` always holds. `check_forward_ad` checks forward mode too,
    and `check_batched_grad` that backward gives the same under `vmap`.
    """
    args = _as_tuple(inputs)
    trained = _trained(args)
    try:
        outputs = _as_tuple(func(*args))
        chosen = [n for n, y in enumerate(outputs) if _requires_grad(y)]
        # If nothing has a gradient, then nothing may depend on the inputs.
        chosen = chosen or [n for n, y in enumerate(outputs) if _is_floating(y)]
        directions = [_directions(x, fast_mode) for x in trained.values()]
        slopes = [
            _slopes(lambda: _as_tuple(func(*args)), chosen, x, along, eps)
            for x, along in zip(trained.values(), directions)
        ]
        for place, number in enumerate(chosen):
            seeds = _directions(outputs[number], fast_mode)
            found = _pulled_back(outputs[number], list(trained.values()), seeds, nondet_tol)
            for which, along, rows, measured in zip(trained, directions, found, slopes):
                analytical = rows if along is None else rows @ along.T
                numerical = measured[place] if seeds is None else seeds @ measured[place]
                if not np.allclose(analytical, numerical, rtol, atol):
                    raise GradcheckError(
                        f"the Jacobian of output {number} with respect to input {which} is wrong."
                        f"\nFinite differences give\n{numerical}\nand backward gives\n{analytical}"
                    )
        if check_forward_ad:
            for which, along, measured in zip(trained, directions, slopes):
                _check_forward_mode(
                    func, args, which, along, dict(zip(chosen, measured)), rtol, atol
                )
        roots = [y for y in outputs if _requires_grad(y)]
        if check_batched_grad:
            for y in roots:
                _check_batched(y, list(trained.values()))
        if roots:
            _check_nothing_gives_nothing(roots, list(trained.values()), check_undefined_grad)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: object,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    **options: Any,
) -> bool:
    """`gradcheck`, with its options, of the backward of `func`. `grad_outputs` default to random."""
    args = _as_tuple(inputs)

    def roots(given: Sequence[object]) -> list[Tensor]:
        return [y for y in _as_tuple(func(*given)) if _requires_grad(y)]

    def random_seed(y: Tensor) -> Tensor:
        values = np.random.default_rng(y.numel()).uniform(-1, 1, (*y.shape, 2))
        seed = _tensor(values, y)[..., 0]
        return (seed if gen_non_contig_grad_outputs else seed.clone()).detach().requires_grad_()

    def gradients(*given: Any) -> tuple[Tensor, ...]:
        own, seeds = given[: len(args)], given[len(args) :]
        targets = [x for x in own if _requires_grad(x)]
        found = grad(roots(own), targets, seeds, create_graph=True, allow_unused=True)
        return tuple([g for g in found if g is not None])

    seeds = map(random_seed, roots(args)) if grad_outputs is None else _as_tuple(grad_outputs)
    return gradcheck(gradients, (*args, *seeds), check_forward_ad=check_fwd_over_rev, **options)


def _as_tuple(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value._is_tracked


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _trained(args: Sequence[Any]) -> dict[int, Tensor]:
    trained = {number: x for number, x in enumerate(args) if _requires_grad(x)}
    if not trained:
        raise ValueError("gradcheck needs an input with requires_grad=True")
    for number, x in trained.items():
        if x.dtype is not float64:
            warnings.warn(
                f"input {number} is {x.dtype}, too coarse for finite differences; use float64",
                stacklevel=3,
            )
    return trained


def _flat(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy().flatten()


def _tensor(values: Array, like: Tensor) -> Tensor:
    made: Any = filled_like(like._meta, 0).double().cpu().new_zeros(np.shape(values))
    made.numpy()[...] = values
    return made.to(like)


def _directions(tensor: Tensor, fast: bool) -> Array | None:
    """The directions to check, as rows: one random unit vector, or None for the whole identity."""
    if not fast:
        return None
    row = np.random.default_rng(tensor.numel()).uniform(0.5, 1, (1, tensor.numel()))
    return row / np.linalg.norm(row)


def _rows(directions: Array | None, like: Tensor) -> Iterator[Array]:
    size = like.numel()
    rows = (np.eye(1, size, n) for n in range(size)) if directions is None else directions
    return (row.reshape(like.shape) for row in rows)


def _slopes(
    call: Callable[[], Sequence[Tensor]],
    chosen: list[int],
    x: Tensor,
    directions: Array | None,
    eps: float,
) -> list[Array]:
    """Finite differences: for each chosen output, a column for each direction.

    `x` itself is changed, since `call` may hold it.
    """
    memory, start = x.data, x.detach().clone()
    unmoved: dict[int, Meta] = {}

    def at(step: Array) -> list[Array]:
        memory.copy_(start + _tensor(step, x))
        outputs = call()
        for number in chosen:
            y, first = outputs[number], unmoved.setdefault(number, outputs[number]._meta)
            if (y.shape, y.dtype) != (first.shape, first.dtype):
                raise AssertionError(  # PyTorch's class: no derivative was found to be wrong
                    f"output {number} is {first}, and becomes {y._meta} when an input moves by {eps}"
                )
        return [_flat(outputs[number]) for number in chosen]

    try:
        slopes = [np.empty((y.size, 0)) for y in at(np.zeros(x.shape))]
        columns = [
            [(up - down) / (2 * eps) for up, down in zip(at(eps * row), at(-eps * row))]
            for row in _rows(directions, x)
        ]
    finally:
        memory.copy_(start)
    return [np.stack(each, 1) for each in zip(*columns)] or slopes


def _pulled_back(
    y: Tensor, xs: list[Tensor], seeds: Array | None, nondet_tol: float
) -> list[Array]:
    """Backward's Jacobians: for each input, a row for each seed."""
    count = y.numel() if seeds is None else len(seeds)
    first, second = ([np.zeros((count, x.numel())) for x in xs] for _ in range(2))
    if not y._is_tracked:
        return first
    for number, row in enumerate(_rows(seeds, y)):
        for jacobians in (first, second):
            found = grad(y, xs, _tensor(row, y), retain_graph=True, allow_unused=True)
            for jacobian, g in zip(jacobians, found):
                jacobian[number] = 0 if g is None else _flat(g)
    if not all(np.allclose(a, b, 0, nondet_tol, equal_nan=True) for a, b in zip(first, second)):
        raise GradcheckError(
            "backward gave two answers to one question. If that is meant, raise nondet_tol."
        )
    return first


def _check_forward_mode(
    func: Callable[..., Any],
    args: Sequence[Any],
    which: int,
    directions: Array | None,
    slopes: dict[int, Array],
    rtol: float,
    atol: float,
) -> None:
    """Compare forward mode's tangents for input `which` with finite differences.

    `slopes` has those differences, by the number of their output.
    """
    x = args[which]
    for column, row in enumerate(_rows(directions, x)):
        with dual_numbers() as level:
            dual = with_tangent(x, _tensor(row, x), level)
            outputs = _as_tuple(func(*[dual if each is x else each for each in args]))
            tangents = tangents_of([outputs[number] for number in slopes], level)
        for (number, numerical), tangent in zip(slopes.items(), tangents):
            analytical = 0 if tangent is None else _flat(tangent)
            if not np.allclose(analytical, numerical[:, column], rtol, atol):
                raise GradcheckError(
                    f"the Jacobian of output {number} with respect to input {which} is wrong in "
                    f"forward mode.\nFinite differences give\n{numerical[:, column]}\nand forward "
                    f"mode gives\n{analytical}"
                )


def _check_batched(y: Tensor, xs: list[Tensor]) -> None:
    seeds = _tensor(np.random.default_rng(y.numel()).uniform(-1, 1, (2, *y.shape)), y)
    try:
        stacks = grad(y, xs, seeds, retain_graph=True, allow_unused=True, is_grads_batched=True)
    except RuntimeError as error:
        raise GradcheckError(f"backward cannot take batched gradients: {error}") from error
    for n, seed in enumerate(seeds):
        for g, stack in zip(grad(y, xs, seed, retain_graph=True, allow_unused=True), stacks):
            if g is not None and not np.allclose(_flat(stack[n]), _flat(g), equal_nan=True):
                raise GradcheckError("backward gives other gradients when they are batched")


class _SendsNone(Function):
    """A Function whose backward returns None, to test what comes before it with a missing gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, y: Tensor) -> Tensor:
        return y.sum()

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> None:
        return None


def _check_nothing_gives_nothing(ys: list[Tensor], xs: list[Tensor], missing_too: bool) -> None:
    """Check that gradients of zero give zeros, and with `missing_too` that gradients of None do."""
    found = grad(ys, xs, [filled_like(y._meta, 0) for y in ys], True, allow_unused=True)
    if missing_too:
        with enable_grad():
            ends = [_SendsNone.apply(y) for y in ys]
        try:
            found += grad(ends, xs, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            raise GradcheckError(
                "backward fails when a gradient is None; handle that, or pass check_undefined_grad=False"
            ) from error
    if any(g is not None and _flat(g).any() for g in found):
        raise GradcheckError("backward does not multiply by the gradient that it is given")
