"""Generated Triton against eager NumPy: interpreted, and compiled and run on a GPU."""

from unittest.mock import patch

import numpy as np
import pytest
from fuzz.compare import Oracle
from fuzz.generate import generate
from fuzz.run import last_alternatives, runner
from support import assert_same, counted, normal, sampled

import tcompile as tc
from benchmarks.entrants import Contest, Setting
from benchmarks.varied import RANDOM
from benchmarks.workloads import WORKLOADS, make_cotangent, step
from tcompile.codegen.triton import tiled as triton_tiled
from tcompile.codegen.triton import tiles as triton_tiles

FLOATS = ["float32", "bfloat16", "float64", "float16"]
INTEGERS = ["int64", "uint8", "int32", "int8", "int16"]
DTYPES = [*FLOATS, "bool", *INTEGERS]
INF, NAN = float("inf"), float("nan")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, 7.25, -20.0, 90.0, 1e-40, INF, -INF, NAN]


def check(fn, *args, **options):
    """Inputs that the function changes are compared too."""
    copies = [x.clone() for x in args]
    expected = fn(*copies)
    with counted() as rise:
        got = tc.compile(fn, backend="triton", fullgraph=True, **options)(*args)
    assert_same((got, args), (expected, copies))
    assert rise["triton"] > 0 and rise["fallbacks"] == 0
    return got, expected


def values(dtype, *shape, seed=0):
    x = normal(tc, *shape, seed=seed)
    if dtype == "bool":
        return x > 0
    return (x if dtype in FLOATS else (x * 4).long()).to(getattr(tc, dtype))


def places(*shape, end):
    return tc.tensor(np.random.default_rng(0).integers(end, size=shape))


COMPARABLE = [name for name in WORKLOADS if name not in RANDOM]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", sampled(COMPARABLE, every=18))
def test_workloads_on_cuda(name, cuda, compile=tc.compile):
    contest = Contest(name, Setting("cuda", "tiny", torch_device="cpu"))
    compiled = compile(contest.ours, fullgraph=True)
    expected = contest.reference() if contest.is_random else contest.entrant("eager").step()
    tc.manual_seed(0)
    with counted() as rise:
        got = step(tc, compiled, contest.our_args, contest.our_seed)
    assert_same(got, expected, 3e-2 if got[0].itemsize == 2 else 1e-4)
    assert rise["triton"] > 0 and rise["fallbacks"] == rise["c"] == 0


@pytest.mark.long
@pytest.mark.parametrize("name", COMPARABLE)
def test_eager_workloads_on_cuda(name, cuda):
    test_workloads_on_cuda(name, cuda, lambda function, **options: function)


def arithmetic(a, b):
    compared = a < b, a <= b, a == b, a != b, a < 0.1, a == 3
    chosen = tc.maximum(a, b), tc.minimum(a, b), tc.where(a > b, a, b)
    return a + b, a * b, *compared, *chosen


@pytest.mark.parametrize("dtype", sampled(FLOATS, every=4))
def test_float_primitives_at_their_edges(dtype, anywhere):
    def fn(a, b):
        unary = "neg abs floor round sqrt exp expm1 log log1p tanh erf sin cos"
        constants = a * 0.1, 0.1 - a, a / 3, 2 / a, a.clamp(-0.3, 0.3), a * -0.0, a + 1e-42
        binary = a - b, a / b, a**b, tc.atan2(a, b), tc.fmod(a, b), *arithmetic(a, b)
        return *(getattr(a, name)() for name in unary.split()), *constants, *binary

    edges = tc.tensor(EDGES, dtype=getattr(tc, dtype))
    a, b = edges.repeat(len(EDGES)), edges[:, None].repeat(1, len(EDGES)).flatten()
    close = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    for number, pair in enumerate(zip(*check(fn, a, b))):
        got, expected = (x.double().numpy() for x in pair)
        np.testing.assert_allclose(got, expected, close, 1e-44, err_msg=f"result {number}")


@pytest.mark.parametrize("dtype", sampled(["bool", *INTEGERS], every=3))
def test_integer_primitives(dtype, anywhere):
    def fn(a, b):
        bits = a & b, a | b, a ^ b, ~a, *arithmetic(a, b)
        if dtype == "bool":
            return bits
        divisor = tc.where(b == 0, 3, b)
        return *bits, -a, a.abs(), a - b, a * 100, a // divisor, a % divisor, a // 3, a ** b.abs()

    check(fn, values(dtype, 200), values(dtype, 200, seed=1))


@pytest.mark.parametrize("dtype", sampled(DTYPES, every=5))
def test_casts(dtype, anywhere):
    check(lambda x: [x.to(getattr(tc, name), copy=True) for name in DTYPES], values(dtype, 3, 48))


@pytest.mark.parametrize("dtype", sampled(DTYPES, every=10))
def test_scalars_beside_blocks(dtype, anywhere):
    def fn(x, one):
        test = one != one
        return *arithmetic(one, x), *arithmetic(one, one), (x == x) | test, x * (test + (one < 9))

    check(fn, values(dtype, 5), values(dtype))


def test_random_numbers_are_eagers(anywhere):
    def fn(x):
        return tc.rand_like(x), tc.rand(()) + x

    results = []
    for each in (fn, tc.compile(fn, backend="triton")):
        tc.manual_seed(1)
        results.append([x.tolist() for x in each(tc.zeros(5, 33))])
    assert results[0] == results[1]


SHAPES = [(5, 37), (3, 9000), (70, 64), (2, 1024), (1, 3)]


@pytest.mark.parametrize("case", sampled([(d, s) for d in DTYPES for s in SHAPES], every=22))
def test_reductions(case, anywhere):
    def fn(x):
        factors = tc.where(tc.arange(x.shape[1]) % 997 < 3, x, 1).to(x.dtype)
        rows = x.sum(1), x.amax(1), x.amin(1), factors.prod(1)
        return *rows, x.sum(0), x.amax(0), x.amin(), x[:, :1].expand(-1, 64).sum(1)

    check(fn, values(case[0], *case[1]))


@pytest.mark.parametrize("width", [7, 9001])
def test_nans_and_infinities_in_rows(width, anywhere):
    x = normal(tc, 6, width)
    x[0, 3], x[1, -1], x[2], x[3, :-1], x[4, 2] = NAN, INF, -INF, -INF, 500.0
    check(lambda x: (x.amax(1), x.amin(1), x.log_softmax(1), x.softmax(1), x.amax(0)), x)


def test_a_long_softmax_finds_its_maximum_and_sum_in_one_sweep():
    report = tc.explain(lambda x: x.softmax(1), tc.empty(256, 50_000, device="meta"))
    (kernel,) = report.to_dict()["graphs"][0]["forward"]
    assert kernel["source"].count("tl.load(") == 2


@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float32"], every=2))
def test_long_rows_at_every_alignment(dtype, anywhere, monkeypatch):
    def fn(x, weight):
        x.sub_((x * weight).amax(1, keepdim=True))
        return x.float().sum(1), x[1:, :1].exp() * weight

    monkeypatch.setattr(triton_tiles, "MANY_ROWS", 16)
    compiled = tc.compile(fn, backend="triton", dynamic=dtype == "float32")
    for width in (8201, 5, 32, 47) if dtype == "float32" else (8201,):
        x, weight = values(dtype, 17, width), values(dtype, width)
        copy = x.clone()
        assert_same((compiled(x, weight), x), (fn(copy, weight), copy))


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous() + 1,
    "flipped": lambda x: x.flip(0, 1) * 2,
    "stepped": lambda x: x[1::2, 3::5].exp(),
    "regrouped": lambda x: x.t().reshape(16, -1).cos(),
    "joined": lambda x: tc.cat([x[:, 7:], -x[:, :7]], 1),
    "windows": lambda x: x.unfold(1, 5, 2).sum(-1),
    "one element": lambda x: x[3, 4] * x[5, 6],
    "in place": lambda x: x.sub_(x.mean(1, keepdim=True)),
    "scanned": lambda x: x.cumsum(1),
    "sorted": lambda x: tuple(x.sort(1)),
}


@pytest.mark.parametrize("name", sampled(LAYOUTS, every=3))
def test_layouts(name, anywhere):
    check(LAYOUTS[name], normal(tc, 40, 48))


def test_a_misaligned_input_is_not_promised_to_be_aligned(cuda):
    x, double = normal(tc, 2052), tc.compile(lambda x: x * 2, backend="triton")
    for start in (0, 1, 4):
        assert_same(double(x.cuda()[start : start + 2048]), x[start : start + 2048] * 2)


SCATTERS = [(d, r) for d in DTYPES for r in ("amax", "sum", "prod", "amin")]


@pytest.mark.parametrize("case", sampled(SCATTERS, every=14))
def test_scatters_that_collide(case, anywhere):
    dtype, reduction = case
    base, updates = values(dtype, 30, 3), values(dtype, 50, 3, seed=1)
    if dtype in FLOATS:
        base[1, 1] = updates[2, 2] = NAN
    check(
        lambda x, i, y: x.scatter_reduce(0, i, y, reduction), base, places(50, 3, end=30), updates
    )


def test_gathers_and_their_errors(anywhere):
    table, lookup = normal(tc, 9, 40), tc.compile(lambda t, i: t[i] + 1, backend="triton")
    for index in (tc.tensor([[8, -9, 0], [2, 2, -1]]), tc.tensor(3, dtype=tc.int32)):
        assert_same(lookup(table, index), table[index] + 1)
    with pytest.raises(IndexError):
        lookup(table, tc.tensor([[8, -9, 0], [2, 9, -1]])).tolist()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        tc.compile(tc.fmod, backend="triton")(tc.tensor([4, 5, 6]), tc.tensor([1, 0, 2])).tolist()


MATMULS = [
    ("bfloat16", (), 128, 192, 128),
    ("float32", (2, 3), 19, 7, 33),
    ("float16", (2,), 37, 70, 19),
    ("float32", (), 128, 48, 64),
    ("bfloat16", (), 1100, 24, 136),
    ("float64", (), 5, 6, 7),
]


@pytest.mark.parametrize("case", sampled(MATMULS, every=4))
def test_matmuls(case, anywhere):
    dtype, batch, m, k, n = case
    a, b = values(dtype, *batch, m, k), values(dtype, *batch[1:], n, k, seed=1)
    check(lambda a, b: (a @ b.mT, (a @ b.mT).mT @ a), a, b)


def norm_and_column_sums(x):
    y = x - x.amax(1, keepdim=True)
    return y, y.sum(0), y.amin(0)


@pytest.mark.parametrize("shape", sampled([(35, 3000), (64, 4096), (40, 100)], every=3))
def test_the_last_alternative_computes_the_same(shape, anywhere):
    with last_alternatives():
        check(norm_and_column_sums, normal(tc, *shape))
        check(lambda x: x[:, :80].half() @ x[:, :80].half().t(), normal(tc, *shape))


def test_symbolic_sizes_grow_without_a_new_graph(anywhere):
    def fn(x, scale):
        return (x * scale).softmax(1), x.flatten().sin()

    compiled = tc.compile(fn, backend="triton", dynamic=True)
    with counted() as rise:
        for shape in ((3, 5), (16, 32), (7, 1100), (300, 2)):
            x = normal(tc, *shape)
            assert_same(compiled(x, 0.5), fn(x, 0.5))
    assert rise["graphs_compiled"] == 1


def test_positions_beyond_32_bits(anywhere):
    def fn(x):
        return x + tc.arange(5)[:, None] * 2**30 + tc.arange(0, 2**33, 2**30)

    check(fn, tc.zeros(5, 8, dtype=tc.int64))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", sampled(["layernorm_residual", "cross_entropy", "gpt2"], every=14))
def test_64_bit_offsets(name, anywhere):
    fn, args = WORKLOADS[name].make(tc, "tiny")
    cotangent = make_cotangent(tc, fn(*args))
    with (
        patch.object(triton_tiles, "exceed_int32", lambda sizes: True),
        patch.object(triton_tiled, "exceed_int32", lambda sizes: True),
    ):
        got = step(tc, tc.compile(fn, backend="triton"), args, cotangent)
    assert_same(got, step(tc, fn, args, cotangent))


@pytest.mark.parametrize("seed", sampled(range(3000, 3100), every=50))
def test_random_programs(seed, cuda):
    program = generate(seed)
    with tc.device("cuda"):
        seen = runner(program, "triton")(program)
    assert Oracle(program).judge("triton", seen) is None, program


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "bool"])
def test_odd_rows_of_a_padded_matrix(anywhere, dtype, monkeypatch):
    monkeypatch.setattr(triton_tiles, "LARGE", 0)

    def fn(x, y):
        rows = x[:, :301]
        y[:, :301] = ~rows if dtype == "bool" else rows * 2
        return rows.float().sum(0), rows.float().amax(1), x[:, :8197].float().softmax(1)

    check(fn, values(dtype, 3, 8208), values(dtype, 3, 304, seed=1))


def test_sums_between_dimensions_that_are_kept(anywhere):
    check(lambda x: (x.sum((0, 2)), x.mT.amax((0, 3))), values("int32", 33, 2, 257, 32))
