/* Writes a row of interleaved uint8 pixels into a batch: as uint8 or normalized float32, interleaved or in planes.
 *
 * Normalizing has to give the floats of `(x / white - mean) / std`, but dividing is slow. So x / d is taken as
 * x * high + x * low in one fused step, where high + low is 1 / d to twice a float's precision. That almost always
 * rounds as the division does. There are only 256 inputs, so each is checked, and a table is used if any differs.
 */
#include "kernels.h"

AVX2 static inline Divisor divisor_of(__m256 value) {
    __m256 one = _mm256_set1_ps(1), high = _mm256_div_ps(one, value);
    return (Divisor){high, _mm256_mul_ps(_mm256_fnmadd_ps(high, value, one), high)};
}

AVX2 static inline __m256 divide(__m256 value, Divisor by) {
    return _mm256_fmadd_ps(value, by.high, _mm256_mul_ps(value, by.low));
}

AVX2 static inline __m256i normalize(__m256i values, const Constants *constants) {
    __m256 unit = divide(_mm256_cvtepi32_ps(values), constants->white);
    return _mm256_castps_si256(divide(_mm256_sub_ps(unit, constants->mean), constants->std));
}

/* Float i of the vector belongs to the channel `(first + i * step) % channels`. */
AVX2 static Constants constants_of(const Normalization *normalization, int first, int step, int channels) {
    float mean[FLOATS], std[FLOATS];
    for (int i = 0; i < FLOATS; i++) {
        mean[i] = normalization->mean[(first + i * step) % channels];
        std[i] = normalization->std[(first + i * step) % channels];
    }
    Divisor white = divisor_of(_mm256_set1_ps(normalization->white));
    return (Constants){white, divisor_of(_mm256_loadu_ps(std)), _mm256_loadu_ps(mean)};
}

AVX2 void normalization_prepare(Normalization *normalization, int channels) {
    normalization->vectors_are_exact = true;
    for (int phase = 0; phase < PHASES; phase++) {
        normalization->interleaved[phase] = constants_of(normalization, phase * FLOATS, 1, channels);
    }
    for (int channel = 0; channel < channels; channel++) {
        float *table = normalization->table[channel], by_vectors[256];
        normalization->planar[channel] = constants_of(normalization, channel, 0, channels);
        for (int x = 0; x < 256; x++) {
            table[x] = ((float)x / normalization->white - normalization->mean[channel]) / normalization->std[channel];
        }
        for (int x = 0; x < 256; x += FLOATS) {
            __m256i values = _mm256_add_epi32(_mm256_set1_epi32(x), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            store_vector(by_vectors + x, normalize(values, &normalization->planar[channel]), false);
        }
        if (memcmp(table, by_vectors, sizeof by_vectors)) normalization->vectors_are_exact = false;
    }
}

/* Each function below does what it can with vectors, and returns how many pixels that was. */

AVX2 static int64_t interleaved_bytes(const uint8_t *row, int64_t pixels, int channels, char *out, bool streaming) {
    int64_t bytes = pixels * channels, at = 0;
    for (; streaming && at + VECTOR <= bytes; at += VECTOR) store_vector(out + at, load_vector(row + at), true);
    if (at < bytes) memcpy(out + at, row + at, (size_t)(bytes - at));
    return pixels;
}

AVX2 static int64_t interleaved_floats(const uint8_t *row, int64_t pixels, const Target *target, float *out) {
    bool streaming = can_stream(target->streaming, out);
    int64_t values = pixels * target->channels, at = 0;
    while (at + PHASES * FLOATS <= values) {
        for (int phase = 0; phase < PHASES; phase++, at += FLOATS) {
            __m256i widened = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(row + at)));
            store_vector(out + at, normalize(widened, &target->normalization->interleaved[phase]), streaming);
        }
    }
    return at / target->channels;
}

/* Eight pixels of 3 or 4 channels. The first four start the low lane, and the others end the high one. */
AVX2 static inline __m256i load_eight(const uint8_t *pixel, int channels) {
    return load_lanes(pixel, pixel + FLOATS * channels - LANE);
}

/* Where each of those eight pixels starts in its lane. */
AVX2 static inline __m256i starts_of_eight(int channels) {
    int c = channels, high = LANE - 4 * c;
    return _mm256_setr_epi32(0, c, 2 * c, 3 * c, high, high + c, high + 2 * c, high + 3 * c);
}

AVX2 static int64_t planar_floats(const uint8_t *row, int64_t pixels, const Target *target, char *out) {
    const int zero_upper_bytes = (int)0x80808000;
    int channels = target->channels;
    int64_t whole = pixels - pixels % FLOATS;
    for (int channel = 0; channel < channels; channel++) {
        float *plane = (float *)(out + channel * target->plane_stride);
        bool streaming = can_stream(target->streaming, plane);
        Constants constants = target->normalization->planar[channel];
        __m256i shuffle = _mm256_add_epi32(starts_of_eight(channels), _mm256_set1_epi32(zero_upper_bytes + channel));
        for (int64_t at = 0; at < whole; at += FLOATS) {
            __m256i values = _mm256_shuffle_epi8(load_eight(row + at * channels, channels), shuffle);
            store_vector(plane + at, normalize(values, &constants), streaming);
        }
    }
    return whole;
}

AVX2 static int64_t planar_bytes(const uint8_t *row, int64_t pixels, const Target *target, char *out) {
    int channels = target->channels, c = channels;
    /* In each lane, four bytes of each channel in turn. Then each channel's two fours are put side by side. */
    int first = c << 8 | 2 * c << 16 | 3 * c << 24, next = 0x01010101, high = (LANE - 4 * c) * next;
    __m256i by_channel = _mm256_add_epi32(
        _mm256_setr_epi32(0, next, 2 * next, 3 * next, high, high + next, high + 2 * next, high + 3 * next),
        _mm256_set1_epi32(first)
    );
    __m256i side_by_side = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    int64_t whole = pixels - pixels % FLOATS, plane_stride = target->plane_stride;
    for (int64_t at = 0; at < whole; at += FLOATS) {
        uint64_t planes[MOST_CHANNELS];
        __m256i sorted = _mm256_shuffle_epi8(load_eight(row + at * channels, channels), by_channel);
        store_vector(planes, _mm256_permutevar8x32_epi32(sorted, side_by_side), false);
        for (int channel = 0; channel < channels; channel++) {
            memcpy(out + channel * plane_stride + at, planes + channel, sizeof *planes);
        }
    }
    return whole;
}

AVX2 void store_row(const uint8_t *row, int64_t pixels, const Target *target, int64_t y) {
    const Normalization *normalization = target->normalization;
    char *out = target->pixels + y * target->row_stride;
    int channels = target->channels;
    bool planar = target->plane_stride != 0;
    int64_t done = 0;
    if (!normalization) {
        done = planar ? planar_bytes(row, pixels, target, out)
                      : interleaved_bytes(row, pixels, channels, out, can_stream(target->streaming, out));
    } else if (normalization->vectors_are_exact) {
        done = planar ? planar_floats(row, pixels, target, out) : interleaved_floats(row, pixels, target, (float *)out);
    }
    for (int64_t x = done; x < pixels; x++) {
        for (int channel = 0; channel < channels; channel++) {
            char *plane = out + channel * target->plane_stride;
            int64_t at = planar ? x : x * channels + channel;
            uint8_t value = row[x * channels + channel];
            if (normalization) ((float *)plane)[at] = normalization->table[channel][value];
            else ((uint8_t *)plane)[at] = value;
        }
    }
}
