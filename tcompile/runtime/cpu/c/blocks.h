/* What matmul.c offers to generated kernels that multiply a block at a time. Strides count elements. */
#ifndef TCOMPILE_BLOCKS_H
#define TCOMPILE_BLOCKS_H
#include "processor.h"

/* A packed matrix is in panels of two vectors of columns, and is entered only where one begins.
 * The distance between panels is padded, or they would all fall into the same cache sets. */
#define PANEL(packed, column, depth) ((packed) + (column) * ((depth) + 1))
#define PANEL_COLUMNS(packed) (2 * VECTOR_BYTES / (long long)sizeof *(packed))

typedef struct {
    void (*pack)(void *packed, const void *b, long long row, long long column, long long depth,
                 long long columns);
    /* C = A B, or with `add` C += A B. B is `depth` rows of a matrix that was packed `packed_depth` deep. */
    void (*multiply)(void *c, long long c_row, const void *a, long long a_row, long long a_column,
                     const void *packed, long long packed_depth, long long m, long long n,
                     long long depth, int add);
} Blocks;

/* Called without buffers, the matmul's kernel gives its functions. */
static inline Blocks blocks_of(long long kernel) {
    Blocks blocks;
    ((int (*)(void *const *, const long long *, long long, long long, char *))kernel)(0, 0, 0, 0, (char *)&blocks);
    return blocks;
}

/* The last group whose first tile of `tall` rows is not after this one: see schedule/grouped.py. */
static inline long long find_group(const int *ends, long long groups, long long tile, long long tall) {
    long long low = 0;
    for (long long count = groups + 1, half; (half = count / 2); count -= half)
        if (ends[low + half - 1] / tall + low + half <= tile) low += half;
    return low;
}

#endif
