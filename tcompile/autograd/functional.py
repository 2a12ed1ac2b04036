"""Derivatives of a function at a point, spelled as in `torch.autograd.functional`.

`inputs` is a tensor or a tuple of them, and so is what `func` returns; results have the same form.
Where an output does not depend on an input the result is zeros, or with `strict=True` an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor
from ._api import filled_like, grad, stacked
from ._basis import unit_vectors
from ._modes import enable_grad, set_grad_enabled
from ._tangents import dual_numbers, tangents_of, with_tangent, without_history
from ._vmap import mapping, one_sample, stacked_samples

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Tensors = tuple[Tensor, ...]
Func = Callable[..., Any]


def _tensors(value: object, what: str) -> Tensors:
    items = value if isinstance(value, tuple) else (value,)
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{what} must be a tensor or a tuple of them, not {type(item).__name__}"
            )
    return items


def _in_form_of(model: object, items: Sequence[object]) -> Any:
    return tuple(items) if isinstance(model, tuple) else items[0]


def _leaf(x: Tensor, keeps_tangents: bool) -> Tensor:
    return (without_history(x) if keeps_tangents else x.detach()).requires_grad_()


class _Point:
    """A function, evaluated on tensors of its own so that one given twice counts as two."""

    def __init__(
        self, func: Func, inputs: Tensor | Tensors, create_graph: bool, strict: bool
    ) -> None:
        self.inputs, self.create_graph, self.strict = inputs, create_graph, strict
        with enable_grad():
            self.xs = tuple(
                x.view_as(x) if create_graph and x._is_tracked else _leaf(x, create_graph)
                for x in _tensors(inputs, "inputs")
            )
            self.result = func(*self.xs)
        self.ys = _tensors(self.result, "what the function returns")

    def pull(self, ys: Tensors, xs: Tensors, seeds: Tensors, again: bool = False) -> Tensors:
        """A vector-Jacobian product. With `again`, it is going to be differentiated."""
        live = [(y, seed) for y, seed in zip(ys, seeds) if y._is_tracked]
        found: Sequence[Any] = [None] * len(xs)
        if live:
            roots, given = zip(*live)
            found = grad(roots, xs, given, True, again or self.create_graph, allow_unused=True)
        if self.strict and (len(live) < len(ys) or any(g is None for g in found)):
            raise RuntimeError(
                "an output, or a derivative, does not depend on an input. Pass strict=False to get zeros."
            )
        if (
            self.strict
            and self.create_graph
            and not again
            and not all(g._is_tracked for g in found)
        ):
            raise RuntimeError(
                "a derivative is a constant, so create_graph=True has no graph to give. Pass strict=False to get it."
            )
        return tuple(filled_like(x._meta, 0) if g is None else g for g, x in zip(found, xs))

    def push(self, ys: Tensors, vs: Tensors) -> Tensors:
        """A Jacobian-vector product: `pull` is linear in its seeds, so its own `pull` is that."""
        seeds = tuple(filled_like(y._meta, 0).requires_grad_(y.is_floating_point()) for y in ys)
        live = [seed for seed in seeds if seed._is_tracked]
        found = iter(self.pull(self.pull(ys, self.xs, seeds, again=True), tuple(live), vs))
        return tuple(next(found) if seed._is_tracked else seed for seed in seeds)

    def gradient(self) -> Tensors:
        if not isinstance(self.result, Tensor) or self.result.numel() != 1:
            raise RuntimeError("a Hessian needs a function that returns one tensor of one element")
        return self.pull(self.ys, self.xs, (filled_like(self.result._meta, 1),), again=True)

    def jacobians(self, y: Tensor, vectorize: bool) -> Any:
        if vectorize:
            with mapping(y.numel()) as level, set_grad_enabled(self.create_graph):
                rows = self.pull((y,), self.xs, (one_sample(unit_vectors([y])[0], 0, level),))
                stacks = [stacked_samples(row, level, y.numel()) for row in rows]
                return self.shown(self.inputs, [x.reshape(y.shape + x.shape[1:]) for x in stacks])

        def unit(place: int) -> Tensors:
            flat = filled_like(y._meta, 0).reshape(-1)
            flat[place] = 1
            return (flat.reshape(y.shape),)

        all_rows = [self.pull((y,), self.xs, unit(place)) for place in range(y.numel())]
        with enable_grad():
            blocks = [
                stacked([row[n] for row in all_rows], x._meta).reshape(y.shape + x.shape)
                for n, x in enumerate(self.xs)
            ]
        return self.shown(self.inputs, blocks)

    def shown(self, model: object, values: Sequence[Tensor]) -> Any:
        return _in_form_of(model, [x if self.create_graph else x.detach() for x in values])

    def answer(self, model: object, values: Sequence[Tensor]) -> tuple[Any, Any]:
        return self.shown(self.result, self.ys), self.shown(model, values)


def _forward_jacobian(func: Func, inputs: Tensor | Tensors, create_graph: bool) -> Any:
    xs = _tensors(inputs, "inputs")
    sizes = [x.numel() for x in xs]
    with mapping(sum(sizes)) as batch, dual_numbers() as level:
        units = [one_sample(unit, 0, batch) for unit in unit_vectors(xs)]
        with set_grad_enabled(create_graph):
            result = func(*[with_tangent(x, unit, level) for x, unit in zip(xs, units)])
            ys, rows = _tensors(result, "what the function returns"), []
            for y, tangent in zip(ys, tangents_of(list(ys), level)):
                tangent = filled_like(y._meta, 0) if tangent is None else tangent
                parts = stacked_samples(tangent, batch, sum(sizes), y.ndim).split(sizes, -1)
                blocks = [part.reshape(y.shape + x.shape) for part, x in zip(parts, xs)]
                rows.append(_in_form_of(inputs, blocks))
    return _in_form_of(result, rows)


def _detached(blocks: Any) -> Any:
    return tuple(map(_detached, blocks)) if isinstance(blocks, tuple) else blocks.detach()


def _vectors(v: Tensor | Tensors | None, like: Tensors) -> Tensors:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise RuntimeError("v may be left out only where it would be one tensor of one element")
        return (filled_like(like[0]._meta, 1),)
    vs = _tensors(v, "v")
    given, wanted = ([list(x.shape) for x in group] for group in (vs, like))
    if given != wanted:
        raise RuntimeError(f"v must have the shapes {wanted}, not {given}")
    return vs


def _check_strategy(strategy: str, strict: bool, vectorize: bool) -> None:
    if strict and vectorize:
        raise RuntimeError("strict=True checks each row on its own, so vectorize must be False")
    if strategy not in ("forward-mode", "reverse-mode"):
        raise ValueError(f'the strategy must be "forward-mode" or "reverse-mode", not {strategy!r}')
    if strategy == "forward-mode" and not vectorize:
        raise NotImplementedError('the "forward-mode" strategy needs vectorize=True')


def vjp(
    func: Func,
    inputs: Tensor | Tensors,
    v: Tensor | Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Jacobian."""
    at = _Point(func, inputs, create_graph, strict)
    return at.answer(inputs, at.pull(at.ys, at.xs, _vectors(v, at.ys)))


def jvp(
    func: Func,
    inputs: Tensor | Tensors,
    v: Tensor | Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and its Jacobian times `v`. The backward must be differentiable."""
    at = _Point(func, inputs, create_graph, strict)
    return at.answer(at.result, at.push(at.ys, _vectors(v, at.xs)))


def vhp(
    func: Func,
    inputs: Tensor | Tensors,
    v: Tensor | Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Hessian."""
    at = _Point(func, inputs, create_graph, strict)
    return at.answer(inputs, at.pull(at.gradient(), at.xs, _vectors(v, at.xs)))


def hvp(
    func: Func,
    inputs: Tensor | Tensors,
    v: Tensor | Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and its Hessian times `v`. Where that is symmetric, `vhp` is quicker."""
    at = _Point(func, inputs, create_graph, strict)
    return at.answer(inputs, at.push(at.gradient(), _vectors(v, at.xs)))


def jacobian(
    func: Func,
    inputs: Tensor | Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`result[i][j]` has the dimensions of output `i`, then those of input `j`.

    With `vectorize`, all rows are computed together, under `vmap`.
    """
    _check_strategy(strategy, strict, vectorize)
    if strategy == "forward-mode":
        return _forward_jacobian(func, inputs, create_graph)
    at = _Point(func, inputs, create_graph, strict)
    return _in_form_of(at.result, [at.jacobians(y, vectorize) for y in at.ys])


def hessian(
    func: Func,
    inputs: Tensor | Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The `jacobian` of the gradient of a function that returns one element."""
    _check_strategy(outer_jacobian_strategy, strict, vectorize)

    def gradient(*xs: Tensor) -> Any:
        at = _Point(func, xs, True, False)
        return _in_form_of(inputs, at.gradient())

    if outer_jacobian_strategy == "forward-mode":
        found = _forward_jacobian(gradient, inputs, create_graph)
        return found if create_graph else _detached(found)
    at = _Point(func, inputs, create_graph, strict)
    return _in_form_of(inputs, [at.jacobians(g, vectorize) for g in at.gradient()])
