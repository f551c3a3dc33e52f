/* The part of vectors.h that NEON has no instruction for, and so shares with plain C. */

typedef union {
    Bytes vector;
    Lane lanes[2];
} Lanes;

INLINE Bytes join_lanes(Lane low, Lane high) { return (Lanes){.lanes = {low, high}}.vector; }
INLINE Lane lane_of(Bytes vector, int which) { return (Lanes){vector}.lanes[which]; }
INLINE Doubles to_doubles(Lane values) { return __builtin_convertvector(values, Doubles); }

INLINE Ints words_at(const uint8_t *base, Ints offsets) {
    int32_t words[FLOATS];
    for (int i = 0; i < FLOATS; i++) memcpy(words + i, base + offsets[i], sizeof *words);
    return (Ints){words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]};
}

INLINE Shorts weigh_pairs(Bytes pairs, Bytes weights) {
    const Shorts first_weights = (((Shorts)weights & 0xFF) ^ 0x80) - 0x80;
    return ((Shorts)pairs & 0xFF) * first_weights + ((Shorts)pairs >> 8 & 0xFF) * ((Shorts)weights >> 8);
}

INLINE void stream(void *to, Bytes value) { memcpy(to, &value, VECTOR); }
INLINE void finish_streams(void) {}
