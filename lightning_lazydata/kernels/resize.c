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
#include <stdlib.h>

#include "kernels.h"

enum {
    WEIGHT_ONE = 2048,
    SUM_SHIFT = 4,
    GROUP = 8,       /* The values that one lane of sums holds. */
    BLOCK = 16,      /* The values that one vector of sums holds. */
    RING = 4,        /* The rows of sums that are kept: two in use, and two just made. */
    ROWS_AHEAD = 8,  /* How far ahead source rows are prefetched. */
    ZERO_BYTE = 0x80 /* In a shuffle, this gives 0. */
};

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
    Taps *columns;   /* For each value of a row. Its taps are byte offsets. */
    Taps *rows;      /* For each kept row. Its taps are places in `needed`. */
    int32_t *needed; /* The source rows that are needed, in order. */
    int16_t *sums[RING];
};

static inline int16_t weight_of(float share) { return (int16_t)_mm_cvtss_si32(_mm_set_ss(share * WEIGHT_ONE)); }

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

/* A horizontal flip costs nothing, as it only reverses this table. */
static void plan_columns(Resizer *resizer, const Axis *x) {
    int channels = resizer->window.channels;
    double scale = scale_of(x);
    Taps *column = resizer->columns;
    for (int64_t i = 0; i < x->kept; i++) {
        Taps taps = taps_at(x, scale, x->first + (x->flipped ? x->kept - 1 - i : i), true);
        for (int channel = 0; channel < channels; channel++, column++) {
            *column = taps;
            column->tap[0] = taps.tap[0] * channels + channel;
            column->tap[1] = taps.tap[1] * channels + channel;
        }
    }
    for (; column < resizer->columns + resizer->values; column++) *column = column[-1];
}

/* Where a value stands in a row of sums. Packing two vectors into bytes swaps their middle groups, so these are too. */
static inline int64_t swapped(int64_t value) {
    int64_t bits = (value / GROUP ^ value / BLOCK) & 1;
    return value ^ bits * (GROUP | BLOCK);
}

static inline bool plan_blocks(Resizer *resizer, int loads) {
    if (resizer->row_bytes < LANE) return false;
    int share = GROUP / loads;
    for (int64_t first = 0; first < resizer->values; first += share) {
        const Taps *taps = resizer->columns + first;
        Block *block = resizer->blocks + swapped(first) / BLOCK;
        int64_t place = swapped(first) % BLOCK, load = first % GROUP / share;
        /* No later than this, so that the load ends within the window. */
        int64_t offset = resizer->row_bytes - LANE;
        for (int i = 0; i < share; i++) offset = least(offset, taps[i].tap[0]);
        block->offset[load][place / GROUP] = offset;
        for (int i = 0; i < share; i++) {
            if (taps[i].tap[1] - offset >= LANE) return false;
            for (int side = 0; side < 2; side++) {
                block->shuffle[load][place + i][side] = (uint8_t)(taps[i].tap[side] - offset);
                if (loads == 2) block->shuffle[1 - load][place + i][side] = ZERO_BYTE;
                block->minus_high[place + i][side] = (int8_t)-(taps[i].weight[side] >> SUM_SHIFT);
                block->low[place + i][side] = (int8_t)(taps[i].weight[side] & ((1 << SUM_SHIFT) - 1));
            }
        }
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
    size_t columns = (size_t)padded * sizeof(Taps), rows = (size_t)warp->y.kept * sizeof(Taps);
    size_t needed = (size_t)warp->y.kept * 2 * sizeof(int32_t);
    Resizer *resizer = malloc(sizeof(Resizer) + CACHE_LINE + RING * sums + blocks + columns + rows + needed);
    if (!resizer) return NULL;
    *resizer = (Resizer){.window = *window, .row_bytes = warp->x.length * window->channels, .values = padded};
    char *memory = (char *)(resizer + 1);
    memory += -(uintptr_t)memory % CACHE_LINE;
    for (int i = 0; i < RING; i++, memory += sums) resizer->sums[i] = (int16_t *)memory;
    resizer->blocks = (Block *)memory;
    resizer->columns = (Taps *)(memory += blocks);
    resizer->rows = (Taps *)(memory += columns);
    resizer->needed = (int32_t *)(memory + rows);
    plan_rows(resizer, &warp->y);
    for (int i = 0; i < ROWS_AHEAD; i++) prefetch_row(source_row(resizer, i), resizer->row_bytes);
    plan_columns(resizer, &warp->x);
    resizer->loads = plan_blocks(resizer, 1) ? 1 : plan_blocks(resizer, 2) ? 2 : 0;
    return resizer;
}

AVX2 static inline __m256i sum_block(const uint8_t *row, const Block *block, int loads) {
    __m256i pairs = _mm256_setzero_si256();
    for (int load = 0; load < loads; load++) {
        __m256i lanes = load_lanes(row + block->offset[load][0], row + block->offset[load][1]);
        pairs |= _mm256_shuffle_epi8(lanes, load_vector(block->shuffle[load]));
    }
    __m256i low = _mm256_srli_epi16(_mm256_maddubs_epi16(pairs, load_vector(block->low)), SUM_SHIFT);
    return _mm256_sub_epi16(low, _mm256_maddubs_epi16(pairs, load_vector(block->minus_high)));
}

/* Two rows at a time, so that each block's tables are loaded once for both. */
AVX2 static inline void sum_two_rows(Resizer *resizer, int loads) {
    int64_t place = resizer->rows_summed, values = resizer->values;
    const uint8_t *upper = source_row(resizer, place), *lower = source_row(resizer, place + 1);
    int16_t *upper_sums = resizer->sums[place % RING], *lower_sums = resizer->sums[(place + 1) % RING];
    for (int i = 0; i < 2; i++) prefetch_row(source_row(resizer, place + ROWS_AHEAD + i), resizer->row_bytes);
    resizer->rows_summed += 2;
    const Block *block = resizer->blocks;
    for (int64_t at = 0; loads && at < values; at += BLOCK, block++) {
        __m256i first = sum_block(upper, block, loads), second = sum_block(lower, block, loads);
        store_vector(upper_sums + at, first, false);
        store_vector(lower_sums + at, second, false);
    }
    for (int64_t i = 0; !loads && i < values; i++) {
        Taps t = resizer->columns[i];
        int64_t at = swapped(i);
        upper_sums[at] = (int16_t)((upper[t.tap[0]] * t.weight[0] + upper[t.tap[1]] * t.weight[1]) >> SUM_SHIFT);
        lower_sums[at] = (int16_t)((lower[t.tap[0]] * t.weight[0] + lower[t.tap[1]] * t.weight[1]) >> SUM_SHIFT);
    }
}

AVX2 static inline __m256i blend(const int16_t *upper, const int16_t *lower, __m256i above, __m256i below) {
    __m256i sum = _mm256_add_epi16(
        _mm256_mulhi_epi16(load_vector(upper), above), _mm256_mulhi_epi16(load_vector(lower), below)
    );
    /* (sum + 2) >> 2, as a rounding multiplication by a quarter. */
    return _mm256_mulhrs_epi16(sum, _mm256_set1_epi16(1 << 13));
}

AVX2 void resizer_row(Resizer *resizer, int64_t row, uint8_t *out, bool streaming) {
    Taps taps = resizer->rows[row];
    while (resizer->rows_summed <= taps.tap[1]) {
        /* Spelt out, so that the compiler makes a loop for each. */
        if (resizer->loads == 1) sum_two_rows(resizer, 1);
        else if (resizer->loads == 2) sum_two_rows(resizer, 2);
        else sum_two_rows(resizer, 0);
    }
    const int16_t *upper = resizer->sums[taps.tap[0] % RING], *lower = resizer->sums[taps.tap[1] % RING];
    __m256i above = _mm256_set1_epi16(taps.weight[0]), below = _mm256_set1_epi16(taps.weight[1]);
    for (int64_t at = 0, values = resizer->values; at < values; at += VECTOR) {
        __m256i first = blend(upper + at, lower + at, above, below);
        __m256i second = blend(upper + at + BLOCK, lower + at + BLOCK, above, below);
        store_vector(out + at, _mm256_packus_epi16(first, second), streaming);
    }
}
