"""Operators that work element by element."""

from table import N, between, error, given, ints, mask, positive, real, row

SPECIAL = given(
    [
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        1e-20,
        -1e-20,
        30.0,
        -30.0,
        1e30,
        -1e30,
        float("inf"),
        float("-inf"),
        float("nan"),
    ]
).fixed
UNARY = {
    real(N, 3): """
        abs asinh atan ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor frac neg rad2deg relu
        round sigmoid sign sin sinh square tanh trunc
    """,
    positive(N, 3): "log log10 log1p log2 reciprocal rsqrt sqrt",
    between(-0.95, 0.95, N, 3): "acos asin atanh erfinv tan",
    between(0.05, 0.95, N): "logit",
    between(1.1, 9, N): "acosh",
}
for values, names in UNARY.items():
    for name in names.split():
        row(f"torch.{name}(a), a.detach().clone().{name}_()", values)
        # Each element is compared alone, so that a large one hides no error in a small one.
        row(f"a.{name}().unbind()", SPECIAL, half=False)
row(
    "a.clone().sin_().add_(b).tanh_().mul(2).clamp_min_(0.1).log2_()",
    real(N, 3),
    real(3),
    half=False,
)
row("a.lgamma(), a.digamma()", positive(N), tolerance=2e-5, half=False)
row("a.copysign(b)", real(N, 1), real(3), order=1)
row("a.sinc()", real(N), order=1)
row("a.erfc().log()", between(0, 9, 40), half=False)
row("a.erfinv()", between(0.999, 1, 40), half=False, order=0)
row("a.lgamma(), a.digamma()", between(-20, 20, 9), half=False, order=1)
row("(2.0 ** a).log2().floor(), (10.0 ** a.clamp(0, 9)).log10().ceil()", given(range(-30, 60)))
row("torch.special.ndtr(a), torch.special.entr(a.abs()), torch.special.expit(a)", real(N))

for name in (
    "add",
    "sub",
    "mul",
    "div",
    "atan2",
    "maximum",
    "minimum",
    "fmax",
    "hypot",
    "logaddexp",
    "logaddexp2",
):
    row(f"torch.{name}(a, b)", real(N, 1), real(3))
for name in ("pow", "xlogy", "fmod", "remainder"):
    row(f"torch.{name}(a, b), torch.{name}(a, 1.5)", positive(N, 3), positive(3), half=False)
row(
    "a // b, a % b, a.fmod(b), a.div(b, rounding_mode='trunc'), a / b",
    ints(20, N, low=-20),
    ints(5, N, low=1),
)
row(
    "a << b, a >> b, a << 3, a >> 2, 1 << b, a & b, a | 3, a ^ b, ~a",
    ints(99, N, low=-99),
    ints(9, N),
)
row("a << b, a >> b", ints(99, 12, low=-99, dtype="int8"), ints(10, 12, low=-1, dtype="int8"))
row(
    "a + b, a * 2.5, a - b[0], b * 2, a > b",
    ints(5, N, dtype="int32"),
    real(N, dtype="float16").fixed,
    tolerance=4e-3,
    half=False,
)
row("a.logical_xor(b), a.logical_and(b), ~a, a.signbit()", mask(N), real(N).fixed)
row("a.clamp(-0.5, 0.5), a.clamp_min(0), a.clamp_max(b), a.clip(max=0.1)", real(N, 3), real(3))
row(
    "torch.where(m, a, b), a.where(m, 0.0), a.masked_fill(m, -1)", real(N, 3), real(3), m=mask(N, 1)
)
row(
    "a.lerp(b, 0.3), a.lerp(b, c), a.addcmul(b, c, value=2), a.addcdiv(b, c)",
    real(N),
    real(N),
    positive(N),
)
row("a.nan_to_num(), a.nan_to_num(1, 2, 3), a.isposinf(), a.isneginf(), a.isfinite()", SPECIAL)
row(
    "torch.fake_quantize_per_tensor_affine(a.float(), 0.25, 2, 0, 7)",
    real(N, 3),
    order=1,
    half=False,
)
row(
    "torch.fake_quantize_per_channel_affine(a.float(), b.float(), c, 1, -4, 3)",
    real(N, 3),
    between(0.1, 0.4, 3).fixed,
    ints(2, 3, dtype="int32"),
    order=1,
    half=False,
)
error("a + b", real(2), real(3))
error("a - a", mask(2))
error("a.add_(0.5)", ints(3, 2))
error("a.add_(1)", real(2))
error("a << 1", real(2))
error("a // (a * 0)", ints(3, 2))

row(
    "xs = [a * 1, b * 1]; torch._foreach_mul_(xs, 0.5); torch._foreach_lerp_(xs, [b, a], 0.1); "
    "torch._foreach_addcdiv(xs, [a, b], torch._foreach_exp(xs), [2, 3]), torch._foreach_norm(xs, ord=1)",
    real(N),
    real(N),
)
row("xs = [a.clone()]; torch._foreach_maximum_(xs, [b]); xs", real(N).fixed, real(N).fixed)
error("torch._foreach_add([a, a], [a])", real(2))
