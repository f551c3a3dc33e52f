/* vectors.h for 64-bit ARM. A NEON register holds one lane, so most functions do the same to each. */
#include <arm_neon.h>

#include "lanes.h"

#define INSTRUCTIONS "NEON"
enum { HAS_SHUFFLES = true };

/* The vector whose lanes are what an expression gives for `lane` 0 and 1. In it, the macros below name an argument. */
#define EACH_LANE(Type, expression) \
    (Type) join_lanes(({ enum { lane = 0 }; (Lane)(expression); }), ({ enum { lane = 1 }; (Lane)(expression); }))
#define U8(vector) ((uint8x16_t)lane_of((Bytes)(vector), lane))
#define S16(vector) ((int16x8_t)U8(vector))
#define S32(vector) ((int32x4_t)U8(vector))
#define F32(vector) ((float32x4_t)U8(vector))

INLINE Ints permute(Ints values, Ints places) {
    const uint8x16x2_t table = {{(uint8x16_t)lane_of((Bytes)values, 0), (uint8x16_t)lane_of((Bytes)values, 1)}};
    const Ints bytes = places * 0x04040404 + 0x03020100;
    return EACH_LANE(Ints, vqtbl2q_u8(table, U8(bytes)));
}

INLINE Ints widened(const uint8_t *eight) {
    const uint16x8_t shorts = vmovl_u8(vld1_u8(eight));
    return (Ints)join_lanes((Lane)vmovl_u16(vget_low_u16(shorts)), (Lane)vmovl_high_u16(shorts));
}

INLINE bool any(Ints holds) { return vmaxvq_u32((uint32x4_t)(lane_of((Bytes)holds, 0) | lane_of((Bytes)holds, 1))); }

INLINE Bytes shuffle(Bytes values, Bytes places) { return EACH_LANE(Bytes, vqtbl1q_u8(U8(values), U8(places))); }

INLINE Floats zip(Floats a, Floats b, int half) {
    return EACH_LANE(Floats, half ? vzip2q_f32(F32(a), F32(b)) : vzip1q_f32(F32(a), F32(b)));
}

INLINE Shorts pack_ints(Ints a, Ints b) { return EACH_LANE(Shorts, vqmovn_high_s32(vqmovn_s32(S32(a)), S32(b))); }
INLINE Bytes pack_shorts(Shorts a, Shorts b) { return EACH_LANE(Bytes, vqmovun_high_s16(vqmovun_s16(S16(a)), S16(b))); }

INLINE Ints larger(Ints a, Ints b) { return EACH_LANE(Ints, vmaxq_s32(S32(a), S32(b))); }
INLINE Ints smaller(Ints a, Ints b) { return EACH_LANE(Ints, vminq_s32(S32(a), S32(b))); }
INLINE Ints where(Ints holds, Ints yes, Ints no) { return EACH_LANE(Ints, vbslq_u8(U8(holds), U8(yes), U8(no))); }
INLINE Ints rounded(Floats values) { return EACH_LANE(Ints, vcvtnq_s32_f32(F32(values))); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return EACH_LANE(Floats, vfmaq_f32(F32(c), F32(a), F32(b))); }

/* The instruction doubles the product. */
INLINE Shorts high_product(Shorts a, Shorts b) { return EACH_LANE(Shorts, vqdmulhq_s16(S16(a), S16(b))) >> 1; }
INLINE Shorts quartered(Shorts values) { return EACH_LANE(Shorts, vrshrq_n_s16(S16(values), 2)); }
