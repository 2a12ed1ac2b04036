"""Seeded random programs. Each grows line by line on PyTorch tensors, so each line is valid.

Lines ask tensors for their sizes where they can, so that a program also runs at other sizes.
"""

import math
import random
import re
import warnings
from dataclasses import replace

import torch

from .program import ACTIONS, FLOATS, WRITES, Input, Program, scope

SIZES = (0, *(1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 17) * 2, 2, 3, 4, 31, 40, 67, 131)
CHAIN_SIZES = (1, 5, 8, 16, 17, 32, 33, 37, 48, 67)
PALETTES = (  # float64 is the commonest, since its rounding cannot hide a wrong index
    *[("float64",)] * 4, *[("float32",)] * 3, ("float64", "float64", "int64", "bool"),
    ("float32", "float64", "int32", "uint8"), ("float32", "float16"), ("bfloat16", "bfloat16", "float32"),
    ("float16",), ("bfloat16",), ("int64", "int32", "int16", "int8", "uint8", "bool"),
)  # fmt: skip
UNARY = (
    "{}.sin()", "{}.tanh()", "{}.sigmoid()", "{}.abs().add(1).log()", "{}.clamp(-2, 2).exp()", "{}.relu()",
    "-{}", "({0} * {0} + 1).rsqrt()", "{} * 0.5", "{} + 1", "3 - {}", "{}.clone()", "{}.detach()", "{}.erf()",
    "F.gelu({})", "F.silu({})", "{} ** 2", "{} > 0.1234", "{}.floor()", "{}.tril()", "{}.triu(1)", "~{}",
    "{} // 3", "{} % 3", "xp.ones_like({})", "{}.contiguous()",
    "{} / xp.tensor(1e5) * 5e4", "xp.addcdiv({0}, {0}, {0}.abs() + 1, value=1e-3)", "{0}.lerp({0}.sin(), 0.3)",
)  # fmt: skip
BINARY = (
    *("{} + {}", "{} * {}") * 2, "{} - {}", "{} / ({}.abs() + 1)", "xp.where({0} > 0.1234, {1}, {0})",
    "xp.maximum({}, {})", "{}.masked_fill({} < -0.1234, 2)", "{} < {}", "{} ^ {}", "{} // ({} | 1)",
)  # fmt: skip
REDUCTIONS = (
    *("{x}.sum({dims}, {keep})", "{x}.mean({dims}, {keep})") * 2, "{x}.amax({dims}, {keep})",
    "{x}.amin({dims}, {keep})", "{x}.logsumexp({dims}, {keep})", "{x}.var({dims}, correction=0, keepdim={keep})",
    "({x} > 0.1234).any({dim}, {keep})", "{x}.argmax({dim}, {keep})", "{x}.max({dim}, {keep})[0]", "{x}.sum()",
    "{x}.cos().prod({dim}, {keep})", "{x}.softmax({dim})", "{x}.log_softmax({dim})",
    "{x} - {x}.mean({dim}, True)", "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
)  # fmt: skip
MIDDLES = (  # between the two matmuls of a chain
    *("{s}.softmax(-1)",) * 3, "{s}.softmax(-2)", "{s}.log_softmax(-1).exp()", "F.gelu({s})", "{s}.relu()",
    "{s}.masked_fill(xp.ones_like({s}).triu(1) > 0, -inf).softmax(-1)", "{s} - {s}.mean(-1, True)",
    "({s}.tanh() * 3).softmax(-1) * {s}.sigmoid()", "{s}.sigmoid() / {s}.sigmoid().sum(-1, True)",
    "({s} - {s}.amax(-1, True)).exp()", "{s}.float().softmax(-1).to({s}.dtype)",
)  # fmt: skip
INVALID = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, UserWarning)
NAME = re.compile(r"\b[av]\d+\b")


class Grower:
    """Each method named `line_*` gives an expression, or statements, from the tensor `x`."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.palette, self.mutating = rng.choice(PALETTES), rng.random() < 0.2
        self.watching, self.has_chain = rng.random() < 0.15, False
        self.largest = 20_000 if rng.random() < 0.03 else 800  # elements
        self.inputs, self.lines, self.values = {}, [], {}
        self.buffers = set()  # written without a new version, so no other line may save them

    def input(self, shape, dtype=None):
        rng, name = self.rng, f"a{len(self.inputs)}"
        dtype = dtype or rng.choice(self.palette)
        grads = ("", "computed", "leaf") if self.mutating else ("", "leaf", "leaf", "leaf")
        layout = rng.choice(("contiguous",) * 4 + ("transposed", "stepped"))
        self.inputs[name] = Input(
            tuple(shape), dtype, layout, rng.choice(grads) * (dtype in FLOATS)
        )
        self.values[name] = self.inputs[name].make(torch, name)[1]
        return name

    def pick(self):
        names = self.usable(self.values)
        return names[-1] if self.rng.random() < 0.6 else self.rng.choice(names)

    def usable(self, names):
        return [name for name in names if name not in self.buffers]

    def partner(self, shape):
        """An earlier value, or a new input that broadcasts to the shape."""
        if self.rng.random() < 0.5:
            return self.rng.choice(self.usable(self.values))
        shape = [n if self.rng.random() < 0.7 else 1 for n in shape]
        return self.input(shape[self.rng.choice((0, self.rng.randint(0, len(shape)))) :])

    def shape(self, x):
        return list(self.values[x].shape)

    def dtype(self, x):
        return str(self.values[x].dtype).removeprefix("torch.")

    def dim(self, x):
        return self.rng.randrange(self.values[x].ndim)

    def cut(self, x):
        rng, dim = self.rng, self.dim(x)
        size = self.shape(x)[dim]
        start = rng.choice(("", 1, rng.randint(0, size // 2), f"{x}.shape[{dim}] // 2"))
        stop = rng.choice(("", "", -1, rng.randint(size // 2, size)))
        return f"[{':, ' * dim}{start}:{stop}:{rng.choice(('', '', 2, 3))}]"

    def line_unary(self, x):
        return self.rng.choice(UNARY).format(x)

    def line_cast(self, x):
        return f"{x}.to(xp.{self.rng.choice(self.palette)})" if self.cast_is_defined(x) else x

    def cast_is_defined(self, x):
        """A float that an integer type cannot hold has no defined result."""
        return self.dtype(x) not in FLOATS or set(self.palette) <= set(FLOATS)

    def line_binary(self, x):
        return self.rng.choice(BINARY).format(*self.rng.sample([x, self.partner(self.shape(x))], 2))

    line_binary_again = line_binary_once_more = line_binary

    def line_reduce(self, x):
        rng, rank = self.rng, self.values[x].ndim
        dims = rng.sample(range(rank), rng.randint(1, rank))
        if self.dtype(x) not in FLOATS and 0 in self.shape(x):
            return (
                f"{x}.sum({dims})"  # PyTorch checks the others' dtypes only if there are elements
            )
        return rng.choice(REDUCTIONS).format(x=x, dims=dims, dim=dims[0], keep=rng.random() < 0.7)

    line_reduce_again = line_reduce

    def line_permute(self, x):
        rank = self.values[x].ndim
        return f"{x}.permute({self.rng.sample(range(rank), rank)})"

    def line_reshape(self, x):
        rest, shape = self.values[x].numel(), []
        for _ in range(self.rng.randint(0, 3)):
            shape.append(self.rng.choice([n for n in range(1, min(rest, 50) + 1) if rest % n == 0]))
            rest //= shape[-1]
        return self.rng.choice((
            f"{x}.reshape({[*shape, -1]})", f"{x}.reshape({x}.shape[::-1])", f"{x}.flatten({self.dim(x)})",
        ))  # fmt: skip

    def line_slice(self, x):
        return x + self.cut(x)

    def line_view(self, x):
        dim, size = self.dim(x), self.rng.randint(1, 3)
        widened = [size if d == dim else -1 for d in range(self.values[x].ndim + 1)]
        return self.rng.choice((
            f"{x}.flip({dim})", f"{x}.unfold({dim}, {size}, {self.rng.randint(1, 2)})", f"{x}.diagonal()",
            f"{x}.chunk(2, {dim})[-1]", f"{x}.unsqueeze({dim}).expand({widened})", f"{x}.select({dim}, -1)",
        ))  # fmt: skip

    def line_join(self, x):
        rng, dim, shape = self.rng, self.dim(x), self.shape(x)
        if rng.random() < 0.3:
            shape[dim] = rng.choice(SIZES[:8])
            return f"xp.cat([{self.input(shape)}, {x}], {dim})"
        return rng.choice((
            f"xp.cat([{x}, {self.pick()}], {dim})", f"xp.stack([{x}, {self.pick()}], {dim})",
            f"xp.cat({x}.chunk(2, {dim})[::-1], {dim})", f"F.pad({x}, ({rng.randint(0, 2)}, {rng.randint(0, 2)}))",
            f"{x}.roll({rng.randint(-2, 3)}, {dim})", f"{x}.repeat_interleave(2, {dim})",
        ))  # fmt: skip

    def line_matmul(self, x):
        if self.dtype(x) == "bool":
            raise TypeError("PyTorch multiplies bools only if there are none")
        if self.rng.random() < 0.5:
            form, y = self.rng.choice([(f, self.pick()) for f in ("{} @ {}.mT", "{}.mT @ {}")])
            if self.dtype(y) != self.dtype(x):
                raise ValueError("PyTorch refuses this too, unless an operand is empty")
            return form.format(x, y) + " / 4"
        return f"{x} @ {self.input([self.shape(x)[-1], self.rng.choice(SIZES)], self.dtype(x))} / 4"

    def line_layer(self, x):
        rng, shape, dtype = self.rng, self.shape(x), self.dtype(x)
        if dtype not in FLOATS:
            raise TypeError("layers take floats")
        kind, size, step = rng.random(), rng.randint(1, 3), rng.randint(1, 2)
        if kind < 0.25 and shape[-2]:  # without channels in, PyTorch gives none out
            weight = self.input([rng.choice(SIZES[1:8]), shape[-2], size], dtype)
            return f"F.conv1d({x}, {weight} / 4, stride={step}, padding={rng.randint(0, 1)})"
        if kind < 0.5:
            weight = self.input([rng.choice(SIZES), shape[-1]], dtype)
            return f"F.linear({x}, {weight} / 4, {self.input(self.shape(weight)[:1], dtype)})"
        return rng.choice((
            f"F.avg_pool1d({x}, {size}, {step})", f"F.max_pool1d({x}, {size}, {step})",
            f"F.batch_norm({x}, None, None, training=True, eps=0.1)", f"F.interpolate({x}, scale_factor=2)",
            f"F.rms_norm({x}, {x}.shape[-1:], eps=0.1)", f"F.pad({x}, (1, {step}), 'reflect')",
            f"checkpoint(lambda t: (t * t.sin()).softmax(-1) * t, {x})",
            f"checkpoint(lambda t: (t @ t.mT / 4).tanh() @ t, {x})",
            f"in_autocast(lambda t: (t @ t.mT / 4).softmax(-1) @ t, {x})",
            f"F.mse_loss({x}.mean().expand(70_000), {x}.new_zeros(70_000))",  # a count beyond float16
        ))  # fmt: skip

    def running_statistics(self, x):
        if self.dtype(x) not in FLOATS:
            raise TypeError("layers take floats")
        names = [self.input([self.shape(x)[1]], self.dtype(x)) for _ in range(2)]
        for name in names:
            self.inputs[name] = Input(self.inputs[name].shape, self.dtype(x))
            self.values[name] = self.inputs[name].make(torch, name)[1]
        self.buffers.update(names)
        return f"F.batch_norm({x}, {names[0]}, {names[1]}, training=True, eps=0.1)"

    def line_checkpoint(self, x):
        """Around a new line, and a copy of the one that made `x`."""
        makers = (
            self.line_unary,
            self.line_binary,
            self.line_reduce,
            self.line_matmul,
            self.line_layer,
        )
        body = self.rng.choice((*makers, self.running_statistics))(x)
        earlier = dict(line.split(" = ", 1) for line in self.lines).get(x, ";")
        if not any(word in earlier for word in (";", "hooked", "batch_norm")):
            body = f"(lambda {x}: {body})({earlier})"
        names = ", ".join(dict.fromkeys(NAME.findall(body)))
        return f"checkpoint(lambda {names}: {body}, {names})"

    def watch(self, x):
        return self.rng.choice((f"hooked({x})", f"{x}; edges += edges_of({x})"))

    def line_scan(self, x):
        dim = self.dim(x)
        return self.rng.choice((
            *[f"{x}.cumsum({dim})"] * 3, f"{x}.cos().cumprod({dim})", f"{x}.cummax({dim})[0]",
            f"{x}.sort(dim={dim}, stable=True)[0]",
        ))  # fmt: skip

    def line_index(self, x):
        rng, dim, shape = self.rng, self.dim(x), self.shape(x)
        size, lead = f"{x}.shape[{dim}]", ":, " * dim
        if rng.random() < 0.5:
            index = f"{self.input([rng.choice(SIZES[:8]) for _ in range(2)], 'int64')} % {size}"
            return rng.choice((
                f"{x}[{lead}{index} - 1]", f"{x}.index_select({dim}, ({index}).flatten())",
                f"{x}.index_fill({dim}, ({index}).flatten().argsort(stable=True)[:1] % {size}, 2)",
            ))  # fmt: skip
        index = self.input(shape, "int64")
        return rng.choice((
            f"{x}.gather({dim}, {index}.narrow({dim}, 0, {rng.choice((1, size))}) % {size})",
            f"{x}.scatter_add({dim}, {index} % {size}, {x} * {x})",
            f"{x}.scatter({dim}, {index}.argsort(dim={dim}, stable=True), {x} + 1)",
            f"{x}.scatter_reduce({dim}, {index} % {size}, {x} * 2, 'amax')",
        ))  # fmt: skip

    def change(self, x, target):
        """Values are copied first: PyTorch leaves a write from overlapping memory undefined."""
        cut, other = self.cut(x), self.rng.choice((x, self.pick()))
        values = f"({other}{cut} + 1).to({target}.dtype)" if self.cast_is_defined(other) else "1"
        return target + self.rng.choice((
            f"{cut} = 2", f"{cut} *= 3", f"{cut} += {values}", f"{cut} = {values}", f".mT{cut}.mul_(2)",
            f".mul_({other}.tanh())", f".add_({other}.mean())", f".copy_({x}.flip(0))", ".diagonal().zero_()",
            ".view(-1)[1::3].neg_()", ".relu_()",
        ))  # fmt: skip

    def line_write(self, x):
        return f"{x} * 1; {self.change(x, f'v{len(self.lines)}')}"

    def write_anywhere(self, x):
        """Perhaps to an input, or through a view that an earlier line made."""
        target = self.rng.choice((x, self.rng.choice(self.usable(self.inputs))))
        if self.overlaps(target):
            raise ValueError("PyTorch leaves a write to overlapping windows undefined")
        return f"{target}; {self.change(target, target)}"

    def overlaps(self, x):
        reach = 0
        for stride, size in sorted(zip(self.values[x].stride(), self.shape(x))):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def add(self, make_line):
        """Whether the line was valid. If not, its inputs go too."""
        name, before = (
            f"v{len(self.lines)}",
            (dict(self.inputs), dict(self.values), set(self.buffers)),
        )
        try:
            line = f"{name} = {make_line()}"
            names = scope(torch) | self.values | {"edges": []}
            with warnings.catch_warnings(action="error"):
                exec(line, names)
            if names[name].numel() > self.largest or names[name].ndim > 5:
                raise ValueError("too large")
            operands = [self.values[x] for x in NAME.findall(line) if x in self.values]
            if "batch_norm" in line and any(map(has_stray_strides, operands)):
                raise ValueError("PyTorch's batch_norm gives this layout a wrong gradient")
        except INVALID:
            self.inputs, self.values, self.buffers = before
            return False
        self.values[name] = names[name]
        self.lines.append(line)
        return True

    def chain(self):
        """Matmul, pointwise ops, a reduction, and another matmul: attention, MLPs and losses."""
        rng, self.largest, self.has_chain = self.rng, 20_000, True
        dtype = rng.choice(("float32",) * 4 + FLOATS)
        self.palette = (dtype,)
        batch = rng.choice(([], [], [2], [1, 2]))
        sizes = rng.choice((CHAIN_SIZES, CHAIN_SIZES[3:]))  # the rewrites leave the least alone
        rows, inner, middle, columns = (rng.choice(sizes) for _ in range(4))
        middle, shared = rng.choice((rows, middle)), rng.choice((batch, batch, []))
        q, k = self.input([*batch, rows, inner]), self.input([*shared, middle, inner])
        v = self.input([*shared, middle, rng.choice((inner, columns))])
        if rng.random() < 0.15:
            mask = f"attn_mask=xp.ones({q}.shape[-2], {k}.shape[-2]).triu(-2) > 0"  # rows may be all masked
            how = rng.choice(("is_causal=False", "is_causal=True", mask))
            self.add(lambda: f"F.scaled_dot_product_attention({q}, {k}, {v}, {how})")
            return
        self.add(lambda: f"{q} @ {k}.mT / {rng.choice((8, f'{q}.shape[-1] ** 0.5'))}")
        for _ in range(rng.choice((0, 0, 1, 2))):
            self.add(lambda: rng.choice((self.line_unary, self.line_binary))(self.last()))
        s = self.last()
        if rng.random() < 0.35:
            labels = f"{self.input([math.prod(self.shape(s)[:-1])], 'int64')} % {s}.shape[-1]"
            how = rng.choice((
                "", "", ", ignore_index=1", ", reduction='none'", ", label_smoothing=0.1",
                " * 0, ignore_index=0",
            ))  # fmt: skip
            self.add(lambda: f"F.cross_entropy({s}.flatten(0, -2), {labels}{how})")
            return
        self.add(lambda: rng.choice(MIDDLES).format(s=s))
        self.add(lambda: f"{self.last()} @ {v}")

    def last(self):
        return f"v{len(self.lines) - 1}"

    def grow(self):
        rng = self.rng
        makers = [getattr(self, name) for name in dir(self) if name.startswith("line_")]
        makers += [self.write_anywhere] * 5 * self.mutating
        makers += [self.watch] * 5 * self.watching
        if rng.random() < 0.15:
            self.chain()
            length = len(self.lines) + rng.randint(0, 2)
        else:
            shape = [rng.choice(SIZES) for _ in range(rng.choice((0, *(1, 2, 2, 3, 3, 4) * 4)))]
            while math.prod(shape) > self.largest // 2:
                shape.pop()
            self.input(shape)
            length = rng.choice((2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6, 8, 13))
        while len(self.lines) < length:
            self.add(lambda: rng.choice(makers)(self.pick()))
        # What no later line uses would be dead code, so most of that is returned.
        names = [f"v{number}" for number in range(length)]
        unused = [n for i, n in enumerate(names) if not any(n in x for x in self.lines[i + 1 :])]
        results = dict.fromkeys([*unused[-3:], *rng.sample(names, rng.random() < 0.4)])
        options = {"dynamic": True} if rng.random() < 0.2 else {}
        if rng.random() < 0.15:
            options["memory_budget"] = rng.choice((0.0, 0.3, 0.7))
        backward = rng.choice(
            ("outside",) * 8
            + ("split",) * 4
            + ("accumulate",) * 10
            + ("inside",) * 6
            + ("twice",) * 2
        )
        miniature = rng.random() < (0.8 if self.has_chain else 0.3)
        if miniature and self.has_chain and rng.random() < 0.5:
            results[rng.choice(names)] = None  # such as the logits
        if miniature and rng.random() < 0.4:
            options["lazy_outputs"] = True
        return Program(self.inputs, tuple(self.lines), tuple(results), options, backward, miniature)

    def with_actions(self, program):
        """The program, with those of a few random actions that leave it valid."""
        rng, names = self.rng, [*program.results, *program.results, *program.inputs]
        for _ in range(0 if program.backward == "inside" else rng.choice((0, 0, 1, 2, 3, 4))):
            action = rng.choice(ACTIONS + WRITES), rng.choice(names)
            if action[0] in WRITES and program.mentions("scaled_dot_product_attention"):
                continue  # what that saves depends on which of its kernels PyTorch picks
            longer = replace(program, between=(*program.between, action))
            if action not in program.between and is_valid(longer):
                program = longer
        return program


def is_valid(program):
    """A line may be fine by itself, and yet overwrite what the backward needs.

    So may a write after the forward. It must be one that PyTorch allows if it is told of it, and
    that changes no gradient, as it could in a checkpoint.
    """
    told = tuple(("write" if action in WRITES else action, x) for action, x in program.between)
    try:
        seen = replace(program, between=told).run(torch, program.function(torch))
        if program != program.without_writes():
            plain = program.without_writes().run(torch, program.function(torch))
            for key in ("gradients", "second"):
                torch.testing.assert_close(seen.get(key), plain.get(key), equal_nan=True)
    except (*INVALID, NameError, KeyError, SyntaxError, AssertionError):
        return False
    return True


def has_stray_strides(x):
    """Whether it counts as channels-last, though its dimensions of size 1 have other strides."""
    if x.ndim != 4 or 1 not in x.shape or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    return x.stride() != torch.empty(x.shape, memory_format=torch.channels_last).stride()


def generate(seed):
    for attempt in range(100):
        grower = Grower(f"{seed} {attempt}")
        program = grower.grow()
        if program.backward == "twice" and program.writes_in_a_checkpoint():
            continue  # how often it is run again then depends on what each of its operators saves
        if is_valid(program):
            return grower.with_actions(program)
    raise AssertionError(f"seed {seed} gives no valid program")
