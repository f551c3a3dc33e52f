/* Pillow's bilinear and bicubic resize, which antialiases.
 *
 * It makes one pass along each axis, and rounds to bytes after each. An output is a weighted sum of the neighbours
 * (taps) under the filter, which is stretched when the image shrinks. Weights are worked out in doubles, scaled to add
 * up to 1, and rounded to fixed point. The sums are of integers, so their order is free.
 */
#include "rgb.h"

enum {
    FRACTION_BITS = 22,
    HALF = 1 << (FRACTION_BITS - 1),
    GROUP = 8, /* Pixels that the horizontal pass makes at once: in each of four vectors, one for each lane. */
};

/* For each output along an axis, its first tap, and `taps` weights that end in zeros where it has fewer. */
typedef struct {
    int64_t taps;
    int32_t *first, *weights;
} Weights;

static inline double filter_at(Filter filter, double x) {
    x = fabs(x);
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    /* Keys' cubic, with a = -0.5. */
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* The caller frees `first`, which is NULL if there is no memory. There is room for whole groups. */
AVX2 static Weights weigh(int64_t from, int64_t to, Filter filter) {
    const double scale = (double)from / (double)to, stretch = scale < 1 ? 1 : scale, shrink = 1 / stretch;
    const double reach = (filter == BILINEAR ? 1 : 2) * stretch;
    Weights axis = {0};
    for (int64_t at = 0; at < to; at++) {
        double centre = ((double)at + 0.5) * scale;
        axis.taps = most(axis.taps, (int64_t)(centre + reach + 0.5) - most((int64_t)(centre - reach + 0.5), 0));
    }
    double *exact = malloc((size_t)axis.taps * sizeof(double));
    axis.first = exact ? calloc((size_t)((to + GROUP) * (1 + axis.taps)), sizeof(int32_t)) : NULL;
    if (axis.first) axis.weights = axis.first + to + GROUP;
    for (int64_t at = 0; axis.first && at < to; at++) {
        double centre = ((double)at + 0.5) * scale, total = 0;
        int64_t first = most((int64_t)(centre - reach + 0.5), 0);
        int64_t taps = least((int64_t)(centre + reach + 0.5), from) - first;
        for (int64_t tap = 0; tap < taps; tap++) {
            total += exact[tap] = filter_at(filter, ((double)(first + tap) - centre + 0.5) * shrink);
        }
        for (int64_t tap = 0; tap < taps; tap++) {
            double weight = exact[tap] / total * (1 << FRACTION_BITS);
            axis.weights[at * axis.taps + tap] = (int32_t)(weight + copysign(0.5, weight));
        }
        axis.first[at] = (int32_t)first;
    }
    free(exact);
    return axis;
}

/* `spread` has the weights in the order of their use. It loads and stores past the ends of both rows. */
INLINE void resample_row(
    const uint8_t *row, const int32_t *first, const __m256i *spread, int64_t taps, int64_t width, uint8_t *out
) {
    const __m256i first_pixel = (__m256i)((Ints){0, 1, 2, ZEROED, 0, 1, 2, ZEROED} | UPPER_BYTES_ZEROED);
    const __m128i close_up = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, ZEROED, ZEROED, ZEROED, ZEROED);
    for (int64_t x = 0; x < width; x += GROUP) {
        Ints sums[GROUP / 2];
        for (int i = 0; i < GROUP / 2; i++) {
            const uint8_t *low = row + first[x + i] * RGB, *high = row + first[x + i + GROUP / 2] * RGB;
            Ints sum = (Ints){0} + HALF;
            for (int64_t tap = 0; tap < taps; tap++) {
                __m256i pixels = _mm256_shuffle_epi8(load_lanes(low + tap * RGB, high + tap * RGB), first_pixel);
                sum += (Ints)pixels * (Ints)*spread++;
            }
            sums[i] = sum >> FRACTION_BITS;
        }
        __m256i bytes =
            _mm256_shuffle_epi8(packed(sums[0], sums[1], sums[2], sums[3]), _mm256_set_m128i(close_up, close_up));
        _mm_storeu_si128((__m128i *)(out + x * RGB), _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(out + (x + GROUP / 2) * RGB), _mm256_extracti128_si256(bytes, 1));
    }
}

AVX2 static bool horizontal_pass(const Rgb *image, const Rgb *out, Filter filter) {
    enum { ROWS_AHEAD = 4 };
    const Weights axis = weigh(image->width, out->width, filter);
    const int64_t row_bytes = (image->width + axis.taps) * RGB + LANE, padded_width = out->width + GROUP;
    __m256i *spread = aligned_alloc(VECTOR, (size_t)(padded_width / 2 * axis.taps) * VECTOR), *next = spread;
    /* Copies of a row of each image, with room to go past the end. */
    uint8_t *row = calloc((size_t)(row_bytes + padded_width * RGB + LANE), 1);
    const bool done = axis.first && spread && row;
    for (int64_t x = 0; done && x < out->width; x += GROUP) {
        for (int64_t at = x * axis.taps; at < (x + GROUP / 2) * axis.taps; at++) {
            *next++ = _mm256_set_m128i(
                _mm_set1_epi32(axis.weights[at + GROUP / 2 * axis.taps]), _mm_set1_epi32(axis.weights[at])
            );
        }
    }
    for (int64_t y = 0; done && y < image->height; y++) {
        uint8_t *made = row + row_bytes;
        prefetch_row(image->pixels + least(y + ROWS_AHEAD, image->height - 1) * image->row_stride, image->width * RGB);
        memcpy(row, image->pixels + y * image->row_stride, (size_t)image->width * RGB);
        /* The compiler unrolls the usual numbers of taps. */
        switch (axis.taps) {
        case 2: resample_row(row, axis.first, spread, 2, out->width, made); break;
        case 3: resample_row(row, axis.first, spread, 3, out->width, made); break;
        case 4: resample_row(row, axis.first, spread, 4, out->width, made); break;
        case 5: resample_row(row, axis.first, spread, 5, out->width, made); break;
        default: resample_row(row, axis.first, spread, axis.taps, out->width, made);
        }
        memcpy(out->pixels + y * out->row_stride, made, (size_t)out->width * RGB);
    }
    free(axis.first), free(spread), free(row);
    return done;
}

INLINE void
mix_rows(const uint8_t *rows, ptrdiff_t stride, const int32_t *weights, int64_t taps, int64_t bytes, uint8_t *out) {
    for (int64_t next = 0; bytes >= VECTOR && next < bytes; next += VECTOR) {
        const int64_t at = least(next, bytes - VECTOR); /* The last vector overlaps the one before. */
        Ints sums[4];
        for (int i = 0; i < 4; i++) sums[i] = (Ints){0} + HALF;
        for (int64_t tap = 0; tap < taps; tap++) {
            for (int i = 0; i < 4; i++) sums[i] += widened(rows + tap * stride + at + i * FLOATS) * weights[tap];
        }
        for (int i = 0; i < 4; i++) sums[i] >>= FRACTION_BITS;
        store_bytes(out + at, sums);
    }
    for (int64_t at = 0; bytes < VECTOR && at < bytes; at++) {
        int32_t sum = HALF;
        for (int64_t tap = 0; tap < taps; tap++) sum += rows[tap * stride + at] * weights[tap];
        out[at] = (uint8_t)clamped(sum >> FRACTION_BITS, 0, WHITE);
    }
}

AVX2 static bool vertical_pass(const Rgb *image, const Rgb *out, Filter filter) {
    const Weights axis = weigh(image->height, out->height, filter);
    if (!axis.first) return false;
    for (int64_t y = 0; y < out->height; y++) {
        const uint8_t *rows = image->pixels + axis.first[y] * image->row_stride;
        const int32_t *weights = axis.weights + y * axis.taps;
        int64_t taps = axis.taps;
        while (taps > 1 && !weights[taps - 1]) taps--; /* Which also keeps them within the image. */
        uint8_t *made = out->pixels + y * out->row_stride;
        switch (taps) {
        case 2: mix_rows(rows, image->row_stride, weights, 2, out->width * RGB, made); break;
        case 4: mix_rows(rows, image->row_stride, weights, 4, out->width * RGB, made); break;
        default: mix_rows(rows, image->row_stride, weights, taps, out->width * RGB, made);
        }
    }
    free(axis.first);
    return true;
}

bool resample(const Rgb *image, const Rgb *out, Filter filter, bool vertical_first) {
    if (image->width == out->width) return vertical_pass(image, out, filter);
    if (image->height == out->height) return horizontal_pass(image, out, filter);
    Rgb between = {.height = (vertical_first ? out : image)->height, .width = (vertical_first ? image : out)->width};
    between.row_stride = between.width * RGB;
    between.pixels = malloc((size_t)(between.height * between.row_stride));
    bool done = between.pixels && (vertical_first ? vertical_pass : horizontal_pass)(image, &between, filter) &&
                (vertical_first ? horizontal_pass : vertical_pass)(&between, out, filter);
    free(between.pixels);
    return done;
}
