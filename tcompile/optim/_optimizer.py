"""What all optimizers share: groups of parameters, and state for each parameter."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from ..autograd import enable_grad, no_grad
from ..capture.compile import compile, is_compiling
from ..core.tensor import Tensor
from ..nn._module import clear_grad

Group = dict[str, Any]
_COMPILED: WeakKeyDictionary[Optimizer, Callable[..., Any]] = WeakKeyDictionary()


def check_range(low: float = 0.0, high: float = float("inf"), **values: float) -> None:
    for name, value in values.items():
        if not low <= value < high:
            raise ValueError(f"{name} must be in [{low}, {high}), not {value}")


class Optimizer:
    _opt_called = False

    def __init__(self, params: Iterable[Tensor] | Iterable[Group], defaults: Group) -> None:
        if isinstance(params, Tensor):
            raise TypeError(
                "an optimizer takes an iterable of tensors or of groups, not one tensor"
            )
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        listed: list[Any] = list(params)
        if not listed:
            raise ValueError("the optimizer was given no parameters")
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError(
                "parameters must come in an order that is the same in each run, and not in a set"
            )
        params = [given] if isinstance(given, Tensor) else list(given)
        known = {parameter for group in self.param_groups for parameter in group["params"]}
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer trains tensors, not a {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("an optimizer can only train leaf tensors")
            if parameter in known:
                raise ValueError("a parameter is in more than one group")
        param_group.update(
            {name: value for name, value in self.defaults.items() if name not in param_group},
            params=params,
        )
        self.param_groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        params = [parameter for group in self.param_groups for parameter in group["params"]]
        numbers = {parameter: number for number, parameter in enumerate(params)}
        return {
            "state": {numbers.get(key, key): dict(state) for key, state in self.state.items()},
            "param_groups": [
                group | {"params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = copy.deepcopy(state_dict)
        pairs = list(zip(self.param_groups, saved["param_groups"], strict=True))
        params = {
            number: parameter
            for own, group in pairs
            for number, parameter in zip(group["params"], own["params"], strict=True)
        }
        self.state = defaultdict(dict, {params[n]: state for n, state in saved["state"].items()})
        self.param_groups = [own | group | {"params": own["params"]} for own, group in pairs]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                clear_grad(parameter, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                params = [parameter for parameter in group["params"] if parameter.grad is not None]
                if params:
                    self._update(group, params)
        return loss

    def _fused(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """The update, compiled for this optimizer alone, so that its graphs go when it does."""
        if is_compiling():
            return update
        if self not in _COMPILED:
            _COMPILED[self] = compile(update)
        return _COMPILED[self]

    def _update(self, group: Group, params: list[Tensor]) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define step")
