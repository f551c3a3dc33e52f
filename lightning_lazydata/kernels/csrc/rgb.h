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
    ZEROED = -1,                /* In a shuffle, this gives 0, */
    UPPER_BYTES_ZEROED = ~0xFF, /* and this widens a byte to 32 bits. */
};

/* Only a source of `resample` or `convolve` may have gaps between its rows. */
typedef struct {
    uint8_t *pixels;
    int64_t height, width;
    ptrdiff_t row_stride;
    int channels; /* 3, or for `resample`, `affine` and `sharpen` also 1. */
} Picture;

/* Whose roundings a kernel follows. */
typedef enum { PILLOW, OPENCV, TORCH, TORCH_FUSED /* Where its matrix product fuses steps. */ } Library;

/* Pillow's numbers for its filters. */
typedef enum { NEAREST = 0, BILINEAR = 2, BICUBIC = 3 } Filter;

/* C's operators work on all the values of these at once, and a comparison gives -1 where it holds. */
typedef int32_t Ints __attribute__((vector_size(VECTOR)));
typedef float Floats __attribute__((vector_size(VECTOR)));

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }
INLINE Ints rounded(Floats values) { return (Ints)_mm256_cvtps_epi32(values); } /* Halves go to the even side. */
INLINE Ints widened(const uint8_t *bytes) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)); }

/* Bytes, clamped to 0-255. Each lane has four of `a`, then of `b`, of `c` and of `d`. */
INLINE __m256i packed(Ints a, Ints b, Ints c, Ints d) {
    return _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b), _mm256_packs_epi32((__m256i)c, (__m256i)d));
}

/* Stores four vectors as 32 clamped bytes, in their order. */
INLINE void store_bytes(uint8_t *out, const Ints *four) {
    __m256i bytes = packed(four[0], four[1], four[2], four[3]);
    store_vector(out, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)), false);
}

INLINE Ints where(Ints holds, Ints yes, Ints no) {
    return (Ints)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)holds);
}

/* Eight pixels. */
typedef struct {
    Ints red, green, blue;
} Pixels;

/* Each pixel as a word, whose first three bytes are its channels, clamped. */
INLINE Ints joined(Pixels pixels) {
    const Ints interleave = (Ints){0, 1, 2, 3, 0, 1, 2, 3} * 0x010101 + 0x080400;
    return (Ints)_mm256_shuffle_epi8(packed(pixels.red, pixels.green, pixels.blue, pixels.blue), (__m256i)interleave);
}

/* Stores eight such words as 24 bytes. */
INLINE void store_pixels(uint8_t *to, Ints words) {
    const __m128i close_up = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, ZEROED, ZEROED, ZEROED, ZEROED);
    __m256i bytes = _mm256_shuffle_epi8((__m256i)words, _mm256_set_m128i(close_up, close_up));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
    _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(bytes));
    _mm_storeu_si64(to + LANE, _mm256_extracti128_si256(bytes, 1));
}

INLINE void store_grey(uint8_t *to, Ints levels) {
    const __m256i bytes = packed(levels, levels, levels, levels);
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

static inline int64_t clamped(int64_t value, int64_t low, int64_t high) { return least(most(value, low), high); }

/* Pillow's blend: from `base` at a factor of 0 to `value` at 1 and beyond, in float32, and truncated. */
INLINE Ints blended(Ints base, Ints value, float factor) {
    return truncated(to_floats(base) + factor * to_floats(value - base));
}

/* torch's blend: `value` times `own`, and `base` times `other` added in one fused step, truncated. */
INLINE Ints torch_blended(Floats base, Floats value, float own, float other) {
    return truncated(_mm256_fmadd_ps(base, _mm256_set1_ps(other), value * own));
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
bool sharpen(const Picture *image, const Picture *out, double factor, Library library);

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
} Change;
int64_t sum_grey(const Picture *image, Library library);
void saturate(const Picture *image, const Picture *out, Change change, Library library);
void shift_hsv(const Picture *image, const Picture *out, Change change, Library library, int group);
