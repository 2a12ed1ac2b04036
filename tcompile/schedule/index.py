"""Index arithmetic: where in a tensor one point of a kernel's loops is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..ir.layout import Shape, contiguous_strides
from ..ir.sym import at_most, divide, same, source

if TYPE_CHECKING:
    from .kernel import Expr


class Axis:
    """A loop variable, in [0, extent). `axes` has one bit set, which names it."""

    __slots__ = ("extent", "axes", "name", "may_split")

    def __init__(self, extent: int, axes: int, name: str) -> None:
        self.extent = extent
        self.axes = axes
        self.name = name
        self.may_split = True


class Chunk(Axis):
    """Numbers the chunks of a kernel's rows; its extent is the rows in one. With a `period`, a new
    chunk also begins at each multiple of that many rows."""

    __slots__ = ("period",)

    def __init__(self, rows: int, period: int | None = None) -> None:
        super().__init__(rows, 0, "chunk")
        self.period = period


class Digit:
    """`index // divisor % extent`: the last resort, where no split of an axis will do."""

    __slots__ = ("index", "divisor", "extent", "axes")

    def __init__(self, index: Index, divisor: int, extent: int) -> None:
        self.index = index
        self.divisor = divisor
        self.extent = extent
        self.axes = index.axes

    def _key(self) -> tuple[Index, str, str]:
        return self.index, source(self.divisor), source(self.extent)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Digit) and self._key() == other._key()


class Lookup:
    """An index that was read from a tensor, and is known to be in [0, extent)."""

    __slots__ = ("value", "extent", "axes")

    def __init__(self, value: Expr, extent: int) -> None:
        self.value = value
        self.extent = extent
        self.axes: int = value.axes


Atom = Axis | Digit | Lookup


class SplitAxis(Exception):
    """Asks for the loops to be made again, with this axis as two."""

    def __init__(self, axis: Axis, inner: int) -> None:
        self.axis = axis
        self.inner = inner


class Index:
    """A sum of atoms, each times a stride, and an offset."""

    __slots__ = ("terms", "offset", "axes", "_key", "_hash")

    def __init__(self, terms: dict[Any, int], offset: int = 0) -> None:
        self.terms = terms
        self.offset = offset
        self.axes = 0
        for atom in terms:
            self.axes |= atom.axes
        plain = [(atom, s if type(s) is int else source(s)) for atom, s in terms.items()]
        self._key = frozenset(plain), offset if type(offset) is int else source(offset)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def atoms(self) -> Iterator[Atom]:
        for atom in self.terms:
            yield atom
            if isinstance(atom, Digit):
                yield from atom.index.atoms()

    def stride(self, axis: Axis) -> int | None:
        """How far one step along the axis moves, or None if that is not a constant."""
        if any(atom is not axis and atom.axes & axis.axes for atom in self.terms):
            return None
        return self.terms.get(axis, 0)

    def text(self, atom_text: Callable[[Any], str | None], size_text: Callable[[int], str]) -> str:
        """The expression in C or Python. An atom with no text is zero."""
        named = ((atom_text(atom), stride) for atom, stride in self.terms.items())
        parts = [n if same(s, 1) else f"{n} * {size_text(s)}" for n, s in named if n is not None]
        if not parts or not same(self.offset, 0):
            parts.append(size_text(self.offset))
        return " + ".join(parts)


ZERO = Index({})


def combine(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, stride in zip(indices, strides):
        offset = offset + index.offset * stride
        for atom, scale in index.terms.items():
            terms[atom] = terms.get(atom, 0) + scale * stride
    return Index({atom: scale for atom, scale in terms.items() if not same(scale, 0)}, offset)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    return combine(indices, contiguous_strides(shape))


def position(axes: Sequence[Axis]) -> Index:
    """The number of a point of these loops, counting in the order in which they run."""
    return Index(dict(zip(axes, contiguous_strides([axis.extent for axis in axes]))))


def coordinates(
    axes: Sequence[Axis], number: str, divided_by: str, size_text: Callable[[int], str]
) -> Iterator[tuple[str, str]]:
    """The inverse of `position`, in C or Python: each axis's name, and the text of its value."""
    for place, (axis, stride) in enumerate(position(axes).terms.items()):
        text = number if same(stride, 1) else f"{number} {divided_by} {size_text(stride)}"
        yield axis.name, f"{text} % {size_text(axis.extent)}" if place else text


def unflatten(flat: Index, shape: Shape) -> tuple[Index, ...]:
    """The coordinates of the element at a row-major position. May raise `SplitAxis`."""
    result = [ZERO] * len(shape)
    wide = [dim for dim, size in enumerate(shape) if not same(size, 1)]
    strides = contiguous_strides(shape)
    for dim in reversed(wide[1:]):
        count = shape[0] * strides[0] // (strides[dim] * shape[dim])
        flat, result[dim] = _divide(flat, shape[dim], count)
    if wide:
        result[wide[0]] = flat
    return tuple(result)


def _divide(index: Index, size: int, count: int) -> tuple[Index, Index]:
    """Quotient and remainder by `size` of an index in [0, count * size)."""
    whole, rest = {}, {}
    low = high = 0
    for atom, stride in index.terms.items():
        steps = divide(stride, size)
        if steps is not None:
            whole[atom] = steps
            continue
        rest[atom] = stride
        if stride >= 0:  # a guard, where the sign cannot be proved
            high = high + stride * (atom.extent - 1)
        else:
            low = low + stride * (atom.extent - 1)
    start = index.offset + low
    static = isinstance(start, int) and isinstance(size, int)
    carried = start // size if static else divide(start, size) or 0
    offset = index.offset - carried * size
    if at_most(0, offset + low) and at_most(offset + high + 1, size):
        return Index(whole, carried), Index(rest, offset)
    for atom, stride in rest.items():
        may_split = isinstance(atom, Axis) and atom.may_split and at_most(1, stride)
        inner = divide(size, stride) if may_split else None
        outer = None if inner is None else divide(atom.extent, inner)
        if inner is not None and outer is not None and not same(outer, 1):
            raise SplitAxis(atom, inner)
    return Index({Digit(index, size, count): 1}), Index({Digit(index, 1, size): 1})
