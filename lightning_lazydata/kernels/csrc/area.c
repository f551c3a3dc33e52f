/* OpenCV's INTER_AREA for uint8, where it shrinks by a factor that is not whole along both axes.
 *
 * An output pixel is the mean of the source pixels under it, each weighed by the share of it that is covered. Each row
 * is summed along x and the rows along y, in float32 and in reading order, with every product and every sum rounded.
 */
#include "rgb.h"

enum { SLOT = 4 /* The floats that a pixel takes in a row of sums. */ };

/* OpenCV leaves out a pixel of which less than this is covered. */
static const double LEAST_SHARE = 1e-3;

/* For each output along an axis, its first source pixel, and `taps` weights that end in zeros where it has fewer. */
typedef struct {
    int64_t taps;
    int32_t *first;
    float *weights;
} Shares;

/* The caller frees `first`, which is NULL if there is no memory. There is room for one more output. */
static Shares shares_of(int64_t from, int64_t to) {
    const double scale = 1 / ((double)to / (double)from);
    Shares axis = {.taps = (int64_t)ceil(scale) + 1};
    if (!(axis.first = calloc((size_t)((to + 1) * (1 + axis.taps)), sizeof(float)))) return axis;
    axis.weights = (float *)(axis.first + to + 1);
    for (int64_t at = 0; at < to; at++) {
        const double start = (double)at * scale, end = start + scale, length = fmin(scale, (double)from - start);
        const double last = fmin(floor(end), (double)(from - 1)), whole = fmin(ceil(start), last);
        float *weight = axis.weights + at * axis.taps;
        axis.first[at] = (int32_t)whole - (whole - start > LEAST_SHARE);
        if (whole - start > LEAST_SHARE) *weight++ = (float)((whole - start) / length);
        for (double pixel = whole; pixel < last; pixel++) *weight++ = (float)(1 / length);
        if (end - last > LEAST_SHARE) *weight = (float)(fmin(fmin(end - last, 1), length) / length);
    }
    return axis;
}

/* `spread` has the weights of two outputs in each vector, in the order of their use. */
INLINE void sum_row(
    const float *row, int channels, const int32_t *first, const Floats *spread, int64_t taps, int64_t width, float *sums
) {
    for (int64_t x = 0; x < width; x += 2) {
        const float *low = row + first[x] * channels, *high = row + first[x + 1] * channels;
        Floats sum = {0};
        for (int64_t tap = 0; tap < taps; tap++) {
            sum += (Floats)load_lanes(low + tap * channels, high + tap * channels) * *spread++;
        }
        store_vector(sums + x * SLOT, (Bytes)sum, false);
    }
}

static void
sum_along_x(const Picture *image, int64_t y, Shares x, const Floats *spread, int64_t width, float *row, float *sums) {
    const uint8_t *pixels = image->pixels + y * image->row_stride;
    for (int64_t at = 0, bytes = image->width * image->channels; at < bytes; at++) row[at] = pixels[at];
    /* The compiler unrolls the usual numbers of taps. */
    switch (x.taps) {
    case 3: sum_row(row, image->channels, x.first, spread, 3, width, sums); break;
    case 4: sum_row(row, image->channels, x.first, spread, 4, width, sums); break;
    default: sum_row(row, image->channels, x.first, spread, x.taps, width, sums);
    }
}

/* Rounds a row of totals, and closes up its slots. It writes whole groups of pixels. */
static void round_row(const float *totals, int64_t width, int channels, uint8_t *out) {
    for (int64_t x = 0; x < width; x += FLOATS) {
        Ints four[4];
        for (int i = 0; i < 4; i++) four[i] = rounded((Floats)load_vector(totals + x * SLOT + i * FLOATS));
        const Ints words = (Ints)as_bytes(four);
        if (channels == 1) store_grey(out + x, words & WHITE);
        else store_pixels(out + x * RGB, words);
    }
}

bool resize_by_area(const Picture *image, const Picture *out) {
    const Shares y = shares_of(image->height, out->height), x = shares_of(image->width, out->width);
    const int64_t slots = (out->width + FLOATS) * SLOT, row_floats = (image->width + x.taps) * RGB + SLOT;
    void *memory = malloc((size_t)((out->width + 1) / 2 * x.taps) * VECTOR + CACHE_LINE);
    Floats *spread = memory ? line_start(memory) : NULL, *next = spread;
    float *row = calloc((size_t)(row_floats + 3 * slots), sizeof(float));
    const bool done = y.first && x.first && spread && row;
    for (int64_t pair = 0; done && pair < out->width; pair += 2) {
        for (const float *low = x.weights + pair * x.taps, *end = low + x.taps; low < end; low++) {
            const float left = *low, right = low[x.taps];
            *next++ = (Floats){left, left, left, left, right, right, right, right};
        }
    }
    for (int64_t at = 0, summed = -1; done && at < out->height; at++) {
        float *restrict sums = row + row_floats, *restrict totals = sums + slots;
        uint8_t *made = (uint8_t *)(totals + slots);
        memset(totals, 0, (size_t)slots * sizeof(float));
        for (int64_t tap = 0; tap < y.taps && y.weights[at * y.taps + tap] != 0; tap++) {
            const float weight = y.weights[at * y.taps + tap];
            /* The last row under one output is often the first under the next. */
            if (summed != y.first[at] + tap)
                sum_along_x(image, summed = y.first[at] + tap, x, spread, out->width, row, sums);
            for (int64_t i = 0; i < slots; i++) totals[i] += sums[i] * weight;
        }
        round_row(totals, out->width, out->channels, made);
        memcpy(out->pixels + at * out->row_stride, made, (size_t)(out->width * out->channels));
    }
    free(y.first), free(x.first), free(memory), free(row);
    return done;
}
