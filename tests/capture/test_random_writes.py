"""Random programs of views, writes, breaks and backwards do the same compiled as eagerly."""

import random

import pytest
from support import assert_same, normal, sampled
from tiers import quick

import tcompile as tc


class Reverse(tc.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 0.5

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.saved_tensors[0].cos()


# Every value is a square matrix. `k` is a float that changes between calls.
EXPRESSIONS = [
    *("{a} * {b}", "{a} + {b} * k", "{a}.sin()", "({a} @ {b}).tanh()", "{a}.clone()", "{a} + 1"),
    *("{a}.t()", "{a}[:]", "{a}.detach()", "{a}.data", "{a}.contiguous()", "{a}.flip(0)"),
    *("{a}.detach().requires_grad_()", "Reverse.apply({a})", "{a} / len({a})", "{a}[:1] - {b}"),
    *("{a}.add_({b}.sin())", "{a}.mul_(k)", "{a}.copy_({b} + 1)", "{a} * tc.rand_like({a})"),
    "{a} * {b}.sum().tanh().item()",
    "tc.autograd.grad(({a} * {b}).sum(), {a}, create_graph=True)[0] + 0 if {a}.requires_grad else {b}",
]
STATEMENTS = [
    "{a}[0] = {b}[1] * 2",
    "{a}[:, 1:].mul_(k)",
    "with tc.no_grad(): {a}.sub_({b} * 0.1)",
    "if {a}.requires_grad: {a}.cos().sum().backward(retain_graph=True)",
    "{a}.grad = None",
]


def write_program(rng):
    names, lines = ["x", "y", "z"], []
    for number in range(rng.randint(3, 7)):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        if rng.random() < 0.25:
            lines.append(rng.choice(STATEMENTS).format(a=a, b=b))
        else:
            lines.append(f"v{number} = {rng.choice(EXPRESSIONS).format(a=a, b=b)}")
            names.append(f"v{number}")
    lines.append(f"return {', '.join(rng.sample(names, 2))}, {names[-1]}")
    return "def program(x, y, z, k):\n" + "".join(f"    {line}\n" for line in lines)


def observe(program, seed, size, k):
    """All that a caller can see, or None if the program is in error."""
    rng = random.Random(seed)
    tc.manual_seed(seed)
    leaves = [normal(tc, size, size, seed=n, dtype="float64") for n in range(3)]
    inputs = []
    for leaf in leaves:
        leaf.requires_grad_(rng.random() < 0.6)
        inputs.append(rng.choice([leaf, leaf * 1, (leaf * 1).t(), *inputs[:1]]))
    outputs = program(*inputs, k)
    everything = [*inputs, *outputs]
    seen = [
        [(x.detach().clone(), x.requires_grad, x.is_leaf, x.stride()) for x in everything],
        [(a is b, a.data_ptr() == b.data_ptr()) for a in everything for b in everything],
    ]
    loss = sum((x.sin() * n).sum() for n, x in enumerate(everything, 1))
    if loss.requires_grad:
        loss.backward()
    return seen, [x.grad for x in leaves + everything if x.is_leaf]


def check_seed(seed, compile=quick):
    """How many calls were free of errors in eager, and so compared."""
    source, scope, compared = write_program(random.Random(seed)), dict(globals()), 0
    exec(source, scope)
    compiled = compile(scope["program"])
    for call in [(0, 2, 0.5), (0, 2, 0.5), (1, 2, 0.5), (0, 3, 1.5), (0, 4, 2.5), (0, 4, 2.5)]:
        call = seed + call[0], *call[1:]
        try:
            expected = observe(scope["program"], *call)
        except RuntimeError:
            continue
        assert_same(observe(compiled, *call), expected, path=f"{source}{call}")
        compared += 1
    return compared


@pytest.mark.parametrize("block", sampled(range(24), every=24))
def test_random_programs(block):
    assert sum(check_seed(seed) for seed in range(50 * block, 50 * block + 50)) > 100


@pytest.mark.long
@pytest.mark.parametrize("block", range(4))
def test_random_programs_in_kernels(block):
    assert sum(check_seed(seed, tc.compile) for seed in range(10 * block, 10 * block + 10)) > 10
