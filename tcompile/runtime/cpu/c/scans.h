/* Steps of a scan. Each takes a vector of terms, and what is carried from the step before.
 *
 * `along` a row, the first n lanes are neighbours, which are taken one by one, from the last if
 * `back`. `across` rows, each lane has a scan of its own.
 */
#ifndef TCOMPILE_SCANS_H
#define TCOMPILE_SCANS_H
#include "functions.h"

#define TWO_BACK(i, n, ...) IF_LANE(i + 1, n, __VA_ARGS__) IF_LANE(i, n, __VA_ARGS__)
#define FOUR_BACK(i, n, ...) TWO_BACK(i + 2, n, __VA_ARGS__) TWO_BACK(i, n, __VA_ARGS__)
#if W == 16
#define FOR_LANES_BACK(n, ...) { FOUR_BACK(12, n, __VA_ARGS__) FOUR_BACK(8, n, __VA_ARGS__) FOUR_BACK(4, n, __VA_ARGS__) FOUR_BACK(0, n, __VA_ARGS__) }
#else
#define FOR_LANES_BACK(n, ...) { FOUR_BACK(4, n, __VA_ARGS__) FOUR_BACK(0, n, __VA_ARGS__) }
#endif
#define IN_ORDER(...) if (!back) FOR_LANES(n, __VA_ARGS__) else FOR_LANES_BACK(n, __VA_ARGS__)
/* A vector of the value of `next` after each lane. Setting a wide vector's lanes would be slow. */
#define RUNNING(T, next) ({ T each[W < 8 ? 8 : W] = {0}; IN_ORDER(each[l] = next;) (v##T)EACH_LANE(W, each[l]); })

#define SCAN(name, T, next, combine)                                                               \
    INLINE v##T name##_along_##T(T *total, v##T x, int n, int back) { return RUNNING(T, *total = next); } \
    INLINE v##T name##_across_##T(v##T *total, v##T x) { return *total = combine(*total, x); }
#define SCANS(T)                                                                                   \
    SCAN(sum, T, *total + x[l], ADD)                                                               \
    SCAN(prod, T, *total * x[l], MUL)                                                              \
    SCAN(max, T, x[l] != x[l] ? x[l] : x[l] > *total ? x[l] : *total, maximum_##T)                 \
    SCAN(min, T, x[l] != x[l] ? x[l] : x[l] < *total ? x[l] : *total, minimum_##T)
SCANS(f32) SCANS(f64) SCANS(i32) SCANS(i64)

/* It carries its last result times the last factor. A zero times anything is zero. */
INLINE f64 recur(f64 *carry, f64 term, f64 factor) {
    const f64 total = *carry + term;
    return *carry = factor == 0 || total == 0 ? 0 : factor * total, total;
}
INLINE vf64 recurrence_along_f64(f64 *carry, vf64 x, vf64 factor, int n, int back) {
    return RUNNING(f64, recur(carry, x[l], factor[l]));
}
BY_HALVES(times_or_zero, f64, CHOOSE((a == 0) | (b == 0), D(0), a * b))
INLINE vf64 recurrence_across_f64(vf64 *carry, vf64 x, vf64 factor) {
    const vf64 total = *carry + x;
    return *carry = times_or_zero(factor, total), total;
}

BY_HALVES(decay, f64, CHOOSE(a == b, D(1), exp_half(a - b)))
INLINE vf64 decayedsum_along_f64(f64 *total, f64 *last, vf64 x, vf64 level, int n, int back) {
    const vf64 factor = decay(RUNNING(f64, ({ const f64 before = *last; *last = level[l]; before; })), level);
    return RUNNING(f64, *total = factor[l] * *total + x[l]);
}
INLINE vf64 decayedsum_across_f64(vf64 *total, vf64 *last, vf64 x, vf64 level) {
    const vf64 factor = decay(*last, level);
    return *last = level, *total = factor * *total + x;
}

#endif
