"""A module's state dict, out and in."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..ops.exchange import adopted
from ._hooks import Hooked
from .parameter import Parameter

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def _misfit(key: str, given: object, own: Tensor, assign: bool) -> str | None:
    """Why a state dict's entry cannot be loaded into the module's own tensor, if it cannot."""
    if not isinstance(given, Tensor):
        return f"{key} is a {type(given).__name__}, not a tensor"
    is_number_in_vector = given.shape == (1,) and own.ndim == 0  # which PyTorch takes too
    if given.shape != own.shape and not is_number_in_vector:
        return (
            f"size mismatch for {key}: the state has {list(given.shape)}, "
            f"and the model {list(own.shape)}"
        )
    if given.is_meta and not own.is_meta and not assign:
        return f"{key} is on the meta device, so it has no values to load"
    return None


class Stateful(Hooked):
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _version = 1  # of the state's layout, which `_load_from_state_dict` finds in `local_metadata`
    _optional_state: tuple[str, ...] = ()  # what checkpoints of an earlier version lack

    def get_extra_state(self) -> Any:
        raise RuntimeError("define get_extra_state to put more than tensors in the state dict")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError("define set_extra_state to take what get_extra_state gave")

    def __overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Stateful, method)

    def _own_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and name not in self._non_persistent_buffers_set:
                yield name, tensor

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._own_state():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if self.__overrides("get_extra_state"):
            destination[prefix + _EXTRA] = self.get_extra_state()

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> OrderedDict[str, Any]:
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        local_metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = local_metadata
        for hook in self._hooks_in("_state_dict_pre_hooks"):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in self._hooks_in("_state_dict_hooks"):
            if hook(self, destination, prefix, local_metadata) is not None:
                raise RuntimeError("a state dict's hook must change it in place, and return None")
        return destination

    @no_grad()
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads this module's own tensors. Subclasses may extend it, as in PyTorch."""
        found = missing_keys, unexpected_keys, error_msgs
        for hook in self._hooks_in("_load_state_dict_pre_hooks"):
            hook(self, state_dict, prefix, local_metadata, strict, *found)
        own: dict[str, Any] = dict(self._own_state())
        if self.__overrides("set_extra_state"):
            own[_EXTRA] = None
        assign = local_metadata.get("assign_to_params_buffers", False)
        is_older = (local_metadata.get("version") or 0) < self._version
        for name, tensor in own.items():
            key = prefix + name
            if key not in state_dict:
                if not (is_older and name in self._optional_state):
                    missing_keys.append(key)
            elif name == _EXTRA:
                self.set_extra_state(state_dict[key])
            elif problem := _misfit(key, given := adopted(state_dict[key]), tensor, assign):
                error_msgs.append(problem)
            elif not local_metadata.get("check_only"):
                self.__take(name, tensor, given, assign)
        for key in state_dict:
            if key.startswith(prefix) and (name := key[len(prefix) :]) not in own:
                child, dot, _ = name.partition(".")
                if not dot or self._modules.get(child) is None:
                    unexpected_keys.append(key)

    def __take(self, name: str, tensor: Tensor, given: Any, assign: bool) -> None:
        if given.shape != tensor.shape:
            given = given[0]
        if assign and name in self._parameters:
            given = given if isinstance(given, Parameter) else Parameter(given, False)
            setattr(self, name, given.requires_grad_(tensor.requires_grad))
        elif assign:
            self._buffers[name] = given
        elif tensor.is_meta and not given.is_meta:
            warnings.warn(
                f"{name} is on the meta device, so nothing was loaded into it; pass assign=True",
                stacklevel=2,
            )
        else:
            tensor.copy_(given)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Nothing is loaded unless everything can be, where no module has its own way to load."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a state dict must be a mapping, not {type(state_dict).__name__}")
        if self.__loads_plainly():
            self.__load(state_dict, strict, assign_to_params_buffers=assign, check_only=True)
        return self.__load(state_dict, strict, assign_to_params_buffers=assign)

    def __loads_plainly(self) -> bool:
        return not (
            self.__overrides("_load_from_state_dict")
            or self.__overrides("set_extra_state")
            or self._hooks_in("_load_state_dict_pre_hooks")
            or self._hooks_in("_load_state_dict_post_hooks")
        ) and all(child is None or child.__loads_plainly() for child in self._modules.values())

    def __load(
        self, state_dict: Mapping[str, object], strict: bool, **how: bool
    ) -> IncompatibleKeys:
        keys, metadata = IncompatibleKeys([], []), getattr(state_dict, "_metadata", {})
        problems: list[str] = []

        def visit(module: Stateful, state: dict[str, Any], prefix: str) -> None:
            local = {**metadata.get(prefix[:-1], {}), **how}
            module._load_from_state_dict(state, prefix, local, True, *keys, problems)
            for name, child in module._modules.items():
                if child is not None:
                    inner = f"{prefix}{name}."
                    visit(child, {k: v for k, v in state.items() if k.startswith(inner)}, inner)
            for hook in module._hooks_in("_load_state_dict_post_hooks"):
                if hook(module, keys) is not None:
                    raise AssertionError(
                        "a hook that follows loading must change the keys in place, and return None"
                    )

        visit(self, dict(state_dict), "")
        for kind, names in zip(("Missing", "Unexpected"), keys):
            if strict and names:
                problems.append(f"{kind} key(s) in state_dict: {', '.join(names)}")
        if problems:
            raise RuntimeError(
                "\n  ".join([f"cannot load this state into {type(self).__name__}:", *problems])
            )
        return keys
