"""The base of the built-in optimizers: a rule for one parameter, run as compiled kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, TypeGuard

from ..aot.recording import Opaque
from ..autograd import enable_grad, no_grad
from ..capture.compile import is_compiling
from ..capture.foreach import can_run_together, filled, for_each
from ..core.dispatch import op
from ..core.tensor import Tensor
from ..ir.dtypes import float32, float64
from ..ir.layout import Device, make_meta
from ..ops.arguments import constant
from ..ops.convert import tensor
from ..ops.creation import full, full_like
from ..ops.pointwise import where
from ..ops.shape import stack
from ._kernels import Row, run_compiled
from ._optimizer import Group, Optimizer, Params

State = dict[str, Tensor]
_SWITCHES = ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov")
_ZERO_IS_OFF = ("momentum", "weight_decay")
_SCALAR_STATE = ("step", "mu_product")  # the rest of the state has its parameter's shape and dtype


class Recipe(Opaque, tuple[Any, ...]):
    """All that decides an update's graph, but for shapes and dtypes.

    That is the rule, the names of the state and of the numbers, and the other settings.
    """


@op  # one entry on a tape, since a step whose rate changes is recorded again on each call
def _update(
    recipe: Recipe, row: Row, numbers: Tensor | list[Tensor], skip: Tensor | None = None
) -> None:
    """The row is a gradient, its parameter and the state. Half types are rounded once, at the end."""
    rule, state_names, number_names, switches = recipe
    given = {name: numbers[place] for place, name in enumerate(number_names)}
    settings = SimpleNamespace(**dict(switches), **given)
    grad, parameter, *held = [x.to(x.dtype.wide) for x in row]
    state = dict(zip(state_names, held))
    if "step" in state:
        state["step"] = state["step"].double() + 1
    grad = -grad if settings.maximize else grad
    if settings.weight_decay is not None and settings.decoupled_weight_decay:
        parameter = parameter * (1 - settings.lr * settings.weight_decay)
    elif settings.weight_decay is not None:
        grad = grad + settings.weight_decay * parameter
    parameter = rule(parameter, grad, state, settings)
    for old, new in zip(row[1:], [parameter, *state.values()]):
        old.copy_(new if skip is None else where(skip, old, new))


def _update_piece(recipe: Recipe, row: Row, shared: list[Any]) -> None:
    """`_update`, for `for_each`. What is shared is the numbers, and then perhaps `skip`."""
    count, device = len(recipe[2]), row[1].device
    numbers = [
        x.double() if isinstance(x, Tensor) else constant(x, float64, device)
        for x in shared[:count]
    ]
    _update(recipe, row, numbers, *shared[count:])


def _check_range(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be a number, or a tensor of one element")
    high = 1 if name in ("beta1", "beta2") else float("inf")
    if not (0 <= value < high or name == "dampening") or (name == "rho" and value > 1):
        raise ValueError(f"Invalid {name}: {value} is out of range")


def _check_not_differentiable(group: Group) -> None:
    if group.get("differentiable"):
        raise NotImplementedError("differentiable=True is not supported: autograd sees no step")


def _numbers(group: Group, names: Sequence[str]) -> dict[str, Any]:
    numbers = {name: group[name] for name in ("lr", "weight_decay", *names)}
    if "betas" in numbers:
        numbers["beta1"], numbers["beta2"] = numbers.pop("betas")
    return numbers


def _packed(values: list[float | Tensor], device: Device) -> Tensor:
    """The numbers go in as data, so that a schedule changes no graph and fails no guard."""
    if any(isinstance(value, Tensor) for value in values):
        parts = [x.detach() if isinstance(x, Tensor) else tensor(x, float64) for x in values]
        return stack([x.reshape(()).to(device, float64) for x in parts])
    return tensor(values, float64, device=device)


class FusedOptimizer(Optimizer):
    """`foreach`, `fused` and `capturable` choose among PyTorch's implementations of one result.

    Here there is one, which is fused and reads no tensor's value, so they are only kept in the groups.
    """

    _NUMBERS: ClassVar[tuple[str, ...]] = ()  # the rule's settings, beside `lr` and `weight_decay`
    # `step_unless` sets this for one step, which changes nothing if it is true.
    _skip_update: Tensor | None = None

    def __init__(self, params: Params, **defaults: object) -> None:
        for name, value in _numbers(defaults, self._NUMBERS).items():
            _check_range(name, value)
        if defaults.get("fused") and defaults["foreach"]:
            raise RuntimeError("fused and foreach cannot both be True")
        _check_not_differentiable(defaults)
        super().__init__(params, defaults)

    @staticmethod
    def _rule(parameter: Tensor, grad: Tensor, state: State, settings: SimpleNamespace) -> Tensor:
        """The parameter's next value. It puts the state's in the dict, and writes to no tensor."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _first_number(self, name: str, group: Group) -> float:
        """What every element of this part of the state begins as."""
        return 0

    def _can_skip(self) -> bool:
        """Whether a step under `_skip_update` is the same as none, though it makes the state."""
        return self._optimizer_hooks is None and type(self).step is FusedOptimizer.step

    def _has_all_state(self) -> bool:
        """Whether the next step would make none."""
        for group in self.param_groups:
            names = set(self._state_names(group))
            if names:
                for x in group["params"]:
                    if x._grad is not None and not self.state.get(x, {}).keys() >= names:
                        return False
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, own in self.state.items():  # older checkpoints have ints, and Nones
            for name, value in list(own.items()):
                if value is None:
                    del own[name]
                elif name in _SCALAR_STATE and not isinstance(value, Tensor):
                    own[name] = tensor(value, float32, device=parameter.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                _check_not_differentiable(group)
            for group in self.param_groups:
                self._update_group(group, [x for x in group["params"] if x.grad is not None])
        return loss

    def _update_group(self, group: Group, params: list[Tensor]) -> None:
        numbers = _numbers(group, self._NUMBERS)
        zero = [name for name, x in numbers.items() if not isinstance(x, Tensor) and x == 0]
        off = [name for name in zero if name in _ZERO_IS_OFF]
        numbers = {name: value for name, value in numbers.items() if name not in off}
        switches = [(name, bool(group.get(name))) for name in _SWITCHES] + [(n, None) for n in off]
        names = self._state_names(group)
        recipe = Recipe((self._rule, names, tuple(numbers), tuple(switches)))
        skip = [] if self._skip_update is None else [self._skip_update]
        if can_run_together(params):
            grads: list[Any] = [x._grad for x in params]
            columns = [grads, params, *self._columns_of(params, names, group)]
            shared = [*numbers.values(), *skip]
            done = for_each(_update_piece, recipe, columns, shared, group["params"][0])
            params = [params[row] for row in done.left]
        by_device: dict[Device, list[Any]] = {}
        for parameter in params:
            row = parameter.grad, parameter, *self._state_of(parameter, names, group)
            by_device.setdefault(parameter.device, []).append(row)
        for device, rows in by_device.items():
            packed = _packed(list(numbers.values()), device)
            if is_compiling():
                for row in rows:
                    _update(recipe, row, packed, *skip)
            else:
                run_compiled(_update, recipe, rows, packed, *[x.to(device) for x in skip])

    def _state_of(self, parameter: Tensor, names: tuple[str, ...], group: Group) -> list[Tensor]:
        state = self.state[parameter] if names else {}
        for name in names:
            if name not in state and name in _SCALAR_STATE:
                number = self._first_number(name, group)
                state[name] = full((), number, dtype=float32, device=parameter.device)
            elif name not in state:
                state[name] = full_like(parameter, self._first_number(name, group))
        return [state[name] for name in names]

    def _columns_of(
        self, params: list[Tensor], names: tuple[str, ...], group: Group
    ) -> list[list[Tensor]]:
        """For each name, every parameter's state."""
        states = list(map(self.state.__getitem__, params)) if names else []
        try:
            return [[state[name] for state in states] for name in names]
        except KeyError:
            self._start_state(params, names, group)
        return [[state[name] for state in states] for name in names]

    def _start_state(self, params: list[Tensor], names: tuple[str, ...], group: Group) -> None:
        """Makes what is missing. On a GPU, that is a launch for each name."""
        together = [x for x in params if x._meta.device.type == "cuda" and x._meta.is_dense()]
        for name in names:
            lacking = [x for x in together if name not in self.state[x]]
            if can_run_together(lacking):
                is_scalar = name in _SCALAR_STATE
                metas = [
                    make_meta((), (), float32, x.device) if is_scalar else x._meta for x in lacking
                ]
                for x, first in zip(lacking, filled(metas, self._first_number(name, group))):
                    self.state[x][name] = first
        for parameter in params:
            self._state_of(parameter, names, group)


def can_step_unless(optimizer: Optimizer, skip: Tensor) -> TypeGuard[FusedOptimizer]:
    """Whether `step_unless` may stand for `if not skip: optimizer.step()`, and would be quicker."""
    if not (isinstance(optimizer, FusedOptimizer) and optimizer._can_skip()):
        return False
    if is_compiling():
        return True
    # In eager, a skipped step makes no state, and does not call a `step` that was put on the object.
    return skip.is_cuda and "step" not in vars(optimizer) and optimizer._has_all_state()


def step_unless(optimizer: FusedOptimizer, skip: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A step that changes nothing if `skip` is true. Only its kernels read `skip`."""
    optimizer._skip_update = skip
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        del optimizer._skip_update
