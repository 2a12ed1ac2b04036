"""Seeded random programs, as lines of source that run on either library.

A program is grown line by line on PyTorch tensors, so that each line is known to be valid.
`python tests/codegen/random_programs.py SEED` prints one.
"""

import math
import random
import sys
import warnings

import numpy as np
import torch

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 40)
LARGEST = 30_000
UNARY = (
    "{}.sin()", "{}.tanh()", "{}.sigmoid()", "{}.abs().add(1).log()", "{}.clamp(-2, 2).exp()", "{}.relu()", "-{}",
    "({0} * {0} + 1).rsqrt()", "{} * 0.5", "{} + 1", "{}.clone()", "{}.detach()", "{}.erf()",
    "{}.double().to(a0.dtype)",
)  # fmt: skip
BINARY = (
    "{} + {}",
    "{} - {}",
    "{} * {}",
    "{} / ({}.abs() + 1)",
    "xp.where({0} > 0.1234, {1}, {0})",
)
REDUCTIONS = ("sum", "mean", "amax", "amin", "logsumexp")


class Grower:
    """Each method named `line_*` gives an expression, or a statement, from the tensor `x`."""

    def __init__(self, seed, mutating):
        self.rng = rng = random.Random(seed)
        self.mutating = mutating
        shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
        while math.prod(shape) > LARGEST // 4:
            shape.pop()
        shapes = [
            shape,
            shape,
            [n if rng.random() < 0.6 else 1 for n in shape][rng.randrange(len(shape)) :],
        ]
        self.arrays = [
            np.random.default_rng([seed, i]).standard_normal(s) for i, s in enumerate(shapes)
        ]
        self.transposed = rng.random() < 0.3
        self.values = {f"a{i}": x for i, x in enumerate(self.inputs(torch))}
        self.lines = []

    def inputs(self, xp):
        arrays = [
            np.asfortranarray(a) if self.transposed and i == 1 else a
            for i, a in enumerate(self.arrays)
        ]
        return [xp.from_numpy(a.copy("K")).requires_grad_(not self.mutating) for a in arrays]

    def pick(self):
        names = list(self.values)
        return names[-1] if self.rng.random() < 0.5 else self.rng.choice(names)

    def dim(self, x):
        return self.rng.randrange(self.values[x].ndim)

    def cut(self, x, step=True):
        dim = self.dim(x)
        size = self.values[x].shape[dim]
        start = self.rng.randrange(size)
        stop, stride = (
            self.rng.randint(start + 1, size),
            self.rng.choice((1, 1, 2, 3) if step else (1,)),
        )
        return f"[{':, ' * dim}{start}:{stop}:{stride}]"

    def indices(self, shape, bound):
        return f"(xp.arange({math.prod(shape)}) * {self.rng.choice((3, 7, 11))} % {bound}).view({list(shape)})"

    def line_unary(self, x):
        return self.rng.choice(UNARY).format(x)

    def line_binary(self, x):
        return self.rng.choice(BINARY).format(x, self.pick())

    line_binary_again = line_binary_once_more = line_binary

    def line_reduce(self, x):
        rank = self.values[x].ndim
        dims = self.rng.sample(range(rank), self.rng.randint(1, rank))
        return f"{x}.{self.rng.choice(REDUCTIONS)}({dims}, {self.rng.random() < 0.7})"

    def line_normalise(self, x):
        dim = self.dim(x)
        return self.rng.choice(
            (f"{x}.softmax({dim})", f"{x}.log_softmax({dim})", f"{x} - {x}.mean({dim}, True)")
        )

    def line_permute(self, x):
        rank = self.values[x].ndim
        return f"{x}.permute({self.rng.sample(range(rank), rank)})"

    def line_reshape(self, x):
        rest, shape = self.values[x].numel(), []
        for _ in range(self.rng.randint(0, 3)):
            shape.append(self.rng.choice([n for n in range(1, min(rest, 50) + 1) if rest % n == 0]))
            rest //= shape[-1]
        return f"{x}.reshape({[*shape, -1]})"

    def line_slice(self, x):
        return x + self.cut(x)

    def line_view(self, x):
        dim, size = self.dim(x), self.rng.randint(1, 3)
        return self.rng.choice((
            f"{x}.flip({dim})", f"{x}.unfold({dim}, {size}, {self.rng.randint(1, 2)})", f"{x}.chunk(2, {dim})[-1]",
            f"{x}.unsqueeze({dim}).expand({[size if d == dim else -1 for d in range(self.values[x].ndim + 1)]})",
        ))  # fmt: skip

    def line_join(self, x):
        dim = self.dim(x)
        return self.rng.choice((
            f"xp.cat([{x}, {self.pick()}], {dim})", f"xp.stack([{x}, {self.pick()}], {dim})",
            f"xp.cat({x}.chunk(2, {dim})[::-1], {dim})",
        ))  # fmt: skip

    def line_matmul(self, x):
        return self.rng.choice((f"{x} @ {self.pick()}.mT", f"{x}.mT @ {self.pick()}")) + " * 0.25"

    def line_index(self, x):
        dim, shape = self.dim(x), list(self.values[x].shape)
        bound, shape[dim] = shape[dim], self.rng.choice((1, shape[dim]))
        return self.rng.choice((
            f"{x}.gather({dim}, {self.indices(shape, bound)})",
            f"{x}[{':, ' * dim}{self.indices([2, 3], bound)} - 1]",
            f"{x}.scatter_add({dim}, {self.indices(shape, bound)}, {x}.narrow({dim}, 0, {shape[dim]}).cos())",
            f"{x}.cumsum({dim})",
        ))  # fmt: skip

    def line_write(self, x):
        name, cut = f"v{len(self.values)}", self.cut(x)
        change = self.rng.choice(
            (f"{cut} = 2.0", f"{cut} *= 3", f"{cut} += {self.pick()}{cut}", f".mT{cut}.mul_(2)")
        )
        return f"{x} * 1; {name}{change}"

    def line_write_input(self, x):
        """The values are copied first: PyTorch leaves a write from overlapping memory undefined."""
        target = f"a{self.rng.randrange(3)}"
        cut, verb = (
            self.rng.choice(("", "", self.cut(target))),
            self.rng.choice(("copy_", "add_", "mul_")),
        )
        return (
            f"{target}{cut}.{verb}({x}{cut}{self.rng.choice(('.clone()', '.tanh()', '.mean()'))})"
        )

    def grow(self, length):
        makers = [getattr(self, name) for name in dir(self) if name.startswith("line_")]
        makers.remove(self.line_write_input)
        makers += [self.line_write_input] * 8 * self.mutating
        while len(self.lines) < length:
            name, scope = f"v{len(self.values)}", {"xp": torch, **self.values}
            try:
                line = f"{name} = {self.rng.choice(makers)(self.pick())}"
                with warnings.catch_warnings(action="error"):
                    exec(line, scope)
            except (RuntimeError, IndexError, ValueError, UserWarning):
                continue
            if scope[name].numel() <= LARGEST and scope[name].ndim <= 5:
                self.values[name] = scope[name]
                self.lines.append(line)
        results = [name, *self.rng.sample(list(self.values)[3:], self.rng.randint(0, 2))]
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def program(a0, a1, a2):\n{body}    return {', '.join(results)},\n"


def make(seed, mutating=False):
    """A program's source, and a function from a library to its inputs."""
    grower = Grower(seed, mutating)
    return grower.grow(grower.rng.randint(3, 14)), grower.inputs


def run(xp, source, inputs, wrap=lambda function: function):
    """The outputs, the inputs afterwards, and the gradients for fixed cotangents."""
    scope = {"xp": xp}
    exec(compile(source, "<random program>", "exec"), scope)
    outputs = wrap(scope["program"])(*inputs)
    roots = [out for out in outputs if out.requires_grad]
    seeds = [xp.arange(out.numel(), dtype=out.dtype).cos().view(out.shape) for out in roots]
    return outputs, inputs, roots and xp.autograd.grad(roots, inputs, seeds, allow_unused=True)


if __name__ == "__main__":
    print(make(int(sys.argv[1]))[0])
