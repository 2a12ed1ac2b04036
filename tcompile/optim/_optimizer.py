"""What all optimizers share: groups of parameters, state for each, hooks and state dicts."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ..autograd._internal import RemovableHandle
from ..capture.compile import is_compiling
from ..capture.foreach import can_run_together, for_each
from ..core.tensor import Tensor
from ..nn._internal import clear_grad, replaced_arguments

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
Hook = Callable[..., Any]
required: Any = type("required", (), {"__repr__": lambda self: "<required parameter>"})()


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked(self: Optimizer, *args: object, **kwargs: object) -> Any:
        self._opt_called = True
        if (
            self._optimizer_hooks is None or type(self).step is not hooked
        ):  # not again in `super().step()`
            return step(self, *args, **kwargs)
        given = (self, *args)
        for hook in self._hooks_for("before step"):
            given, kwargs = replaced_arguments(hook(self, given, kwargs), given, kwargs)
        result = step(*given, **kwargs)
        for hook in self._hooks_for("after step"):
            hook(self, given, kwargs)
        return result

    return hooked


def _for_parameter(value: Any, parameter: Tensor, name: object = None) -> Any:
    """A copy of saved state, in the parameter's dtype and on its device."""
    if name == "step" and isinstance(value, Tensor):
        return value.detach().to(parameter.device, copy=True)
    if isinstance(value, Tensor):
        dtype = parameter.dtype if parameter.is_floating_point() else None
        return value.detach().to(parameter.device, dtype, copy=True)
    if isinstance(value, dict):
        return {key: _for_parameter(item, parameter, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_for_parameter(item, parameter) for item in value)
    return copy.deepcopy(value)


def _zero_piece(options: None, row: list[Tensor], shared: list[Any]) -> None:
    row[0].zero_()


def _zero_together(params: list[Tensor]) -> list[Tensor]:
    """Gives the parameters that are still to do, such as those whose gradient has a history."""
    plain: list[Any] = []
    rest: list[Tensor] = []
    for x in params:
        if x._grad is not None:
            (rest if x._grad.requires_grad else plain).append(x)
    left = for_each(_zero_piece, None, [[x._grad for x in plain]], (), params[0]).left
    return rest + [plain[row] for row in left]


class Optimizer:
    """Subclass it and define `step`. Wrap that in `compile` to have it fused."""

    _opt_called = False  # for schedulers, which warn if they step first
    _optimizer_hooks: dict[str, OrderedDict[int, Hook]] | None = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = _with_hooks(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Params, defaults: Group) -> None:
        """`params` has tensors, (name, tensor) pairs, or dicts that each describe a group."""
        if isinstance(params, Tensor):
            raise TypeError(
                "an optimizer takes an iterable of tensors or of groups, not one tensor"
            )
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        listed: list[Any] = list(params)
        if not listed:
            raise ValueError("optimizer got an empty parameter list")
        groups = listed if isinstance(listed[0], dict) else [{"params": listed}]
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a group of parameters is a dict, not a {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError(
                "parameters must come in an order that is the same in each run, and not in a set"
            )
        listed = [given] if isinstance(given, Tensor) else list(given)
        names = [item[0] for item in listed if isinstance(item, tuple)]
        params = [item[1] if isinstance(item, tuple) else item for item in listed]
        self._check_new(params)
        named = {"param_names" in group for group in self.param_groups if group["params"]}
        if params:
            named.add(bool(names) or "param_names" in param_group)
        if 0 < len(names) < len(params) or len(named) > 1:
            raise ValueError("either all of an optimizer's parameters have names, or none has")
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(
                    f"a group of parameters gives no value for {name}, which has no default"
                )
        param_group.update({"param_names": names} if names else {}, params=params)
        self.param_groups.append(param_group)

    def _check_new(self, params: list[Any]) -> None:
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer trains tensors, not a {type(parameter).__name__}")
            if not (parameter.is_leaf or parameter.retains_grad):
                raise ValueError("an optimizer can't optimize a non-leaf tensor")
        if set(params) & set(self._all_parameters()):
            raise ValueError("a parameter appears in more than one parameter group")
        if len(set(params)) < len(params):
            warnings.warn(
                "a group lists a parameter twice, so each step updates it twice", stacklevel=4
            )

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        params = self._all_parameters()
        if set_to_none and not is_compiling():
            for parameter in params:
                parameter._grad = None  # the setter's checks would take most of the time
            return
        if can_run_together(params):
            params = _zero_together(params)
        for parameter in params:
            clear_grad(parameter, set_to_none)

    # State

    def state_dict(self) -> dict[str, Any]:
        """Parameters go by number. The tensors are the optimizer's own, and not copies."""
        for hook in self._hooks_for("before state_dict"):
            hook(self)
        numbers: dict[Any, int] = {}
        for number, parameter in enumerate(self._all_parameters()):
            numbers.setdefault(parameter, number)
        result = {
            "state": {numbers.get(key, key): state for key, state in self.state.items()},
            "param_groups": [
                group | {"params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }
        for hook in self._hooks_for("after state_dict"):
            result = hook(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing is loaded unless the groups match. Settings that the state lacks are kept."""
        state_dict = dict(state_dict)
        for hook in self._hooks_for("before load"):
            state_dict = hook(self, state_dict) or state_dict
        saved = copy.deepcopy(state_dict["param_groups"])
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved, self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the state has groups of {sizes[0]} parameters, and the optimizer of {sizes[1]}"
            )
        params = dict(zip([n for group in saved for n in group["params"]], self._all_parameters()))
        state: dict[Any, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            state[params.get(key, key)] = (
                _for_parameter(value, params[key]) if key in params else value
            )
        groups = [
            own | new | {"params": own["params"]} for own, new in zip(self.param_groups, saved)
        ]
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks_for("after load"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            if number > 0:
                lines.append("")
            lines.append(f"Parameter Group {number}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    # Hooks

    def _hooks_for(self, moment: str) -> list[Hook]:
        return list((self._optimizer_hooks or {}).get(moment, {}).values())

    def _add_optimizer_hook(
        self, moment: str, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        self._optimizer_hooks = self._optimizer_hooks or {}
        hooks = self._optimizer_hooks.setdefault(moment, OrderedDict())
        handle = RemovableHandle(hooks, hook)
        hooks.move_to_end(next(reversed(hooks)), last=not prepend)
        return handle

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` may return new `(args, kwargs)`."""
        return self._add_optimizer_hook("before step", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        return self._add_optimizer_hook("after step", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return self._add_optimizer_hook("before state_dict", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return self._add_optimizer_hook("after state_dict", hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        return self._add_optimizer_hook("before load", hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        return self._add_optimizer_hook("after load", hook, prepend)
