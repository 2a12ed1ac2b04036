"""Reads the inputs of a command, such as `bf16[8,1024]:grad`, as people type them."""

from __future__ import annotations

import ast
import keyword
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..ir import dtypes
from ..ir.layout import Shape, channels_last_order
from .errors import UsageError

UNSTATED_SIZE = 8  # of a name that is given no value
MOST_DIMENSIONS = 32
_DTYPES = {
    **{name: dtype for dtype in dtypes.ALL for name in (dtype.name, dtype.short)},
    **{f"fp{8 * d.itemsize}": d for d in (dtypes.float16, dtypes.float32, dtypes.float64)},
    **{"half": dtypes.float16, "float": dtypes.float32, "double": dtypes.float64},
    **{"short": dtypes.int16, "int": dtypes.int32, "long": dtypes.int64, "i1": dtypes.bool_},
}
_WORDS = {"true": True, "false": False, "none": None}
_TENSOR = re.compile(
    r"(?:(?:torch|tcompile)\.)?([a-z]\w*)\s*(?:\[([^][]*)\]|\(([^()]*)\))?\s*((?::[^:]*)*)",
    re.I | re.A,
)
_KEYWORD = re.compile(r"\s*([a-zA-Z_]\w*) *=(.+)", re.A | re.S)
_BETWEEN_SIZES = re.compile(r"\s*[,*\u00d7]\s*|\s+[xX]\s+|(?<=[\dA-Z])x(?=[\dA-Z])|(?<=\d)[xX]|\s+")
_SIZE = re.compile(r"(?:([a-zA-Z]\w*)=)?(\d(?:_?\d){0,18})|([a-zA-Z]\w*)", re.A)


class TensorSpec(NamedTuple):
    """A tensor input as the command line describes it, such as `bf16[batch=8,1024]:grad`."""

    dtype: dtypes.DType
    shape: tuple[int | str, ...]  # a name stands for a size that is free
    is_trained: bool = False
    below: int = 2  # where integers are drawn, their bound
    order: Shape = ()  # of the dimensions in memory, outermost first, unless that is their own

    def __str__(self) -> str:
        flags = ":grad" if self.is_trained else ""
        if self.order:
            flags += ":channels_last"
        return f"{self.dtype.short}[{','.join(map(str, self.shape))}]{flags}"

    def memory_order(self) -> Shape:
        return self.order or tuple(range(len(self.shape)))

    def sized(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)


class Inputs(NamedTuple):
    """All the inputs of a command, and the values of their named sizes."""

    specs: list[Any]  # a TensorSpec, or the Python value itself
    sizes: dict[str, int]  # of the names
    keywords: tuple[str, ...] = ()  # the last specs are given by these

    def arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword ones, from a value for each spec."""
        count = len(values) - len(self.keywords)
        return list(values[:count]), dict(zip(self.keywords, values[count:]))


def parse_inputs(words: Sequence[str]) -> Inputs:
    stated: dict[str, int] = {}
    specs, keywords = [], list[str]()
    for text in _rejoined(words):
        if named := _KEYWORD.fullmatch(text):
            if named[1] in keywords:
                raise UsageError(f"the input {named[1]} is given twice")
            keywords.append(named[1])
        elif keywords:
            raise UsageError(f"the input {text!r} has no keyword, and follows one that has")
        specs.append(_parse(named[2] if named else text, stated))
    tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
    names = [size for spec in tensors for size in spec.shape if isinstance(size, str)]
    sizes = {name: stated.get(name, UNSTATED_SIZE) for name in names}
    for spec in tensors:
        if math.prod(max(n, 1) for n in spec.sized(sizes)) * spec.dtype.itemsize >= 2**63:
            raise UsageError(f"an input of shape {list(spec.sized(sizes))} has 2**63 bytes or more")
    return Inputs(specs, sizes, tuple(keywords))


def _rejoined(words: Sequence[str]) -> Iterator[str]:
    """The words, with those joined again that a shell has split, as it does an unquoted `f32[8, 16]`."""
    text = ""
    for word in words:
        text = f"{text} {word}" if text else word
        is_quoted = text.startswith(("'", '"'))
        if is_quoted or sum(map(text.count, "[(")) <= sum(map(text.count, "])")):
            yield text
            text = ""
    if text:
        raise UsageError(f"the input {text!r} has a bracket that is never closed")


def _parse(text: str, stated: dict[str, int]) -> Any:
    """Read one input, as a `TensorSpec` or a Python value. Sizes such as `batch=8` go into `stated`."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    match = _TENSOR.fullmatch(text)
    if match is None:
        with (
            suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            if not text.startswith("["):  # which is more likely a shape without its dtype
                return ast.literal_eval(text)
        advice = ""
        if re.match(r"[\[({]+ *[a-zA-Z'\"]", text):
            advice = "; for a list, name a lambda: 'FILE.py:lambda x, y: f([x, y])'"
        raise UsageError(
            f"the input {text!r} is neither a tensor, as in f32[8,1024]:grad, nor a Python value"
            + advice
        )
    name, square, round_, flags = match.groups()
    if name.lower() not in _DTYPES:
        known = ", ".join(dtype.short for dtype in reversed(dtypes.ALL))
        raise UsageError(f"the input {text!r} has the unknown dtype {name!r}; use one of {known}")
    spec = TensorSpec(_DTYPES[name.lower()], _shape(square or round_ or "", text, stated))
    for flag in flags.lower().replace(" ", "").split(":")[1:]:
        spec = _flagged(spec, flag, text)
    return spec


def _shape(inside: str, text: str, stated: dict[str, int]) -> tuple[int | str, ...]:
    inside = (
        " ".join(inside.split()).replace(" =", "=").replace("= ", "=").removesuffix(",").strip()
    )
    shape: list[int | str] = []
    words = _BETWEEN_SIZES.split(inside) if inside else []
    for word in words:
        match = _SIZE.fullmatch(word)
        if match is None or keyword.iskeyword(name := match[1] or match[3] or ""):
            raise UsageError(
                f"the input {text!r} has the size {word!r}; expected a whole number, or a name "
                "as in batch=8"
            )
        if name and match[2] and stated.setdefault(name, int(match[2])) != int(match[2]):
            raise UsageError(f"the size {name} is given as both {stated[name]} and {match[2]}")
        if stated.get(name) == 0:
            raise UsageError(f"the named size {name} must be at least 1")
        shape.append(name or int(match[2]))
    if len(shape) > MOST_DIMENSIONS:
        raise UsageError(f"an input has {len(shape)} dimensions; the most is {MOST_DIMENSIONS}")
    return tuple(shape)


def _flagged(spec: TensorSpec, flag: str, text: str) -> TensorSpec:
    if flag in ("grad", "requires_grad"):
        if not spec.dtype.is_floating_point:
            raise UsageError(f"the input {text!r} cannot be trained: it is not floating-point")
        return spec._replace(is_trained=True)
    if flag.replace("-", "_") in ("channels_last", "channels_last_3d"):
        if len(spec.shape) not in (4, 5):
            raise UsageError(f"the input {text!r} needs 4 or 5 dimensions to be channels-last")
        return spec._replace(order=channels_last_order(len(spec.shape)))
    if bound := re.fullmatch(r"below=([1-9][0-9]{0,18})", flag):
        is_integer = spec.dtype.kind == dtypes.INTEGER
        if not is_integer or int(bound[1]) - 1 > dtypes.extreme(spec.dtype, highest=True):
            raise UsageError(f"in the input {text!r}, :below needs an integer dtype that holds it")
        return spec._replace(below=int(bound[1]))
    raise UsageError(
        f"the input {text!r} ends in {flag!r}; expected :grad, :channels_last or :below=N"
    )
