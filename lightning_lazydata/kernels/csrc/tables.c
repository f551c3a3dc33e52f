/* Lookup tables, and the histograms that some are made from. */
#include "rgb.h"

enum { HALF = LEVELS / 2 };

/* A shuffle looks up 16 entries by an index's low bits, and gives 0 for a negative index. So as the indices go down by
 * 16 at a time, each collects the parts of the table up to its own. `steps` holds each part XOR the one before it, so
 * that all but the last cancel. The table's halves are done apart, since a byte from 128 on counts as negative. */
INLINE __m256i look_up_vector(__m256i bytes, const uint8_t *steps) {
    __m256i found[2] = {{0}, {0}}, indices = bytes & _mm256_set1_epi8(HALF - 1);
    for (int part = 0; part < HALF; part += LANE) {
        for (int half = 0; half < 2; half++) {
            const __m128i *entries = (const __m128i *)(steps + half * HALF + part);
            found[half] ^= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(entries)), indices);
        }
        indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(LANE));
    }
    return _mm256_blendv_epi8(found[0], found[1], bytes);
}

AVX2 void look_up(const Rgb *image, const Rgb *out, const uint8_t *tables, bool one_for_all) {
    const uint8_t *from = image->pixels;
    uint8_t *to = out->pixels;
    const int64_t bytes = image->height * image->width * RGB;
    int64_t at = 0;
    if (one_for_all) {
        uint8_t steps[LEVELS];
        for (int i = 0; i < LEVELS; i++) steps[i] = i % HALF < LANE ? tables[i] : tables[i] ^ tables[i - LANE];
        for (; at + VECTOR <= bytes; at += VECTOR)
            store_vector(to + at, look_up_vector(load_vector(from + at), steps), false);
        for (; at < bytes; at++) to[at] = tables[from[at]];
    }
    for (; at < bytes; at += RGB) {
        for (int channel = 0; channel < RGB; channel++)
            to[at + channel] = tables[channel * LEVELS + from[at + channel]];
    }
}

void count_levels(const Rgb *image, int64_t counts[RGB][LEVELS]) {
    const uint8_t *end = image->pixels + image->height * image->width * RGB;
    memset(counts, 0, RGB * sizeof *counts);
    for (const uint8_t *pixel = image->pixels; pixel < end; pixel += RGB) {
        for (int channel = 0; channel < RGB; channel++) counts[channel][pixel[channel]]++;
    }
}
