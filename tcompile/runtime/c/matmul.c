/* C = A B for a batch of matrices with any strides; C is contiguous. T is float or double.
 *
 * A block of B is packed into panels of NR columns that stay in the L2 cache. MR rows of A stay in
 * L1 while they meet every panel, in a tile of C that lives in registers. Each element of C is
 * summed in the same order however the work is shared out.
 */
#include "blocks.h"

typedef long long i64;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 6")

/* SHARE_ROWS, SHARE_COLUMNS and the scratch size are mirrored in codegen/c_matmul.py. */
enum { V = VECTOR_BYTES / sizeof(T), MR = 6, NR = 2 * V, MC = 48, KC = 256, NC = 1024 / sizeof(T) };
enum { SHARE_ROWS = MR, SHARE_COLUMNS = 32 };
typedef T vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
typedef T quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
typedef struct { const T *at; i64 row, column; } Matrix;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

typedef struct { T *at; i64 row, rows, columns; int add; } Tile; /* of C */

/* `height` is a constant. With `pack`, a panel of B is read where it lies, and packed on the way. */
INLINE void multiply_tile(int height, i64 depth, Matrix a, const T *b, i64 b_row, T *pack, Tile c) {
    vec sum[MR][2];
    const T *row[MR];
    UNROLL for (int i = 0; i < height; i++) {
        row[i] = a.at + least(i, c.rows - 1) * a.row; /* past the edge, repeat the last row */
        sum[i][0] = sum[i][1] = (vec){0};
        __builtin_prefetch(c.at + i * c.row + NR - 1, 1);
    }
    _Pragma("GCC unroll 4") for (i64 k = 0, at = 0; k < depth; k++, at += a.column, b += b_row) {
        vec left = *(vec *)b, right = *(vec *)(b + V);
        if (pack) {
            __builtin_prefetch(b + 2 * NR, 0, 2);
            *(vec *)(pack + k * NR) = left, *(vec *)(pack + k * NR + V) = right;
        }
        UNROLL for (int i = 0; i < height; i++) sum[i][0] += row[i][at] * left, sum[i][1] += row[i][at] * right;
    }
    T edge[MR][NR];
    UNROLL for (int i = 0; i < height; i++) {
        int whole = i < c.rows && c.columns == NR;
        vec *out = (vec *)(whole ? c.at + i * c.row : edge[i]);
        if (whole && c.add) sum[i][0] += out[0], sum[i][1] += out[1];
        out[0] = sum[i][0], out[1] = sum[i][1];
    }
    for (i64 i = 0; c.columns < NR && i < c.rows; i++, c.at += c.row)
        for (i64 j = 0; j < c.columns; j++) c.at[j] = c.add ? c.at[j] + edge[i][j] : edge[i][j];
}

static __attribute__((noinline)) void tile(i64 depth, const Matrix *a, const T *panel, const Tile *c) {
    if (c->rows > 4) multiply_tile(MR, depth, *a, panel, NR, 0, *c);
    else multiply_tile(4, depth, *a, panel, NR, 0, *c);
}

static __attribute__((noinline, nonnull)) void tile_and_pack(i64 depth, const Matrix *a, const T *b, i64 b_row, T *panel, const Tile *c) {
    multiply_tile(MR, depth, *a, b, b_row, panel, *c);
}

#ifdef __clang__
#define PICK __builtin_shufflevector
#else
typedef __typeof__(__builtin_choose_expr(sizeof(T) == 4, 0, 0LL)) picks __attribute__((vector_size(4 * sizeof(T))));
#define PICK(a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif

INLINE void transpose_4x4(const T *from, i64 stride, T *to) {
    quad a = *(quad *)from, b = *(quad *)(from + stride);
    quad c = *(quad *)(from + 2 * stride), d = *(quad *)(from + 3 * stride);
    quad ab0 = PICK(a, b, 0, 4, 1, 5), ab1 = PICK(a, b, 2, 6, 3, 7);
    quad cd0 = PICK(c, d, 0, 4, 1, 5), cd1 = PICK(c, d, 2, 6, 3, 7);
    *(quad *)to = PICK(ab0, cd0, 0, 1, 4, 5), *(quad *)(to + NR) = PICK(ab0, cd0, 2, 3, 6, 7);
    *(quad *)(to + 2 * NR) = PICK(ab1, cd1, 0, 1, 4, 5), *(quad *)(to + 3 * NR) = PICK(ab1, cd1, 2, 3, 6, 7);
}

static void pack_b(Matrix b, i64 depth, i64 columns, T *packed) {
    i64 whole = columns / NR * NR, done_columns = 0, done_depth = depth;
    if (b.column == 1) {
        done_columns = whole;
        for (i64 k = 0; k < depth; k++)
            for (i64 j = 0; j < whole; j += NR) {
                const T *from = b.at + k * b.row + j;
                __builtin_prefetch(from + 4 * b.row);
                vec *to = (vec *)(PANEL(packed, j, depth) + k * NR);
                to[0] = *(vec *)from, to[1] = *(vec *)(from + V);
            }
    } else if (b.row == 1) {
        done_columns = columns / 4 * 4, done_depth = depth / 4 * 4;
        for (i64 j = 0; j < done_columns; j += 4) {
            T *to = PANEL(packed, j / NR * NR, depth) + j % NR;
            for (i64 k = 0; k < done_depth; k += 4) {
                __builtin_prefetch(b.at + (j + 8 + k / 4 % 4) * b.column + k);
                transpose_4x4(b.at + j * b.column + k, b.column, to + k * NR);
            }
        }
    }
    for (i64 j = 0; j < (columns + NR - 1) / NR * NR; j++) {
        T *to = PANEL(packed, j / NR * NR, depth) + j % NR;
        for (i64 k = j < done_columns ? done_depth : 0; k < depth; k++)
            to[k * NR] = j < columns ? b.at[k * b.row + j * b.column] : 0;
    }
}

static Matrix pack_a(Matrix a, i64 rows, i64 depth, T *packed) {
    for (i64 k = 0; k < depth; k++) {
        const T *from = a.at + k * a.column;
        if (a.row == 1 && rows == MC) {
            UNROLL for (int i = 0; i < MC; i += 64 / sizeof(T)) __builtin_prefetch(from + 8 * a.column + i);
            UNROLL for (int i = 0; i < MC; i += V) *(vec *)(packed + k * MC + i) = *(vec *)(from + i);
        } else {
            for (i64 i = 0; i < rows; i++) packed[k * MC + i] = from[i * a.row];
        }
    }
    return (Matrix){packed, 1, MC};
}

static void multiply(Matrix a, Matrix b, T *c, i64 c_row, i64 m, i64 n, i64 depth, int few_rows, T *scratch) {
    T *packed_a = scratch, *packed_b = scratch + MC * KC;
    /* With few rows, a pass that only packs B would cost as much as the products. Panels are then
     * shallow, so that the rows of B that they read in place stay in the cache for the next. */
    i64 deepest = few_rows ? KC / 2 : KC, blocks = (depth + deepest - 1) / deepest;
    i64 step = (depth + blocks - 1) / blocks;
    for (i64 j0 = 0; j0 < n; j0 += NC)
        for (i64 k0 = 0; k0 < depth; k0 += step) {
            i64 nc = least(NC, n - j0), kc = least(step, depth - k0), in_place = few_rows ? nc / NR * NR : 0;
            const T *from = b.at + k0 * b.row + j0 * b.column;
            pack_b((Matrix){from + in_place, b.row, b.column}, kc, nc - in_place, PANEL(packed_b, in_place, kc));
            for (i64 i0 = 0; i0 < m; i0 += MC) {
                i64 mc = least(MC, m - i0);
                Matrix block = {a.at + i0 * a.row + k0 * a.column, a.row, a.column};
                if (a.column != 1) block = pack_a(block, mc, kc, packed_a);
                for (i64 i = 0; i < mc; i += MR, block.at += MR * block.row)
                    for (i64 j = 0; j < nc; j += NR) {
                        Tile out = {c + (i0 + i) * c_row + j0 + j, c_row, least(MR, mc - i), least(NR, nc - j), k0 > 0};
                        if (i == 0 && j < in_place) tile_and_pack(kc, &block, from + j, b.row, PANEL(packed_b, j, kc), &out);
                        else tile(kc, &block, PANEL(packed_b, j, kc), &out);
                    }
            }
        }
}

static void pack_block(void *packed, const void *b, i64 row, i64 column, i64 depth, i64 columns) {
    pack_b((Matrix){b, row, column}, depth, columns, packed);
}

static void multiply_block(void *c, i64 c_row, const void *a, i64 a_row, i64 a_column, const void *packed,
                           i64 packed_depth, i64 m, i64 n, i64 depth, int add) {
    T packed_a[MC * KC];
    i64 blocks = (depth + KC - 1) / KC, step = (depth + blocks - 1) / blocks;
    i64 widest = KC * NC / step / NR * NR, is_shallow = depth <= MC && a_row == 1;
    for (i64 j0 = 0; j0 < n; j0 += widest)
        for (i64 k0 = 0; k0 < depth; k0 += step)
            for (i64 i0 = 0; i0 < m; i0 += MC) {
                i64 kc = least(step, depth - k0), mc = least(MC, m - i0);
                Matrix block = {(const T *)a + i0 * a_row + k0 * a_column, a_row, a_column};
                if (a_column != 1 && !is_shallow) block = pack_a(block, mc, kc, packed_a);
                for (i64 i = 0; i < mc; i += MR, block.at += MR * block.row)
                    for (i64 j = j0; j < least(j0 + widest, n); j += NR) {
                        Tile out = {(T *)c + (i0 + i) * c_row + j, c_row, least(MR, mc - i), least(NR, n - j), add || k0};
                        tile(kc, &block, PANEL((const T *)packed, j, packed_depth) + k0 * NR, &out);
                    }
            }
}

/* Scalars: m, n, depth; whether a unit is a strip of columns (or of rows); each operand's offset
 * and two strides; the number of batch dimensions, and for each its size and both strides. */
int KERNEL(void *const *buffers, const i64 *s, i64 begin, i64 end, char *scratch) {
    if (!buffers) return *(Blocks *)scratch = (Blocks){pack_block, multiply_block}, 0;
    i64 m = s[0], n = s[1], depth = s[2], by_columns = s[3];
    i64 strip = by_columns ? SHARE_COLUMNS : SHARE_ROWS, length = by_columns ? n : m;
    i64 strips = (length + strip - 1) / strip;
    for (i64 batch = begin / strips; batch * strips < end; batch++) {
        Matrix a = {(T *)buffers[0] + s[4], s[5], s[6]}, b = {(T *)buffers[1] + s[7], s[8], s[9]};
        for (i64 d = s[10] - 1, rest = batch; d >= 0; d--) {
            const i64 *dim = s + 11 + 3 * d;
            a.at += rest % dim[0] * dim[1], b.at += rest % dim[0] * dim[2];
            rest /= dim[0];
        }
        i64 first = begin > batch * strips ? (begin - batch * strips) * strip : 0;
        i64 count = least((end - batch * strips) * strip, length) - first;
        T *c = (T *)buffers[2] + batch * m * n;
        if (by_columns) b.at += first * b.column, c += first;
        else a.at += first * a.row, c += first * n;
        multiply(a, b, c, n, by_columns ? m : count, by_columns ? count : n, depth, m <= MC && b.column == 1, (T *)scratch);
    }
    return 0;
}
