"""Edge cases of single ops, each run eagerly and compiled."""

from kit import INF, NAN, both, both_attempts, const, grid, leaf


def case_promotion_with_python_scalars(xp):
    """A Python scalar changes the dtype only when it is of a higher kind (bool, integer, float)."""
    return both(
        xp,
        lambda b, i, h: (b + True, b + 1, b * 1.5, i + 2, i * 0.5, i / 2, h * 2.5, h + 3, 2 - i),
        const(xp, [True, False]),
        const(xp, [3, -5], xp.int32),
        const(xp, [1.5, -2.0], xp.float16),
    )


def case_promotion_with_zero_dim_tensors(xp):
    """A 0-dim tensor does not widen a dimensioned tensor of the same kind."""
    return both(
        xp,
        lambda f, i, d0, l0: (f * d0, f * d0.reshape(1), i + l0, i * d0, d0 + l0, i + f),
        leaf(xp),
        const(xp, [1, 2, 3], xp.int32),
        leaf(xp, 0.5, xp.float64),
        const(xp, 7),
    )


def case_reduction_dtypes(xp):
    """Sums of bools and small integers are int64, while max keeps the dtype."""
    return both(
        xp,
        lambda b, i: (b.sum(), i.sum(), i.cumsum(0), i.max(), b.any(), b.all()),
        const(xp, [True, True, False]),
        const(xp, [100, 100, 100], xp.int8),
    )


def case_integer_division_signs(xp):
    """// and % round down and follow the divisor's sign; trunc and fmod round towards zero."""
    return both(
        xp,
        lambda a, b: (
            a // b,
            a % b,
            xp.div(a, b, rounding_mode="trunc"),
            xp.fmod(a, b),
            a // 4,
            a % -4,
        ),
        const(xp, [7, -7, 7, -7, -6, 0]),
        const(xp, [2, 2, -2, -2, 3, -5]),
    )


def case_float_remainder(xp):
    """A float remainder has the divisor's sign, and gradients for both operands."""
    return both(
        xp,
        lambda a, b: (a % b, xp.fmod(a, b)),
        leaf(xp, [5.5, -5.5, 5.5, -5.5]),
        leaf(xp, [2.0, 2.0, -2.0, -2.0]),
    )


def case_integer_division_by_zero(xp):
    """Integer division by zero is an error and not a crash."""
    a = const(xp, [4, -9])
    return both_attempts(
        xp, lambda a, b: a // b + a % b, (a, const(xp, [2, 0])), (a, const(xp, [2, 4]))
    )


def case_nan_in_pointwise_selection(xp):
    """maximum, minimum, clamp and relu pass a NaN on from either side."""
    return both(
        xp,
        lambda a, b: (
            xp.maximum(a, b),
            xp.minimum(a, b),
            a.clamp(-1, 1),
            a.clamp(min=0),
            xp.relu(a),
        ),
        const(xp, [NAN, 2.0, -3.0, NAN]),
        const(xp, [1.0, NAN, 0.0, NAN]),
    )


def case_nan_in_reductions(xp):
    """max, min and their arg forms choose a NaN wherever it stands."""
    return both(
        xp,
        lambda x: (x.max(), x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)),
        const(xp, [[NAN, 1.0, 2.0], [1.0, NAN, INF], [-INF, 1.0, NAN], [3.0, 1.0, 2.0]]),
    )


def case_gradient_of_a_nan_extreme(xp):
    """amax and amin give NaNs all along the row. max() and the infinity norm choose the NaN."""
    x = leaf(xp, [[1.0, NAN, 3.0], [1.0, 2.0, 2.0]])
    extremes = (
        *(lambda t: t.amax(1), lambda t: t.amin(), lambda t: t.max(), lambda t: t.min()),
        lambda t: xp.linalg.vector_norm(t, INF, dim=1),
        lambda t: xp.linalg.matrix_norm(t, 1),
        lambda t: xp.nn.functional.max_pool1d(t, 3),
    )
    return [both(xp, f, x) for f in extremes]


def case_ties_in_max(xp):
    """max() and amax share the gradient among ties, and max(dim) gives it to the first."""
    x = leaf(xp, [[3.0, 1.0, 3.0], [2.0, 2.0, 2.0]])
    return [
        both(xp, f, x) for f in (lambda t: t.max(), lambda t: t.amax(1), lambda t: tuple(t.max(1)))
    ]


def case_gradients_at_kinks(xp):
    """At the kink, relu and abs have gradient 0, and maximum gives half to each side."""
    x = leaf(xp, [0.0, 1.0, -1.0])
    return (
        both(xp, lambda t: t.relu(), x),
        both(xp, lambda t: t.abs(), x),
        both(xp, lambda a, b: xp.maximum(a, b), x, leaf(xp, [0.0, 1.0, 5.0])),
    )


def case_softmax_extremes(xp):
    """softmax is stable for huge logits, gives 0 for -inf, and NaN for a row that is all -inf."""
    x = leaf(xp, [[1000.0, 1001.0, 999.0], [0.0, -INF, 1.0], [-INF, -INF, -INF]])
    return both(xp, lambda t: t.softmax(-1), x), both(
        xp, lambda t: (t.log_softmax(-1), t.logsumexp(-1)), x.detach()
    )


def case_variance_with_large_mean(xp):
    """var and std stay accurate when the mean dwarfs the spread."""
    return both(
        xp,
        lambda x: (x.var(), x.std(), x.var(correction=0)),
        const(xp, [100000.0 + k for k in (1, 3, -2, 6, 0, 4, -5, 1)]),
    )


def case_pow_at_zero(xp):
    """pow has finite gradients at a zero base wherever the limit exists, and x ** 0 has gradient 0."""
    x = leaf(xp, [0.0, 2.0, -3.0])
    return (
        [
            both(xp, f, x)
            for f in (lambda t: t**0, lambda t: t**1, lambda t: t**2, lambda t: t**0.5)
        ],
        both(xp, lambda a, b: a**b, leaf(xp, [0.0, 0.0, 0.0, 2.0]), leaf(xp, [0.0, 1.0, 2.0, 0.0])),
    )


def case_where_with_nan_in_dead_branch(xp):
    """where hides a dead branch's NaN in the value, but 0 times its NaN derivative is still NaN."""
    x = leaf(xp, [4.0, -1.0, 0.0])
    return (
        both(xp, lambda t: xp.where(t > 0, t.sqrt(), t), x),
        both(xp, lambda t: xp.where(t > 0, xp.where(t > 0, t, 1.0).sqrt(), t), x),
    )


def case_empty_reductions(xp):
    """Over nothing, sum is 0, prod is 1, mean is NaN, and max is an error."""
    x = grid(xp, 0, 2)
    return (
        both(xp, lambda t: (t.sum(0), t.prod(0), t.mean(0), t.sum(1), t.t() @ t), x),
        both_attempts(xp, lambda t: t.max(), (x,)),
    )


def case_duplicate_indices(xp):
    """Gradients add up over repeated indices."""
    x, i = grid(xp, 3, 2), const(xp, [2, 0, 2, 2])
    forms = (
        lambda t, i: t[i],
        lambda t, i: t.index_select(0, i),
        lambda t, i: t[:, 0].gather(0, i),
        lambda t, i: xp.nn.functional.embedding(i, t),
    )
    return [both(xp, f, x, i) for f in forms]


def case_negative_and_out_of_range_indices(xp):
    """Indexing wraps a negative index once and rejects anything outside the range."""
    x = xp.arange(4.0)
    return both_attempts(
        xp, lambda t, i: t[i] * 2, *[(x, const(xp, i)) for i in ([-1, -4], [0, 4], [-5, 0], [3, 0])]
    )


def case_ignore_index(xp):
    """Ignored targets add no loss and no gradient and are not counted in the mean."""
    F, x = xp.nn.functional, grid(xp, 3, 4)
    return (
        both(xp, lambda t, y: F.cross_entropy(t, y), x, const(xp, [1, -100, 3])),
        both(
            xp,
            lambda t, y: F.cross_entropy(t, y, ignore_index=0, reduction="none"),
            x,
            const(xp, [0, 2, 0]),
        ),
    )


def case_half_precision_accumulates_wide(xp):
    """float16 and bfloat16 sums, means and matmuls accumulate in float32."""
    return [
        both(
            xp,
            lambda t: (t.sum(), t.mean(), t.reshape(1, -1) @ t.reshape(-1, 1)),
            xp.ones(4096, dtype=d),
        )
        for d in (xp.float16, xp.bfloat16)
    ]


def case_no_unsafe_algebra(xp):
    """x * 0, x - x and x / x keep their NaNs, and x != x finds them."""
    return both(
        xp, lambda x: (x * 0, x - x, x / x, x != x, x == x), const(xp, [INF, NAN, 0.0, 2.0])
    )
