"""The fuzzer's programs under a random nest of `vmap`, `jvp` and `vjp`.

PyTorch gets the plain meaning of each: a loop, a backward, and the backward of a backward.
"""

import random
from dataclasses import dataclass, replace
from unittest.mock import patch

from .generate import generate, is_valid
from .program import Program, seed_for

SAMPLES = 3
# These have effects for each sample, or a backward that is no true derivative.
UNSUITED = ("hooked", "edges_of", "batch_norm", "padding_idx", "autocast")


@dataclass(frozen=True)
class Nested(Program):
    nest: tuple[tuple[str, int], ...] = ()  # from the inside out: a transform, and a seed for it

    def __str__(self):
        return f"Nested{super().__str__().removeprefix('Program')[:-1]}    nest={self.nest},\n)"

    def function(self, xp):
        forward = super().function(xp)

        def function(*args):
            return tuple(forward(*[x.clone() for x in args])[0])

        for name, seed in self.nest:
            function = TRANSFORMS[name](xp, function, random.Random(seed))
        return lambda *args: [y.contiguous() for y in function(*args)]

    def run(self, xp, function, may_split=False):
        leaves, arguments = zip(*[x.make(xp, name) for name, x in self.inputs.items()])
        with patch("torch.nn.functional.layer_norm", layer_norm):
            outputs, wanted = function(*arguments), [x for x in leaves if x.requires_grad]
        return {"values": outputs, "gradients": pulled(xp, outputs, wanted, seeds_for(xp, outputs))}


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    """PyTorch's own has a wrong third derivative, which takes the statistics for constants."""
    dims = tuple(range(-len(shape), 0))
    centred = x - x.mean(dims, True)
    y = centred * (centred.square().mean(dims, True) + eps).rsqrt()
    return (y if weight is None else y * weight) + (0 if bias is None else bias)


def seeds_for(xp, tensors):
    return [seed_for(xp, x) for x in tensors]


def pulled(xp, outputs, inputs, seeds, create_graph=False):
    live = [(y, seed) for y, seed in zip(outputs, seeds) if y.requires_grad]
    found = [None] * len(inputs)
    if live and inputs:
        roots, given = zip(*live)
        found = xp.autograd.grad(roots, inputs, given, True, create_graph, allow_unused=True)
    return [xp.zeros_like(x) if g is None else g for g, x in zip(found, inputs)]


def vmap(xp, function, rng):
    chances = [(rng.random(), rng.random()) for _ in range(40)]

    def mapped(*args):
        dims = [
            int(place * (x.ndim + 1)) if chance < 0.6 or n == 0 else None
            for n, (x, (chance, place)) in enumerate(zip(args, chances))
        ]
        samples = [
            [x if dim is None else x.flatten().roll(k).view(x.shape) for x, dim in zip(args, dims)]
            for k in range(SAMPLES)
        ]
        if xp.__name__ == "torch":
            return tuple(map(xp.stack, zip(*[function(*sample) for sample in samples])))
        columns = zip(zip(*samples), dims)
        return xp.vmap(function, tuple(dims))(
            *[x[0] if d is None else xp.stack(x, d) for x, d in columns]
        )

    return mapped


def differentiating(differentiate):
    """A transform by some of the floating arguments, of the floating results."""

    def transform(xp, function, rng):
        chances = [rng.random() for _ in range(40)]

        def transformed(*args):
            floats = [n for n, x in enumerate(args) if x.is_floating_point()]
            chosen = [n for n in floats if chances[n] < 0.7] or floats

            def partial(*given):
                new = dict(zip(chosen, given))
                outputs = function(*[new.get(n, x) for n, x in enumerate(args)])
                return given[0].sum(), *[y for y in outputs if y.is_floating_point()]

            return tuple(differentiate(xp, partial, tuple([args[n] for n in chosen])))

        return transformed

    return transform


def stand_ins(primals):
    return [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in primals]


@differentiating
def vjp(xp, function, primals):
    if xp.__name__ == "torch":
        outputs = function(*(inputs := stand_ins(primals)))
        return pulled(xp, outputs, inputs, seeds_for(xp, outputs), True)
    outputs, pull = xp.func.vjp(function, *primals)
    return pull(tuple(seeds_for(xp, outputs)))


@differentiating
def jvp(xp, function, primals):
    if xp.__name__ == "torch":
        outputs = function(*(inputs := stand_ins(primals)))
        blanks = [xp.zeros_like(y).requires_grad_() for y in outputs]
        grads = pulled(xp, outputs, inputs, blanks, True)
        return pulled(xp, grads, blanks, seeds_for(xp, primals), True)
    return xp.func.jvp(function, primals, tuple(seeds_for(xp, primals)))[1]


TRANSFORMS = {"vmap": vmap, "jvp": jvp, "vjp": vjp}


def in_float64(program):
    def widened(text):
        return text.replace("float32", "float64").replace(".float()", ".double()")

    inputs = {name: x._replace(dtype=widened(x.dtype)) for name, x in program.inputs.items()}
    return replace(program, inputs=inputs, lines=tuple(map(widened, program.lines)))


def generate_nested(seed):
    rng = random.Random(seed)
    while True:
        program = generate(f"nested {rng.random()}")
        dtypes = {x.dtype for x in program.inputs.values()}
        is_precise = not (dtypes & {"float16", "bfloat16"} or program.mentions("float16"))
        if program.mentions(*UNSUITED) or not is_precise or not dtypes & {"float32", "float64"}:
            continue
        nest = [(rng.choice([*TRANSFORMS]), rng.randrange(100)) for _ in range(rng.randint(1, 3))]
        if sum(name != "vmap" for name, _ in nest) > 1:  # high derivatives magnify rounding
            program = in_float64(program)
        nested = Nested(**vars(replace(program, backward="outside", between=())), nest=tuple(nest))
        if is_valid(nested):
            return nested
