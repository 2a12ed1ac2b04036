"""A program for the fuzzer: lines of source that run on either library, and their inputs."""

import math
import random
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from tcompile.autograd import split_backward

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


WRITES = ("write", "write_data")  # the second raises no version
ACTIONS = ("hook", "retain", "edge", "drop", *WRITES)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Input]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    options: dict = field(default_factory=dict)  # for `compile`
    # `grad` "outside" the compiled function, "inside" it, "twice", or "split"; or "accumulate" into `.grad`
    backward: str = "outside"
    miniature: bool = False  # whether the compiler takes its small tensors for large ones
    # What the caller does between forward and backward: each an action, and a result or an input.
    between: tuple[tuple[str, str], ...] = ()

    def mentions(self, *words):
        return any(word in line for line in self.lines for word in words)

    def writes_in_a_checkpoint(self):
        """`compile` runs such a checkpoint eagerly."""
        return any("checkpoint" in line and "batch_norm" in line for line in self.lines)

    def source(self):
        body = ["edges = []", *self.lines, f"return ({', '.join(self.results)},), edges"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {x}\n" for x in body)

    def __str__(self):
        """It can be pasted into `found.py`."""
        inputs = ", ".join(f"{name!r}: Input{tuple(x)}" for name, x in self.inputs.items())
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        rest = self.results, self.options, self.backward, self.miniature, self.between
        return f"Program(\n    {{{inputs}}},\n    (\n{lines}    ),\n    {str(rest)[1:-1]},\n)"

    def resized(self, resize):
        inputs = {n: x._replace(shape=tuple(map(resize, x.shape))) for n, x in self.inputs.items()}
        return replace(self, inputs=inputs)

    def without_writes(self):
        return replace(self, between=tuple(x for x in self.between if x[0] not in WRITES))

    def function(self, xp):
        names = scope(xp)
        exec(compile(self.source(), "<random program>", "exec"), names)
        forward = names["program"]
        if self.backward != "inside":
            return forward

        leaves = [place for place, x in enumerate(self.inputs.values()) if x.grad == "leaf"]

        def step(*arguments):
            wanted = [arguments[place] for place in leaves]
            outputs, edges = forward(*arguments)
            return [y.detach() for y in outputs], gradients(xp, outputs, wanted + edges)

        return step

    def run(self, xp, function, may_split=False):
        """All that a caller can see: outputs, the arguments afterwards, and gradients."""
        leaves, arguments = zip(*[x.make(xp, name) for name, x in self.inputs.items()])
        if self.backward == "inside":
            return {"outputs": function(*arguments), "arguments": arguments}
        outputs, edges = function(*arguments)
        seen = {"outputs": outputs, "arguments": arguments}
        seen["requires_grad"] = [y.requires_grad for y in (*outputs, *arguments)]
        named = dict(zip([*self.inputs, *self.results], [*arguments, *outputs]))
        chosen = {how: [named[name] for a, name in self.between if a == how] for how in ACTIONS}

        roots = [y for name, y in zip(self.results, outputs) if ("drop", name) not in self.between]
        roots += [x for x, leaf in zip(arguments, leaves) if x is not leaf]
        retained = [x for x in chosen["retain"] if x.requires_grad and not x.is_leaf]
        edges = edges + [edge for x in chosen["edge"] for edge in edges_of(xp, x)]
        for x in chosen["hook"]:
            _ = x.grad_fn  # PyTorch crashes if a view's history is renewed within `register_hook`
            hooked(x)
        for x in retained:
            x.retain_grad()
        if chosen["write"] or chosen["write_data"]:
            roots = [
                y.clone() for y in roots
            ]  # a view's history would be renewed, without its hooks
        for x in [*(x.detach() for x in chosen["write"]), *(x.data for x in chosen["write_data"])]:
            x.fill_(1)

        wanted = [x for x in leaves if x.requires_grad]
        if self.backward == "accumulate":
            roots = [y for y in roots if y.requires_grad]
            if roots:
                xp.autograd.backward(roots, [seed_for(xp, y) for y in roots])
            seen["gradients"] = [x.grad for x in wanted if x.is_leaf]
        elif self.backward == "split" and may_split:
            seen["gradients"] = in_two_parts(xp, roots, wanted + edges, self.source())
        else:
            seen["gradients"] = gradients(xp, roots, wanted + edges, self.backward == "twice")
        seen["retained"] = [None if x.grad is None else x.grad.clone() for x in retained]
        if self.backward == "twice":
            again = gradients(xp, [g for g in seen["gradients"] if g is not None], wanted)
            # Libraries differ in which zero second derivatives are None.
            again = again or [None] * len(wanted)
            seen["second"] = [xp.zeros_like(x) if g is None else g for g, x in zip(again, wanted)]
        return seen


def scope(xp):
    """The names that a program's lines may use."""
    checkpoint = import_module(f"{xp.__name__}.utils.checkpoint").checkpoint

    def in_autocast(function, *arguments):
        with xp.autocast("cpu", xp.bfloat16):
            return function(*arguments)

    return {
        "xp": xp,
        "F": xp.nn.functional,
        "inf": math.inf,
        "checkpoint": partial(checkpoint, use_reentrant=False),
        "in_autocast": in_autocast,
        "hooked": hooked,
        "edges_of": partial(edges_of, xp),
    }


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda grad: None if grad is None else grad * 0.5)
    return x


def edges_of(xp, x):
    return [xp.autograd.graph.get_gradient_edge(x)] if x.requires_grad else []


def seed_for(xp, y):
    return (xp.arange(y.numel()) * 10 % 26 - 13).to(y.dtype).view(y.shape) / 16


def gradients(xp, outputs, inputs, create_graph=False):
    roots = [y for y in outputs if y.requires_grad]
    if not roots or not inputs:
        return []
    seeds = [seed_for(xp, y) for y in roots]
    return xp.autograd.grad(roots, inputs, seeds, create_graph=create_graph, allow_unused=True)


def in_two_parts(xp, outputs, targets, seed):
    """The same gradients from `split_backward`, with a random half of the targets as weights."""
    roots, rng = [y for y in outputs if y.requires_grad], random.Random(seed)
    if not roots or not targets:
        return []
    waits = [rng.random() < 0.5 for _ in targets]
    inputs, weights = ([x for x, w in zip(targets, waits) if w is kind] for kind in (False, True))
    seeds = [seed_for(xp, y) for y in roots]
    first, finish = split_backward(roots, seeds, inputs, weights, allow_unused=True)
    parts = iter(first), iter(finish())
    return [next(parts[wait]) for wait in waits]
