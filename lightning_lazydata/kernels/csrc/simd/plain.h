/* vectors.h in plain C: the reference, and what runs on a CPU without AVX2 or NEON. */
#include "lanes.h"

#define INSTRUCTIONS "plain C"
enum { HAS_SHUFFLES = false };

/* The vector whose `i`th value is the expression. */
#define EACH(Type, expression) \
    ({ \
        Type all; \
        __typeof__(all[0]) each[VECTOR / sizeof all[0]]; \
        for (int i = 0; i < (int)(VECTOR / sizeof all[0]); i++) each[i] = (__typeof__(all[0]))(expression); \
        memcpy(&all, each, VECTOR); \
        all; \
    })

INLINE Ints permute(Ints values, Ints places) { return EACH(Ints, values[places[i]]); }
INLINE Ints widened(const uint8_t *eight) { return EACH(Ints, eight[i]); }

INLINE bool any(Ints holds) {
    const Longs pairs = (Longs)holds;
    return pairs[0] | pairs[1] | pairs[2] | pairs[3];
}

INLINE Bytes shuffle(Bytes values, Bytes places) {
    /* Built up in words, and unrolled, so that the compiler works out places that are constant. */
    Longs words = {0};
#pragma GCC unroll 32
    for (int i = 0; i < VECTOR; i++) {
        words[i / 8] |= (uint64_t)(places[i] < LANE ? values[i / LANE * LANE + places[i]] : 0) << i % 8 * 8;
    }
    return (Bytes)words;
}

INLINE Floats zip(Floats a, Floats b, int half) {
    const int i = 2 * half;
    return (Floats){a[i], b[i], a[i + 1], b[i + 1], a[i + 4], b[i + 4], a[i + 5], b[i + 5]};
}

/* The low lanes of both, and then their high lanes. */
INLINE void pair_lanes(Bytes a, Bytes b, void *out) {
    const Lane lanes[] = {lane_of(a, 0), lane_of(b, 0), lane_of(a, 1), lane_of(b, 1)};
    memcpy(out, lanes, sizeof lanes);
}

INLINE Shorts pack_ints(Ints a, Ints b) {
    int32_t both[2 * VECTOR / sizeof(int32_t)];
    pair_lanes((Bytes)a, (Bytes)b, both);
    return EACH(Shorts, both[i] < INT16_MIN ? INT16_MIN : both[i] > INT16_MAX ? INT16_MAX : both[i]);
}

INLINE Bytes pack_shorts(Shorts a, Shorts b) {
    int16_t both[2 * VECTOR / sizeof(int16_t)];
    pair_lanes((Bytes)a, (Bytes)b, both);
    return EACH(Bytes, both[i] < 0 ? 0 : both[i] > UINT8_MAX ? UINT8_MAX : both[i]);
}

INLINE Ints larger(Ints a, Ints b) { return EACH(Ints, a[i] > b[i] ? a[i] : b[i]); }
INLINE Ints smaller(Ints a, Ints b) { return EACH(Ints, a[i] < b[i] ? a[i] : b[i]); }
INLINE Ints where(Ints holds, Ints yes, Ints no) { return (holds & yes) | (~holds & no); }

/* A float of this size has no bits after the point. */
INLINE Ints rounded(Floats values) { return __builtin_convertvector(values + 0x1.8p23f - 0x1.8p23f, Ints); }

/* The C library's `fmaf` is slow without the instruction, and wrong in MinGW. In doubles the product is exact. If the
 * sum is not, it takes its odd neighbour, so that rounding it again to a float rounds the right way. */
INLINE Floats fused(Floats a, Floats b, Floats c) {
    typedef double Wide __attribute__((vector_size(2 * VECTOR)));
    typedef uint64_t Bits __attribute__((vector_size(2 * VECTOR)));
    const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
    const Wide added = __builtin_convertvector(c, Wide), sum = product + added, part = sum - product;
    const Bits lost = (Bits)((product - (sum - part)) + (added - part));
    const Bits inexact = (lost << 1 | -(lost << 1)) >> 63, too_far = (lost ^ (Bits)sum) >> 63 & inexact;
    return __builtin_convertvector((Wide)(((Bits)sum - too_far) | inexact), Floats);
}

INLINE Shorts high_product(Shorts a, Shorts b) { return EACH(Shorts, a[i] * b[i] >> 16); }
INLINE Shorts quartered(Shorts values) { return (values + 2) >> 2; }
