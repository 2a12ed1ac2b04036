/* A convolution, or the gradient of its image or its weight, for tensors with any strides.
 *
 * Windows slide over the *source*, and give a value for each position and channel of the *target*.
 * For the image's gradient the source is the output's gradient; otherwise it is the image.
 *
 * Work goes by boxes of positions. The part of the source that a box's windows cover is copied once
 * into a *band*, with its padding and with channels last. The box is then a matmul whose left
 * operand is read from the band through two tables of offsets, so windows are never unrolled.
 * The target's box passes through a *stage*, also with channels last.
 *
 * T is float or double. With DEPTHWISE, each channel of the target meets only its own of the source.
 * codegen/c/convolution.py chooses the boxes and the blocks of channels, and fills in `Problem`.
 */
#include "tiles.h"

enum { OUTPUT, IMAGE, WEIGHT }; /* what it gives */
enum { AXES = 4, LAST = AXES - 1 }; /* the batch, and three dimensions of space */
enum { DEEPEST = 256 }; /* steps through one panel of the right operand, which stay in the first cache */

typedef struct {
    i64 taps, dilation, before;
    /* The image's gradient has a phase for each place within a stride, and a step of 1. Position q
     * of phase p is element q * phases + p of the target. The others have one phase. */
    i64 step, phases;
    i64 box, boxes; /* the positions in a box, and how many boxes there are */
    i64 extent; /* of the band */
    i64 taps_apart; /* whether each tap has its own run in the band, since little would be shared */
    i64 source_length, source_stride, target_length, target_stride, weight_stride;
} Axis;

typedef struct {
    i64 gives, groups;
    i64 channels, channel_block; /* of the source, in one group */
    i64 columns, column_block; /* the target's channels, in one group */
    i64 pieces, piece_stride; /* the weight's gradient is summed over each piece of the boxes apart */
    i64 band_pitch, stage_pitch; /* from one position to the next */
    i64 source_start, source_channel_stride, target_start, target_column_stride;
    i64 weight_start, weight_group_stride, weight_channel_stride, weight_column_stride;
    i64 band_at, stage_at, weights_at, tables_at; /* bytes into the scratch memory */
    Axis axes[AXES];
} Problem;

/* Geometry */

INLINE i64 round_up_quotient(i64 a, i64 b) { return a > 0 ? (a + b - 1) / b : a / b; }
INLINE i64 clamp(i64 x, i64 low, i64 high) { return x < low ? low : least(x, high); }

/* At position q, a tap reads element q * step + shift of the source. */
static i64 shift_of(const Problem *p, const Axis *x, i64 tap) {
    i64 reach = tap * x->dilation - x->before;
    return p->gives == IMAGE ? round_up_quotient(-reach, x->phases) : reach;
}

static i64 phase_of(const Problem *p, const Axis *x, i64 tap) {
    return p->gives == IMAGE ? shift_of(p, x, tap) * x->phases + tap * x->dilation - x->before : 0;
}

static i64 least_shift(const Problem *p, const Axis *x) { return shift_of(p, x, p->gives == IMAGE ? x->taps - 1 : 0); }

typedef struct {
    i64 band_strides[AXES], stage_strides[AXES];
    i64 first[AXES], count[AXES]; /* the positions of the present box */
    i64 positions, *in_band, *in_stage; /* where each of them is */
    i64 taps, *tap_in_band, *tap_in_weight; /* the taps, in the order of their phases */
    int taps_run_on; /* whether they are neighbours in the weight, in that order */
    i64 phases, *phase_end;
    i64 *window, *window_in_sums; /* for each tap, and each channel of a block */
    T *band, *stage, *weights;
} Workspace;

static void list_taps(const Problem *p, Workspace *w) {
    const Axis *x = p->axes;
    i64 phase[AXES], tap[AXES], listed = 0;
    w->taps_run_on = 1;
#define EACH_PHASE(d) for (phase[d] = 0; phase[d] < x[d].phases; phase[d]++)
#define EACH_TAP(d) for (tap[d] = 0; tap[d] < x[d].taps; tap[d]++) if (phase_of(p, x + d, tap[d]) == phase[d])
    i64 *end = w->phase_end;
    EACH_PHASE(1) EACH_PHASE(2) EACH_PHASE(3) {
        EACH_TAP(1) EACH_TAP(2) EACH_TAP(3) {
            i64 in_band = 0, in_weight = 0;
            NO_UNROLL for (int d = 1; d < AXES; d++) {
                i64 place = x[d].taps_apart ? tap[d] * x[d].box : shift_of(p, x + d, tap[d]) - least_shift(p, x + d);
                in_band += place * w->band_strides[d], in_weight += tap[d] * x[d].weight_stride;
            }
            w->taps_run_on &= in_weight == listed;
            w->tap_in_band[listed] = in_band, w->tap_in_weight[listed++] = in_weight;
        }
        *end++ = listed;
    }
}

static void set_up(const Problem *p, Workspace *w, char *scratch) {
    i64 band_stride = p->band_pitch, positions = 1;
    w->taps = w->phases = 1;
    NO_UNROLL for (int d = LAST; d >= 0; d--) {
        const Axis *x = p->axes + d;
        w->band_strides[d] = band_stride, band_stride *= x->extent;
        positions *= x->box, w->taps *= x->taps, w->phases *= x->phases, w->count[d] = 0;
    }
    w->band = (T *)(scratch + p->band_at), w->stage = (T *)(scratch + p->stage_at);
    w->weights = (T *)(scratch + p->weights_at);
    w->in_band = (i64 *)(scratch + p->tables_at), w->in_stage = w->in_band + positions;
    w->tap_in_band = w->in_stage + positions, w->tap_in_weight = w->tap_in_band + w->taps;
    w->phase_end = w->tap_in_weight + w->taps, w->window = w->phase_end + w->phases;
    w->window_in_sums = w->window + w->taps * p->channel_block;
    /* Lanes past the last column are computed and dropped. Denormals left in them would be slow. */
    if (p->columns % V) __builtin_memset(scratch, 0, p->tables_at);
    list_taps(p, w);
}

static void list_window(const Problem *p, Workspace *w, i64 channels) {
    for (i64 tap = 0, k = 0; tap < w->taps; tap++)
        for (i64 c = 0; c < channels; c++, k++)
            w->window[k] = w->tap_in_band[tap] + c, w->window_in_sums[k] = k * p->stage_pitch;
}

static void enter_box(const Problem *p, Workspace *w, i64 number) {
    const Axis *x = p->axes;
    int is_like_the_last = 1;
    NO_UNROLL for (int d = LAST; d >= 0; number /= x[d--].boxes) {
        w->first[d] = number % x[d].boxes * x[d].box;
        i64 count = least(x[d].box, round_up_quotient(x[d].target_length, x[d].phases) - w->first[d]);
        is_like_the_last &= count == w->count[d], w->count[d] = count;
    }
    if (is_like_the_last) return;
    w->positions = 1, w->in_band[0] = w->in_stage[0] = 0;
    NO_UNROLL for (int d = LAST; d >= 0; d--) {
        i64 inner = w->positions, band_step = (x[d].taps_apart ? 1 : x[d].step) * w->band_strides[d];
        w->stage_strides[d] = d == LAST ? p->stage_pitch : w->stage_strides[d + 1] * w->count[d + 1] * x[d + 1].phases;
        for (; w->positions < inner * w->count[d]; w->positions++) {
            w->in_band[w->positions] = w->in_band[w->positions - inner] + band_step;
            w->in_stage[w->positions] = w->in_stage[w->positions - inner] + x[d].phases * w->stage_strides[d];
        }
    }
}

static i64 phase_in_stage(const Problem *p, const Workspace *w, i64 phase) {
    i64 place = 0;
    NO_UNROLL for (int d = LAST; phase; phase /= p->axes[d--].phases) place += phase % p->axes[d].phases * w->stage_strides[d];
    return place;
}

/* Copies */

/* to[i * to_row + j * to_column] = from[i * from_row + j * from_column]. The last block of a side
 * overlaps the one before it, so no edge is left over. */
static __attribute__((noinline)) void copy(T *to, i64 to_row, i64 to_column, const T *from, i64 from_row,
                                           i64 from_column, i64 rows, i64 columns) {
    if (to_column == 1 && from_column == 1 && columns >= V) {
        for (i64 i = 0; i < rows; i++, to += to_row, from += from_row) {
            for (i64 j = 0; j < columns - V; j += V) *(vec *)(to + j) = *(vec *)(from + j);
            *(vec *)(to + columns - V) = *(vec *)(from + columns - V);
        }
    } else if (to_column == 1 && from_column == 1 && columns >= 4) {
        for (i64 j = 0; j < columns; j += 4) {
            j = least(j, columns - 4);
            for (i64 i = 0; i < rows; i++) *(quad *)(to + i * to_row + j) = *(quad *)(from + i * from_row + j);
        }
    } else if (to_column == 1 && from_row == 1 && rows >= 4 && columns >= 4) {
        for (i64 j = 0; j < columns; j += 4) {
            j = least(j, columns - 4);
            const T *four = from + j * from_column;
            for (i64 i = 0; i < rows - 4; i += 4) transpose_4x4(four + i, from_column, to + i * to_row + j, to_row);
            transpose_4x4(four + rows - 4, from_column, to + (rows - 4) * to_row + j, to_row);
        }
    } else if (to_row == 1 && from_column == 1 && rows >= 4 && columns >= 4) {
        for (i64 j = 0; j < columns; j += 4) {
            j = least(j, columns - 4);
            T *four = to + j * to_column;
            for (i64 i = 0; i < rows - 4; i += 4) transpose_4x4(from + i * from_row + j, from_row, four + i, to_column);
            transpose_4x4(from + (rows - 4) * from_row + j, from_row, four + rows - 4, to_column);
        }
    } else {
        for (i64 j = 0; j < columns; j++)
            for (i64 i = 0; i < rows; i++) to[i * to_row + j * to_column] = from[i * from_row + j * from_column];
    }
}

INLINE void clear(T *at, i64 count) {
    if (count > 0) __builtin_memset(at, 0, count * sizeof(T));
}

/* From axis `d` inward. `source` is at the block's first channel. */
static void fill_band(const Problem *p, const Workspace *w, int d, T *band, const T *source, i64 channels) {
    const Axis *x = p->axes + d;
    i64 stride = w->band_strides[d], step = x->taps_apart ? x->step : 1;
    i64 length = x->taps_apart ? w->count[d] : x->extent - (x->box - w->count[d]) * x->step;
    for (i64 run = 0; run < (x->taps_apart ? x->taps : 1); run++, band += x->box * stride) {
        i64 first = w->first[d] * x->step + (x->taps_apart ? shift_of(p, x, run) : least_shift(p, x));
        i64 low = clamp(step == 1 ? -first : round_up_quotient(-first, step), 0, length);
        i64 left = x->source_length - first;
        i64 high = clamp(step == 1 ? left : round_up_quotient(left, step), low, length);
        clear(band, low * stride), clear(band + high * stride, (length - high) * stride);
        const T *from = source + (first + low * step) * x->source_stride;
        if (d == LAST) copy(band + low * stride, stride, 1, from, step * x->source_stride, p->source_channel_stride, high - low, channels);
        else for (i64 i = low; i < high; i++, from += step * x->source_stride) fill_band(p, w, d + 1, band + i * stride, from, channels);
    }
}

/* Moves a matrix from the scratch memory, where its rows are contiguous, or else to there. */
INLINE void move(int is_outward, T *own, i64 own_row, T *other, i64 other_row, i64 other_column, i64 rows, i64 columns) {
    if (is_outward) copy(other, other_row, other_column, own, own_row, 1, rows, columns);
    else copy(own, own_row, 1, other, other_row, other_column, rows, columns);
}

/* To `own`, which has a row for each tap and channel. For the weight's gradient, from there. */
static void move_weights(const Problem *p, const Workspace *w, T *own, i64 pitch, T *weight, i64 channels, i64 columns) {
    const i64 is_outward = p->gives == WEIGHT, down = p->weight_channel_stride, across = p->weight_column_stride;
    if (w->taps_run_on && w->taps >= 4)
        for (i64 c = 0; c < channels; c++) move(is_outward, own + c * pitch, channels * pitch, weight + c * down, 1, across, w->taps, columns);
    else
        for (i64 tap = 0; tap < w->taps; tap++)
            move(is_outward, own + tap * channels * pitch, pitch, weight + w->tap_in_weight[tap], down, across, channels, columns);
}

/* The box goes from the stage to the target. For the weight's gradient, the other way. */
static void move_stage(const Problem *p, const Workspace *w, int d, T *stage, T *target, i64 columns) {
    const Axis *x = p->axes + d;
    i64 first = w->first[d] * x->phases, length = least(w->count[d] * x->phases, x->target_length - first);
    i64 stride = w->stage_strides[d], target_stride = x->target_stride;
    target += first * target_stride;
    if (d == LAST - 1 && w->count[LAST] * x[1].phases == x[1].target_length && target_stride == x[1].target_length * x[1].target_stride)
        d++, length *= x[1].target_length, stride = p->stage_pitch, target_stride = x[1].target_stride; /* its rows run on */
    if (d < LAST)
        for (i64 i = 0; i < length; i++) move_stage(p, w, d + 1, stage + i * stride, target + i * target_stride, columns);
    else move(p->gives != WEIGHT, stage, stride, target, target_stride, p->target_column_stride, length, columns);
}

/* Products */

/* c[places[i] + j] = the sum over k of a[rows[i] + steps[k]] * b[k * b_row + j].
 * With DEPTHWISE, `a` too moves with j. */
typedef struct {
    const T *a, *b;
    T *c;
    const i64 *rows, *places, *steps;
    i64 count, depth, b_row, add;
} Product;

/* Rows `top` to `bottom`, in tiles of `height` rows and `vectors` vectors, which are constants. */
INLINE void multiply_tiles(int height, int vectors, const Product *product, i64 top, i64 bottom) {
    for (; top < bottom; top += height) {
        const T *row[MR], *b = product->b;
        vec sum[MR][2];
        UNROLL for (int i = 0; i < height; i++) {
            row[i] = product->a + product->rows[least(top + i, bottom - 1)];
            sum[i][0] = sum[i][1] = (vec){0};
        }
        const i64 *end = product->steps + product->depth, b_row = product->b_row;
        _Pragma("GCC unroll 2") for (const i64 *step = product->steps; step < end; step++, b += b_row) {
            const i64 at = *step;
            const vec left = *(vec *)b, right = *(vec *)(b + (vectors - 1) * V);
            UNROLL for (int i = 0; i < height; i++) {
#if DEPTHWISE
                sum[i][0] += *(vec *)(row[i] + at) * left;
                if (vectors == 2) sum[i][1] += *(vec *)(row[i] + at + V) * right;
#else
                sum[i][0] += row[i][at] * left;
                if (vectors == 2) sum[i][1] += row[i][at] * right;
#endif
            }
        }
        T *c = product->c;
        const i64 *places = product->places + top, add = product->add;
        UNROLL for (int i = 0; i < height; i++) {
            if (top + i >= bottom) break;
            vec *out = (vec *)(c + places[i]);
            out[0] = add ? sum[i][0] + out[0] : sum[i][0];
            if (vectors == 2) out[1] = add ? sum[i][1] + out[1] : sum[i][1];
        }
    }
}

static __attribute__((noinline)) void multiply_wide(const Product *product) {
    i64 rest = product->count % MR, in_tall_tiles = rest > MR / 2 ? product->count : product->count - rest;
    multiply_tiles(MR, 2, product, 0, in_tall_tiles);
    multiply_tiles(MR / 2, 2, product, in_tall_tiles, product->count);
}

static __attribute__((noinline)) void multiply_narrow(const Product *product) {
    multiply_tiles(MR, 1, product, 0, product->count);
}

/* `b_column` is how far `b` moves for each column, from one panel of NR columns to the next. */
static void multiply(Product whole, i64 columns, i64 b_column) {
    i64 step = whole.depth ? step_through(whole.depth, DEEPEST) : 1;
    for (i64 j = 0; j < columns; j += NR)
        for (i64 k = 0; k == 0 || k < whole.depth; k += step) { /* no depth gives zeros */
            Product part = whole;
            part.a += DEPTHWISE * j, part.b += j * b_column + k * whole.b_row, part.c += j;
            part.steps += k, part.depth = least(step, whole.depth - k), part.add |= k > 0;
            if (columns - j > V) multiply_wide(&part);
            else multiply_narrow(&part);
        }
}

/* Units of work */

typedef struct { const T *source; T *target, *weight; i64 channels, columns; } Block;

/* Blocks are counted by group, then by columns, then by channels. */
static Block block_at(const Problem *p, void *const *buffers, i64 number) {
    i64 down = round_up_quotient(p->channels, p->channel_block), across = round_up_quotient(p->columns, p->column_block);
    i64 channel = number % down * p->channel_block, column = number / down % across * p->column_block;
    i64 group = number / down / across, read = DEPTHWISE ? column : group * p->channels + channel;
    T *target = buffers[p->gives == WEIGHT ? 1 : 2], *weight = buffers[p->gives == WEIGHT ? 2 : 1];
    weight += p->weight_start + group * p->weight_group_stride;
    return (Block){
        (const T *)buffers[0] + p->source_start + read * p->source_channel_stride,
        target + p->target_start + (group * p->columns + column) * p->target_column_stride,
        weight + channel * p->weight_channel_stride + column * p->weight_column_stride,
        least(p->channel_block, p->channels - channel),
        least(p->column_block, p->columns - column),
    };
}

/* Into panels of NR columns. */
static void pack_weights(const Problem *p, const Workspace *w, Block block) {
    for (i64 j = 0; j < block.columns; j += NR)
        move_weights(p, w, w->weights + j * w->taps * block.channels, NR, block.weight + j * p->weight_column_stride,
                     block.channels, least(NR, block.columns - j));
}

/* A unit is one box of one block of columns. */
static void slide(const Problem *p, Workspace *w, void *const *buffers, i64 boxes, i64 begin, i64 end) {
    list_window(p, w, p->channels);
    for (i64 unit = begin; unit < end; unit++) {
        Block block = block_at(p, buffers, unit / boxes);
        if (unit == begin || unit % boxes == 0) pack_weights(p, w, block);
        enter_box(p, w, unit % boxes);
        fill_band(p, w, 0, w->band, block.source, DEPTHWISE ? block.columns : block.channels);
        for (i64 phase = 0, first = 0, last; phase < w->phases; phase++, first = last) {
            last = w->phase_end[phase] * p->channels;
            Product product = {w->band, w->weights + first * NR, w->stage + phase_in_stage(p, w, phase),
                               w->in_band, w->in_stage, w->window + first, w->positions, last - first, NR, 0};
            multiply(product, block.columns, w->taps * p->channels);
        }
        move_stage(p, w, 0, w->stage, block.target, block.columns);
    }
}

/* The weight's gradient. A unit is one block of it, summed over one piece of the boxes. */
static void correlate(const Problem *p, Workspace *w, void *const *buffers, i64 boxes, i64 begin, i64 end) {
    i64 blocks = p->groups * round_up_quotient(p->channels, p->channel_block) * round_up_quotient(p->columns, p->column_block);
    for (i64 unit = begin; unit < end; unit++) {
        Block block = block_at(p, buffers, unit % blocks);
        i64 piece = unit / blocks, rows = w->taps * block.channels;
        list_window(p, w, block.channels);
        clear(w->weights, rows * p->stage_pitch);
        for (i64 box = piece * boxes / p->pieces; box < (piece + 1) * boxes / p->pieces; box++) {
            enter_box(p, w, box);
            fill_band(p, w, 0, w->band, block.source, DEPTHWISE ? block.columns : block.channels);
            move_stage(p, w, 0, w->stage, block.target, block.columns);
            Product product = {w->band, w->stage, w->weights, w->window, w->window_in_sums,
                               w->in_band, rows, w->positions, p->stage_pitch, 1};
            multiply(product, block.columns, 1);
        }
        move_weights(p, w, w->weights, p->stage_pitch, block.weight + piece * p->piece_stride, block.channels, block.columns);
    }
}

int KERNEL(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {
    const Problem *p = (const Problem *)scalars;
    i64 boxes = p->axes[0].boxes * p->axes[1].boxes * p->axes[2].boxes * p->axes[3].boxes;
    Workspace w;
    set_up(p, &w, scratch);
    (p->gives == WEIGHT ? correlate : slide)(p, &w, buffers, boxes, begin, end);
    return 0;
}
