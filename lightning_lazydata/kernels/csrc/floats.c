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
INLINE Floats two_pixels(const char *low, const char *high, char format) {
    if (format == 'f') return (Floats)load_lanes(low, high);
    const Ints channels = {0, 1, 2, 3, 0, 1, 2, 3};
    const size_t bytes = format == 'B' ? BLOCK : 2 * BLOCK;
    const Bytes both = join_lanes(load_part(low, bytes), load_part(high, bytes));
    if (format == 'B') return to_floats((Ints)shuffle(both, (Bytes)(channels | UPPER_BYTES_ZEROED)));
    /* Each value goes into both halves of a word. */
    const Ints twice = (Ints)shuffle(both, (Bytes)(channels * 0x02020202 + 0x01000100));
    return to_floats(format == 'H' ? twice & UINT16_MAX : twice >> 16);
}

/* Does as many pixels of a block of channels as whole vectors hold, and returns how many that was. */
INLINE int64_t
store_block(const Planes *image, const Planes *out, char format, int64_t first, int64_t y, Scaling scaling) {
    const char *from = row_of(image, first, y);
    const ptrdiff_t step = image->across;
    const bool streaming = can_stream(scaling.streaming, row_of(out, first, y)) && out->apart % VECTOR == 0;
    int64_t x = 0;
    for (; x + FLOATS <= image->width; x += FLOATS, from += FLOATS * step) {
        Floats pixels[BLOCK];
        for (int i = 0; i < BLOCK; i++) pixels[i] = two_pixels(from + i * step, from + (i + BLOCK) * step, format);
        for (int i = 0; i < BLOCK; i++) {
            const Floats plane = zip(zip(pixels[0], pixels[2], i / 2), zip(pixels[1], pixels[3], i / 2), i % 2);
            const Floats made = (plane / scaling.white - scaling.mean[first + i]) / scaling.std[first + i];
            store_vector((float *)row_of(out, first + i, y) + x, (Bytes)made, streaming);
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
    const bool in_blocks =
        HAS_SHUFFLES && image.channels >= BLOCK && image.apart == size && out.across == sizeof(float);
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

void store_floats(const Planes *image, const Planes *out, Scaling scaling) {
    /* Spelt out, so that the compiler makes a loop for each. */
    switch (image->format) {
    case 'B': store_all(*image, *out, 'B', sizeof(uint8_t), scaling); break;
    case 'H': store_all(*image, *out, 'H', sizeof(uint16_t), scaling); break;
    case 'h': store_all(*image, *out, 'h', sizeof(int16_t), scaling); break;
    default: store_all(*image, *out, 'f', sizeof(float), scaling);
    }
    finish_streams();
}
