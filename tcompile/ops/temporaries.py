"""The operators that PyTorch ends by viewing a temporary, where our own results are plain tensors.

Autograd can tell the two apart. A write to a view changes the history of its base, so a hook or an
edge that was on the view before gets no gradient from what uses the new values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.dispatch import apply, op
from ..core.state import state
from ..core.tensor import Tensor
from ..ir import primitives as P

Operator = TypeVar("Operator", bound=Callable[..., Any])


@op
def _view(x: Tensor) -> Tensor:
    return apply(P.Reshape, (x,), x._meta.shape)


def as_view(result: Tensor) -> Tensor:
    """Call it outside of any operator, so that a tape has the temporary too."""
    is_seen = state.operator is None and state.grad_enabled and result.is_floating_point()
    return _view(result) if is_seen else result


def gives_view(when: Callable[..., bool] | None = None) -> Callable[[Operator], Operator]:
    """A decorator that goes around `op`. `when` gets the operator's arguments, once they are checked."""

    def decorate(operator: Operator) -> Operator:
        @functools.wraps(operator)
        def viewing(*args: object, **kwargs: object) -> Any:
            result = operator(*args, **kwargs)
            if when is not None and not when(*args, **kwargs):
                return result
            return as_view(result) if isinstance(result, Tensor) else tuple(map(as_view, result))

        return viewing  # type: ignore[return-value]

    return decorate
