"""The vector functions of the C runtime, against float64."""

import math

import numpy as np
import pytest
from support import assert_same

import tcompile

FUNCTIONS = {  # the float64 function, and the most error in units of the last place
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2.0),
    "tanh": (np.tanh, 3.0),
    "erf": (np.vectorize(math.erf), 2.0),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "sqrt": (np.sqrt, 0.5),
}
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-45,
    88.72,
    88.73,
    -87.4,
    -103.9,
    -104.1,
    3.4e38,
]


@pytest.fixture(scope="module")
def points():
    rng = np.random.default_rng(0)
    any_bits = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    near_zeros_of_sine = np.arange(-20_000, 20_000) * (np.pi / 2)
    with np.errstate(all="ignore"):
        return np.concatenate(
            [
                SPECIAL,
                any_bits,
                rng.normal(0, 2, 100_000),
                rng.uniform(-110, 90, 50_000),
                near_zeros_of_sine,
            ],
            dtype=np.float32,
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_in_ulps(name, points):
    exact, bound = FUNCTIONS[name]
    got = tcompile.compile(getattr(tcompile, name), backend="c")(
        tcompile.from_numpy(points)
    ).numpy()
    with np.errstate(all="ignore"):
        assert_within_ulps(got, exact(points.astype(np.float64)), bound)


def assert_within_ulps(got, expected, bound):
    with np.errstate(all="ignore"):
        rounded = expected.astype(got.dtype)
        ordinary = np.isfinite(rounded)
        error = np.abs(got - expected)[ordinary] / np.spacing(np.abs(rounded[ordinary]))
    assert error.max() <= bound
    np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
    np.testing.assert_array_equal(np.signbit(got[ordinary]), np.signbit(rounded[ordinary]))


@pytest.mark.parametrize(
    ("name", "exact", "bound"),
    [("pow", np.power, 2.0), ("atan2", np.arctan2, 2.5), ("fmod", np.fmod, 0.0)],
)
def test_error_in_ulps_with_two_operands(name, exact, bound, points):
    rng = np.random.default_rng(1)
    special = np.array([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 2.0**24 - 1, 2.0**31, 1 + 2.0**-23])
    pairs = [
        (np.repeat(special, len(special)), np.tile(special, len(special))),
        (points, rng.permutation(points)),
        (points, rng.integers(-9, 9, len(points))),
        (rng.uniform(0.5, 2, 100_000), rng.uniform(-260, 260, 100_000)),  # pow magnifies errors
        (rng.integers(2**27, size=100_000) * 0.3, np.full(100_000, 0.3)),  # nearly whole multiples
    ]
    with np.errstate(all="ignore"):
        x, y = (np.concatenate(side, dtype=np.float32, casting="unsafe") for side in zip(*pairs))
        x, y = (np.where(np.isnan(each), np.nan, each) for each in (x, y))  # only quiet ones
        expected = exact(x.astype(np.float64), y.astype(np.float64))
    got = tcompile.compile(getattr(tcompile, name), backend="c")(*map(tcompile.from_numpy, (x, y)))
    assert_within_ulps(got.numpy(), expected, bound)


def test_small_whole_powers_are_rounded_once(points):
    exponents = 4, 5.0, 15, -3, -14
    powers = tcompile.compile(lambda x: [x**n for n in exponents], backend="c")
    for n, got in zip(exponents, powers(tcompile.from_numpy(points))):
        with np.errstate(all="ignore"):
            assert_within_ulps(got.numpy(), points.astype(np.float64) ** n, 0.501)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="it needs a wider float to go by")
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sqrt"])
def test_error_in_ulps_in_float64(name):
    rng, (exact, bound) = np.random.default_rng(0), FUNCTIONS[name]
    any_bits = rng.integers(2**64, size=30_000, dtype=np.uint64).view(np.float64)
    edges = [5e-324, 2.0**-1022, 709.78, 709.79, -708.5, -745.1, -745.2, 40, -1 + 2.0**-53]
    x = np.concatenate(
        [SPECIAL, edges, any_bits, rng.normal(0, 2, 50_000), rng.uniform(-750, 715, 20_000)]
    )
    got = tcompile.compile(getattr(tcompile, name), backend="c")(tcompile.from_numpy(x))
    with np.errstate(all="ignore"):
        assert_within_ulps(got.numpy(), exact(x.astype(np.longdouble)), bound)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_convert_exactly(name):
    dtype = getattr(tcompile, name)
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        wide = every.astype(np.float32)
        halfway = (wide[:-1] / 2 + wide[1:] / 2).astype(np.float32)
        near = np.concatenate(
            [
                wide,
                halfway,
                np.nextafter(halfway, 0),
                np.nextafter(halfway, np.inf),
                [65519.9, 65520, 3e38],
            ],
            dtype=np.float32,
        )
        expected = near.astype(dtype.numpy).astype(np.float32)
    widened, narrowed = tcompile.compile(lambda a, b: (a.float(), b.to(dtype)), backend="c")(
        tcompile.from_numpy(every), tcompile.from_numpy(near)
    )
    np.testing.assert_array_equal(widened.numpy(), wide)
    np.testing.assert_array_equal(narrowed.float().numpy(), expected)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3_000_001,), 0), ((300_000, 5), 0), ((2, 200_000, 9), 1), ((20, 100_003), 1)],
)
def test_long_sums_stay_accurate(shape, dim):
    values = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    got = tcompile.compile(lambda x: x.sum(dim), backend="c")(tcompile.from_numpy(values))
    np.testing.assert_allclose(got.numpy(), values.sum(dim, dtype=np.float64), rtol=4e-7)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_nan_survives_arithmetic_on_half_types(name):
    def fn(x):
        top = x.amax(-1, keepdim=True)
        return x - top, x * x.amin(0), x.maximum(x.flip(1)) + 1, -top.where(x > 0, x) / 3

    x = tcompile.arange(40.0).view(2, 20).to(getattr(tcompile, name))
    x[0, 3] = math.nan
    assert_same(tcompile.compile(fn, backend="c")(x), fn(x))


def test_sines_and_cosines_reach_their_peaks():
    angles = tcompile.tensor([0, np.pi, -np.pi, 2 * np.pi])
    cosines, sines = tcompile.compile(lambda x: (x.cos(), (x + np.pi / 2).sin()), backend="c")(
        angles
    )
    assert cosines.tolist() == sines.tolist() == [1, -1, -1, 1]
