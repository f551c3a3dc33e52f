/* The vector instructions that the kernels are written in, with AVX2, NEON or plain C behind them.
 *
 * A vector has 32 bytes on every CPU, in two lanes of 16. C's operators work on all its values at once, and a
 * comparison gives -1 where it holds. What operators cannot say is declared here, and defined once for each
 * instruction set. All three give the same bits, and plain.h is the reference.
 */
#pragma once

#if !defined(__GNUC__) || (!defined(__clang__) && __GNUC__ < 9)
#error "The kernels need GCC 9 or later, or Clang"
#elif __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian CPU"
#endif

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    LANE = 16,   /* Bytes in half a vector, within which a shuffle can move them. */
    VECTOR = 32, /* Bytes in a vector. */
    FLOATS = VECTOR / sizeof(float),
    ZEROED = 0x80,              /* In a shuffle, this and any higher byte gives 0, */
    UPPER_BYTES_ZEROED = ~0xFF, /* so this widens a byte to 32 bits. */
};

typedef uint8_t Bytes __attribute__((vector_size(VECTOR)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR)));
typedef int32_t Ints __attribute__((vector_size(VECTOR)));
typedef uint64_t Longs __attribute__((vector_size(VECTOR)));
typedef float Floats __attribute__((vector_size(VECTOR)));
typedef double Doubles __attribute__((vector_size(VECTOR)));
typedef int32_t Lane __attribute__((vector_size(LANE)));

/* Across the lanes. */
INLINE Bytes join_lanes(Lane low, Lane high);
INLINE Lane lane_of(Bytes vector, int which);
INLINE Ints permute(Ints values, Ints places); /* Places are 0 to 7. */
INLINE Ints widened(const uint8_t *eight);
INLINE Doubles to_doubles(Lane values);
INLINE Ints words_at(const uint8_t *base, Ints offsets); /* Four bytes from each offset. */
INLINE bool any(Ints holds);

/* Within each lane. */
INLINE Bytes shuffle(Bytes values, Bytes places); /* Places are 0 to 15, or ZEROED. */
INLINE Floats zip(Floats a, Floats b, int half);  /* One of `a` and one of `b` in turn, from this half of the lane. */
INLINE Shorts pack_ints(Ints a, Ints b);          /* Those of `a`, then those of `b`, clamped. */
INLINE Bytes pack_shorts(Shorts a, Shorts b);     /* Likewise, clamped to 0-255. */

/* Value by value. */
INLINE Ints larger(Ints a, Ints b);
INLINE Ints smaller(Ints a, Ints b);
INLINE Ints where(Ints holds, Ints yes, Ints no);
INLINE Ints rounded(Floats values);                   /* Halves go to the even side. Exact up to 2^22. */
INLINE Floats fused(Floats a, Floats b, Floats c);    /* a * b + c, rounded once. */
INLINE Shorts weigh_pairs(Bytes pairs, Bytes weights); /* p0 * w0 + p1 * w1, which must fit. Weights are signed. */
INLINE Shorts high_product(Shorts a, Shorts b);       /* (a * b) >> 16, where neither is negative. */
INLINE Shorts quartered(Shorts values);               /* (value + 2) >> 2 */

/* Writes past the CPU's cache where it can, to an aligned address. Other threads see it after `finish_streams`. */
INLINE void stream(void *to, Bytes value);
INLINE void finish_streams(void);

/* Each also names its INSTRUCTIONS, and says in HAS_SHUFFLES whether a shuffle beats moving bytes one by one. */
#if defined(__AVX2__) && defined(__FMA__) && !defined(PLAIN)
#include "avx2.h"
#elif defined(__aarch64__) && !defined(PLAIN)
#include "neon.h"
#else
#include "plain.h"
#endif

INLINE Floats floats_of(float v) { return (Floats){v, v, v, v, v, v, v, v}; }
INLINE Ints ints_of(int32_t value) { return (Ints){0} + value; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }

/* Loads and stores take any address. */
INLINE Bytes load_vector(const void *from) {
    Bytes vector;
    memcpy(&vector, from, VECTOR);
    return vector;
}

INLINE Lane load_lane(const void *from) {
    Lane lane;
    memcpy(&lane, from, LANE);
    return lane;
}

INLINE Bytes load_lanes(const void *low, const void *high) { return join_lanes(load_lane(low), load_lane(high)); }

/* A lane that starts with these 4 or 8 bytes, and has zeros after them. */
INLINE Lane load_part(const void *from, size_t bytes) {
    typedef uint64_t Halves __attribute__((vector_size(LANE)));
    uint64_t part = 0;
    memcpy(&part, from, bytes);
    return bytes == sizeof(int32_t) ? (Lane){(int32_t)part} : (Lane)(Halves){part};
}

INLINE void store_part(void *to, Lane lane, size_t bytes) { memcpy(to, &lane, bytes); }

INLINE void store_vector(void *to, Bytes value, bool streaming) {
    if (streaming) stream(to, value);
    else memcpy(to, &value, VECTOR);
}

static inline bool can_stream(bool streaming, const void *to) { return streaming && (uintptr_t)to % VECTOR == 0; }
