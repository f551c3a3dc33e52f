/* What the kernels that work on one RGB image share. rgb_module.c checks every argument before one of them runs. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "kernels.h"

#define INLINE AVX2 static inline __attribute__((always_inline))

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
} Rgb;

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

static inline int64_t clamped(int64_t value, int64_t low, int64_t high) { return least(most(value, low), high); }

/* Pillow's blend: from `base` at a factor of 0 to `value` at 1 and beyond, in float32, and truncated. */
INLINE Ints blended(Ints base, Ints value, float factor) {
    return truncated(to_floats(base) + factor * to_floats(value - base));
}

/* Those that return a bool return false if there is no memory. Except in `resample`, `out` has the image's size and
 * may be the image itself. */
bool resample(const Rgb *image, const Rgb *out, Filter filter, bool vertical_first);
bool affine(const Rgb *image, const Rgb *out, const double matrix[6], Filter filter, const uint8_t fill[RGB]);
bool sharpen(const Rgb *image, const Rgb *out, float factor);

/* convolve.c. `padded` has the margins that the taps need, and a row of `out` has at least a vector's bytes. */
typedef struct {
    const float *weights;
    int64_t count;
} Taps;
void convolve(const Rgb *padded, const Rgb *out, const float *estimates, Taps down, Taps across);

/* tables.c */
void look_up(const Rgb *image, const Rgb *out, const uint8_t *tables, bool one_for_all);
void count_levels(const Rgb *image, int64_t counts[RGB][LEVELS]);

/* colour.c. Each follows OpenCV's arithmetic, or else Pillow's. */
int64_t sum_grey(const Rgb *image, bool opencv);
void saturate(const Rgb *image, const Rgb *out, double factor, bool opencv);
void shift_hue(const Rgb *image, const Rgb *out, int shift, int group);
