/* Writes a row of interleaved uint8 pixels into a batch: as uint8 or normalized float32, interleaved or in planes.
 *
 * Normalizing has to give the floats of `(x / white - mean) / std`, but dividing is slow. So x / d is taken as
 * x * high + x * low in one fused step, where high + low is 1 / d to twice a float's precision. That almost always
 * rounds as the division does. There are only 256 inputs, so each is checked, and a table is used if any differs.
 */
#include "kernels.h"

INLINE Divisor divisor_of(Floats value) {
    const Floats high = 1 / value;
    return (Divisor){high, fused(-high, value, floats_of(1)) * high};
}

INLINE Floats divide(Floats value, Divisor by) { return fused(value, by.high, value * by.low); }

INLINE Bytes normalize(Ints values, const Constants *constants) {
    return (Bytes)divide(divide(to_floats(values), constants->white) - constants->mean, constants->std);
}

/* Float i of the vector belongs to the channel `(first + i * step) % channels`. */
static Constants constants_of(const Normalization *normalization, int first, int step, int channels) {
    Floats mean = {0}, std = {0};
    for (int i = 0; i < FLOATS; i++) {
        mean[i] = normalization->mean[(first + i * step) % channels];
        std[i] = normalization->std[(first + i * step) % channels];
    }
    Divisor white = divisor_of(floats_of(normalization->white));
    return (Constants){white, divisor_of(std), mean};
}

void normalization_prepare(Normalization *normalization, int channels) {
    normalization->vectors_are_exact = HAS_SHUFFLES; /* Without them, the table is faster. */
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
            const Ints values = x + (Ints){0, 1, 2, 3, 4, 5, 6, 7};
            store_vector(by_vectors + x, normalize(values, &normalization->planar[channel]), false);
        }
        if (memcmp(table, by_vectors, sizeof by_vectors)) normalization->vectors_are_exact = false;
    }
}

/* Each function below does what it can with vectors, and returns how many pixels that was. */

static int64_t interleaved_bytes(const uint8_t *row, int64_t pixels, int channels, char *out, bool streaming) {
    int64_t bytes = pixels * channels, at = 0;
    for (; streaming && at + VECTOR <= bytes; at += VECTOR) store_vector(out + at, load_vector(row + at), true);
    if (at < bytes) memcpy(out + at, row + at, (size_t)(bytes - at));
    return pixels;
}

static int64_t interleaved_floats(const uint8_t *row, int64_t pixels, const Target *target, float *out) {
    bool streaming = can_stream(target->streaming, out);
    int64_t values = pixels * target->channels, at = 0;
    while (at + PHASES * FLOATS <= values) {
        for (int phase = 0; phase < PHASES; phase++, at += FLOATS) {
            store_vector(out + at, normalize(widened(row + at), &target->normalization->interleaved[phase]), streaming);
        }
    }
    return at / target->channels;
}

/* Eight pixels of 3 or 4 channels. The first four start the low lane, and the others end the high one. */
INLINE Bytes load_eight(const uint8_t *pixel, int channels) {
    return load_lanes(pixel, pixel + FLOATS * channels - LANE);
}

/* Where each of those eight pixels starts in its lane. */
INLINE Ints starts_of_eight(int channels) {
    int c = channels, high = LANE - 4 * c;
    return (Ints){0, c, 2 * c, 3 * c, high, high + c, high + 2 * c, high + 3 * c};
}

static int64_t planar_floats(const uint8_t *row, int64_t pixels, const Target *target, char *out) {
    int channels = target->channels;
    int64_t whole = pixels - pixels % FLOATS;
    for (int channel = 0; channel < channels; channel++) {
        float *plane = (float *)(out + channel * target->plane_stride);
        bool streaming = can_stream(target->streaming, plane);
        Constants constants = target->normalization->planar[channel];
        const Bytes places = (Bytes)((starts_of_eight(channels) + channel) | UPPER_BYTES_ZEROED);
        for (int64_t at = 0; at < whole; at += FLOATS) {
            const Ints values = (Ints)shuffle(load_eight(row + at * channels, channels), places);
            store_vector(plane + at, normalize(values, &constants), streaming);
        }
    }
    return whole;
}

static int64_t planar_bytes(const uint8_t *row, int64_t pixels, const Target *target, char *out) {
    int channels = target->channels, c = channels;
    /* In each lane, four bytes of each channel in turn. Then each channel's two fours are put side by side. */
    int first = c << 8 | 2 * c << 16 | 3 * c << 24, next = 0x01010101, high = LANE - 4 * c;
    const Ints by_channel = first + next * (Ints){0, 1, 2, 3, high, high + 1, high + 2, high + 3};
    const int64_t whole = HAS_SHUFFLES ? pixels - pixels % FLOATS : 0, plane_stride = target->plane_stride;
    for (int64_t at = 0; at < whole; at += FLOATS) {
        uint64_t planes[MOST_CHANNELS];
        const Ints sorted = (Ints)shuffle(load_eight(row + at * channels, channels), (Bytes)by_channel);
        store_vector(planes, (Bytes)permute(sorted, (Ints){0, 4, 1, 5, 2, 6, 3, 7}), false);
        for (int channel = 0; channel < channels; channel++) {
            memcpy(out + channel * plane_stride + at, planes + channel, sizeof *planes);
        }
    }
    return whole;
}

void store_row(const uint8_t *row, int64_t pixels, const Target *target, int64_t y) {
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
    for (int channel = 0; done < pixels && channel < channels; channel++) {
        char *plane = out + channel * target->plane_stride;
        const int64_t step = planar ? 1 : channels, first = planar ? 0 : channel;
        for (int64_t x = done; x < pixels; x++) {
            const uint8_t value = row[x * channels + channel];
            if (normalization) ((float *)plane)[first + x * step] = normalization->table[channel][value];
            else ((uint8_t *)plane)[first + x * step] = value;
        }
    }
}

void widen_row(const uint8_t *row, int64_t count, int64_t *out, bool streaming) {
    enum { WIDE = VECTOR / sizeof(int64_t) };
    int64_t at = 0;
    streaming = can_stream(streaming, out);
    const Bytes places = (Bytes)((Longs){0, 1, 2, 3} | ~(uint64_t)0xFF);
    for (; HAS_SHUFFLES && at + WIDE <= count; at += WIDE) {
        store_vector(out + at, shuffle((Bytes)ints_of(load_part(row + at, WIDE)[0]), places), streaming);
    }
    for (; at < count; at++) out[at] = row[at];
}
