/* Reverses the pixels of a row. A resized row needs none of this, since resize.c makes it reversed.
 *
 * With 3 channels, a lane of the output starts and ends within a pixel, so its bytes come from a span of the source
 * that is up to REACH longer on each side. Two loads cover that span, and two shuffles pick from them. Every PHASES
 * vectors, the pattern repeats; it starts and ends with a whole pixel, so no load has to reach out of the row there.
 */
#include "kernels.h"

enum { REACH = 2 };

static inline int early_by(int lane) { return lane == 2 * PHASES - 1 ? 0 : REACH; }
static inline int late_by(int lane) { return lane == 0 ? 0 : REACH; }

void flip_prepare(Flip *flip, int channels) {
    for (int at = 0; at < PHASES * VECTOR; at++) {
        int lane = at / LANE, pixel = at / channels;
        /* Where the byte comes from, counted from the start of the lane's mirror image. */
        int place = (lane + 1) * LANE - (pixel + 1) * channels + at % channels;
        bool is_early = place + early_by(lane) < LANE;
        flip->early[at] = is_early ? (uint8_t)(place + early_by(lane)) : ZEROED;
        flip->late[at] = is_early ? ZEROED : (uint8_t)(place - late_by(lane));
    }
}

INLINE void flip_vectors(const Flip *flip, const uint8_t *end, uint8_t *out, bool streaming) {
    for (int phase = 0; phase < PHASES; phase++) {
        int lane = 2 * phase;
        const uint8_t *low = end - (lane + 1) * LANE, *high = low - LANE;
        Bytes early = load_lanes(low - early_by(lane), high - early_by(lane + 1));
        Bytes late = load_lanes(low + late_by(lane), high + late_by(lane + 1));
        early = shuffle(early, load_vector(flip->early + phase * VECTOR));
        late = shuffle(late, load_vector(flip->late + phase * VECTOR));
        store_vector(out + phase * VECTOR, early | late, streaming);
    }
}

void flip_row(const Flip *flip, const uint8_t *row, int64_t pixels, int channels, uint8_t *out, bool streaming) {
    const int64_t bytes = pixels * channels, step = PHASES * VECTOR;
    int64_t at = 0;
    for (; HAS_SHUFFLES && at + step <= bytes; at += step) flip_vectors(flip, row + bytes - at, out + at, streaming);
    if (at && at < bytes) {
        /* The rest, with some of what is done already. */
        flip_vectors(flip, row + step, out + bytes - step, false);
        return;
    }
    for (; at < bytes; at += channels) {
        for (int channel = 0; channel < channels; channel++) out[at + channel] = row[bytes - at - channels + channel];
    }
}
