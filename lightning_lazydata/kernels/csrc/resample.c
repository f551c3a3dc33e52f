/* Pillow's bilinear and bicubic resize, which antialiases, and torch's for uint8. It makes only the part that is kept.
 *
 * It makes one pass along each axis, and rounds to bytes after each. An output is a weighted sum of the neighbours
 * (taps) under the filter, which is stretched when the image shrinks. Weights are worked out in doubles, scaled to add
 * up to 1, and rounded to fixed point. The sums are of integers, so their order is free. torch differs only in
 * its fixed point, which is the finest in which an axis's largest weight fits 16 bits.
 */
#include "rgb.h"

enum {
    FRACTION_BITS = 22,
    GROUP = 8, /* Pixels that the horizontal pass makes at once: in each of four vectors, one for each lane. */
};

/* For each output along an axis, its first tap, and `taps` weights that end in zeros where it has fewer. */
typedef struct {
    int64_t taps;
    int32_t *first, *weights;
    int bits;           /* After the point. */
    int64_t start, end; /* The part of the source that is read. `first` counts from its start. */
} Weights;

static inline double filter_at(Filter filter, double x) {
    x = fabs(x);
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    /* Keys' cubic, with a = -0.5. */
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Writes one output's weights, and returns how many they are. */
static inline int64_t weigh_one(const Axis *axis, int64_t at, Filter filter, int64_t *first, double *exact) {
    const double scale = (double)axis->length / (double)axis->scaled, stretch = scale < 1 ? 1 : scale;
    const double centre = ((double)at + 0.5) * scale, reach = (filter == BILINEAR ? 1 : 2) * stretch;
    *first = most((int64_t)(centre - reach + 0.5), 0);
    const int64_t taps = least((int64_t)(centre + reach + 0.5), axis->length) - *first;
    double total = 0;
    for (int64_t tap = 0; exact && tap < taps; tap++) {
        total += exact[tap] = filter_at(filter, ((double)(*first + tap) - centre + 0.5) * (1 / stretch));
    }
    for (int64_t tap = 0; exact && tap < taps; tap++) exact[tap] /= total;
    return taps;
}

static int torch_bits(const Axis *axis, Filter filter, double *exact) {
    double largest = 0;
    for (int64_t at = 0, first; at < axis->scaled; at++) {
        for (int64_t tap = weigh_one(axis, at, filter, &first, exact); tap--;) {
            if (exact[tap] > largest) largest = exact[tap];
        }
    }
    int bits = 0;
    while (bits < FRACTION_BITS && (int)(0.5 + largest * (2 << bits)) <= INT16_MAX) bits++;
    return bits;
}

/* The caller frees `first`, which is NULL if there is no memory. There is room for whole groups. */
static Weights weigh(const Axis *axis, Filter filter, Library library) {
    Weights made = {.bits = FRACTION_BITS};
    int64_t first;
    for (int64_t at = 0; at < axis->scaled; at++)
        made.taps = most(made.taps, weigh_one(axis, at, filter, &first, NULL));
    double *exact = malloc((size_t)made.taps * sizeof(double));
    made.first = exact ? calloc((size_t)((axis->kept + GROUP) * (1 + made.taps)), sizeof(int32_t)) : NULL;
    if (made.first) made.weights = made.first + axis->kept + GROUP;
    if (made.first && library == TORCH) made.bits = torch_bits(axis, filter, exact);
    for (int64_t at = 0; made.first && at < axis->kept; at++) {
        const int64_t taps = weigh_one(axis, axis->first + at, filter, &first, exact);
        for (int64_t tap = 0; tap < taps; tap++) {
            const double weight = exact[tap] * (1 << made.bits);
            made.weights[at * made.taps + tap] = (int32_t)(weight + copysign(0.5, weight));
        }
        if (!at) made.start = first;
        made.first[at] = (int32_t)(first - made.start);
        made.end = first + taps;
    }
    free(exact);
    return made;
}

/* The plain sum for one output. Its taps are `step` bytes apart. */
static inline uint8_t mixed(const uint8_t *values, ptrdiff_t step, const int32_t *weights, int64_t taps, int bits) {
    int32_t sum = 1 << (bits - 1);
    for (int64_t tap = 0; tap < taps; tap++) sum += values[tap * step] * weights[tap];
    return (uint8_t)clamped(sum >> bits, 0, WHITE);
}

/* `spread` has the weights in the order of their use. It loads and stores past the ends of both rows. */
INLINE void resample_row(
    const uint8_t *row, int channels, Weights axis, const Ints *spread, int64_t taps, int64_t width, uint8_t *out
) {
    const int32_t *first = axis.first;
    const Bytes first_pixel = (Bytes)((Ints){0, 1, 2, ZEROED, 0, 1, 2, ZEROED} | UPPER_BYTES_ZEROED);
    const bool in_vectors = HAS_SHUFFLES && channels == RGB;
    for (int64_t x = 0; !in_vectors && x < width; x++) {
        for (int channel = 0; channel < channels; channel++) {
            const uint8_t *values = row + first[x] * channels + channel;
            *out++ = mixed(values, channels, axis.weights + x * taps, taps, axis.bits);
        }
    }
    for (int64_t x = 0; in_vectors && x < width; x += GROUP) {
        Ints sums[GROUP / 2];
        for (int i = 0; i < GROUP / 2; i++) {
            const uint8_t *low = row + first[x + i] * RGB, *high = row + first[x + i + GROUP / 2] * RGB;
            Ints sum = ints_of(1 << (axis.bits - 1));
            for (int64_t tap = 0; tap < taps; tap++) {
                sum += (Ints)shuffle(load_lanes(low + tap * RGB, high + tap * RGB), first_pixel) * *spread++;
            }
            sums[i] = sum >> axis.bits;
        }
        const Bytes bytes = closed_up(packed(sums[0], sums[1], sums[2], sums[3]));
        store_part(out + x * RGB, lane_of(bytes, 0), LANE);
        store_part(out + (x + GROUP / 2) * RGB, lane_of(bytes, 1), LANE);
    }
}

static bool horizontal_pass(const Picture *image, const Picture *out, Weights axis) {
    enum { ROWS_AHEAD = 4 };
    const int64_t row_bytes = (image->width + axis.taps) * RGB + LANE, padded_width = out->width + GROUP;
    void *memory = malloc((size_t)(padded_width / 2 * axis.taps) * VECTOR + CACHE_LINE);
    Ints *spread = memory ? line_start(memory) : NULL, *next = spread;
    /* Copies of a row of each image, with room to go past the end. */
    uint8_t *row = calloc((size_t)(row_bytes + padded_width * RGB + LANE), 1);
    const bool done = spread && row;
    for (int64_t x = 0; done && x < out->width; x += GROUP) {
        for (int64_t at = x * axis.taps; at < (x + GROUP / 2) * axis.taps; at++) {
            const int32_t low = axis.weights[at], high = axis.weights[at + GROUP / 2 * axis.taps];
            *next++ = (Ints){low, low, low, low, high, high, high, high};
        }
    }
    for (int64_t y = 0; done && y < image->height; y++) {
        uint8_t *made = row + row_bytes;
        const int64_t bytes = image->width * image->channels;
        prefetch_row(image->pixels + least(y + ROWS_AHEAD, image->height - 1) * image->row_stride, bytes);
        memcpy(row, image->pixels + y * image->row_stride, (size_t)bytes);
        /* The compiler unrolls the usual numbers of taps. */
        switch (axis.taps) {
        case 2: resample_row(row, image->channels, axis, spread, 2, out->width, made); break;
        case 3: resample_row(row, image->channels, axis, spread, 3, out->width, made); break;
        case 4: resample_row(row, image->channels, axis, spread, 4, out->width, made); break;
        case 5: resample_row(row, image->channels, axis, spread, 5, out->width, made); break;
        default: resample_row(row, image->channels, axis, spread, axis.taps, out->width, made);
        }
        memcpy(out->pixels + y * out->row_stride, made, (size_t)(out->width * out->channels));
    }
    free(memory), free(row);
    return done;
}

INLINE void mix_rows(
    const uint8_t *rows, ptrdiff_t stride, const int32_t *weights, int64_t taps, int bits, int64_t bytes, uint8_t *out
) {
    for (int64_t next = 0; bytes >= VECTOR && next < bytes; next += VECTOR) {
        const int64_t at = least(next, bytes - VECTOR); /* The last vector overlaps the one before. */
        Ints sums[4];
        for (int i = 0; i < 4; i++) sums[i] = ints_of(1 << (bits - 1));
        for (int64_t tap = 0; tap < taps; tap++) {
            for (int i = 0; i < 4; i++) sums[i] += widened(rows + tap * stride + at + i * FLOATS) * weights[tap];
        }
        for (int i = 0; i < 4; i++) sums[i] >>= bits;
        store_vector(out + at, as_bytes(sums), false);
    }
    for (int64_t at = 0; bytes < VECTOR && at < bytes; at++) out[at] = mixed(rows + at, stride, weights, taps, bits);
}

static bool vertical_pass(const Picture *image, const Picture *out, Weights axis) {
    const int64_t bytes = out->width * out->channels;
    for (int64_t y = 0; y < out->height; y++) {
        const uint8_t *rows = image->pixels + axis.first[y] * image->row_stride;
        const int32_t *weights = axis.weights + y * axis.taps;
        int64_t taps = axis.taps;
        while (taps > 1 && !weights[taps - 1]) taps--; /* Which also keeps them within the image. */
        uint8_t *made = out->pixels + y * out->row_stride;
        switch (taps) {
        case 2: mix_rows(rows, image->row_stride, weights, 2, axis.bits, bytes, made); break;
        case 4: mix_rows(rows, image->row_stride, weights, 4, axis.bits, bytes, made); break;
        default: mix_rows(rows, image->row_stride, weights, taps, axis.bits, bytes, made);
        }
    }
    return true;
}

bool resample(
    const Picture *image, const Picture *out, const Warp *part, Filter filter, Library library, bool vertical_first
) {
    const Weights y = weigh(&part->y, filter, library), x = weigh(&part->x, filter, library);
    Picture read = *image, between = *out;
    read.pixels += y.start * read.row_stride + x.start * read.channels;
    read.height = y.end - y.start, read.width = x.end - x.start;
    if (vertical_first) between.width = read.width;
    else between.height = read.height;
    between.row_stride = between.width * between.channels;
    between.pixels = y.first && x.first ? malloc((size_t)(between.height * between.row_stride)) : NULL;
    const bool done =
        between.pixels && (vertical_first ? vertical_pass(&read, &between, y) && horizontal_pass(&between, out, x)
                                          : horizontal_pass(&read, &between, x) && vertical_pass(&between, out, y));
    free(between.pixels), free(y.first), free(x.first);
    return done;
}
