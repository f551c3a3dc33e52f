/* Reverses the pixels of a row. A resized row needs none of this, since resize.c makes it reversed. */
#include "kernels.h"

/* For each number of channels, the shuffle that reverses the whole pixels at the end of a lane. */
static const uint8_t REVERSED[MOST_CHANNELS + 1][LANE] = {
    [1] = {15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0},
    [3] = {13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0},
    [4] = {12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3},
};

AVX2 void flip_row(const uint8_t *row, int64_t pixels, int channels, uint8_t *out) {
    __m128i shuffle = _mm_loadu_si128((const void *)REVERSED[channels]);
    int64_t left = pixels * channels, step = LANE - LANE % channels;
    for (; left >= LANE; left -= step, out += step) {
        __m128i lane = _mm_loadu_si128((const void *)(row + left - LANE));
        _mm_storeu_si128((void *)out, _mm_shuffle_epi8(lane, shuffle));
    }
    for (; left; left -= channels) {
        for (int channel = 0; channel < channels; channel++) *out++ = row[left - channels + channel];
    }
}
