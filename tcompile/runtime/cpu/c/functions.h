/* The pointwise primitives on vectors, named <primitive>_<register type>.
 *
 * The float32 polynomials are minimax fits; tests/codegen/test_c_functions.py holds their error in ulps.
 */
#ifndef TCOMPILE_FUNCTIONS_H
#define TCOMPILE_FUNCTIONS_H
#include "functions_f64.h"

#define INF __builtin_inff()
#define SIGN_BIT ((i32)0x80000000)
#define F(x) splat_f32(x)

/* `at_most` and `at_least` keep a NaN in x. */
#if defined(AVX512)
INLINE vf32 mad(vf32 a, vf32 b, vf32 c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, ALL_LANES, USUAL_ROUNDING); }
INLINE vf32 at_most(vf32 x, vf32 top) { return INSTRUCTION("vminps %2, %1, %0", vf32, "v"(top), "v"(x)); }
INLINE vf32 at_least(vf32 x, vf32 bottom) { return INSTRUCTION("vmaxps %2, %1, %0", vf32, "v"(bottom), "v"(x)); }
INLINE vf32 sqrt_f32(vf32 x) { return INSTRUCTION("vsqrtps %1, %0", vf32, "v"(x)); }
INLINE vf32 floor_f32(vf32 x) { return INSTRUCTION("vrndscaleps $9, %1, %0", vf32, "v"(x)); }
INLINE vf32 round_f32(vf32 x) { return INSTRUCTION("vrndscaleps $8, %1, %0", vf32, "v"(x)); }
#elif defined(AVX2)
INLINE vf32 mad(vf32 a, vf32 b, vf32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
INLINE vf32 at_most(vf32 x, vf32 top) { return __builtin_ia32_minps256(top, x); }
INLINE vf32 at_least(vf32 x, vf32 bottom) { return __builtin_ia32_maxps256(bottom, x); }
INLINE vf32 sqrt_f32(vf32 x) { return __builtin_ia32_sqrtps256(x); }
INLINE vf32 floor_f32(vf32 x) { return __builtin_ia32_roundps256(x, 9); }
INLINE vf32 round_f32(vf32 x) { return __builtin_ia32_roundps256(x, 8); }
#else
INLINE vf32 at_most(vf32 x, vf32 top) { return select_f32(top < x, top, x); }
INLINE vf32 at_least(vf32 x, vf32 bottom) { return select_f32(bottom > x, bottom, x); }
#ifdef NEON
INLINE vf32 mad(vf32 a, vf32 b, vf32 c) { return INSTRUCTION("fmla %0.4s, %1.4s, %2.4s", vf32, "w"(a), "w"(b), "0"(c)); }
INLINE vf32 sqrt_f32(vf32 x) { return INSTRUCTION("fsqrt %0.4s, %1.4s", vf32, "w"(x)); }
INLINE vf32 floor_f32(vf32 x) { return INSTRUCTION("frintm %0.4s, %1.4s", vf32, "w"(x)); }
INLINE vf32 round_f32(vf32 x) { return INSTRUCTION("frintn %0.4s, %1.4s", vf32, "w"(x)); }
#else
INLINE vf32 mad(vf32 a, vf32 b, vf32 c) { return a * b + c; }
BY_LANE(sqrt, f32, __builtin_sqrtf(a[l]))
BY_LANE(floor, f32, __builtin_floorf(a[l]))
BY_LANE(round, f32, __builtin_rintf(a[l]))
#endif
#endif

INLINE vf32 abs_f32(vf32 x) { return (vf32)((vi32)x & ~SIGN_BIT); }
INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vi32)size | ((vi32)x & SIGN_BIT)); }
INLINE vf32 copysign_f32(vf32 size, vf32 x) { return with_sign_of(abs_f32(size), x); }
INLINE vf32 maximum_f32(vf32 a, vf32 b) { return (vf32)((vi32)at_least(a, b) | (b != b)); }
INLINE vf32 minimum_f32(vf32 a, vf32 b) { return (vf32)((vi32)at_most(a, b) | (b != b)); }
INLINE vi32 maximum_i32(vi32 a, vi32 b) { return select_i32(a < b, b, a); }
INLINE vi32 minimum_i32(vi32 a, vi32 b) { return select_i32(b < a, b, a); }

/* The kernel reports a zero divisor; these only have to keep the processor from trapping. */
INLINE i64 whole_power(i64 base, i64 exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    i64 result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
#define INTEGERS(T)                                                                                \
    INLINE v##T abs_##T(v##T a) { return maximum_##T(a, -a); }                                     \
    BY_LANE2(quotient, T, b[l] == -1 ? -a[l] : b[l] ? a[l] / b[l] : 0)                             \
    BY_LANE2(fmod, T, b[l] == -1 || !b[l] ? 0 : a[l] % b[l])                                       \
    BY_LANE2(pow, T, whole_power(a[l], b[l]))
INTEGERS(i32) INTEGERS(i64)

/* An index from a tensor. A bad one is reported, and 0 stands in for it. */
INLINE i64 checked_index(i64 index, i64 size, int wraps, int *errors, int error) {
    if (wraps && index < 0) index += size;
    if (__builtin_expect((u64)index < (u64)size, 1)) return index;
    return *errors |= error, 0;
}

/* The functions that end in _each work in place on `count` vectors, a constant up to 4, and take each
 * step for all of them in turn. A processor looks too few instructions ahead to overlap whole
 * functions, whose steps each wait for the last. */
#define EACH(...) { IF_VECTOR(0, __VA_ARGS__) IF_VECTOR(1, __VA_ARGS__) IF_VECTOR(2, __VA_ARGS__) IF_VECTOR(3, __VA_ARGS__) }
#define IF_VECTOR(i, ...) if (i < count) { enum { u = i }; __VA_ARGS__; }
#define FOR_ONE_VECTOR(name) INLINE vf32 name##_f32(vf32 x) { return name##_each(&x, 1), x; }

/* Splits x into k ln 2 + r, and leaves r. The low bits of `biased` are k + bias. */
INLINE void exp_remainder_each(vf32 *x, f32 bias, vu32 *biased, int count) {
    vf32 minus_k[4];
    EACH(biased[u] = (vu32)mad(x[u], F(1.44269504f), F(0x1.8p23f + bias)))
    EACH(minus_k[u] = (0x1.8p23f + bias) - (vf32)biased[u])
    EACH(x[u] = mad(minus_k[u], F(0.693359375f), x[u]))
    EACH(x[u] = mad(minus_k[u], F(-2.12194440e-4f), x[u]))
}
INLINE void exp_series_each(vf32 *p, const vf32 *r, int count) { /* (e^r - 1 - r) / r^2 */
    EACH(p[u] = mad(F(1.388250758e-03f), r[u], F(8.366580475e-03f)))
    EACH(p[u] = mad(p[u], r[u], F(4.166720182e-02f)))
    EACH(p[u] = mad(p[u], r[u], F(1.666654318e-01f)))
    EACH(p[u] = mad(p[u], r[u], F(4.999999814e-01f)))
}
/* e^r 2^k, given k + 254. Two factors reach the denormals, and overflow. At the lower clamp both
 * are zero, so that a masked softmax does not pay for an underflow. */
INLINE vf32 exp_clamp(vf32 x) { return at_least(at_most(x, F(89.f)), F(-176.f)); }
INLINE void exp_scaled_each(vf32 *r, const vu32 *biased, int count) {
    vf32 p[4];
    exp_series_each(p, r, count);
    EACH(p[u] = mad(p[u], r[u], F(1.f)))
    EACH(p[u] = mad(p[u], r[u], F(1.f)))
    EACH(const vu32 half = biased[u] >> 1 << 23; r[u] = p[u] * (vf32)half * (vf32)((biased[u] << 23) - half))
}
INLINE void exp_each(vf32 *x, int count) {
    vu32 biased[4];
    EACH(x[u] = exp_clamp(x[u]))
    exp_remainder_each(x, 254, biased, count);
    exp_scaled_each(x, biased, count);
}
FOR_ONE_VECTOR(exp)

INLINE void small_expm1_each(vf32 *x, int count) { /* |x| < 80 */
    vu32 biased[4];
    vf32 p[4];
    exp_remainder_each(x, 127, biased, count);
    exp_series_each(p, x, count);
    EACH(p[u] = mad(p[u], x[u] * x[u], x[u]))
    EACH(const vf32 scale = (vf32)(biased[u] << 23); x[u] = mad(p[u], scale, scale - 1.f))
}
FOR_ONE_VECTOR(small_expm1)
INLINE vf32 expm1_f32(vf32 x) {
    return with_sign_of(select_f32(x > 20.f, exp_f32(x), small_expm1_f32(at_least(x, F(-20.f)))), x);
}
INLINE void tanh_each(vf32 *x, int count) {
    vf32 t[4];
    EACH(t[u] = at_most(abs_f32(x[u] + x[u]), F(20.f)))
    small_expm1_each(t, count);
    EACH(t[u] = t[u] / (t[u] + 2.f))
    EACH(x[u] = with_sign_of(t[u], x[u]))
}
FOR_ONE_VECTOR(tanh)

/* The lanes that are not positive, normal and finite. */
INLINE vi32 unusual(vf32 x) { return (vi32)x + 0x7f800000 > (i32)0xfeffffff; }
/* Splits such an x into 2^k (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)), and returns f. */
INLINE vf32 log_fraction(vf32 x, vi32 *k) {
    *k = ((vi32)x - 0x3f3504f3) >> 23;
    return (vf32)((vi32)x - (*k << 23)) - 1.f;
}
INLINE vf32 log_of_parts(vf32 f, vi32 k) {
    vf32 n = CONVERT(k, vf32), p = mad(mad(F(-7.634429908e-02f), f, F(1.276155036e-01f)), f, F(-1.316019505e-01f));
    p = mad(mad(mad(p, f, F(1.420176247e-01f)), f, F(-1.662335648e-01f)), f, F(2.000122667e-01f));
    p = mad(mad(mad(p, f, F(-2.500082106e-01f)), f, F(3.333333171e-01f)), f, F(-0.5f));
    return mad(n, F(0.693359375f), mad(p, f * f, n * -2.12194440e-4f) + f);
}
/* y, but the logarithm where x is zero, negative or not finite. */
INLINE vf32 with_special_logs(vf32 y, vf32 x) {
    return (vf32)((vi32)select_f32(x == 0.f, F(-INF), select_f32(x < INF, y, x)) | (x < 0.f));
}
INLINE vf32 log_f32(vf32 x) {
    vi32 k;
    vf32 f = log_fraction(x, &k);
    if (__builtin_expect(!any(unusual(x)), 1)) return log_of_parts(f, k);
    vi32 tiny = x < 0x1p-126f;
    f = log_fraction(select_f32(tiny, x * 0x1p23f, x), &k);
    return with_special_logs(log_of_parts(f, k - (tiny & 23)), x);
}
INLINE vf32 log1p_f32(vf32 x) {
    vi32 k;
    vf32 u = 1.f + x, f = log_fraction(u, &k);
    vf32 y = log_of_parts(f, k) + (x - (u - 1.f)) / u; /* x - (u - 1) is what the addition lost */
    return with_sign_of(__builtin_expect(any(unusual(u)), 0) ? with_special_logs(y, u) : y, x);
}

/* libm, for the lanes that the functions below leave to it. */
#define RARE(name)                                                                                 \
    static __attribute__((noinline, cold, unused)) vf32 rare_##name(vi32 rare, vf32 a, vf32 b, vf32 y) { \
        LANES(W) if (rare[l]) y[l] = __builtin_##name##f(a[l], b[l]);                              \
        return y;                                                                                  \
    }
RARE(pow) RARE(fmod) RARE(atan2)

/* Exact: with a quotient this small, the product fits a float64. */
INLINE vf32 fmod_f32(vf32 x, vf32 y) {
    vf64 a = CONVERT(abs_f32(x), vf64), b = CONVERT(abs_f32(y), vf64);
    vf32 rest = with_sign_of(CONVERT(a - CONVERT(CONVERT(a / b, vi32), vf64) * b, vf32), x);
    vi32 rare = ~((abs_f32(x) < abs_f32(y) * 0x1p27f) & (abs_f32(y) < INF));
    return __builtin_expect(any(rare), 0) ? rare_fmod(rare, x, y, rest) : rest;
}

INLINE vf32 atan2_f32(vf32 y, vf32 x) {
    vi32 steep = abs_f32(x) < abs_f32(y), behind = (vi32)x >> 31;
    vf32 t = abs_f32(select_f32(steep, x, y) / select_f32(steep, y, x)), s = t * t;
    vf32 p = mad(mad(F(2.920687788e-03f), s, F(-1.636791159e-02f)), s, F(4.321183639e-02f));
    p = mad(mad(mad(p, s, F(-7.552212413e-02f)), s, F(1.066600385e-01f)), s, F(-1.421105513e-01f));
    vf32 angle = mad(mad(mad(p, s, F(1.999377282e-01f)), s, F(-3.333315274e-01f)) * s, t, t);
    vf32 quarters = select_f32(steep, F(1.f), select_f32(behind, F(2.f), F(0.f)));
    angle = (vf32)((vi32)angle ^ ((steep ^ behind) & SIGN_BIT));
    angle = with_sign_of(mad(quarters, F(1.57079637f), mad(quarters, F(-4.37113883e-8f), angle)), y);
    return __builtin_expect(any(t != t), 0) ? rare_atan2(t != t, y, x, angle) : angle;
}

/* For a small constant n. In float64, so that only the result is rounded. */
INLINE vf32 whole_pow_f32(vf32 x, int n) {
    vf64 base = CONVERT(x, vf64), result = splat_f64(1);
#define SQUARE_IN(bit) if ((n < 0 ? -n : n) & bit) result *= base; base *= base;
    SQUARE_IN(1) SQUARE_IN(2) SQUARE_IN(4) SQUARE_IN(8)
    return CONVERT(n < 0 ? 1 / result : result, vf32);
}

/* e^(y log |x|), with the exponent in float64: its error is the result's relative error. */
INLINE vf32 pow_f32(vf32 x, vf32 y) {
    vi32 k, zero = (x == 0.f) & (y > 0.f);
    vf32 size = select_f32(zero, F(1.f), abs_f32(x));
    vf64 f = CONVERT(log_fraction(size, &k), vf64), s = f / (f + 2.), z = s * s, zz = z * z;
    vf64 series = (2. + z * (2. / 3)) + zz * ((2. / 5 + z * (2. / 7)) + zz * (2. / 9 + z * 0.1861));
    vf64 exponent = CONVERT(y, vf64) * (CONVERT(k, vf64) * 0.6931471805599453 + s * series);
    vf32 high = CONVERT(exponent, vf32), clamped = exp_clamp(high);
    vf32 low = (vf32)((vi32)CONVERT(exponent - CONVERT(high, vf64), vf32) & (high == clamped));
    vu32 biased;
    vf32 r = clamped;
    exp_remainder_each(&r, 254, &biased, 1);
    r += low;
    exp_scaled_each(&r, &biased, 1);
    vi32 odd = CONVERT(y, vi32) << 31, whole = round_f32(y) == y;
    vi32 bits = ((vi32)r & ~zero) | ((vi32)x & odd & whole) | ((x < 0.f) & ~whole);
    vi32 rare = unusual(size) | ~(abs_f32(y) < 0x1p30f);
    return __builtin_expect(any(rare), 0) ? rare_pow(rare, x, y, (vf32)bits) : (vf32)bits;
}

INLINE void erf_each(vf32 *x, int count) {
    vf32 a[4], s[4], p[4], q[4];
    EACH(a[u] = at_most(abs_f32(x[u]), F(4.f)))
    EACH(q[u] = mad(F(-9.750579362e-06f), a[u], F(3.080314154e-04f)))
    EACH(q[u] = mad(q[u], a[u], F(-3.582617473e-03f)))
    EACH(q[u] = mad(q[u], a[u], F(2.363603574e-02f)))
    EACH(q[u] = mad(q[u], a[u], F(-1.060912799e-01f)))
    EACH(q[u] = mad(q[u], a[u], F(-6.352388576e-01f)))
    EACH(q[u] = mad(q[u], a[u], F(-1.286270734e-01f))) /* log(erfc a) / a + 1 */
    EACH(q[u] = mad(q[u], a[u], -a[u]))
    small_expm1_each(q, count);
    EACH(s[u] = a[u] * a[u])
    EACH(p[u] = mad(F(-6.222420876e-04f), s[u], F(5.035871815e-03f)))
    EACH(p[u] = mad(p[u], s[u], F(-2.679395463e-02f)))
    EACH(p[u] = mad(p[u], s[u], F(1.128252417e-01f)))
    EACH(p[u] = mad(p[u], s[u], F(-3.761255715e-01f)))
    EACH(p[u] = mad(p[u], s[u], F(1.283791585e-01f)))
    EACH(x[u] = with_sign_of(select_f32(a[u] < 0.875f, mad(p[u], a[u], a[u]), abs_f32(q[u])), x[u]))
}
FOR_ONE_VECTOR(erf)

/* sin(x + phase pi). The remainder is taken in float64, with pi in two parts. */
INLINE vf32 shifted_sine(vf32 x, f32 phase) {
    vf32 n = round_f32(mad(x, F(0.318309886f), F(phase)));
    vf64 turns = CONVERT(n - phase, vf64);
    vf32 r = CONVERT(CONVERT(x, vf64) - turns * 0x1.921fb544p1 - turns * 0x1.0b4611a626331p-33, vf32);
    vf32 s = r * r, p = mad(mad(F(-2.388714854e-08f), s, F(2.752541256e-06f)), s, F(-1.984087169e-04f));
    p = mad(mad(p, s, F(8.333331162e-03f)), s, F(-1.666666663e-01f));
    /* The polynomial stops one step short of a peak, and cos(0) must be 1. */
    vi32 is_peak = abs_f32(abs_f32(r) - 1.57079637f) < 0x1p-12f;
    vf32 y = select_f32(is_peak, select_f32(r < 0.f, F(-1.f), F(1.f)), mad(p * s, r, r));
    return (vf32)((vi32)y ^ CONVERT(n, vi32) << 31);
}
BY_LANE(far_sin, f32, __builtin_sinf(a[l]))
BY_LANE(far_cos, f32, __builtin_cosf(a[l]))
INLINE vf32 sin_f32(vf32 x) {
    vi32 far = abs_f32(x) > 3e4f;
    vf32 y = select_f32(x == 0.f, x, shifted_sine(x, 0));
    return any(far) ? select_f32(far, far_sin_f32(x), y) : y;
}
INLINE vf32 cos_f32(vf32 x) {
    vi32 far = abs_f32(x) > 3e4f;
    vf32 y = shifted_sine(x, 0.5f);
    return any(far) ? select_f32(far, far_cos_f32(x), y) : y;
}

/* The same bits as `uniform` in ir/special.py. */
INLINE vu32 mix_bits(vu32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}
INLINE vf32 random_of_halves(i64 key, vu32 low, vu32 high) {
    vu32 bits = mix_bits((mix_bits(low + (u32)key) ^ (u32)(key >> 32)) + high);
    return CONVERT((vi32)(bits >> 8), vf32) * 0x1p-24f;
}
INLINE vf32 random_i64(vi64 key, vi64 counter) {
    return random_of_halves(key[0], CONVERT(counter, vu32), CONVERT(counter >> 32, vu32));
}
INLINE vf32 random_from(vi64 key, i64 first) { /* for counters in a row, with no 64-bit lanes */
    const vu32 lanes = LANE_NUMBERS, low = (u32)first + lanes;
    return random_of_halves(key[0], low, (u32)(first >> 32) - (vu32)(low < lanes));
}

/* Combines the lanes as a tree, and leaves the result in all of them. */
#ifdef __clang__
#define SWAP_LANES(v, gap) ({ __typeof__(v) other; UNROLLED_LANES(W) other[l] = v[l ^ (gap)]; other; })
#else
#define SWAP_LANES(v, gap) __builtin_shuffle(v, __builtin_choose_expr(sizeof v[0] == 4, (vi32)LANE_NUMBERS, (vi64)LANE_NUMBERS) ^ (gap))
#endif
#define ADD(a, b) ((a) + (b))
#define MUL(a, b) ((a) * (b))
#define ACROSS_LANES(combine, v)                                                                   \
    if (W == 16) v = combine(v, SWAP_LANES(v, 8 % W));                                             \
    if (W >= 8) v = combine(v, SWAP_LANES(v, 4 % W));                                              \
    v = combine(v, SWAP_LANES(v, 2));                                                              \
    v = combine(v, SWAP_LANES(v, 1))

#endif
