/* vectors.h for x86-64 with AVX2 and FMA, where each function is one instruction. */
#include <immintrin.h>

#define INSTRUCTIONS "AVX2"
enum { HAS_SHUFFLES = true };

INLINE Bytes join_lanes(Lane low, Lane high) { return (Bytes)_mm256_set_m128i((__m128i)high, (__m128i)low); }

INLINE Lane lane_of(Bytes vector, int which) {
    return (Lane)(which ? _mm256_extracti128_si256((__m256i)vector, 1) : _mm256_castsi256_si128((__m256i)vector));
}

INLINE Ints permute(Ints values, Ints places) {
    return (Ints)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)places);
}

INLINE Ints widened(const uint8_t *eight) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)eight)); }

INLINE Doubles to_doubles(Lane values) { return _mm256_cvtepi32_pd((__m128i)values); }

INLINE Ints words_at(const uint8_t *base, Ints offsets) {
    return (Ints)_mm256_i32gather_epi32((const int *)(const void *)base, (__m256i)offsets, 1);
}

INLINE bool any(Ints holds) { return _mm256_movemask_ps((__m256)holds); }

INLINE Bytes shuffle(Bytes values, Bytes places) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)values, (__m256i)places);
}

INLINE Floats zip(Floats a, Floats b, int half) { return half ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b); }
INLINE Shorts pack_ints(Ints a, Ints b) { return (Shorts)_mm256_packs_epi32((__m256i)a, (__m256i)b); }
INLINE Bytes pack_shorts(Shorts a, Shorts b) { return (Bytes)_mm256_packus_epi16((__m256i)a, (__m256i)b); }

INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }

INLINE Ints where(Ints holds, Ints yes, Ints no) {
    return (Ints)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)holds);
}

INLINE Ints rounded(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Shorts weigh_pairs(Bytes pairs, Bytes weights) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)pairs, (__m256i)weights);
}

INLINE Shorts high_product(Shorts a, Shorts b) { return (Shorts)_mm256_mulhi_epi16((__m256i)a, (__m256i)b); }

/* A rounding multiplication by a quarter. */
INLINE Shorts quartered(Shorts values) {
    return (Shorts)_mm256_mulhrs_epi16((__m256i)values, _mm256_set1_epi16(1 << 13));
}

INLINE void stream(void *to, Bytes value) { _mm256_stream_si256(to, (__m256i)value); }
INLINE void finish_streams(void) { _mm_sfence(); }
