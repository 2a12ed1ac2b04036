"""Modules that hold other modules."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any, Self

from ..core.tensor import Tensor
from ._module import Module
from .parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Ordered(Module):
    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} modules")
        return list(self._modules)[index]

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._modules[self._name_at(index)]
        return self._slice(list(self._modules.items())[index])

    def _slice(self, items: list[tuple[str, Module]]) -> _Ordered:
        raise NotImplementedError

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def _renumber(self, modules: list[Module]) -> Self:
        self._modules.clear()
        return self.extend(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def pop(self, key: int | slice) -> Any:
        found = self[key]
        del self[key]
        return found

    def insert(self, index: int, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"only a Module can be inserted, not {type(module).__name__}")
        if not -len(self) <= index <= len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} modules")
        modules = list(self)
        modules.insert(index, module)
        return self._renumber(modules)

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self


class Sequential(_Ordered):
    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _slice(self, items: list[tuple[str, Module]]) -> _Ordered:
        return type(self)(OrderedDict(items))

    def __iadd__(self, other: Sequential) -> Self:
        if not isinstance(other, Sequential):
            raise ValueError(f"a Sequential is added to another, not to a {type(other).__name__}")
        return self.extend(other)

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self).__iadd__(other)

    def __imul__(self, count: int) -> Self:
        if operator.index(count) < 1:
            raise ValueError(f"a Sequential is repeated at least once, not {count} times")
        return self.extend(list(self) * (count - 1))

    def __mul__(self, count: int) -> Sequential:
        return Sequential(*self).__imul__(count)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Ordered):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _slice(self, items: list[tuple[str, Module]]) -> _Ordered:
        return type(self)([module for _, module in items])

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __add__(self, modules: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *modules])

    def _child_lines(self) -> list[str]:
        """A run of equal layers is shown once."""
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            label = f"({start}): " if count == 1 else f"({start}-{start + count - 1}): {count} x "
            lines.append(label + text)
            start += count
        return lines


class _Keyed(Module):
    """A dict's methods, for a class that has `keys` and the three for one item."""

    def keys(self) -> KeysView[str]:
        raise NotImplementedError

    def __getitem__(self, key: str) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return key in self.keys()

    def values(self) -> list[Any]:
        return [self[key] for key in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self]

    def update(self, entries: Any) -> None:
        for key, value in dict(entries).items():
            self[key] = value

    def pop(self, key: str) -> Any:
        found = self[key]
        del self[key]
        return found

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class ModuleDict(_Keyed):
    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        self.update(modules or {})

    def keys(self) -> KeysView[str]:
        return self._modules.keys()

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, value: Module) -> None:
        self.add_module(key, value)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]


def _as_parameter(value: object) -> Any:
    plain = isinstance(value, Tensor) and not isinstance(value, Parameter)
    return Parameter(value) if plain else value


def _entry(container: Module, name: str) -> Any:
    """Entries that are no parameters are rare, and only they need `getattr`."""
    if name in container._parameters:
        return container._parameters[name]
    return getattr(container, name)


def _described(entries: Iterable[tuple[object, object]]) -> list[str]:
    return [
        f"({key}): Parameter containing: [{value.dtype} of size {'x'.join(map(str, value.shape))}]"
        if isinstance(value, Tensor)
        else f"({key}): {value!r}"
        for key, value in entries
    ]


class ParameterDict(_Keyed):
    def __init__(
        self, parameters: Mapping[str, object] | Iterable[tuple[str, object]] | None = None
    ) -> None:
        super().__init__()
        self._keys: dict[str, None] = {}
        self.update(parameters or {})

    def update(self, entries: Any) -> None:
        """Add the entries. A plain dict's keys are sorted first.

        PyTorch sorts them, and optimizers' saved state goes by that order.
        """
        is_unordered = isinstance(entries, Mapping) and not isinstance(entries, OrderedDict)
        super().update(sorted(entries.items()) if is_unordered else entries)

    def keys(self) -> KeysView[str]:
        return self._keys.keys()

    def __getitem__(self, key: str) -> Any:
        return _entry(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, _as_parameter(value))
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        delattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def _child_lines(self) -> list[str]:
        return _described(self.items())


class ParameterList(Module):
    def __init__(self, values: Iterable[object] | None = None) -> None:
        super().__init__()
        self._size = 0
        self.extend(() if values is None else values)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self._size))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ParameterList(list(self)[index])
        return _entry(self, str(range(self._size)[index]))

    def __setitem__(self, index: int, value: object) -> None:
        setattr(self, str(range(self._size)[index]), _as_parameter(value))

    def append(self, value: Any) -> Self:
        self._size += 1
        self[-1] = value
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError(
                "a ParameterList is extended with a list of tensors, not with one tensor"
            )
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[object]) -> Self:
        return self.extend(values)

    def _child_lines(self) -> list[str]:
        return _described(enumerate(self))
