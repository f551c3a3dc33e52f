/* Writes an image into a batch as normalized float32: of any dtype and number of channels, and in any orientation.
 *
 * A flip, a turn or a crop is only a matter of the source's strides. store.c is the faster way for ordinary uint8.
 * Where a pixel's channels lie side by side, four of them are read at once, and blocks are transposed into planes.
 */
#include "kernels.h"

enum { BLOCK = 4 /* Channels. */ };

INLINE float one_value(const char *at, char format) {
    if (format == 'B') return *(const uint8_t *)at;
    if (format == 'f') return *(const float *)at;
    return format == 'H' ? (float)*(const uint16_t *)at : (float)*(const int16_t *)at;
}

/* A block of channels of two pixels, one in each lane. */
INLINE __m256 two_pixels(const char *low, const char *high, char format) {
    if (format == 'f') return _mm256_castsi256_ps(load_lanes(low, high));
    if (format == 'B') {
        return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_unpacklo_epi32(_mm_loadu_si32(low), _mm_loadu_si32(high))));
    }
    const __m128i shorts = _mm_unpacklo_epi64(_mm_loadu_si64(low), _mm_loadu_si64(high));
    return _mm256_cvtepi32_ps(format == 'H' ? _mm256_cvtepu16_epi32(shorts) : _mm256_cvtepi16_epi32(shorts));
}

/* Does as many pixels of a block of channels as whole vectors hold, and returns how many that was. */
INLINE int64_t
store_block(const Planes *image, const Planes *out, char format, int64_t first, int64_t y, Scaling scaling) {
    const char *from = row_of(image, first, y);
    const ptrdiff_t step = image->across;
    const bool streaming = can_stream(scaling.streaming, row_of(out, first, y)) && out->apart % VECTOR == 0;
    int64_t x = 0;
    for (; x + FLOATS <= image->width; x += FLOATS, from += FLOATS * step) {
        __m256 pixels[BLOCK];
        for (int i = 0; i < BLOCK; i++) pixels[i] = two_pixels(from + i * step, from + (i + BLOCK) * step, format);
        const __m256 early[] = {_mm256_unpacklo_ps(pixels[0], pixels[1]), _mm256_unpacklo_ps(pixels[2], pixels[3])};
        const __m256 late[] = {_mm256_unpackhi_ps(pixels[0], pixels[1]), _mm256_unpackhi_ps(pixels[2], pixels[3])};
        const __m256 planes[BLOCK] = {
            _mm256_shuffle_ps(early[0], early[1], 0x44),
            _mm256_shuffle_ps(early[0], early[1], 0xEE),
            _mm256_shuffle_ps(late[0], late[1], 0x44),
            _mm256_shuffle_ps(late[0], late[1], 0xEE),
        };
        for (int i = 0; i < BLOCK; i++) {
            const __m256 made = (planes[i] / scaling.white - scaling.mean[first + i]) / scaling.std[first + i];
            store_vector((float *)row_of(out, first + i, y) + x, _mm256_castps_si256(made), streaming);
        }
    }
    return x;
}

INLINE void store_rest(
    const Planes *image, const Planes *out, char format, int64_t channel, int64_t y, int64_t x, Scaling scaling
) {
    const char *from = row_of(image, channel, y);
    const float mean = scaling.mean[channel], std = scaling.std[channel];
    const ptrdiff_t step = image->across, out_step = out->across / (ptrdiff_t)sizeof(float);
    float *restrict to = (float *)row_of(out, channel, y);
    for (const int64_t width = image->width; x < width; x++) {
        to[x * out_step] = (one_value(from + x * step, format) / scaling.white - mean) / std;
    }
}

INLINE void store_all(Planes image, Planes out, char format, ptrdiff_t size, Scaling scaling) {
    const bool in_blocks = image.channels >= BLOCK && image.apart == size && out.across == sizeof(float);
    for (int64_t y = 0; y < image.height; y++) {
        int64_t done = 0;
        for (int64_t first = 0; in_blocks && first < image.channels; first += BLOCK) {
            /* The last block overlaps the one before. */
            done = store_block(&image, &out, format, least(first, image.channels - BLOCK), y, scaling);
        }
        for (int64_t channel = 0; done < image.width && channel < image.channels; channel++) {
            store_rest(&image, &out, format, channel, y, done, scaling);
        }
    }
}

AVX2 void store_floats(const Planes *image, const Planes *out, Scaling scaling) {
    /* Spelt out, so that the compiler makes a loop for each. */
    switch (image->format) {
    case 'B': store_all(*image, *out, 'B', sizeof(uint8_t), scaling); break;
    case 'H': store_all(*image, *out, 'H', sizeof(uint16_t), scaling); break;
    case 'h': store_all(*image, *out, 'h', sizeof(int16_t), scaling); break;
    default: store_all(*image, *out, 'f', sizeof(float), scaling);
    }
    _mm_sfence();
}
