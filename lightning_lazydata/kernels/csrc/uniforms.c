/* The numbers that Python's `random.Random(seed).random()` gives, or torch's generator, for many seeds at once.
 *
 * Python uses the Mersenne Twister, whose seeding is a chain of 1,247 multiplications that each wait for the last.
 * That takes longer than the pixels of a small image. Here the chains of several seeds run side by side.
 * The constants are those of Matsumoto and Nishimura's definition of MT19937.
 */
#include "kernels.h"

enum { WORDS = 624, TWIST_DISTANCE = 397, SIDE_BY_SIDE = VECTOR / sizeof(uint32_t) };
static const uint32_t TOP_BIT = 0x80000000, TWIST = 0x9908b0df;

/* One word of the state of each generator. */
typedef uint32_t Words __attribute__((vector_size(VECTOR)));

static void seed_states(const uint64_t *seeds, int64_t count, Words *state) {
    /* What is added at even and at odd steps: a seed's two halves in turn, or its only one each time. */
    Words added[2] = {{0}, {0}};
    for (int i = 0; i < count; i++) {
        added[0][i] = (uint32_t)seeds[i];
        added[1][i] = seeds[i] >> 32 ? (uint32_t)(seeds[i] >> 32) + 1 : (uint32_t)seeds[i];
    }
    uint32_t start = 19650218;
    Words last = (Words){0} + start;
    for (uint32_t at = 1; at < WORDS; at++) {
        start = 1812433253 * (start ^ start >> 30) + at;
        state[at] = last = (start ^ (last ^ last >> 30) * 1664525) + added[(at - 1) % 2];
    }
    state[1] = last = (state[1] ^ (last ^ last >> 30) * 1664525) + added[(WORDS - 1) % 2];
    for (uint32_t at = 2; at < WORDS; at++) state[at] = last = (state[at] ^ (last ^ last >> 30) * 1566083941) - at;
    state[1] = (state[1] ^ (last ^ last >> 30) * 1566083941) - 1;
    state[0] = (Words){0} + TOP_BIT;
}

/* torch seeds the same generator in the older way, from a seed's lower half. */
static void seed_torch_states(const uint64_t *seeds, int64_t count, Words *state) {
    state[0] = (Words){0};
    for (int i = 0; i < count; i++) state[0][i] = (uint32_t)seeds[i];
    for (uint32_t at = 1; at < WORDS; at++) state[at] = 1812433253 * (state[at - 1] ^ state[at - 1] >> 30) + at;
}

/* Makes the generators' `number`th 32 bits. Numbers must be asked for in order. */
INLINE void next_bits(Words *state, int64_t number, Words *out) {
    Words joined = (state[number % WORDS] & TOP_BIT) | (state[(number + 1) % WORDS] & ~TOP_BIT);
    Words bits = state[(number + TWIST_DISTANCE) % WORDS] ^ joined >> 1 ^ (-(joined & 1) & TWIST);
    state[number % WORDS] = bits;
    bits ^= bits >> 11;
    bits ^= bits << 7 & 0x9d2c5680;
    bits ^= bits << 15 & 0xefc60000;
    *out = bits ^ bits >> 18;
}

/* `out` has a row of `draws` for each seed. torch's are its 32 bits as they come. */
void draw_uniforms(const uint64_t *seeds, int64_t samples, int64_t draws, bool torch, double *out) {
    Words state[WORDS], upper, lower;
    for (int64_t first = 0; first < samples; first += SIDE_BY_SIDE) {
        int64_t count = least(SIDE_BY_SIDE, samples - first);
        (torch ? seed_torch_states : seed_states)(seeds + first, count, state);
        for (int64_t draw = 0; torch && draw < draws; draw++) {
            next_bits(state, draw, &upper);
            for (int i = 0; i < count; i++) out[(first + i) * draws + draw] = upper[i];
        }
        for (int64_t draw = 0; !torch && draw < draws; draw++) {
            next_bits(state, 2 * draw, &upper);
            next_bits(state, 2 * draw + 1, &lower);
            /* A double's 53 bits are 27 of one number and 26 of the next. */
            for (int i = 0; i < count; i++) {
                out[(first + i) * draws + draw] = ((upper[i] >> 5) * 0x1p26 + (lower[i] >> 6)) * 0x1p-53;
            }
        }
    }
}
