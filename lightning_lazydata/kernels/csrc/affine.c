/* Pillow's affine transform. The matrix takes the centre of an output pixel to a point in the source.
 *
 * NEAREST steps through the source in 16.16 fixed point. The other filters work in doubles, along x and then along y,
 * repeat the pixels at the edge, and truncate. A point outside the source gives the fill.
 *
 * torch's nearest is here too. Its matrix takes a pixel's place from the centre to a point from -1 to 1, in float32.
 */
#include "rgb.h"

enum { FRACTION_BITS = 16, MOVED = 4 /* The bytes that a pixel is loaded and stored as. */ };

static inline const uint8_t *pixel_at(Picture image, int64_t row, int64_t column) {
    return image.pixels + row * image.row_stride + column * image.channels;
}

static inline int64_t fixed(double value) { return (int64_t)floor(value * (1 << FRACTION_BITS) + 0.5); }

static void nearest_row(Picture image, const double *m, int64_t y, const uint8_t *fill, uint8_t *out) {
    const int64_t x_step = fixed(m[0]), y_step = fixed(m[3]);
    int64_t x_at = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + y * fixed(m[1]);
    int64_t y_at = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + y * fixed(m[4]);
    for (int64_t x = 0; x < image.width; x++, x_at += x_step, y_at += y_step) {
        const int64_t column = x_at >> FRACTION_BITS, row = y_at >> FRACTION_BITS;
        const bool inside = (uint64_t)column < (uint64_t)image.width && (uint64_t)row < (uint64_t)image.height;
        memcpy(out + x * image.channels, inside ? pixel_at(image, row, column) : fill, MOVED);
    }
}

/* One coordinate of eight pixels, as a matrix product and `grid_sample` work it out. */
INLINE Ints grid_places(Floats across, float down, const double *m, int64_t side, bool is_fused) {
    const Floats first = across * (float)m[0], weight = floats_of((float)m[1]);
    const Floats sum = is_fused ? fused(floats_of(down), weight, first) : first + down * weight;
    return rounded(fused(sum + (float)m[2] + 1, floats_of((float)side / 2), floats_of(-0.5f)));
}

static void grid_row(Picture image, const double *m, int64_t y, bool is_fused, const uint8_t *fill, uint8_t *out) {
    const float down = (float)y + (float)(1 - image.height) / 2;
    const Ints fills = ints_of(fill[0] | fill[1] << 8 | fill[2] << 16);
    Floats across = (Floats){0, 1, 2, 3, 4, 5, 6, 7} + (float)(1 - image.width) / 2;
    for (int64_t x = 0; x < image.width; x += FLOATS, across += (float)FLOATS) {
        const Ints columns = grid_places(across, down, m, image.width, is_fused);
        const Ints rows = grid_places(across, down, m + 3, image.height, is_fused);
        const Ints inside = (columns >= 0) & (columns < (int)image.width) & (rows >= 0) & (rows < (int)image.height);
        const Ints offsets = (rows & inside) * (int)image.row_stride + (columns & inside) * image.channels;
        const Ints words = where(inside, words_at(image.pixels, offsets), fills);
        if (image.channels == 1) store_grey(out + x, words & WHITE);
        else store_pixels(out + x * RGB, words);
    }
}

/* A pixel's channels, and extra values that are ignored. */
INLINE Doubles load_pixel(const uint8_t *pixel) { return to_doubles(lane_of((Bytes)widened(pixel), 0)); }

/* The value at `t`, which is 0 at `b` and 1 at `c`. */
INLINE Doubles interpolated(Filter filter, Doubles a, Doubles b, Doubles c, Doubles d, double t) {
    if (filter == BILINEAR) return b + (c - b) * t;
    return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a - c + d)));
}

/* A shear or a shift lands on whole pixels along one axis, where there is then nothing to interpolate. */
INLINE Doubles along_row(Filter filter, Picture image, int64_t y, int64_t x, double t) {
    const int64_t row = clamped(y, 0, image.height - 1), last = image.width - 1;
    const Doubles b = load_pixel(pixel_at(image, row, most(x, 0)));
    if (t == 0) return b;
    const Doubles a = load_pixel(pixel_at(image, row, most(x - 1, 0)));
    const Doubles c = load_pixel(pixel_at(image, row, least(x + 1, last)));
    return interpolated(filter, a, b, c, load_pixel(pixel_at(image, row, least(x + 2, last))), t);
}

INLINE void filtered_row(Filter filter, Picture image, const double *m, int64_t y, const uint8_t *fill, uint8_t *out) {
    const double x_by_y = m[1] * ((double)y + 0.5), y_by_y = m[4] * ((double)y + 0.5);
    double centre = 0.5;
    for (int64_t x = 0; x < image.width; x++, centre++) {
        const double x_at = m[0] * centre + x_by_y + m[2], y_at = m[3] * centre + y_by_y + m[5];
        if (!(x_at >= 0 && x_at < (double)image.width && y_at >= 0 && y_at < (double)image.height)) {
            memcpy(out + x * image.channels, fill, MOVED);
            continue;
        }
        const double left = floor(x_at - 0.5), top = floor(y_at - 0.5), across = x_at - 0.5 - left,
                     down = y_at - 0.5 - top;
#define ROW(offset) along_row(filter, image, (int64_t)top + offset, (int64_t)left, across)
        const Doubles value = down == 0 ? ROW(0) : interpolated(filter, ROW(-1), ROW(0), ROW(1), ROW(2), down);
        const Lane whole = __builtin_convertvector(value, Lane);
        const Ints levels = (Ints)join_lanes(whole, (Lane){0});
        store_part(out + x * image.channels, lane_of(packed(levels, levels, levels, levels), 0), MOVED);
    }
}

bool affine(
    const Picture *image, const Picture *out, const double matrix[6], Filter filter, Library library,
    const uint8_t fill[RGB]
) {
    /* Pixels move as four bytes, so the source and a row of the output are copies with room to spare. */
    const size_t row_bytes = (size_t)(image->width * image->channels), bytes = (size_t)image->height * row_bytes;
    const uint8_t wide_fill[] = {fill[0], fill[1], fill[2], 0};
    Picture copy = *image;
    copy.pixels = malloc(bytes + row_bytes + FLOATS * MOVED);
    if (!copy.pixels) return false;
    memcpy(copy.pixels, image->pixels, bytes);
    uint8_t *row = copy.pixels + bytes;
    for (int64_t y = 0; y < image->height; y++) {
        if (library != PILLOW) grid_row(copy, matrix, y, library == TORCH_FUSED, wide_fill, row);
        else if (filter == NEAREST) nearest_row(copy, matrix, y, wide_fill, row);
        else if (filter == BILINEAR) filtered_row(BILINEAR, copy, matrix, y, wide_fill, row);
        else filtered_row(BICUBIC, copy, matrix, y, wide_fill, row);
        memcpy(out->pixels + (size_t)y * row_bytes, row, row_bytes);
    }
    free(copy.pixels);
    return true;
}
