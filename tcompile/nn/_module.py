"""Module.

This is ordinary code to `compile`, which guards whatever it reads. The path of a call avoids
`getattr` and `__dict__`, since those would have it guard every attribute. Helpers with common names,
such as `_load`, have two underscores, so that a subclass's own cannot replace them.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from ..autograd import no_grad
from ..capture.compile import compile, disable
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ops.arguments import DeviceLike
from ..ops.complex import ComplexTensor
from ..ops.creation import empty, empty_like
from ._hooks import TABLES
from ._state import Stateful
from .parameter import Buffer, Parameter


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module(Stateful):
    """Subclass it, assign parameters and modules in `__init__`, and define `forward`."""

    training: bool
    _derived: Mapping[
        str, Any
    ] = {}  # attributes that are computed when read; see utils/parametrize.py
    _compiled_call: Callable[..., Any] | None = None
    call_super_init = False  # whether `__init__` goes on to the classes that follow Module

    def __init__(self, *args: object, **kwargs: object) -> None:
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__}.__init__() takes no arguments")
        vars(self).update(
            training=True,
            _parameters={},
            _buffers={},
            _modules={},
            _non_persistent_buffers_set=set(),
        )
        if self.call_super_init:
            super().__init__(*args, **kwargs)

    def _undefined_forward(self, *args: object, **kwargs: object) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    forward: Callable[..., Any] = _undefined_forward  # typed so that any signature may override it

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not self._intercepted:
            return self.forward(*args, **kwargs)
        return (self._compiled_call or self._call_with_hooks)(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compiles this module's calls in place. Takes the options of `tcompile.compile`."""
        self._hook_table("_forward_hooks")
        vars(self)["_compiled_call"] = compile(self._call_with_hooks, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_call"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _with_compiled_call(self, call: Callable[..., Any], again: Callable[..., Any]) -> Module:
        return CompiledModule(self, call, again)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name in ("_parameters", "_buffers", "_modules"):
            raise AttributeError(
                f"{type(self).__name__}.__init__ must first call super().__init__()"
            )
        for table in (self._modules, self._parameters, self._buffers):
            if name in table:
                return table[name]
        if name in self._derived:
            return self._derived[name].compute(self)
        if name in TABLES:
            return self._hook_table(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        own = vars(self)
        if name in self._derived:
            self._derived[name].assign(self, value)
        elif isinstance(value, Parameter) or name in own.get("_parameters", ()):
            _register(self, self._parameters, name, value, Parameter, replace=True)
        elif isinstance(value, Module) or name in own.get("_modules", ()):
            _register(self, self._modules, name, value, Module, replace=True)
        elif isinstance(value, Buffer) or (
            type(value) is ComplexTensor and "_is_buffer" in vars(value)
        ):
            self.register_buffer(name, value, vars(value)["persistent"])
        elif name in own.get("_buffers", ()):
            _register(self, self._buffers, name, value, Tensor)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        for table in (self._parameters, self._buffers, self._modules):
            if name in table:
                del table[name]
                return self._non_persistent_buffers_set.discard(name)
        object.__delattr__(self, name)

    def __dir__(self) -> list[str]:
        names = {*object.__dir__(self), *self._parameters, *self._buffers, *self._modules}
        return sorted(name for name in names if not name[0].isdigit())

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        _register(self, self._parameters, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. One that is not persistent stays out of `state_dict`."""
        _register(self, self._buffers, name, tensor, Tensor)
        transient = self._non_persistent_buffers_set
        (transient.discard if persistent else transient.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        _register(self, self._modules, name, module, Module)

    register_module = add_module

    # The tree

    def __find(self, target: str, kind: builtins.type) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        found = getattr(owner, name)
        if not (name in owner._buffers if kind is Buffer else isinstance(found, kind)):
            raise AttributeError(f"{target!r} is a {type(found).__name__}, not a {kind.__name__}")
        return found

    def get_submodule(self, target: str) -> Module:
        return self.__find(target, Module) if target else self

    def get_parameter(self, target: str) -> Parameter:
        return self.__find(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        return self.__find(target, Buffer)

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, it only replaces one that is there."""
        if not target or not isinstance(module, Module):
            raise ValueError("set_submodule needs a name and a Module")
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if strict or hasattr(owner, name):
            owner.get_submodule(name)
        setattr(owner, name, module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = set()
        for name, module in self._modules.items():
            if module is not None and module not in seen:
                seen.add(module)
                yield name, module

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, module in self._modules.items():
            if module is not None:
                yield from module.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def __named(
        self,
        table: Callable[[Module], Mapping[str, Any]],
        prefix: str,
        recurse: bool,
        remove_duplicate: bool,
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in (
            self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        ):
            for name, tensor in table(module).items():
                if tensor is not None and tensor not in seen:
                    if remove_duplicate:
                        seen.add(tensor)
                    yield _joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self.__named(lambda module: module._parameters, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self.__named(lambda module: module._buffers, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            clear_grad(parameter, set_to_none)

    # Dtypes and devices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts every tensor. Parameters stay the same objects, so optimizers and ties hold."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                if parameter is not None:
                    for tensor in (parameter, parameter.grad):
                        if tensor is not None and (converted := fn(tensor)) is not tensor:
                            tensor.data = converted
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, memory_format: Any = None, **kwargs: Any) -> Self:
        """Takes what `Tensor.to` takes. A dtype applies to floating-point and complex tensors."""
        if "copy" in kwargs or sum(isinstance(arg, bool) for arg in args) > 1:
            raise RuntimeError("a module is converted in place, so its to() takes no copy")
        probe = empty(0, dtype=dtypes.float32, device="cpu").to(*args, **kwargs)
        if not probe.is_floating_point():
            raise TypeError(f"a module takes only floating-point dtypes, not {probe.dtype}")

        def convert(tensor: Tensor) -> Tensor:
            layout = (
                {"memory_format": memory_format} if memory_format and tensor.ndim in (4, 5) else {}
            )
            moved = tensor.to(*args, **kwargs, **layout)
            follows_dtype = tensor.is_floating_point() or tensor.is_complex()
            return moved if follows_dtype else tensor.to(moved.device)

        return self._apply(convert)

    def to_empty(self, *, device: DeviceLike, recurse: bool = True) -> Self:
        """Moves to a device without the values, as a model built on "meta" must."""
        return self._apply(lambda tensor: empty_like(tensor, device=device), recurse)

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda tensor: tensor.type(dst_type))

    # These pass over a subclass's own `to`, which often takes its argument for a device.

    def cuda(self, device: DeviceLike = None) -> Self:
        return Module.to(self, f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def cpu(self) -> Self:
        return Module.to(self, "cpu")

    def __cast(self, dtype: dtypes.DType) -> Self:
        return self._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def half(self) -> Self:
        return self.__cast(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.__cast(dtypes.bfloat16)

    def double(self) -> Self:
        return self.__cast(dtypes.float64)

    def float(self) -> Self:
        return self.__cast(dtypes.float32)

    # Printing

    def extra_repr(self) -> str:
        return ""

    def _get_name(self) -> str:
        return self.__class__.__name__

    def _child_lines(self) -> list[str]:
        return [f"({name}): {module!r}" for name, module in self._modules.items()]

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *self._child_lines()]
        if len(lines) <= 1 and not self._modules:
            return f"{self._get_name()}({''.join(lines)})"
        return "\n".join([f"{self._get_name()}(", *lines]).replace("\n", "\n  ") + "\n)"


def _register(
    module: Module,
    table: dict[str, Any],
    name: str,
    value: object,
    kind: type,
    replace: bool = False,
) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"a {kind.__name__}'s name must be text, not {type(name).__name__}")
    if (
        name not in table
        and hasattr(type(module), name)
        and (not replace or kind is Parameter)
        and hasattr(module, name)
    ):
        raise KeyError(f"the attribute {name!r} already exists")
    if kind is Parameter and isinstance(value, Parameter) and not value.is_leaf:
        raise ValueError(
            f"{name!r} is computed from other tensors, so it cannot be a parameter; compute it in "
            "forward"
        )
    if not name or "." in name:
        raise KeyError(f"{name!r} is no name for a {kind.__name__}: it must be text without a dot")
    for other in (vars(module), module._parameters, module._buffers, module._modules):
        if other is not table and name in other:
            if not replace:
                raise KeyError(f"the attribute {name!r} already exists")
            del other[name]
            module._non_persistent_buffers_set.discard(name)
    table[name] = value


def clear_grad(parameter: Tensor, set_to_none: bool) -> None:
    grad = None if set_to_none else parameter.grad
    if grad is not None:
        grad = (grad.detach() if grad.requires_grad else grad).zero_()
    parameter.grad = grad


class CompiledModule(Module):
    """What `compile` gives for a module. Attributes are the original's, which is `_orig_mod`."""

    def __init__(self, module: Module, call: Callable[..., Any], again: Callable[..., Any]) -> None:
        super().__init__()
        self._modules["_orig_mod"] = module
        vars(self).update(forward=call, _compile_again=again)
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("_orig_mod" if name != "_modules" else name)
        return module if name == "_orig_mod" else getattr(module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy compiles its own module, with the same options."""
        hooks = {name: vars(self)[name] for name in (*TABLES, "_intercepted") if name in vars(self)}
        again = self._compile_again
        return wrapped_again, (self._orig_mod, again.func.__name__, again.keywords), hooks


def wrapped_again(module: Module, wrapper: str, options: dict[str, Any]) -> Module:
    """Makes a CompiledModule from its pickle. Users' files name this function."""
    if not isinstance(module, Module):
        raise TypeError(f"a compiled module wraps a Module, not a {type(module).__name__}")
    wrappers: dict[str, Callable[..., Module]] = {"compile": compile, "disable": disable}
    return wrappers[wrapper](module, **options)
