/* What matmul.c and convolution.c share. T is float or double.
 *
 * A tile of a product is MR rows of two vectors. Its sums take three quarters of the registers.
 */
#include "processor.h"

typedef long long i64;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 12")
#define NO_UNROLL _Pragma("GCC unroll 1")

enum { V = VECTOR_BYTES / sizeof(T), MR = REGISTERS * 3 / 8, NR = 2 * V, LINE = 64 / sizeof(T) };
typedef T vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
typedef T quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* Equal steps through `depth`, of at most `most`. */
INLINE i64 step_through(i64 depth, i64 most) {
    i64 steps = (depth + most - 1) / most;
    return (depth + steps - 1) / steps;
}

#ifdef __clang__
#define PICK __builtin_shufflevector
#else
typedef __typeof__(__builtin_choose_expr(sizeof(T) == 4, 0, 0LL)) picks __attribute__((vector_size(4 * sizeof(T))));
#define PICK(a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif

INLINE void transpose_4x4(const T *from, i64 from_row, T *to, i64 to_row) {
    quad a = *(quad *)from, b = *(quad *)(from + from_row);
    quad c = *(quad *)(from + 2 * from_row), d = *(quad *)(from + 3 * from_row);
    quad ab0 = PICK(a, b, 0, 4, 1, 5), ab1 = PICK(a, b, 2, 6, 3, 7);
    quad cd0 = PICK(c, d, 0, 4, 1, 5), cd1 = PICK(c, d, 2, 6, 3, 7);
    *(quad *)to = PICK(ab0, cd0, 0, 1, 4, 5), *(quad *)(to + to_row) = PICK(ab0, cd0, 2, 3, 6, 7);
    *(quad *)(to + 2 * to_row) = PICK(ab1, cd1, 0, 1, 4, 5), *(quad *)(to + 3 * to_row) = PICK(ab1, cd1, 2, 3, 6, 7);
}
