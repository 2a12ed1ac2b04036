"""Whole Jacobians: `vmap` of a product with each unit vector.

A Jacobian has the form of the function's result. Each leaf of that has the form of the chosen
arguments, and each of its tensors has the output's dimensions, then the input's.
"""

from __future__ import annotations

from typing import Any

from ..autograd._internal import unit_vectors
from ..core.tensor import Tensor
from ._compiled import whole_if_compiled
from ._derivatives import Argnums, Function, jvp, of_chosen, pull_back, tensors_of
from ._trees import Tree, leaves_of, rebuilt
from ._vmap import check_chunk_size, vmap


def _assembled(result: Tree, chosen: Tree, argnums: Argnums, blocks: list[list[Tensor]]) -> Tree:
    """`blocks` has a row for each output."""
    rows = [rebuilt(chosen, row) for row in blocks]
    return rebuilt(result, rows if isinstance(argnums, tuple) else [row[0] for row in rows])


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """A function that gives the Jacobian of `func` in reverse mode, which suits few outputs.

    `chunk_size` bounds how many rows are computed at once. For the rest, see `grad`.
    """
    check_chunk_size(chunk_size, "jacrev")

    @whole_if_compiled
    def jacobian(*args: object) -> Any:
        partial, chosen = of_chosen(func, argnums, args, {}, "jacrev")
        result, pull, aux = pull_back(partial, chosen, has_aux, "jacrev")
        outputs = leaves_of(result)
        stacks = vmap(pull, chunk_size=chunk_size)(rebuilt(result, unit_vectors(outputs)))
        columns = [x.split([y.numel() for y in outputs]) for x in leaves_of(stacks)]
        blocks = [
            [x.reshape(y.shape + x.shape[1:]) for x in row]
            for y, row in zip(outputs, zip(*columns))
        ]
        found = _assembled(result, chosen, argnums, blocks)
        return (found, aux) if has_aux else found

    return jacobian


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """A function that gives the Jacobian of `func` in forward mode, which suits few inputs.

    `randomness` is as in `vmap`. For the rest, see `grad`.
    """

    @whole_if_compiled
    def jacobian(*args: object) -> Any:
        partial, chosen = of_chosen(func, argnums, args, {}, "jacfwd")
        inputs = tensors_of(chosen, "jacfwd", "the arguments to differentiate by", RuntimeError)

        def push(tangents: Tree) -> Tree:
            return jvp(partial, chosen, tangents, has_aux=has_aux)[1:]

        stacks, *aux = vmap(push, randomness=randomness)(rebuilt(chosen, unit_vectors(inputs)))
        sizes = [x.numel() for x in inputs]
        blocks = [
            [
                part.reshape(y.shape[1:] + x.shape)
                for x, part in zip(inputs, y.movedim(0, -1).split(sizes, -1))
            ]
            for y in leaves_of(stacks)
        ]
        found = _assembled(stacks, chosen, argnums, blocks)
        return (found, rebuilt(aux[0], [x[0] for x in leaves_of(aux)])) if has_aux else found

    return jacobian


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives of `func`: forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)
