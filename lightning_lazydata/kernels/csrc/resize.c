/* Bilinear resizing of uint8, with the very bytes that OpenCV's INTER_LINEAR gives.
 *
 * Output pixel i of an axis lies at (i + 0.5) * scale - 0.5 in the source, rounded to float32. The two source pixels
 * around that point are its taps, and their weights are integers out of 2,048. Along x, a point outside the image takes
 * the edge pixel alone. Along y, it keeps its two weights, and both rows are the edge row.
 *
 * The horizontal pass makes 16-bit sums of each source row that is needed, once:  S = (p0 * a0 + p1 * a1) >> 4
 * The vertical pass blends two rows of those:  out = (((S0 * b0) >> 16) + ((S1 * b1) >> 16) + 2) >> 2
 *
 * To keep the horizontal pass in 16 bits, each weight is split as a = 16 * high + low. Both parts fit a byte, and
 *     S = (p0 * high0 + p1 * high1) + ((p0 * low0 + p1 * low1) >> 4)
 */
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

enum {
    WEIGHT_ONE = 2048,
    SUM_SHIFT = 4,
    GROUP = 8,       /* The values that one lane of sums holds. */
    BLOCK = 16,      /* The values that one vector of sums holds. */
    RING = 4,        /* The rows of sums that are kept: two in use, and two just made. */
    ROWS_AHEAD = 8,  /* How far ahead source rows are prefetched. */
};

static const uint64_t FOUR_TIMES = 0x0001000100010001; /* Times this, 16 bits are repeated. */

typedef struct {
    int32_t tap[2];
    int16_t weight[2];
} Taps;

/* How to make BLOCK values of a row. Each group loads a lane of the source, and shuffles its taps into pairs. Where the
 * image shrinks, one lane may not hold them all, and a second load gives the later half of the group. */
typedef struct {
    uint8_t shuffle[2][BLOCK][2];
    int8_t minus_high[BLOCK][2], low[BLOCK][2]; /* A signed byte holds -128, but not 128. */
    int64_t offset[2][BLOCK / GROUP];
} Block;

struct Resizer {
    Window window;
    int64_t row_bytes, source_rows, rows_summed;
    int64_t values;  /* In a row of the output, rounded up to whole vectors. */
    Block *blocks;
    int loads;       /* For each group: 1, 2, or 0 if the image shrinks too much for vectors, about threefold. */
    int32_t *taps[2];                  /* For each value of a row, the bytes of the source that it is made of, */
    int8_t (*minus_high)[2], (*low)[2]; /* and the parts of their weights. */
    Taps *rows;      /* For each kept row. Its taps are places in `needed`. */
    int32_t *needed; /* The source rows that are needed, in order. */
    int16_t *sums[RING];
};

static inline int16_t weight_of(float share) { return (int16_t)lrintf(share * (float)WEIGHT_ONE); }

static inline Taps taps_at(const Axis *axis, double scale, int64_t i, bool is_x) {
    float point = (float)(((double)i + 0.5) * scale - 0.5);
    int64_t tap = (int64_t)point - (point < 0), last = axis->length - 1;
    float share = is_x && (tap < 0 || tap >= last) ? 0 : point - (float)tap;
    int64_t first = least(most(tap, 0), last);
    return (Taps){
        {(int32_t)first, (int32_t)least(is_x ? first + 1 : tap + 1, last)},
        {weight_of(1 - share), weight_of(share)},
    };
}

static double scale_of(const Axis *axis) { return 1 / ((double)axis->scaled / (double)axis->length); }

/* A horizontal flip costs nothing, as it only reverses these tables. Each pixel writes MOST_CHANNELS entries, of which
 * the next pixel overwrites those that it has too many. The last pixel is repeated to fill the last vector. */
static void plan_columns(Resizer *resizer, const Axis *x) {
    const Resizer r = *resizer;
    const Axis axis = *x;
    int channels = r.window.channels;
    double scale = scale_of(&axis);
    for (int64_t pixel = 0, at = 0; at < r.values; pixel++, at += channels) {
        int64_t i = least(pixel, axis.kept - 1);
        Taps taps = taps_at(&axis, scale, axis.first + (axis.flipped ? axis.kept - 1 - i : i), true);
        uint64_t minus_high = 0, low = 0;
        for (int side = 0; side < 2; side++) {
            store_part(r.taps[side] + at, taps.tap[side] * channels + (Lane){0, 1, 2, 3}, LANE);
            minus_high |= (uint64_t)(-(taps.weight[side] >> SUM_SHIFT) & 0xFF) << 8 * side;
            low |= (uint64_t)(taps.weight[side] & ((1 << SUM_SHIFT) - 1)) << 8 * side;
        }
        minus_high *= FOUR_TIMES, low *= FOUR_TIMES;
        memcpy(r.minus_high + at, &minus_high, sizeof minus_high);
        memcpy(r.low + at, &low, sizeof low);
    }
}

/* Where a value stands in a row of sums. Packing two vectors into bytes swaps their middle groups, so these are too. */
static inline int64_t swapped(int64_t value) {
    int64_t bits = (value / GROUP ^ value / BLOCK) & 1;
    return value ^ bits * (GROUP | BLOCK);
}

/* False if some group's taps do not fit in so many loads. */
INLINE bool plan_blocks(const Resizer *r, int loads) {
    if (!HAS_SHUFFLES || r->row_bytes < LANE) return false;
    for (int64_t first = 0; first < r->values; first += GROUP) {
        Block *block = r->blocks + swapped(first) / BLOCK;
        int64_t place = swapped(first) % BLOCK;
        Ints near = (Ints)load_vector(r->taps[0] + first), far = (Ints)load_vector(r->taps[1] + first);
        /* A load starts at the least tap that it serves, or so much earlier that it ends within the window. */
        const Ints places = {0, 1, 2, 3, 4, 5, 6, 7};
        Ints start = smaller(near, ints_of((int)r->row_bytes - LANE));
        for (int apart = 1; apart < GROUP / loads; apart *= 2) start = smaller(start, permute(start, places ^ apart));
        near -= start, far -= start;
        if (any(far >= ints_of(LANE))) return false;

        const Ints pairs = near | far << 8;
        const Ints closed = permute((Ints)pack_ints(pairs, pairs), (Ints){0, 1, 4, 5, 0, 1, 4, 5});
        const Lane later_half = loads == 2 ? (Lane){0, 0, -1, -1} : (Lane){0};
        store_part(block->shuffle[0][place], lane_of((Bytes)closed, 0) | later_half, LANE);
        store_part(block->shuffle[1][place], lane_of((Bytes)closed, 0) | ~later_half, LANE);
        block->offset[0][place / GROUP] = start[0];
        block->offset[1][place / GROUP] = start[GROUP / 2];
        memcpy(block->minus_high + place, r->minus_high + first, LANE);
        memcpy(block->low + place, r->low + first, LANE);
    }
    return true;
}

static void plan_rows(Resizer *resizer, const Axis *y) {
    double scale = scale_of(y);
    int32_t *needed = resizer->needed, count = 0;
    for (int64_t i = 0; i < y->kept; i++) {
        Taps taps = taps_at(y, scale, y->first + i, false);
        for (int side = 0; side < 2; side++) {
            if (!count || taps.tap[side] > needed[count - 1]) needed[count++] = taps.tap[side];
            taps.tap[side] = count - 1 - (needed[count - 1] != taps.tap[side]);
        }
        resizer->rows[i] = taps;
    }
    resizer->source_rows = count;
}

static const uint8_t *source_row(const Resizer *resizer, int64_t place) {
    int32_t row = resizer->needed[least(place, resizer->source_rows - 1)];
    return resizer->window.pixels + row * resizer->window.row_stride;
}

Resizer *resizer_new(const Window *window, const Warp *warp) {
    int64_t values = warp->x.kept * window->channels, padded = (values + VECTOR - 1) / VECTOR * VECTOR;
    size_t sums = (size_t)padded * sizeof(int16_t), blocks = (size_t)padded / BLOCK * sizeof(Block);
    size_t entries = (size_t)padded + MOST_CHANNELS, columns = entries * (2 * sizeof(int32_t) + 4);
    size_t rows = (size_t)warp->y.kept * sizeof(Taps);
    size_t needed = (size_t)warp->y.kept * 2 * sizeof(int32_t);
    Resizer *resizer = malloc(sizeof(Resizer) + CACHE_LINE + RING * sums + blocks + columns + rows + needed);
    if (!resizer) return NULL;
    *resizer = (Resizer){.window = *window, .row_bytes = warp->x.length * window->channels, .values = padded};
    char *memory = line_start(resizer + 1);
    for (int i = 0; i < RING; i++, memory += sums) resizer->sums[i] = (int16_t *)memory;
    resizer->blocks = (Block *)memory;
    resizer->taps[0] = (int32_t *)(memory += blocks);
    resizer->taps[1] = resizer->taps[0] + entries;
    resizer->minus_high = (void *)(resizer->taps[1] + entries);
    resizer->low = resizer->minus_high + entries;
    resizer->rows = (Taps *)(memory += columns);
    resizer->needed = (int32_t *)(memory + rows);
    plan_rows(resizer, &warp->y);
    for (int i = 0; i < ROWS_AHEAD; i++) prefetch_row(source_row(resizer, i), resizer->row_bytes);
    plan_columns(resizer, &warp->x);
    resizer->loads = plan_blocks(resizer, 1) ? 1 : plan_blocks(resizer, 2) ? 2 : 0;
    return resizer;
}

INLINE Shorts sum_block(const uint8_t *row, const Block *block, int loads) {
    Bytes pairs = {0};
    for (int load = 0; load < loads; load++) {
        const Bytes lanes = load_lanes(row + block->offset[load][0], row + block->offset[load][1]);
        pairs |= shuffle(lanes, load_vector(block->shuffle[load]));
    }
    const Shorts low = weigh_pairs(pairs, load_vector(block->low)) >> SUM_SHIFT;
    return low - weigh_pairs(pairs, load_vector(block->minus_high));
}

/* Two rows at a time, so that each block's tables are loaded once for both. */
INLINE void sum_two_rows(Resizer *resizer, int loads) {
    int64_t place = resizer->rows_summed, values = resizer->values;
    const uint8_t *upper = source_row(resizer, place), *lower = source_row(resizer, place + 1);
    int16_t *upper_sums = resizer->sums[place % RING], *lower_sums = resizer->sums[(place + 1) % RING];
    for (int i = 0; i < 2; i++) prefetch_row(source_row(resizer, place + ROWS_AHEAD + i), resizer->row_bytes);
    resizer->rows_summed += 2;
    const Block *block = resizer->blocks;
    for (int64_t at = 0; loads && at < values; at += BLOCK, block++) {
        Shorts first = sum_block(upper, block, loads), second = sum_block(lower, block, loads);
        store_vector(upper_sums + at, (Bytes)first, false);
        store_vector(lower_sums + at, (Bytes)second, false);
    }
    for (int64_t i = 0; !loads && i < values; i++) {
        int upper_sum = 0, lower_sum = 0;
        for (int side = 0; side < 2; side++) {
            int weight = resizer->low[i][side] - resizer->minus_high[i][side] * (1 << SUM_SHIFT);
            upper_sum += upper[resizer->taps[side][i]] * weight;
            lower_sum += lower[resizer->taps[side][i]] * weight;
        }
        upper_sums[swapped(i)] = (int16_t)(upper_sum >> SUM_SHIFT);
        lower_sums[swapped(i)] = (int16_t)(lower_sum >> SUM_SHIFT);
    }
}

INLINE Shorts blend(const int16_t *upper, const int16_t *lower, Shorts above, Shorts below) {
    return quartered(high_product((Shorts)load_vector(upper), above) + high_product((Shorts)load_vector(lower), below));
}

void resizer_row(Resizer *resizer, int64_t row, uint8_t *out, bool streaming) {
    Taps taps = resizer->rows[row];
    while (resizer->rows_summed <= taps.tap[1]) {
        /* Spelt out, so that the compiler makes a loop for each. */
        if (!HAS_SHUFFLES || !resizer->loads) sum_two_rows(resizer, 0);
        else if (resizer->loads == 1) sum_two_rows(resizer, 1);
        else sum_two_rows(resizer, 2);
    }
    const int16_t *upper = resizer->sums[taps.tap[0] % RING], *lower = resizer->sums[taps.tap[1] % RING];
    const Shorts above = (Shorts){0} + taps.weight[0], below = (Shorts){0} + taps.weight[1];
    for (int64_t at = 0, values = resizer->values; at < values; at += VECTOR) {
        Shorts first = blend(upper + at, lower + at, above, below);
        Shorts second = blend(upper + at + BLOCK, lower + at + BLOCK, above, below);
        store_vector(out + at, pack_shorts(first, second), streaming);
    }
}
