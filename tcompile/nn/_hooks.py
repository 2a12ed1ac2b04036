"""A module's hooks, and the slow path of a call that runs them."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from ..autograd import Function
from ..autograd._internal import RemovableHandle, is_grad_enabled
from ..core.tensor import Tensor

Hook = Callable[..., Any]
TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
    "_hook_options",  # by a handle's id
)


class Hooked:
    """The tables are made on first use, so that a plain module costs a call and a guard one flag."""

    _intercepted = False
    _forward_pre_hooks: dict[int, Hook]
    _forward_hooks: dict[int, Hook]
    _backward_pre_hooks: dict[int, Hook]
    _backward_hooks: dict[int, Hook]
    _hook_options: dict[int, tuple[bool, bool]]  # with_kwargs, always_call
    forward: Callable[..., Any]

    def _hook_table(self, name: str) -> OrderedDict[int, Any]:
        if name not in vars(self):
            vars(self).update({table: OrderedDict() for table in TABLES}, _intercepted=True)
        return vars(self)[name]

    def _hooks_in(self, name: str) -> list[Hook]:
        return list(vars(self).get(name, {}).values())

    def __add_hook(
        self, name: str, hook: Hook, prepend: bool = False, options: tuple[bool, bool] | None = None
    ) -> RemovableHandle:
        table = self._hook_table(name)
        handle = RemovableHandle(table, hook)
        table.move_to_end(handle.id, last=not prepend)
        if options is not None and any(options):
            removed = self._hook_options.keys() - {*self._forward_pre_hooks, *self._forward_hooks}
            for number in removed:
                del self._hook_options[number]
            self._hook_options[handle.id] = options
        return handle

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        return self.__add_hook("_forward_pre_hooks", hook, prepend, (with_kwargs, False))

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        return self.__add_hook("_forward_hooks", hook, prepend, (with_kwargs, always_call))

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return other gradients."""
        return self.__add_hook("_backward_pre_hooks", hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self.__add_hook("_backward_hooks", hook, prepend)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        raise NotImplementedError(
            "register_backward_hook, which PyTorch deprecates, is not supported; "
            "use register_full_backward_hook"
        )

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, prefix, keep_vars)`."""
        return self.__add_hook("_state_dict_pre_hooks", hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, state_dict, prefix, local_metadata)` may change the dict in place."""
        return self.__add_hook("_state_dict_hooks", hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, ...)`, with the arguments of `_load_from_state_dict`."""
        return self.__add_hook("_load_state_dict_pre_hooks", hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, incompatible_keys)` may change those lists in place."""
        return self.__add_hook("_load_state_dict_post_hooks", hook)

    def _call_with_hooks(self, *args: object, **kwargs: object) -> Any:
        options, usual, result = self._hook_options, (False, False), None
        waiting = list(self._forward_hooks.items())

        def run_next() -> Any:
            number, hook = waiting.pop(0)
            with_kwargs, _ = options.get(number, usual)
            given = hook(self, args, kwargs, result) if with_kwargs else hook(self, args, result)
            return result if given is None else given

        try:
            for number, hook in list(self._forward_pre_hooks.items()):
                if options.get(number, usual)[0]:
                    args, kwargs = replaced_arguments(hook(self, args, kwargs), args, kwargs)
                elif (given := hook(self, args)) is not None:
                    args = given if isinstance(given, tuple) else (given,)
            watch = None
            if (self._backward_hooks or self._backward_pre_hooks) and is_grad_enabled():
                watch = _BackwardWatch(self)
                args = watch.inputs(args)
            result = self.forward(*args, **kwargs)
            waiting[:] = self._forward_hooks.items()
            while waiting:
                result = run_next()
            return result if watch is None else watch.outputs(result)
        except Exception:
            waiting[:] = [entry for entry in waiting if options.get(entry[0], usual)[1]]
            while waiting:
                try:
                    result = run_next()
                except Exception as error:  # which must not hide the first
                    warnings.warn(f"a hook with always_call failed too: {error!r}", stacklevel=3)
            raise


def replaced_arguments(
    given: object, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """The arguments of a call, after a hook that may replace them has returned `given`."""
    if given is None:
        return args, kwargs
    if not isinstance(given, tuple) or len(given) != 2:
        raise RuntimeError(f"a pre-hook must return None or (args, kwargs), not {given!r:.200}")
    return given


class _Tap(Function):
    """The identity, whose gradients pass through a callback together."""

    @staticmethod
    def forward(ctx: Any, callback: Hook, *tensors: Tensor) -> Any:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *ctx.callback(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return tangents[1:]


def _trained(values: Sequence[object]) -> list[int]:
    return [n for n, x in enumerate(values) if isinstance(x, Tensor) and x._is_tracked]


def _tapped(values: Sequence[object], callback: Hook) -> tuple[Any, ...]:
    """`callback` takes and gives a gradient for each value, None for those that have none."""
    places, count = _trained(values), len(values)

    def relay(grads: Sequence[Tensor | None]) -> list[Any]:
        known = dict(zip(places, grads))
        changed = callback(tuple([known.get(n) for n in range(count)]))
        return [changed[n] for n in places]

    taps = dict(zip(places, _Tap.apply(relay, *[values[n] for n in places]))) if places else {}
    return tuple([taps.get(n, x) for n, x in enumerate(values)])


class _BackwardWatch:
    """Runs the backward hooks for one call of a module."""

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.before, self.after = (
            [*module._backward_pre_hooks.values()],
            [*module._backward_hooks.values()],
        )
        self.grad_output: tuple[Any, ...] | None = None

    def inputs(self, args: tuple[object, ...]) -> tuple[Any, ...]:
        self.count, self.reaches_inputs = len(args), bool(_trained(args))
        return _tapped(args, self._leaving) if self.after else args

    def outputs(self, result: object) -> Any:
        if not isinstance(result, Tensor | tuple):
            warnings.warn(
                f"{type(self.module).__name__}'s backward hooks will not run: it returns a "
                f"{type(result).__name__}, and they need a tensor or a tuple",
                stacklevel=4,
            )
        if not isinstance(result, tuple):
            return _tapped((result,), self._entering)[0]
        tapped = _tapped(result, self._entering)
        return tapped if type(result) is tuple else type(result)(*tapped)

    def _through(
        self, hooks: list[Hook], grads: tuple[Tensor | None, ...], *more: object
    ) -> tuple[Any, ...]:
        for hook in hooks:
            given = hook(self.module, grads, *more)
            if given is not None and len(given) != len(grads):
                raise RuntimeError(f"a backward hook gave {len(given)} gradients for {len(grads)}")
            grads = grads if given is None else tuple(given)
        return grads

    def _entering(self, grads: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
        grads = self._through(self.before, grads)
        self.grad_output = grads if self.after else None
        if not self.reaches_inputs:
            returned = self._leaving((None,) * self.count)
            if any(grad is not None for grad in returned):
                raise RuntimeError(
                    "a backward hook returned a gradient, but none of the module's inputs needs one"
                )
        return grads

    def _leaving(self, grads: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
        grad_output, self.grad_output = self.grad_output, None
        return grads if grad_output is None else self._through(self.after, grads, grad_output)
