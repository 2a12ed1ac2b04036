"""The table of operator cases. Each `rows_*.py` beside this file adds to it.

    row("torch.roll(a, 2, 0)", real(N, 3))
    row("b = a.clone(); b[i] = 0; b", a=real(4), i=ints(4, 2))
    error("a.roll(1, 5)", real(3))

The code runs once with `torch`, `nn` and `F` as PyTorch's and once as ours, and its last expression
is the result. Inputs without a name are a, b, c and so on. The size N differs between calls.
"""

import ast
import importlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

N = "N"
ROWS, ERRORS = [], []


@dataclass(frozen=True)
class Input:
    shape: tuple
    draw: object  # (NumPy generator, shape) -> array
    dtype: str | None = None  # for a floating one, None lets the test choose
    trained: bool = True

    @property
    def fixed(self):
        """The same input, with no gradient."""
        return replace(self, trained=False)

    def make(self, library, seed, dtype, n):
        shape = tuple(n if size == N else size for size in self.shape)
        array = np.asarray(self.draw(np.random.default_rng(seed), shape))
        if array.dtype.kind != "f":
            return library.tensor(array, dtype=getattr(library, self.dtype or array.dtype.name))
        made = library.tensor(array, dtype=getattr(library, self.dtype or dtype))
        return made.requires_grad_(self.trained)


def real(*shape, dtype=None):
    return Input(shape, lambda rng, size: rng.standard_normal(size), dtype)


def between(low, high, *shape):
    return Input(shape, lambda rng, size: rng.uniform(low, high, size))


def positive(*shape):
    return between(0.3, 3, *shape)


def ints(high, *shape, low=0, dtype=None):
    return Input(shape, lambda rng, size: rng.integers(low, high, size), dtype)


def mask(*shape):
    return Input(shape, lambda rng, size: rng.random(size) < 0.5)


def given(values, dtype=None):
    return Input((), lambda rng, size: np.array(values), dtype)


@dataclass
class Row:
    code: str
    inputs: dict
    order: int = 2  # of the highest derivative that PyTorch has
    breaks: bool = False  # whether it needs a tensor's values
    half: bool = True  # whether bfloat16 results can be compared
    tolerance: float | None = None  # where the usual one of a dtype is too tight

    def __str__(self):
        return self.code

    def function(self, library):
        *statements, result = map(ast.unparse, ast.parse(self.code).body)
        body = "".join(f"    {line}\n" for line in (*statements, f"return {result}"))
        scope = {"torch": library, "nn": library.nn, "F": library.nn.functional}
        scope |= {"np": np, "inf": math.inf, "nan": math.nan}
        exec(f"def case({', '.join(self.inputs)}):\n{body}", scope)
        return scope["case"]

    def arguments(self, library, dtype, n=5):
        return [x.make(library, seed, dtype, n) for seed, x in enumerate(self.inputs.values())]


def _row(code, inputs, keywords):
    named = {name: x for name, x in keywords.items() if isinstance(x, Input)}
    options = {name: x for name, x in keywords.items() if name not in named}
    return Row(code, dict(zip("abcdefgh", inputs)) | named, **options)


def row(code, *inputs, **keywords):
    ROWS.append(_row(code, inputs, keywords))


def error(code, *inputs, **keywords):
    """Code that PyTorch refuses. We must refuse it with the same built-in class."""
    ERRORS.append(_row(code, inputs, keywords))


def gather():
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        importlib.import_module(path.stem)
    return ROWS, ERRORS
