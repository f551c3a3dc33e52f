/* What the kernels that work on one RGB or grey image share. rgb_module.c checks every argument before one of them
 * runs. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "kernels.h"

enum {
    RGB = 3,
    LEVELS = 256,
    WHITE = 255,
};

/* Only a source of `resample` or `convolve` may have gaps between its rows. */
typedef struct {
    uint8_t *pixels;
    int64_t height, width;
    ptrdiff_t row_stride;
    int channels; /* 3, or for `resample`, `affine` and `sharpen` also 1. */
} Picture;

/* Whose roundings a kernel follows. On some CPUs torch's matrix product and Pillow's blend fuse a product and a sum. */
typedef enum { PILLOW, OPENCV, TORCH, TORCH_FUSED, PILLOW_FUSED } Library;

/* Pillow's numbers for its filters. */
typedef enum { NEAREST = 0, BILINEAR = 2, BICUBIC = 3 } Filter;

/* Bytes, clamped to 0-255. Each lane has four of `a`, then of `b`, of `c` and of `d`. */
INLINE Bytes packed(Ints a, Ints b, Ints c, Ints d) { return pack_shorts(pack_ints(a, b), pack_ints(c, d)); }

/* Four vectors as 32 clamped bytes, in their order. */
INLINE Bytes as_bytes(const Ints *four) {
    return (Bytes)permute((Ints)packed(four[0], four[1], four[2], four[3]), (Ints){0, 4, 1, 5, 2, 6, 3, 7});
}

/* Eight pixels. */
typedef struct {
    Ints red, green, blue;
} Pixels;

/* Each pixel as a word, whose first three bytes are its channels, clamped. */
INLINE Ints joined(Pixels pixels) {
    const Ints interleave = (Ints){0, 1, 2, 3, 0, 1, 2, 3} * 0x010101 + 0x080400;
    return (Ints)shuffle(packed(pixels.red, pixels.green, pixels.blue, pixels.blue), (Bytes)interleave);
}

/* Each lane's four such words as its first 12 bytes. */
INLINE Bytes closed_up(Bytes words) {
    const Lane places = {0x04020100, 0x09080605, 0x0E0D0C0A, -1};
    return shuffle(words, join_lanes(places, places));
}

/* Stores eight such words as 24 bytes. */
INLINE void store_pixels(uint8_t *to, Ints words) {
    const Bytes bytes = (Bytes)permute((Ints)closed_up((Bytes)words), (Ints){0, 1, 2, 4, 5, 6, 3, 7});
    store_part(to, lane_of(bytes, 0), LANE);
    store_part(to + LANE, lane_of(bytes, 1), LANE / 2);
}

INLINE void store_grey(uint8_t *to, Ints levels) {
    store_part(to, lane_of(as_bytes((Ints[]){levels, levels, levels, levels}), 0), FLOATS);
}

static inline int64_t clamped(int64_t value, int64_t low, int64_t high) { return least(most(value, low), high); }

/* Pillow's blend: from `base` at a factor of 0 to `value` at 1 and beyond, in float32, plus `offset`, truncated. */
INLINE Ints blended(Ints base, Ints value, float factor, float offset, Library library) {
    const Floats from = to_floats(base), step = to_floats(value - base);
    return truncated((library == PILLOW_FUSED ? fused(step, floats_of(factor), from) : from + factor * step) + offset);
}

/* torch's blend: `value` times `own`, and `base` times `other` added in one fused step, truncated. */
INLINE Ints torch_blended(Floats base, Floats value, float own, float other) {
    return truncated(fused(base, floats_of(other), value * own));
}

/* Those that return a bool return false if there is no memory. Except in a resize, `out` has the image's size and
 * may be the image itself. */
bool resample(
    const Picture *image, const Picture *out, const Warp *part, Filter filter, Library library, bool vertical_first
);
bool affine(
    const Picture *image, const Picture *out, const double matrix[6], Filter filter, Library library,
    const uint8_t fill[RGB]
);
bool resize_by_area(const Picture *image, const Picture *out);
bool sharpen(const Picture *image, const Picture *out, double factor, float offset, Library library);

/* convolve.c. `padded` has the margins that the taps need, and a row of `out` has at least a vector's bytes. */
typedef struct {
    const float *weights;
    int64_t count;
} Taps;
void convolve(const Picture *padded, const Picture *out, const float *estimates, Taps down, Taps across);

/* tables.c */
void look_up(const Picture *image, const Picture *out, const uint8_t tables[RGB][LEVELS]);
void count_levels(const Picture *image, int64_t counts[RGB][LEVELS]);

/* colour.c */
typedef struct {
    double factor;          /* Of saturation, or for torch the turns of hue. */
    int hue, colour, light; /* What Pillow or OpenCV adds to 8-bit hue, saturation and value. */
    float offset;           /* What Pillow's blend adds before it truncates. */
} Change;
int64_t sum_grey(const Picture *image, Library library);
void saturate(const Picture *image, const Picture *out, Change change, Library library);
void shift_hsv(const Picture *image, const Picture *out, Change change, Library library, int group);
