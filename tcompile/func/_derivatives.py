"""The products of a Jacobian with a vector, in reverse mode and in forward mode, and gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import autograd
from ..autograd._internal import (
    differentiating,
    dual_numbers,
    enable_grad,
    is_grad_enabled,
    released,
    tangents_of,
    variable,
    with_tangent,
)
from ..autograd.forward_ad import check_tangent
from ..core.tensor import Tensor
from ..ops.creation import ones_like, zeros_like
from ._compiled import whole_if_compiled
from ._trees import Tree, form_of, leaves_of, matched, rebuilt

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def tensors_of(tree: Tree, caller: str, what: str, error: type[Exception]) -> list[Tensor]:
    leaves = leaves_of(tree)
    for x in leaves:
        if not isinstance(x, Tensor):
            raise error(f"{caller}: {what} must hold only tensors, not a {type(x).__name__}")
    if not leaves:
        raise RuntimeError(f"{caller}: {what} must hold at least one tensor")
    return leaves


def _floats_of(tree: Tree, caller: str, what: str, error: type[Exception]) -> list[Tensor]:
    leaves = tensors_of(tree, caller, what, error)
    for x in leaves:
        if not x.is_floating_point():
            raise RuntimeError(f"{caller}: {what} must be floating-point, not {x.dtype}")
    return leaves


def _with_aux(result: object, has_aux: bool, caller: str) -> tuple[Tree, Tree]:
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(f"{caller}: with has_aux, the function must return (output, aux)")
    return result


def of_chosen(
    func: Function, argnums: Argnums, args: tuple[object, ...], kwargs: dict[str, Any], caller: str
) -> tuple[Function, tuple[Any, ...]]:
    """`func` as a function of the arguments that `argnums` chooses, and those arguments."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(isinstance(n, int) for n in numbers):
        raise RuntimeError(f"{caller}: argnums must be an int or a tuple of ints, not {argnums!r}")
    if not all(-len(args) <= n < len(args) for n in numbers):
        raise RuntimeError(f"{caller}: argnums is {argnums}, and there are {len(args)} arguments")
    places = [n % len(args) for n in numbers]
    if len(set(places)) < len(places):
        raise RuntimeError(f"{caller}: argnums {argnums} names an argument twice")

    def partial(*chosen: object) -> Any:
        given = dict(zip(places, chosen))
        return func(*[given.get(n, x) for n, x in enumerate(args)], **kwargs)

    return partial, tuple([args[n] for n in places])


# Reverse mode


def pull_back(
    func: Function, primals: tuple[Tree, ...], has_aux: bool, caller: str
) -> tuple[Tree, Function, Tree]:
    """The result, the function that `vjp` gives, and the aux."""
    with differentiating():
        inputs = _floats_of(primals, caller, "the arguments to differentiate by", ValueError)
        variables, shown = map(list, zip(*map(variable, inputs)))
        with enable_grad():
            result, aux = _with_aux(func(*rebuilt(primals, shown)), has_aux, caller)
            outputs = _floats_of(result, caller, "the function's result", RuntimeError)
            roots = [y.clone() for y in outputs]  # whatever the caller does to its own
        leaves = leaves_of((result, aux))
        tensors = released([x for x in leaves if isinstance(x, Tensor)], variables)
    leads_outside, remaining = any(y.requires_grad for y in tensors[: len(outputs)]), iter(tensors)
    result, aux = rebuilt(
        (result, aux), [next(remaining) if isinstance(x, Tensor) else x for x in leaves]
    )

    def pull(cotangents: Tree, retain_graph: bool = True, create_graph: bool | None = None) -> Tree:
        seeds = matched(cotangents, result)
        if seeds is None:
            raise RuntimeError(
                f"{caller}: cotangents like {form_of(cotangents)} do not fit a result like "
                f"{form_of(result)}"
            )
        live = [(y, seed) for y, seed in zip(roots, seeds) if y.requires_grad]
        again = is_grad_enabled() if create_graph is None else create_graph
        again = again and (leads_outside or any(getattr(x, "requires_grad", 0) for x in seeds))
        found: Any = [None] * len(variables)
        with differentiating():
            if live:
                ys, given = zip(*live)
                keep = retain_graph or again
                found = autograd.grad(ys, variables, given, keep, again, allow_unused=True)
            grads = [zeros_like(x) if g is None else g for g, x in zip(found, variables)]
            with autograd.set_grad_enabled(again):
                return rebuilt(primals, released(grads, []) if again else grads)

    return result, pull, aux


def vjp(func: Function, *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from cotangents of that to a tuple of those of `primals`.

    With `has_aux`, `func` returns `(output, aux)`, and `aux` comes third, not differentiated.
    """
    result, pull, aux = pull_back(func, primals, has_aux, "vjp")
    return (result, pull, aux) if has_aux else (result, pull)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the function returns `(gradient, value)`, or `(gradient, (value, aux))`."""

    def both(*args: object, **kwargs: object) -> tuple[Tree, Any]:
        partial, chosen = of_chosen(func, argnums, args, kwargs, "grad")
        value, pull, aux = pull_back(partial, chosen, has_aux, "grad")
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else form_of(value)
            raise RuntimeError(
                f"grad: the function must return a tensor with no dimensions, and returned {found}. "
                "Use has_aux for other results, or vjp or jacrev."
            )
        grads = pull(ones_like(value), retain_graph=value.requires_grad)
        return grads if isinstance(argnums, tuple) else grads[0], (value, aux) if has_aux else value

    return both


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`, by the arguments that `argnums` chooses.

    With `has_aux`, `func` returns `(output, aux)`, and the new function `(gradient, aux)`.
    """
    both = grad_and_value(func, argnums, has_aux)

    def gradient(*args: object, **kwargs: object) -> Any:
        grads, value = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


# Forward mode


@whole_if_compiled
def jvp(
    func: Function,
    primals: tuple[Tree, ...],
    tangents: tuple[Tree, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative along `tangents`. With `has_aux`, the aux comes third.

    An output that does not depend on `primals` has a tangent of zeros, or with `strict` is an error.
    """
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple, not a {type(primals).__name__}")
    inputs = tensors_of(primals, "jvp", "primals", RuntimeError)
    if not isinstance(tangents, tuple) or (given := matched(tangents, primals)) is None:
        raise RuntimeError(
            f"jvp: tangents like {form_of(tangents)} do not fit primals like {form_of(primals)}"
        )
    for x, tangent in zip(inputs, tensors_of(given, "jvp", "tangents", RuntimeError)):
        check_tangent(x, tangent, "jvp")
    with dual_numbers() as level:
        duals = [with_tangent(x, tangent, level) for x, tangent in zip(inputs, given)]
        result, aux = _with_aux(func(*rebuilt(primals, duals)), has_aux, "jvp")
        outputs = tensors_of(result, "jvp", "the function's result", RuntimeError)
        found = tangents_of(outputs, level)
    if strict and any(tangent is None for tangent in found):
        raise RuntimeError("jvp: an output does not depend on the primals, and strict is True")
    pushed = rebuilt(result, [zeros_like(y) if t is None else t for y, t in zip(outputs, found)])
    return (result, pushed, aux) if has_aux else (result, pushed)
