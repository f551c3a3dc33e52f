/* Grey, saturation and hue, eight pixels at a time, as Pillow and as OpenCV compute them.
 *
 * Which steps round, and in which precision, decides the last bit. So the order of the operations here is not free.
 */
#include "rgb.h"

enum {
    GROUP = 8,
    OPENCV_HUES = 180,
    OPENCV_HSV_BITS = 12,
};

typedef struct {
    Ints red, green, blue;
} Pixels;

#define DOUBLES(values) __builtin_convertvector(values, Doubles)
#define AS(type, values) __builtin_convertvector(values, type)
typedef double Doubles __attribute__((vector_size(2 * VECTOR)));

INLINE Pixels load_pixels(const uint8_t *from) {
    /* The second lane ends with the last pixel, so its first pixel is 4 bytes in. */
    const __m256i bytes = load_lanes(from, from + GROUP * RGB - LANE);
    const Ints reds = (Ints){0, 3, 6, 9, 4, 7, 10, 13} | UPPER_BYTES_ZEROED;
    return (Pixels){
        (Ints)_mm256_shuffle_epi8(bytes, (__m256i)reds),
        (Ints)_mm256_shuffle_epi8(bytes, (__m256i)(reds + 1)),
        (Ints)_mm256_shuffle_epi8(bytes, (__m256i)(reds + 2)),
    };
}

INLINE void store_pixels(uint8_t *to, Pixels pixels) {
    const __m128i interleave = _mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, ZEROED, ZEROED, ZEROED, ZEROED);
    __m256i bytes = packed(pixels.red, pixels.green, pixels.blue, pixels.blue);
    bytes = _mm256_shuffle_epi8(bytes, _mm256_set_m128i(interleave, interleave));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
    _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(bytes));
    _mm_storeu_si64(to + LANE, _mm256_extracti128_si256(bytes, 1));
}

/* Writes `change(pixels, number)` for `count` pixels. The last few go through a copy, which has room for a group. */
INLINE void
change_pixels(const uint8_t *from, uint8_t *to, int64_t count, Pixels change(Pixels, double), double number) {
    for (; count >= GROUP; count -= GROUP, from += GROUP * RGB, to += GROUP * RGB) {
        store_pixels(to, change(load_pixels(from), number));
    }
    if (count) {
        uint8_t rest[GROUP * RGB] = {0};
        memcpy(rest, from, (size_t)count * RGB);
        store_pixels(rest, change(load_pixels(rest), number));
        memcpy(to, rest, (size_t)count * RGB);
    }
}

INLINE Ints where(Ints holds, Ints yes, Ints no) {
    return (Ints)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)holds);
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE Floats nonzero(Ints divisor) { return to_floats(larger(divisor, (Ints){0} + 1)); }

/* ITU-R 601's 0.299, 0.587 and 0.114, in each library's fixed point. */
INLINE Ints grey(Pixels p, bool opencv) {
    return opencv ? (p.red * 9798 + p.green * 19235 + p.blue * 3735 + (1 << 14)) >> 15
                  : (p.red * 19595 + p.green * 38470 + p.blue * 7471 + (1 << 15)) >> 16;
}

AVX2 int64_t sum_grey(const Rgb *image, bool opencv) {
    const int64_t bytes = image->height * image->width * RGB, whole = bytes - bytes % (GROUP * RGB);
    uint8_t rest[GROUP * RGB] = {0};
    memcpy(rest, image->pixels + whole, (size_t)(bytes - whole));
    __m256i sums = _mm256_setzero_si256();
    for (int64_t at = 0; at <= whole; at += GROUP * RGB) {
        Ints levels = grey(load_pixels(at < whole ? image->pixels + at : rest), opencv);
        sums += _mm256_sad_epu8((__m256i)levels, _mm256_setzero_si256()); /* Adds up bytes, into 64 bits. */
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

INLINE Pixels pillow_saturated(Pixels p, double factor) {
    const Ints base = grey(p, false);
    return (Pixels){
        blended(base, p.red, (float)factor), blended(base, p.green, (float)factor), blended(base, p.blue, (float)factor)
    };
}

/* `addWeighted` of the image and its grey. */
INLINE Pixels opencv_saturated(Pixels p, double factor) {
    const Floats base = to_floats(grey(p, true)) * (float)(1 - factor), weight = _mm256_set1_ps((float)factor);
    return (Pixels){
        rounded(_mm256_fmadd_ps(to_floats(p.red), weight, base)),
        rounded(_mm256_fmadd_ps(to_floats(p.green), weight, base)),
        rounded(_mm256_fmadd_ps(to_floats(p.blue), weight, base)),
    };
}

AVX2 void saturate(const Rgb *image, const Rgb *out, double factor, bool opencv) {
    if (opencv) change_pixels(image->pixels, out->pixels, image->height * image->width, opencv_saturated, factor);
    else change_pixels(image->pixels, out->pixels, image->height * image->width, pillow_saturated, factor);
}

/* In each sixth of the hue circle, one channel is highest, one is lowest, and the third rises or falls between them. */
INLINE Pixels from_sector(Ints sector, Ints high, Ints middle, Ints low) {
    return (Pixels){
        where((sector == 0) | (sector == 5), high, where((sector == 1) | (sector == 4), middle, low)),
        where(sector > 3, low, where((sector == 0) | (sector == 3), middle, high)),
        where(sector < 2, low, where((sector == 2) | (sector == 5), middle, high)),
    };
}

/* Pillow's hue has 255 steps to the circle, and wraps as a byte. Its C mixes floats and doubles. */
INLINE Pixels pillow_shifted(Pixels p, double shift) {
    const Ints high = larger(p.red, larger(p.green, p.blue)), range = high - smaller(p.red, smaller(p.green, p.blue));
    const Ints is_red = p.red == high, is_green = p.green == high;
    const Floats ahead = to_floats(high - where(is_red, p.blue, where(is_green, p.red, p.green))) / nonzero(range);
    const Floats behind = to_floats(high - where(is_red, p.green, where(is_green, p.blue, p.red))) / nonzero(range);
    const Floats sixths = AS(Floats, DOUBLES(~is_red & (4 + 2 * is_green)) + DOUBLES(ahead) - DOUBLES(behind));
    const Floats turn = AS(Floats, DOUBLES(sixths) * (1.0 / 6) - DOUBLES(sixths < 0));
    const Ints hue = (AS(Ints, DOUBLES(turn) * WHITE) + (int)shift) & WHITE;
    const Floats saturation = to_floats(truncated(to_floats(range) / nonzero(high) * WHITE)) / WHITE;

    const Ints sector = (hue * 6 * 257 + 257) >> 16; /* hue * 6 / 255 */
    const Floats within = to_floats(hue * 6 - sector * WHITE) / WHITE;
    const Ints falling = AS(Ints, DOUBLES(high) * (1 - DOUBLES(saturation * within)) + 0.5);
    const Ints rising = AS(Ints, DOUBLES(high) * (1 - DOUBLES(saturation) * (1 - DOUBLES(within))) + 0.5);
    const Ints low = rounded(to_floats(high) * (1 - saturation));
    return from_sector(sector & (sector < 6), high, where((sector & 1) == 1, falling, rising), low);
}

/* OpenCV goes to HSV in fixed point, with rounded reciprocals, and back in floats. */
INLINE Pixels opencv_shifted(Pixels p, double shift, Ints to_level(Floats)) {
    const int one = 1 << OPENCV_HSV_BITS;
    const Ints high = larger(p.red, larger(p.green, p.blue)), range = high - smaller(p.red, smaller(p.green, p.blue));
    const Ints saturation = (range * rounded((float)(WHITE * one) / nonzero(high)) + one / 2) >> OPENCV_HSV_BITS;
    Ints hue = where(p.green == high, p.blue - p.red + 2 * range, p.red - p.green + 4 * range);
    hue = where(p.red == high, p.green - p.blue, hue);
    hue = (hue * rounded((float)(OPENCV_HUES / 6 * one) / nonzero(range)) + one / 2) >> OPENCV_HSV_BITS;
    hue += ((hue < 0) & OPENCV_HUES) + (int)shift;
    hue -= (hue >= OPENCV_HUES) & OPENCV_HUES;

    const Floats sixths = to_floats(hue) * (6.0f / OPENCV_HUES);
    const Floats s = to_floats(saturation) * (1.0f / WHITE), v = to_floats(high) * (1.0f / WHITE);
    const Ints sector = truncated(sixths);
    const Floats within = sixths - to_floats(sector);
    const Floats drop = (Floats)where((sector & 1) == 1, (Ints)within, (Ints)(1 - within));
    const Floats middle = v * _mm256_fnmadd_ps(s, drop, _mm256_set1_ps(1));
    return from_sector(sector, to_level(v * WHITE), to_level(middle * WHITE), to_level(v * (1 - s) * WHITE));
}

INLINE Pixels opencv_shifted_in_groups(Pixels p, double shift) { return opencv_shifted(p, shift, truncated); }
INLINE Pixels opencv_shifted_in_rest(Pixels p, double shift) { return opencv_shifted(p, shift, rounded); }

/* `shift` is in the library's steps of hue, and is less than a turn. OpenCV truncates RGB in whole groups of a row's
 * pixels, and rounds it in the rest. A `group` of 0 stands for Pillow. */
AVX2 void shift_hue(const Rgb *image, const Rgb *out, int shift, int group) {
    const int64_t rest = group ? image->width % group : 0, grouped = image->width - rest;
    for (int64_t y = 0; y < image->height; y++) {
        const uint8_t *from = image->pixels + y * image->width * RGB;
        uint8_t *to = out->pixels + y * image->width * RGB;
        if (group) {
            change_pixels(from, to, grouped, opencv_shifted_in_groups, shift);
            change_pixels(from + grouped * RGB, to + grouped * RGB, rest, opencv_shifted_in_rest, shift);
        } else {
            change_pixels(from, to, image->width, pillow_shifted, shift);
        }
    }
}
