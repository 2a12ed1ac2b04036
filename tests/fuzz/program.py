"""A program for the fuzzer: lines of source that run on either library, and their inputs."""

import math
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

FLOATS = ("float64", "float32", "float16", "bfloat16")  # from the most precise on


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float64"
    layout: str = "contiguous"  # or "transposed", or "stepped"
    grad: str = ""  # or "leaf", or "computed", which may be changed in place

    def make(self, xp, name):
        """The leaf, and the argument. Values depend only on the name and the shape."""
        layout = self.layout if self.shape else "contiguous"
        shape = self.shape[::-1] if layout == "transposed" else self.shape
        if layout == "stepped":
            shape = (*shape[:-1], 2 * shape[-1] + 1)
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(math.prod(shape))
        if self.dtype not in FLOATS:
            values = values > 0 if self.dtype == "bool" else (values * 4).astype(np.int64)
        x = xp.tensor(values.reshape(shape)).to(getattr(xp, self.dtype))
        if layout != "contiguous":
            x = x[..., 1::2] if layout == "stepped" else x.permute(*reversed(range(len(shape))))
        leaf = x.detach().requires_grad_(bool(self.grad))
        return leaf, leaf.clone() if self.grad == "computed" else leaf


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Input]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    options: dict = field(default_factory=dict)  # for `compile`
    backward: str = "outside"  # the compiled function; or "inside", or "twice"
    miniature: bool = False  # whether the compiler takes its small tensors for large ones

    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {x}\n" for x in body)

    def __str__(self):
        """It can be pasted into `found.py`."""
        inputs = ", ".join(f"{name!r}: Input{tuple(x)}" for name, x in self.inputs.items())
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        rest = f"{self.results}, {self.options}, {self.backward!r}, {self.miniature}"
        return f"Program(\n    {{{inputs}}},\n    (\n{lines}    ),\n    {rest},\n)"

    def resized(self, resize):
        inputs = {n: x._replace(shape=tuple(map(resize, x.shape))) for n, x in self.inputs.items()}
        return replace(self, inputs=inputs)

    def function(self, xp):
        names = scope(xp)
        exec(compile(self.source(), "<random program>", "exec"), names)
        forward = names["program"]
        if self.backward != "inside":
            return forward

        def step(*arguments):
            wanted = [x for x in arguments if x.requires_grad and x.is_leaf]
            outputs = forward(*arguments)
            return [y.detach() for y in outputs], gradients(xp, outputs, wanted)

        return step

    def run(self, xp, function):
        """All that a caller can see: outputs, the arguments afterwards, and gradients."""
        leaves, arguments = zip(*[x.make(xp, name) for name, x in self.inputs.items()])
        outputs = function(*arguments)
        seen = {"outputs": outputs, "arguments": arguments}
        if self.backward != "inside":
            roots = [*outputs, *(x for x, leaf in zip(arguments, leaves) if x is not leaf)]
            wanted = [x for x in leaves if x.requires_grad]
            seen["requires_grad"] = [y.requires_grad for y in roots]
            seen["gradients"] = gradients(xp, roots, wanted, self.backward == "twice")
            if self.backward == "twice":
                again = gradients(xp, [g for g in seen["gradients"] if g is not None], wanted)
                # Libraries differ in which zero second derivatives are None.
                again = again or [None] * len(wanted)
                seen["second"] = [
                    xp.zeros_like(x) if g is None else g for g, x in zip(again, wanted)
                ]
        return seen


def scope(xp):
    checkpoint = import_module(f"{xp.__name__}.utils.checkpoint").checkpoint
    checkpoint = partial(checkpoint, use_reentrant=False)
    return {"xp": xp, "F": xp.nn.functional, "inf": math.inf, "checkpoint": checkpoint}


def gradients(xp, outputs, inputs, create_graph=False):
    roots = [y for y in outputs if y.requires_grad]
    if not roots or not inputs:
        return []
    seeds = [(xp.arange(y.numel()) * 10 % 26 - 13).to(y.dtype).view(y.shape) / 16 for y in roots]
    return xp.autograd.grad(roots, inputs, seeds, create_graph=create_graph, allow_unused=True)
