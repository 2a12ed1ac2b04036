/* Vectors of W lanes, in the vector extensions that GCC and Clang share.
 *
 * Registers hold f32, f64, i32 or i64. Half types live in f32, narrow integers in i32, and a bool
 * is an i32 mask of all ones or none. Loads and stores take the number of lanes, n, to touch.
 * No system header is included: immintrin.h alone takes longer to parse than a kernel to build.
 */
#ifndef TCOMPILE_VECTOR_H
#define TCOMPILE_VECTOR_H
#include "processor.h"

#define INLINE static inline __attribute__((always_inline))
#if VECTOR_BYTES == 64
#define W 16
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define EVEN_LANES(low, high) PICK(low, high, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
#define ALTERNATE_LANES(low, high) PICK(low, high, 0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31)
#define EACH_LANE(n, x) {FOUR_LANES(0, n, x), FOUR_LANES(4, n, x), FOUR_LANES(8, n, x), FOUR_LANES(12, n, x)}
#define FOR_LANES(n, ...) { EIGHT_LANES(0, n, __VA_ARGS__) EIGHT_LANES(8, n, __VA_ARGS__) }
#elif VECTOR_BYTES == 32
#define W 8
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#define EVEN_LANES(low, high) PICK(low, high, 0, 2, 4, 6, 8, 10, 12, 14)
#define ALTERNATE_LANES(low, high) PICK(low, high, 0, 2, 4, 6, 9, 11, 13, 15)
#define EACH_LANE(n, x) {FOUR_LANES(0, n, x), FOUR_LANES(4, n, x)}
#define FOR_LANES(n, ...) { EIGHT_LANES(0, n, __VA_ARGS__) }
#else
#define W 4
#define LANE_NUMBERS {0, 1, 2, 3}
#define EVEN_LANES(low, high) PICK(low, high, 0, 2, 4, 6)
#define ALTERNATE_LANES(low, high) PICK(low, high, 0, 2, 5, 7)
#define EACH_LANE(n, x) {FOUR_LANES(0, n, x)}
#define FOR_LANES(n, ...) { TWO_LANES(0, n, __VA_ARGS__) TWO_LANES(2, n, __VA_ARGS__) }
#endif

/* The instruction set whose registers hold just one vector, if it is one that has special cases. */
#if W == 16 && NATIVE_BYTES == 64
#define AVX512 1
#define ALL_LANES ((u16)-1)
#define USUAL_ROUNDING 4
#elif W == 8 && NATIVE_BYTES >= 32
#define AVX2 1
#elif W == 4 && defined(__aarch64__)
#define NEON 1
#endif
/* One instruction, where GCC and Clang share no builtin that gives it. */
#ifdef NEON
#define INSTRUCTION(text, T, ...) ({ T result; __asm__(text : "=w"(result) : __VA_ARGS__); result; })
#else
#define INSTRUCTION(text, T, ...) ({ T result; __asm__(text : "=v"(result) : __VA_ARGS__); result; })
#endif

/* EACH_LANE is an initialiser, with x evaluated for each lane l below n. */
#define LANE(i, n, x) ({ const int l = i; l < (n) ? (x) : 0; })
#define FOUR_LANES(i, n, x) LANE(i, n, x), LANE(i + 1, n, x), LANE(i + 2, n, x), LANE(i + 3, n, x)
#define LANES(n) for (int l = 0; l < (n); l++)
#define UNROLLED_LANES(n) _Pragma("GCC unroll 16") LANES(n)
#define BY_LANE(name, T, expression)                                                               \
    INLINE v##T name##_##T(v##T a) { LANES(W) a[l] = expression; return a; }
#define BY_LANE2(name, T, expression)                                                              \
    INLINE v##T name##_##T(v##T a, v##T b) { LANES(W) a[l] = expression; return a; }
/* FOR_LANES is a statement for each lane l below n. */
#define IF_LANE(i, n, ...) { enum { l = i }; if (l < W && l < (n)) { __VA_ARGS__ } }
#define TWO_LANES(i, n, ...) IF_LANE(i, n, __VA_ARGS__) IF_LANE(i + 1, n, __VA_ARGS__)
#define EIGHT_LANES(i, n, ...) TWO_LANES(i, n, __VA_ARGS__) TWO_LANES(i + 2, n, __VA_ARGS__) TWO_LANES(i + 4, n, __VA_ARGS__) TWO_LANES(i + 6, n, __VA_ARGS__)
/* A statement for each of 2 or 4 neighbouring vectors u. Their long chains of operations then overlap. */
#define X2(...) { enum { u = 0 }; __VA_ARGS__ } { enum { u = 1 }; __VA_ARGS__ }
#define X4(...) X2(__VA_ARGS__) { enum { u = 2 }; __VA_ARGS__ } { enum { u = 3 }; __VA_ARGS__ }
#define CONVERT __builtin_convertvector
#ifdef __clang__
#define PICK __builtin_shufflevector
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

typedef unsigned char u8, b8;
typedef signed char i8;
typedef short i16;
typedef unsigned short u16, f16, bf16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define VECTOR(T) typedef T v##T __attribute__((vector_size(W * sizeof(T))));
VECTOR(u8) VECTOR(i8) VECTOR(i16) VECTOR(u16) VECTOR(i32) VECTOR(u32) VECTOR(i64) VECTOR(f32) VECTOR(f64)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE f64 as_f64(i64 bits) { f64 x; __builtin_memcpy(&x, &bits, 8); return x; }
INLINE vi32 first_lanes(int n) { return (vi32)LANE_NUMBERS < n; }
INLINE int any(vi32 mask) {
#if defined(AVX512)
    return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif defined(AVX2)
    return __builtin_ia32_movmskps256((vf32)mask) != 0;
#elif defined(NEON)
    return INSTRUCTION("umaxv %s0, %1.4s", vi32, "w"(mask))[0] != 0;
#else
    i32 found = 0;
    UNROLLED_LANES(W) found |= mask[l];
    return found != 0;
#endif
}

/* Memory */

/* Part of a vector goes through registers: a short memcpy is a call, and reading its result stalls. */
typedef u64 words2 __attribute__((vector_size(16)));
INLINE u64 read_word(const u8 *p, int bytes) {
    u64 word = 0;
    u32 four;
    u16 two;
    if (bytes >= 8) return __builtin_memcpy(&word, p, 8), word;
    if (bytes & 1) word = p[bytes - 1];
    if (bytes & 2) __builtin_memcpy(&two, p + (bytes & 4), 2), word = word << 16 | two;
    if (bytes & 4) __builtin_memcpy(&four, p, 4), word = word << 32 | four;
    return word;
}
INLINE void write_word(u8 *p, u64 word, int bytes) {
    if (bytes >= 8) return (void)__builtin_memcpy(p, &word, 8);
    if (bytes & 4) __builtin_memcpy(p, &word, 4), p += 4, word >>= 32;
    if (bytes & 2) __builtin_memcpy(p, &word, 2), p += 2, word >>= 16;
    if (bytes & 1) *p = word;
}
#define SHORT_PART(T) /* a vector of at most 16 bytes */                                           \
    INLINE v##T read_part_##T(const T *p, int n) {                                                 \
        const int bytes = n * sizeof(T);                                                           \
        words2 words = {read_word((u8 *)p, bytes), bytes > 8 ? read_word((u8 *)p + 8, bytes - 8) : 0}; \
        return (union { words2 words; v##T v; }){words}.v;                                         \
    }                                                                                              \
    INLINE void write_part_##T(T *p, v##T v, int n) {                                              \
        const int bytes = n * sizeof(T);                                                           \
        const words2 words = (union { v##T v; words2 words; }){v}.words;                           \
        write_word((u8 *)p, words[0], bytes);                                                      \
        if (bytes > 8) write_word((u8 *)p + 8, words[1], bytes - 8);                               \
    }
#define PART_BY_LANE(T)                                                                            \
    INLINE v##T read_part_##T(const T *p, int n) { return (v##T)EACH_LANE(n, p[l]); }              \
    INLINE void write_part_##T(T *p, v##T v, int n) { FOR_LANES(n, p[l] = v[l];) }
#define MASKED_PART(T)                                                                             \
    INLINE v##T read_part_##T(const T *p, int n) {                                                 \
        return n == 1 ? (v##T){*p} : (v##T)__builtin_ia32_maskloadps256((const vf32 *)p, first_lanes(n)); \
    }                                                                                              \
    INLINE void write_part_##T(T *p, v##T v, int n) {                                              \
        if (__builtin_constant_p(n)) __builtin_memcpy(p, &v, n * sizeof(T));                       \
        else __builtin_ia32_maskstoreps256((vf32 *)p, first_lanes(n), (vf32)v);                    \
    }
/* AVX-512 masks any load or store. `load` and `store` take a pointer and a vector of type AS. */
#define FIRST_BITS(n) ((u16)((1u << (n)) - 1))
#define PART_BY_BITS(T, AS, load, store)                                                           \
    INLINE v##T read_part_##T(const T *p, int n) { return (v##T)load((const void *)p, (AS){0}, FIRST_BITS(n)); } \
    INLINE void write_part_##T(T *p, v##T v, int n) { store((void *)p, (AS)v, FIRST_BITS(n)); }
/* Two registers. A HALF has T's own elements: GCC 12 can misplace the conversion to any others, and
 * then crashes. */
#define WIDE_PART_BY_BITS(T, HALF, load, store)                                                    \
    INLINE v##T read_part_##T(const T *p, int n) {                                                 \
        union { HALF half[2]; v##T whole; } x = {{                                                 \
            load((const void *)p, (HALF){0}, (u8)FIRST_BITS(n)),                                   \
            load((const void *)(p + 8), (HALF){0}, FIRST_BITS(n) >> 8)}};                          \
        return x.whole;                                                                            \
    }                                                                                              \
    INLINE void write_part_##T(T *p, v##T v, int n) {                                              \
        union { v##T whole; HALF half[2]; } x = {v};                                               \
        store((void *)p, x.half[0], (u8)FIRST_BITS(n));                                            \
        store((void *)(p + 8), x.half[1], FIRST_BITS(n) >> 8);                                     \
    }
typedef char bytes16 __attribute__((vector_size(16)));
#if defined(AVX512)
typedef f64 doubles8 __attribute__((vector_size(64)));
typedef i64 longs8 __attribute__((vector_size(64)));
#define BYTES_PART(T) PART_BY_BITS(T, bytes16, __builtin_ia32_loaddquqi128_mask, __builtin_ia32_storedquqi128_mask)
#define SHORTS_PART(T) PART_BY_BITS(T, vi16, __builtin_ia32_loaddquhi256_mask, __builtin_ia32_storedquhi256_mask)
#define WORDS_PART(T) PART_BY_BITS(T, vf32, __builtin_ia32_loadups512_mask, __builtin_ia32_storeups512_mask)
BYTES_PART(u8) BYTES_PART(i8) SHORTS_PART(i16) SHORTS_PART(u16) WORDS_PART(i32) WORDS_PART(f32)
WIDE_PART_BY_BITS(i64, longs8, __builtin_ia32_loaddqudi512_mask, __builtin_ia32_storedqudi512_mask)
WIDE_PART_BY_BITS(f64, doubles8, __builtin_ia32_loadupd512_mask, __builtin_ia32_storeupd512_mask)
#else
SHORT_PART(u8) SHORT_PART(i8) PART_BY_LANE(i64) PART_BY_LANE(f64)
#if W <= 8
SHORT_PART(i16) SHORT_PART(u16)
#else
PART_BY_LANE(i16) PART_BY_LANE(u16)
#endif
#ifdef AVX2
MASKED_PART(i32) MASKED_PART(f32)
#else
PART_BY_LANE(i32) PART_BY_LANE(f32)
#endif
#endif

#define PLAIN_ACCESS(T)                                                                            \
    typedef v##T unaligned_##T __attribute__((aligned(1)));                                        \
    INLINE v##T read_##T(const T *p, int n) { return n == W ? *(const unaligned_##T *)p : read_part_##T(p, n); } \
    INLINE void write_##T(T *p, v##T v, int n) {                                                   \
        if (n == W) *(unaligned_##T *)p = v;                                                       \
        else write_part_##T(p, v, n);                                                              \
    }                                                                                              \
    INLINE v##T splat_##T(T x) { return x - (v##T){0}; }
PLAIN_ACCESS(u8) PLAIN_ACCESS(i8) PLAIN_ACCESS(i16) PLAIN_ACCESS(u16)
PLAIN_ACCESS(i32) PLAIN_ACCESS(i64) PLAIN_ACCESS(f32) PLAIN_ACCESS(f64)

/* p[0], p[2], p[4] and so on. The second load starts early, so as not to read past the last. */
INLINE vf32 load_alternate_f32(const f32 *p, int n) {
    if (n != W) return (vf32)EACH_LANE(n, p[2 * l]);
    const vi32 low = (vi32)read_f32(p, W), high = (vi32)read_f32(p + W - 1, W);
    return (vf32)ALTERNATE_LANES(low, high);
}

/* tile[j][i] = from[i * stride + j], for elements of `size` bytes. */
enum { TILE = 64 };
INLINE void transpose(void *tile, const void *from, i64 stride, i64 rows, i64 columns, int size) {
    typedef i32 four __attribute__((vector_size(16), aligned(4)));
    const i64 whole_rows = size == 4 ? rows & -4 : 0, whole_columns = columns & -4;
    for (i64 i = 0; i < whole_rows; i += 4)
        for (i64 j = 0; j < whole_columns; j += 4) {
            const i32 *p = (const i32 *)from + i * stride + j;
            __builtin_prefetch(p + (8 + j / 4 % 4) * stride);
            four a = *(four *)p, b = *(four *)(p + stride), c = *(four *)(p + 2 * stride), d = *(four *)(p + 3 * stride);
            four ab0 = PICK(a, b, 0, 4, 1, 5), ab1 = PICK(a, b, 2, 6, 3, 7);
            four cd0 = PICK(c, d, 0, 4, 1, 5), cd1 = PICK(c, d, 2, 6, 3, 7);
            four *to = (four *)((i32 *)tile + j * TILE + i);
            to[0] = PICK(ab0, cd0, 0, 1, 4, 5), to[TILE / 4] = PICK(ab0, cd0, 2, 3, 6, 7);
            to[TILE / 2] = PICK(ab1, cd1, 0, 1, 4, 5), to[3 * TILE / 4] = PICK(ab1, cd1, 2, 3, 6, 7);
        }
    for (i64 i = 0; i < rows; i++)
        for (i64 j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            __builtin_memcpy((char *)tile + (j * TILE + i) * size, (const char *)from + (i * stride + j) * size, size);
}

INLINE i64 lanes_to_boundary(const f32 *p) { return -(i64)p / 4 & (W - 1); }

/* Past the cache, for results too large to stay there. The kernel ends with `fence`. */
INLINE void stream_f32(f32 *p, vf32 v, int n) {
#if (defined(AVX2) || defined(AVX512)) && !defined(__clang__)
#ifdef AVX512
    if (__builtin_expect(n == W && (i64)p % 64 == 0, 1)) return __builtin_ia32_movntps512(p, v);
#else
    if (__builtin_expect(n == W && (i64)p % 32 == 0, 1)) return __builtin_ia32_movntps256(p, v);
#endif
    if (n < W) { /* a plain store would fetch the line that its neighbours are streaming past */
        LANES(n) __builtin_ia32_movnti((i32 *)p + l, ((vi32)v)[l]);
        return;
    }
#elif defined(AVX2) || defined(AVX512)
    if (n == W && (i64)p % VECTOR_BYTES == 0) return __builtin_nontemporal_store(v, (vf32 *)p);
#endif
    write_f32(p, v, n);
}
INLINE void fence(void) {
#if defined(AVX2) || defined(AVX512)
    __builtin_ia32_sfence();
#endif
}

/* Selection and comparison */

INLINE vf32 select_f32(vi32 mask, vf32 a, vf32 b) {
#ifdef AVX2
    return __builtin_ia32_blendvps256(b, a, (vf32)mask);
#else
    return (vf32)((mask & (vi32)a) | (~mask & (vi32)b));
#endif
}
INLINE vi32 select_i32(vi32 mask, vi32 a, vi32 b) { return (vi32)select_f32(mask, (vf32)a, (vf32)b); }
INLINE vi64 select_i64(vi32 mask, vi64 a, vi64 b) {
    vi64 wide = CONVERT(mask, vi64);
    return (wide & a) | (~wide & b);
}
INLINE vf64 select_f64(vi32 mask, vf64 a, vf64 b) { return (vf64)select_i64(mask, (vi64)a, (vi64)b); }

/* GCC compares a vector wider than a register lane by lane, so 64-bit types go by halves. */
#define COMPARE_WIDE(name, op, T)                                                                  \
    INLINE vi32 name##_##T(v##T a, v##T b) {                                                       \
        typedef T half __attribute__((vector_size(W * 4)));                                        \
        union { v##T whole; half part[2]; } x = {a}, y = {b};                                      \
        vi32 low = (vi32)(x.part[0] op y.part[0]), high = (vi32)(x.part[1] op y.part[1]);          \
        return EVEN_LANES(low, high);                                                              \
    }
#define COMPARE(name, op)                                                                          \
    INLINE vi32 name##_f32(vf32 a, vf32 b) { return a op b; }                                      \
    INLINE vi32 name##_i32(vi32 a, vi32 b) { return a op b; }                                      \
    COMPARE_WIDE(name, op, f64) COMPARE_WIDE(name, op, i64)
COMPARE(less, <) COMPARE(less_equal, <=) COMPARE(equal, ==) COMPARE(not_equal, !=)

/* The narrow types: widen_ brings stored bits into a register, narrow_ takes them back. */

typedef short shorts8 __attribute__((vector_size(16)));
#if defined(AVX512) && !defined(__clang__) /* GCC converts by halves, in a dozen instructions */
INLINE vi32 widen_u8(vu8 v) { return __builtin_ia32_pmovzxbd512_mask((bytes16)v, (vi32){0}, ALL_LANES); }
INLINE vi32 widen_u16(vu16 v) { return __builtin_ia32_pmovzxwd512_mask((vi16)v, (vi32){0}, ALL_LANES); }
INLINE vu16 narrow_u16(vi32 v) { return (vu16)__builtin_ia32_pmovdw512_mask(v, (vi16){0}, ALL_LANES); }
#elif defined(AVX2) && !defined(__clang__)
typedef i64 longs2 __attribute__((vector_size(16)));
INLINE vi32 widen_u8(vu8 v) { return __builtin_ia32_pmovzxbd256((bytes16)(longs2){(i64)v}); }
INLINE vi32 widen_u16(vu16 v) { return __builtin_ia32_pmovzxwd256((shorts8)v); }
INLINE vu16 narrow_u16(vi32 v) { /* from 0 to 65535 */
    return (vu16)__builtin_ia32_packusdw128(__builtin_ia32_si_si256(v), __builtin_ia32_vextractf128_si256(v, 1));
}
#else
INLINE vu16 narrow_u16(vi32 v) { return CONVERT(v, vu16); }
INLINE vi32 widen_u8(vu8 v) { return CONVERT(CONVERT(v, vu16), vi32); }
INLINE vi32 widen_u16(vu16 v) { return CONVERT(v, vi32); }
#endif
INLINE vi32 widen_i8(vi8 v) { return CONVERT(CONVERT(v, vi16), vi32); }
INLINE vi32 widen_i16(vi16 v) { return CONVERT(v, vi32); }
INLINE vi32 widen_b8(vu8 v) { return widen_u8(v) != 0; }
INLINE vu8 narrow_u8(vi32 v) { return CONVERT(CONVERT(v, vu16), vu8); }
INLINE vi8 narrow_i8(vi32 v) { return (vi8)narrow_u8(v); }
INLINE vi16 narrow_i16(vi32 v) { return CONVERT(v, vi16); }
INLINE vu8 narrow_b8(vi32 v) { return narrow_u8(v & 1); }
INLINE vi32 fit_u8(vi32 v) { return v & 255; }
INLINE vi32 fit_i8(vi32 v) { return v << 24 >> 24; }
INLINE vi32 fit_i16(vi32 v) { return v << 16 >> 16; }

/* To nearest, ties to even. A NaN survives only if its low half is zero, as when it comes from bf16. */
INLINE vf32 round_bf16(vf32 x) { return (vf32)(((vu32)x + 0x7fff + ((vu32)x >> 16 & 1)) & 0xffff0000); }
INLINE vf32 fit_bf16(vf32 x) { return select_f32(x != x, splat_f32(__builtin_nanf("")), round_bf16(x)); }
INLINE vf32 widen_bf16(vu16 v) { return (vf32)(widen_u16(v) << 16); }
INLINE vu16 narrow_bf16(vf32 x) { return narrow_u16((vi32)((vu32)x >> 16)); }

#if defined(AVX512)
INLINE vu16 narrow_f16(vf32 x) { return (vu16)__builtin_ia32_vcvtps2ph512_mask(x, 0, (vi16){0}, ALL_LANES); }
INLINE vf32 widen_f16(vu16 v) { return __builtin_ia32_vcvtph2ps512_mask((vi16)v, (vf32){0}, ALL_LANES, USUAL_ROUNDING); }
INLINE vf32 fit_f16(vf32 x) { return widen_f16(narrow_f16(x)); }
#elif defined(AVX2) && defined(__F16C__)
INLINE vu16 narrow_f16(vf32 x) { return (vu16)__builtin_ia32_vcvtps2ph256(x, 0); }
#ifdef __clang__
typedef __fp16 halves __attribute__((vector_size(16)));
INLINE vf32 widen_f16(vu16 v) { return CONVERT((halves)v, vf32); }
#else
INLINE vf32 widen_f16(vu16 v) { return __builtin_ia32_vcvtph2ps256((shorts8)v); }
#endif
INLINE vf32 fit_f16(vf32 x) { return widen_f16(narrow_f16(x)); }
#elif defined(NEON)
INLINE vu16 narrow_f16(vf32 x) { return INSTRUCTION("fcvtn %0.4h, %1.4s", vu16, "w"(x)); }
INLINE vf32 widen_f16(vu16 v) { return INSTRUCTION("fcvtl %0.4s, %1.4h", vf32, "w"(v)); }
INLINE vf32 fit_f16(vf32 x) { return widen_f16(narrow_f16(x)); }
#else
INLINE vf32 fit_f16(vf32 x) {
    /* Adding a number 2^13 times larger rounds away the 13 bits that float16 lacks. */
    vi32 sign = (vi32)x & (i32)0x80000000;
    vf32 size = (vf32)((vi32)x ^ sign), power = (vf32)((vi32)x & 0x7f800000);
    vf32 large = select_f32(power < 0x1p-14f, splat_f32(0x1p-1f), power * 0x1p13f);
    vf32 rounded = select_f32(size >= 65520.f, splat_f32(__builtin_inff()), size + large - large);
    return (vf32)((vi32)rounded | sign);
}
INLINE vf32 widen_f16(vu16 v) {
    vi32 bits = widen_u16(v), size = bits & 0x7fff;
    vi32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    vi32 tiny = (vi32)(CONVERT(size, vf32) * 0x1p-24f);
    return (vf32)(select_i32(size < 0x400, tiny, normal) | (bits & 0x8000) << 16);
}
INLINE vu16 narrow_f16(vf32 x) {
    vi32 size = (vi32)x & 0x7fffffff, tiny = CONVERT((vf32)size * 0x1p24f, vi32);
    vi32 bits = select_i32(size < (113 << 23), tiny, (size >> 13) - (112 << 10));
    bits = select_i32(size >= 0x7f800000, 0x7c00 | ((x != x) & 0x200), bits);
    return CONVERT(bits | ((vi32)x >> 16 & 0x8000), vu16);
}
#endif

#define NARROW_ACCESS(T, BITS, REGISTER)                                                           \
    INLINE v##REGISTER load_##T(const T *p, int n) { return widen_##T(read_##BITS(p, n)); }        \
    INLINE void store_##T(T *p, v##REGISTER v, int n) { write_##BITS(p, narrow_##T(v), n); }
NARROW_ACCESS(b8, u8, i32) NARROW_ACCESS(u8, u8, i32) NARROW_ACCESS(i8, i8, i32)
NARROW_ACCESS(i16, i16, i32) NARROW_ACCESS(f16, u16, f32) NARROW_ACCESS(bf16, u16, f32)

#define load_f32 read_f32
#define load_i32 read_i32
#define load_i64 read_i64
#define load_f64 read_f64
#define store_i32 write_i32
#define store_i64 write_i64
#define store_f32 write_f32
#define store_f64 write_f64

#endif
