"""Random programs in which kernels and operators write through views, copies and inputs with gaps."""

import random
from functools import cache

import pytest
import torch
import triton
import triton.language as tl
from support import assert_same, counted, normal, sampled
from user_operators import operators

import tcompile


@triton.jit
def mix_kernel(a, b, out, a_strides, b_strides, out_strides, rows, columns, BLOCK: tl.constexpr):
    """One program reads all before it writes, so its tensors may overlap."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None]
    inside = (i < rows) & (j < columns)
    value = tl.load(a + i * a_strides[0] + j * a_strides[1], inside) / 2 + 1
    value += tl.load(b + i * b_strides[0] + j * b_strides[1], inside)
    tl.store(out + i * out_strides[0] + j * out_strides[1], value, inside)


def mix(a, b, out):
    mix_kernel[(1,)](a, b, out, a.stride(), b.stride(), out.stride(), *out.shape, 128)


VALUES = [
    "{}.t()",
    "{}.clone()",
    "{}.contiguous()",
    "{}.flip(0)",
    "({} + {}).sin()",
    "{} @ {}.t() / 64",
    "lib.cat([{}, {}], 1)[:, 1 : len(x) + 1]",
    "lib.zeros_like(x)",
    "wave({}.contiguous())",
]
WRITES = [
    "{}[1:].mul_(0.5)",
    "decay_({}, {}.clone(), 0.25)",
    "mix({}[:1].expand_as(x), {}, {})",
    *(f"mix({{}}{part}, {{}}{part}, {{}}{part})" for part in ("", "", "[1:]", "[:, ::2]", "[:0]")),
]


@cache
def program(seed):
    rng, names, lines = random.Random(seed), ["x", "y", "z"], ["def function(x, y, z):"]
    for _ in range(rng.randint(4, 12)):
        form = rng.choice(VALUES + WRITES * 2)
        line = form.format(*rng.choices(names, k=3))
        if form in VALUES:
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    return "\n    ".join([*lines, f"return {', '.join(rng.choices(names, k=3))}"])


def outcome(lib, seed, wrap):
    scope = {"lib": lib, "mix": mix, **vars(operators(lib))}
    exec(program(seed), scope)
    size = (4, 70)[seed % 2]  # small buffers share one allocation, and large ones are used again
    x, y, z = (normal(lib, size, width, seed=n) for n, width in enumerate([size, size, 2 * size]))
    return wrap(scope["function"])(x, y.t(), z[:, 1 : size + 1]), x, y, z


@pytest.mark.parametrize("seed", sampled(range(120), 17))
def test_a_random_program_equals_pytorch(seed, pytorch_launches):
    with counted() as rise:
        got = outcome(tcompile, seed, lambda f: tcompile.compile(f, dynamic=seed % 3 == 0))
    assert_same(got, outcome(torch, seed, lambda f: f), 1e-4, program(seed), floor=1)
    assert not rise["fallbacks"] and not rise["graph_breaks"], program(seed)
