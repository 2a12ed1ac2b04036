/* C = A B for a batch of matrices with any strides; C is contiguous. T is float or double.
 *
 * A block of B is packed into panels of NR columns that stay in the L2 cache. MR rows of A stay in
 * L1 while they meet every panel, in a tile of C that lives in registers. Each element of C is
 * summed in the same order however the work is shared out.
 */
#include "blocks.h"
#include "tiles.h"

/* BLOCK_BYTES, a packed block's share of the L2 cache, comes from codegen/c/matmul.py. */
enum { MC = 48, KC = 256, NC = BLOCK_BYTES / KC / sizeof(T), STRIP = MR * (KC + 2) };
typedef struct { const T *at; i64 row, column; } Matrix;
typedef struct { const T *at; i64 depth; } Panels; /* and how deep they were packed */

#if REGISTERS == 16
#define UNROLL_STEPS _Pragma("GCC unroll 4")
#else /* a step is twice as long, and more would be slow to build */
#define UNROLL_STEPS _Pragma("GCC unroll 2")
#endif

typedef struct { T *at; i64 row, rows, columns; int add; } Tile; /* of C */

INLINE void store_columns(T *out, vec sum, i64 columns, int add) {
    if (columns >= V) *(vec *)out = add ? sum + *(vec *)out : sum;
    else for (i64 j = 0; j < columns; j++) out[j] = add ? sum[j] + out[j] : sum[j];
}

/* `height` and `vectors` are constants. With `pack`, a panel of B is read where it lies, and packed
 * on the way. */
INLINE void multiply_tile(int height, int vectors, i64 depth, Matrix a, const T *b, i64 b_row, T *pack, Tile c) {
    vec sum[MR][2];
    const T *row[MR];
    UNROLL for (int i = 0; i < height; i++) {
        row[i] = a.at + least(i, c.rows - 1) * a.row; /* past the edge, repeat the last row */
        sum[i][0] = sum[i][1] = (vec){0};
        __builtin_prefetch(c.at + i * c.row + NR - 1, 1);
    }
    UNROLL_STEPS for (i64 k = 0, at = 0; k < depth; k++, at += a.column, b += b_row) {
        vec left = *(vec *)b, right = *(vec *)(b + V);
        /* A step of 64-byte vectors takes two lines from L2, so they are asked for early. */
        if (!pack && VECTOR_BYTES == 64) __builtin_prefetch(b + 8 * NR), __builtin_prefetch(b + 8 * NR + V);
        if (pack) {
            __builtin_prefetch(b + 2 * NR, 0, 2);
            *(vec *)(pack + k * NR) = left, *(vec *)(pack + k * NR + V) = right;
        }
        UNROLL for (int i = 0; i < height; i++) {
            sum[i][0] += row[i][at] * left;
            if (vectors == 2) sum[i][1] += row[i][at] * right;
        }
    }
    if (c.rows == height && c.columns == NR) {
        UNROLL for (int i = 0; i < height; i++)
            store_columns(c.at + i * c.row, sum[i][0], V, c.add), store_columns(c.at + i * c.row + V, sum[i][1], V, c.add);
        return;
    }
    vec edge[MR][2]; /* the sums stay in registers only if no loop indexes them */
    UNROLL for (int i = 0; i < height; i++) edge[i][0] = sum[i][0], edge[i][1] = sum[i][1];
    for (i64 i = 0; i < c.rows; i++)
        for (int half = 0; half < vectors; half++)
            store_columns(c.at + i * c.row + half * V, edge[i][half], c.columns - half * V, c.add);
}

static __attribute__((noinline)) void tile(i64 depth, const Matrix *a, const T *panel, const Tile *c) {
    if (c->columns <= V) multiply_tile(MR, 1, depth, *a, panel, NR, 0, *c);
    else if (c->rows > 4 && c->rows <= 8 && MR > 8) multiply_tile(8, 2, depth, *a, panel, NR, 0, *c);
    else if (c->rows <= 4) multiply_tile(4, 2, depth, *a, panel, NR, 0, *c);
    /* Tall tiles have too few registers for their rows' addresses and a step as well. */
    else if (MR > 8 && a->column == 1) multiply_tile(MR, 2, depth, (Matrix){a->at, a->row, 1}, panel, NR, 0, *c);
    else if (MR > 8 && a->row == 1 && c->rows == MR)
        multiply_tile(MR, 2, depth, (Matrix){a->at, 1, a->column}, panel, NR, 0, (Tile){c->at, c->row, MR, c->columns, c->add});
    else multiply_tile(MR, 2, depth, *a, panel, NR, 0, *c);
}

static __attribute__((noinline, nonnull)) void tile_and_pack(i64 depth, const Matrix *a, const T *b, i64 b_row, T *panel, const Tile *c) {
    multiply_tile(MR, 2, depth, *a, b, b_row, panel, *c);
}

static void pack_b(Matrix b, i64 depth, i64 columns, T *packed) {
    i64 whole = columns / NR * NR, done_columns = 0, done_depth = depth;
    for (i64 k = 0; k < depth && whole < columns; k++) { /* the last panel is padded with zeros */
        vec *to = (vec *)(PANEL(packed, whole, depth) + k * NR);
        to[0] = b.column == 1 && whole + V <= columns ? *(vec *)(b.at + k * b.row + whole) : (vec){0};
        to[1] = (vec){0};
    }
    if (b.column == 1) {
        done_columns = columns / V * V;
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
                transpose_4x4(b.at + j * b.column + k, b.column, to + k * NR, NR);
            }
        }
    }
    for (i64 j = done_depth == depth ? done_columns : 0; j < columns; j++) {
        T *to = PANEL(packed, j / NR * NR, depth) + j % NR;
        for (i64 k = j < done_columns ? done_depth : 0; k < depth; k++)
            to[k * NR] = b.at[k * b.row + j * b.column];
    }
}

/* Into strips of MR rows, STRIP apart. */
static void pack_a(Matrix a, i64 rows, i64 depth, T *packed) {
    i64 whole = a.row == 1 ? rows / MR * MR : 0;
    for (i64 k = 0; k < depth; k++, packed += MR, a.at += a.column) {
        if (whole == MC) {
            UNROLL for (int i = 0; i < MC; i += LINE) __builtin_prefetch(a.at + 4 * a.column + i);
            _Pragma("GCC unroll 8") for (int i = 0; i < MC; i += MR)
                __builtin_memcpy(packed + i / MR * STRIP, a.at + i, MR * sizeof(T));
            continue;
        }
        for (i64 i = 0; i < whole; i += MR) __builtin_memcpy(packed + i / MR * STRIP, a.at + i, MR * sizeof(T));
        for (i64 i = whole; i < rows; i++) packed[i / MR * STRIP + i % MR] = a.at[i * a.row];
    }
}

/* Rows that are a multiple of 2 KiB apart fall into a few sets of the L1 cache, and a tall tile has
 * more rows than those hold. */
INLINE Matrix spread_out(Matrix strip, i64 rows, i64 depth, T *to) {
    for (i64 i = 0; i < rows; i++) __builtin_memcpy(to + i * (KC + LINE), strip.at + i * strip.row, depth * sizeof(T));
    return (Matrix){to, KC + LINE, 1};
}

/* `depth` is at most KC. Each tile fetches a little of what will be read of A next. */
static void multiply_panels(i64 depth, Matrix a, Panels b, Tile c) {
    T packed[MC / MR * STRIP];
    i64 tiles = (c.columns + NR - 1) / NR, is_packed = a.column > 2 * LINE;
    i64 runs = is_packed ? depth * MR / MC : a.column == 1 ? depth / LINE : 0, each = runs / tiles + 1;
    i64 along = is_packed ? a.column : LINE, across = is_packed ? MC / (MR - 1) : a.row;
    for (i64 top = 0; top < c.rows; top += MC, a.at += MC * a.row) {
        i64 rows = least(MC, c.rows - top);
        if (is_packed) pack_a(a, rows, depth, packed);
        for (i64 i = 0; i < rows; i += MR) {
            Matrix strip = is_packed ? (Matrix){packed + i / MR * STRIP, 1, MR} : (Matrix){a.at + i * a.row, a.row, a.column};
            const T *ahead = is_packed ? a.at + MC * a.row + i / MR * runs * along : strip.at + MR * a.row;
            if (MR > 8 && tiles > 1 && a.column == 1 && a.row * sizeof(T) % 2048 == 0)
                strip = spread_out(strip, least(MR, rows - i), depth, packed);
            for (i64 j = 0, left = runs; j < c.columns; j += NR) {
                for (i64 n = least(each, left); n > 0; n--, left--, ahead += along)
                    UNROLL for (int x = 0; x < MR; x++) __builtin_prefetch(ahead + x * across, 0, 2);
                Tile out = {c.at + (top + i) * c.row + j, c.row, least(MR, rows - i), least(NR, c.columns - j), c.add};
                tile(depth, &strip, PANEL(b.at, j, b.depth), &out);
            }
        }
    }
}

static void multiply(Matrix a, Matrix b, T *c, i64 c_row, i64 m, i64 n, i64 depth, int few_rows, T *packed) {
    /* With few rows, a pass that only packs B would cost as much as the products, so the first
     * rows pack it on their way. Panels are then shallow, to keep those rows of B in the cache. */
    i64 step = step_through(depth, few_rows ? KC / 2 : KC);
    for (i64 j0 = 0; j0 < n; j0 += NC)
        for (i64 k0 = 0; k0 < depth; k0 += step) {
            i64 nc = least(NC, n - j0), kc = least(step, depth - k0), whole = few_rows ? nc / NR * NR : 0;
            const T *from = b.at + k0 * b.row + j0 * b.column;
            Matrix left = {a.at + k0 * a.column, a.row, a.column};
            pack_b((Matrix){from + whole, b.row, b.column}, kc, nc - whole, PANEL(packed, whole, kc));
            i64 done = few_rows ? least(MR, m) : 0;
            for (i64 j = 0; few_rows && j < nc; j += NR) {
                Tile out = {c + j0 + j, c_row, done, least(NR, nc - j), k0 > 0};
                if (j < whole) tile_and_pack(kc, &left, from + j, b.row, PANEL(packed, j, kc), &out);
                else tile(kc, &left, PANEL(packed, j, kc), &out);
            }
            left.at += done * a.row;
            multiply_panels(kc, left, (Panels){packed, kc}, (Tile){c + done * c_row + j0, c_row, m - done, nc, k0 > 0});
        }
}

static void pack_block(void *packed, const void *b, i64 row, i64 column, i64 depth, i64 columns) {
    pack_b((Matrix){b, row, column}, depth, columns, packed);
}

static void multiply_block(void *c, i64 c_row, const void *a, i64 a_row, i64 a_column, const void *packed,
                           i64 packed_depth, i64 m, i64 n, i64 depth, int add) {
    i64 step = step_through(depth, KC), widest = KC * NC / step / NR * NR;
    for (i64 j0 = 0; j0 < n; j0 += widest)
        for (i64 k0 = 0; k0 < depth; k0 += step) {
            Matrix left = {(const T *)a + k0 * a_column, a_row, a_column};
            Panels right = {PANEL((const T *)packed, j0, packed_depth) + k0 * NR, packed_depth};
            multiply_panels(least(step, depth - k0), left, right, (Tile){(T *)c + j0, c_row, m, least(widest, n - j0), add || k0});
        }
}

/* Scalars: m, n, depth; whether a unit is a strip of columns (or of rows), and its width; the number
 * of parts that the other side is cut into, and their length; each operand's offset and two strides;
 * the number of batch dimensions, and for each its size and both strides. */
int KERNEL(void *const *buffers, const i64 *s, i64 begin, i64 end, char *scratch) {
    if (!buffers) return *(Blocks *)scratch = (Blocks){pack_block, multiply_block}, 0;
    i64 m = s[0], n = s[1], depth = s[2], by_columns = s[3], strip = s[4], parts = s[5], part = s[6];
    i64 length = by_columns ? n : m, strips = (length + strip - 1) / strip;
    for (i64 run = begin / strips; run * strips < end; run++) {
        Matrix a = {(T *)buffers[0] + s[7], s[8], s[9]}, b = {(T *)buffers[1] + s[10], s[11], s[12]};
        for (i64 d = s[13] - 1, rest = run / parts; d >= 0; d--) {
            const i64 *dim = s + 14 + 3 * d;
            a.at += rest % dim[0] * dim[1], b.at += rest % dim[0] * dim[2];
            rest /= dim[0];
        }
        i64 first = begin > run * strips ? (begin - run * strips) * strip : 0;
        i64 count = least((end - run * strips) * strip, length) - first;
        i64 part_first = run % parts * part, part_count = least(part, (by_columns ? m : n) - part_first);
        i64 top = by_columns ? part_first : first, rows = by_columns ? part_count : count;
        i64 left = by_columns ? first : part_first, columns = by_columns ? count : part_count;
        a.at += top * a.row, b.at += left * b.column;
        T *c = (T *)buffers[2] + (run / parts * m + top) * n + left;
        if (part_count > 0) multiply(a, b, c, n, rows, columns, depth, m <= MC && b.column == 1, (T *)scratch);
    }
    return 0;
}
