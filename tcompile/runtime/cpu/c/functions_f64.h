/* The pointwise primitives on float64 vectors. They work on halves, each of which is one register.
 *
 * The polynomials are Taylor's. What has no vector form here calls libm for each lane.
 */
#ifndef TCOMPILE_FUNCTIONS_F64_H
#define TCOMPILE_FUNCTIONS_F64_H
#include "vector.h"

typedef f64 hf64 __attribute__((vector_size(W * 4)));
typedef i64 hi64 __attribute__((vector_size(W * 4)));
typedef u64 hu64 __attribute__((vector_size(W * 4)));
#define BY_HALVES(name, T, expression) /* of the halves a and b */                                 \
    INLINE v##T name(v##T first, v##T second) {                                                    \
        union { v##T whole; h##T half[2]; } x = {first}, y = {second};                             \
        { const h##T a = x.half[0], b = y.half[0]; x.half[0] = expression; }                       \
        { const h##T a = x.half[1], b = y.half[1]; x.half[1] = expression; }                       \
        return x.whole;                                                                            \
    }
#define UNARY_BY_HALVES(name, expression)                                                          \
    BY_HALVES(name##_halves, f64, expression)                                                      \
    INLINE vf64 name##_f64(vf64 x) { return name##_halves(x, x); }
#define CHOOSE(mask, a, b) ({ const hi64 m = (hi64)(mask); (__typeof__(a))((m & (hi64)(a)) | (~m & (hi64)(b))); })
#define D(x) ((x) - (hf64){0})
#define SIGN_BIT_64 (-0x7fffffffffffffffLL - 1)
#define LN2_HIGH 0x1.62e42feep-1 /* short, so that its multiples are exact */
#define LN2_LOW 0x1.a39ef35793c76p-33

#define LIBM(name, function) BY_LANE(name, f64, __builtin_##function(a[l]))
#define LIBM2(name) BY_LANE2(name, f64, __builtin_##name(a[l], b[l]))
LIBM(floor, floor) LIBM(round, rint) LIBM(erf, erf) LIBM(sin, sin) LIBM(cos, cos)
LIBM2(pow) LIBM2(atan2) LIBM2(fmod)

BY_HALVES(maximum_f64, f64, CHOOSE((a < b) | (b != b), b, a))
BY_HALVES(minimum_f64, f64, CHOOSE((b < a) | (b != b), b, a))
BY_HALVES(maximum_i64, i64, CHOOSE(a < b, b, a))
BY_HALVES(minimum_i64, i64, CHOOSE(b < a, b, a))
INLINE hf64 abs_half(hf64 x) { return (hf64)((hi64)x & ~SIGN_BIT_64); }
INLINE hf64 signed_half(hf64 size, hf64 x) { return (hf64)((hi64)size | ((hi64)x & SIGN_BIT_64)); }
INLINE hf64 clamp_half(hf64 x, f64 low, f64 high) { /* keeps a NaN */
    x = CHOOSE(x < low, D(low), x);
    return CHOOSE(x > high, D(high), x);
}
UNARY_BY_HALVES(abs, abs_half(a))
BY_HALVES(copysign_f64, f64, signed_half(abs_half(a), b))
#if defined(AVX512)
UNARY_BY_HALVES(sqrt, INSTRUCTION("vsqrtpd %1, %0", hf64, "v"(a)))
#elif defined(NEON)
UNARY_BY_HALVES(sqrt, INSTRUCTION("fsqrt %0.2d, %1.2d", hf64, "w"(a)))
#elif defined(AVX2)
UNARY_BY_HALVES(sqrt, __builtin_ia32_sqrtpd256(a))
#else
LIBM(sqrt, sqrt)
#endif

/* Splits x into k ln 2 + r, and returns e^r - 1. The low bits of `biased` are k + bias. */
INLINE hf64 exp_parts(hf64 x, f64 bias, hu64 *biased) {
    hf64 shifted = x * 1.4426950408889634 + (0x1.8p52 + bias), k = shifted - (0x1.8p52 + bias);
    hf64 r = x - k * LN2_HIGH - k * LN2_LOW, s = r * r;
    hf64 p = 1 / 479001600. + r * (1 / 6227020800.);
    p = 1 / 3628800. + r * (1 / 39916800.) + s * p, p = 1 / 40320. + r * (1 / 362880.) + s * p;
    p = 1 / 720. + r * (1 / 5040.) + s * p, p = 1 / 24. + r * (1 / 120.) + s * p;
    *biased = (hu64)shifted;
    return r + s * (1 / 2. + (r * (1 / 6.) + s * p));
}
INLINE hf64 exp_half(hf64 x) { /* two factors reach the denormals, and overflow */
    hu64 biased;
    hf64 p = exp_parts(clamp_half(x, -1418.1, 710), 2046, &biased);
    hu64 half = biased >> 1 << 52;
    return (1 + p) * (hf64)half * (hf64)((biased << 52) - half);
}
INLINE hf64 small_expm1_half(hf64 x) {
    hu64 biased;
    hf64 p = exp_parts(clamp_half(x, -40, 40), 1023, &biased), scale = (hf64)(biased << 52);
    return p * scale + (scale - 1);
}
INLINE hf64 tanh_half(hf64 x) {
    hf64 t = small_expm1_half(abs_half(x + x));
    return signed_half(t / (t + 2), x);
}
UNARY_BY_HALVES(exp, exp_half(a))
UNARY_BY_HALVES(expm1, signed_half(CHOOSE(a > 40, exp_half(a), small_expm1_half(a)), a))
UNARY_BY_HALVES(tanh, tanh_half(a))

/* For x = 2^k (1 + f). log(1 + f) = 2 atanh(s), and 2 s = f - s f. */
INLINE hf64 log_half(hf64 x) {
    hi64 tiny = (hi64)(x < 0x1p-1022);
    x = CHOOSE(tiny, x * 0x1p54, x);
    hu64 biased = ((hu64)x + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
    hf64 k = (hf64)(biased | 0x4330000000000000) - (0x1p52 + 1023) - (hf64)(tiny & (hi64)D(54.));
    hf64 f = (hf64)((hu64)x - ((biased - 1023) << 52)) - 1, s = f / (f + 2), z = s * s, zz = z * z;
    hf64 p = 2 / 15. + z * (2 / 17.) + zz * (2 / 19. + z * (2 / 21.));
    p = 2 / 3. + z * (2 / 5.) + zz * (2 / 7. + z * (2 / 9.) + zz * (2 / 11. + z * (2 / 13.) + zz * p));
    return k * LN2_HIGH + (f - (s * (f - z * p) - k * LN2_LOW));
}
/* y, but the logarithm where x is zero, negative or not finite. */
INLINE hf64 special_logs_half(hf64 y, hf64 x) {
    y = CHOOSE(x == 0, D(-__builtin_inf()), CHOOSE(x < __builtin_inf(), y, x));
    return (hf64)((hi64)y | (hi64)(x < 0));
}
UNARY_BY_HALVES(log, special_logs_half(log_half(a), a))
UNARY_BY_HALVES(log1p, signed_half(special_logs_half(log_half(1 + a) + (a - (1 + a - 1)) / (1 + a), 1 + a), a))

#endif
