"""Module and Parameter.

This is ordinary code to `compile`, which guards whatever it reads. The path of a call avoids
`getattr` and `__dict__`, since those would have it guard every attribute.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from ..autograd import no_grad
from ..core.tensor import Tensor
from ..ir import dtypes
from ..ops.creation import empty


class Parameter(Tensor):
    """A tensor that a module trains."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return Tensor._make_subclass(cls, empty(0) if data is None else data, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """Subclass it, assign parameters and modules in `__init__`, and define `forward`."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]

    def __init__(self) -> None:
        vars(self).update(training=True, _parameters={}, _buffers={}, _modules={}, _transient=set())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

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
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter) or name in own.get("_parameters", ()):
            self._register(self._parameters, name, value, Parameter, replace=True)
        elif isinstance(value, Module) or name in own.get("_modules", ()):
            self._register(self._modules, name, value, Module, replace=True)
        elif name in own.get("_buffers", ()):
            self._register(self._buffers, name, value, Tensor)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        for table in (self._parameters, self._buffers, self._modules):
            if name in table:
                del table[name]
                return self._transient.discard(name)
        object.__delattr__(self, name)

    def _register(
        self, table: dict[str, Any], name: str, value: Any, kind: type, replace: bool = False
    ) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}"
            )
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(
                f"{name!r} is no name for a {kind.__name__}: it must be text without a dot"
            )
        for other in (vars(self), self._parameters, self._buffers, self._modules):
            if other is not table and name in other:
                if not replace:
                    raise KeyError(f"the attribute {name!r} already exists")
                del other[name]
        table[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(self._parameters, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. One that is not persistent stays out of `state_dict`."""
        self._register(self._buffers, name, tensor, Tensor)
        (self._transient.discard if persistent else self._transient.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(self._modules, name, module, Module)

    # The tree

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

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named(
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
        return self._named(lambda module: module._parameters, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named(lambda module: module._buffers, prefix, recurse, remove_duplicate)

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

    @no_grad()
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes what `Tensor.to` takes. A dtype applies to the floating-point tensors only."""
        for tensor in [*self.parameters(), *self.buffers()]:
            moved = tensor.to(*args, **kwargs)
            tensor.data = moved if tensor.is_floating_point() else tensor.to(moved.device)
            if tensor.grad is not None:
                tensor.grad.data = tensor.grad.to(tensor)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> OrderedDict[str, Tensor]:
        state: OrderedDict[str, Tensor] = OrderedDict()
        for path, module in self.named_modules(remove_duplicate=False):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in module._transient:
                    state[prefix + _joined(path, name)] = tensor if keep_vars else tensor.detach()
        return state

    @no_grad()
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Nothing is loaded unless everything can be."""
        own = self.state_dict(keep_vars=True)
        keys = IncompatibleKeys(
            [k for k in own if k not in state_dict], [k for k in state_dict if k not in own]
        )
        problems = [
            f"{what.replace('_', ' ')}: {', '.join(names)}"
            for what, names in keys._asdict().items()
            if names and strict
        ]
        shared = {key: state_dict[key] for key in own if key in state_dict}
        for key, given in shared.items():
            if not isinstance(given, Tensor):
                problems.append(f"{key} is a {type(given).__name__}, not a tensor")
            elif given.shape != own[key].shape:
                problems.append(
                    f"{key} has shape {list(given.shape)}, and the model's {list(own[key].shape)}"
                )
        if problems:
            raise RuntimeError(
                "\n  ".join([f"cannot load this state into {type(self).__name__}:", *problems])
            )
        for key, given in shared.items():
            own[key].copy_(given)
        return keys

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        children = [
            f"\n({name}): {module!r}".replace("\n", "\n  ")
            for name, module in self._modules.items()
        ]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(children)}{chr(10) if children else ''})"


def clear_grad(parameter: Tensor, set_to_none: bool) -> None:
    if set_to_none or parameter.grad is None:
        parameter.grad = None
    else:
        parameter.grad = (
            parameter.grad.detach().zero_()
            if parameter.grad.requires_grad
            else parameter.grad.zero_()
        )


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

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy compiles its own module, with the same options."""
        return self._compile_again, (self._orig_mod,)
