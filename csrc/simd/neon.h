// Sixteen lanes in four NEON registers. portable.h defines what each operation means.
#pragma once

#include <arm_neon.h>

namespace outsize::OUTSIZE_ISA {

constexpr int kAccumulators = 6;
constexpr int kInt8Panels = 1, kInt8Tokens = 4;

struct F32 {
  float32x4_t v[4];
};
struct I32 {
  uint32x4_t v[4];
};

#define OUTSIZE_QUARTERS(Vector, expression)                           \
  Vector result;                                                       \
  OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) result.v[i] = expression; \
  return result

OUTSIZE_INLINE F32 splat(float x) { OUTSIZE_QUARTERS(F32, vdupq_n_f32(x)); }
OUTSIZE_INLINE F32 load(const float* p) { OUTSIZE_QUARTERS(F32, read<float32x4_t>(p + 4 * i)); }
OUTSIZE_INLINE void store(float* p, F32 a) {
  OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) __builtin_memcpy(p + 4 * i, &a.v[i], 16);
}
OUTSIZE_INLINE F32 load_f16(const void* p) {
  OUTSIZE_QUARTERS(F32, vcvt_f32_f16(read<float16x4_t>(static_cast<const char*>(p) + 8 * i)));
}
OUTSIZE_INLINE void store_f16(void* p, F32 a) {
  OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) {
    const float16x4_t halves = vcvt_f16_f32(a.v[i]);
    __builtin_memcpy(static_cast<char*>(p) + 8 * i, &halves, 8);
  }
}

OUTSIZE_INLINE F32 operator+(F32 a, F32 b) { OUTSIZE_QUARTERS(F32, a.v[i] + b.v[i]); }
OUTSIZE_INLINE F32 operator-(F32 a, F32 b) { OUTSIZE_QUARTERS(F32, a.v[i] - b.v[i]); }
OUTSIZE_INLINE F32 operator*(F32 a, F32 b) { OUTSIZE_QUARTERS(F32, a.v[i] * b.v[i]); }
OUTSIZE_INLINE F32 operator/(F32 a, F32 b) { OUTSIZE_QUARTERS(F32, a.v[i] / b.v[i]); }
OUTSIZE_INLINE F32 fma(F32 a, F32 b, F32 c) {
  OUTSIZE_QUARTERS(F32, vfmaq_f32(c.v[i], a.v[i], b.v[i]));
}
OUTSIZE_INLINE F32 sqrt(F32 a) { OUTSIZE_QUARTERS(F32, vsqrtq_f32(a.v[i])); }
OUTSIZE_INLINE F32 if_less(F32 a, F32 b, F32 then, F32 otherwise) {
  OUTSIZE_QUARTERS(F32, vbslq_f32(vcltq_f32(a.v[i], b.v[i]), then.v[i], otherwise.v[i]));
}
// NEON's own treat NaN and the two zeros differently.
OUTSIZE_INLINE F32 max(F32 a, F32 b) { return if_less(b, a, a, b); }
OUTSIZE_INLINE F32 min(F32 a, F32 b) { return if_less(a, b, a, b); }
template <int kDistance>
OUTSIZE_INLINE F32 exchange(F32 a) {
  OUTSIZE_QUARTERS(F32, kDistance == 1   ? vrev64q_f32(a.v[i])
                        : kDistance == 2 ? vextq_f32(a.v[i], a.v[i], 2)
                                         : a.v[i ^ kDistance / 4]);
}
OUTSIZE_INLINE float first_lane(F32 a) { return vgetq_lane_f32(a.v[0], 0); }

OUTSIZE_INLINE I32 splat_int(int32_t x) { OUTSIZE_QUARTERS(I32, vdupq_n_u32(x)); }
OUTSIZE_INLINE I32 load_int(const void* p) {
  OUTSIZE_QUARTERS(I32, read<uint32x4_t>(static_cast<const char*>(p) + 16 * i));
}
OUTSIZE_INLINE I32 load_int8(const char* p) {
  const int16x8_t words[] = {vmovl_s8(read<int8x8_t>(p)), vmovl_s8(read<int8x8_t>(p + 8))};
  OUTSIZE_QUARTERS(I32, vreinterpretq_u32_s32(i % 2 ? vmovl_high_s16(words[i / 2])
                                                    : vmovl_s16(vget_low_s16(words[i / 2]))));
}
OUTSIZE_INLINE I32 load_uint16(const char* p) {
  OUTSIZE_QUARTERS(I32, vmovl_u16(read<uint16x4_t>(p + 8 * i)));
}
OUTSIZE_INLINE void store_int(void* p, I32 a) {
  OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) {
    __builtin_memcpy(static_cast<char*>(p) + 16 * i, &a.v[i], 16);
  }
}
OUTSIZE_INLINE void store_int8(int8_t* p, I32 a) {
  const uint16x8_t low = vmovn_high_u32(vmovn_u32(a.v[0]), a.v[1]);
  const uint16x8_t high = vmovn_high_u32(vmovn_u32(a.v[2]), a.v[3]);
  vst1q_s8(p, vreinterpretq_s8_u8(vmovn_high_u16(vmovn_u16(low), high)));
}
OUTSIZE_INLINE I32 operator+(I32 a, I32 b) { OUTSIZE_QUARTERS(I32, a.v[i] + b.v[i]); }
OUTSIZE_INLINE I32 operator&(I32 a, I32 b) { OUTSIZE_QUARTERS(I32, a.v[i] & b.v[i]); }
OUTSIZE_INLINE I32 operator|(I32 a, I32 b) { OUTSIZE_QUARTERS(I32, a.v[i] | b.v[i]); }
OUTSIZE_INLINE I32 operator^(I32 a, I32 b) { OUTSIZE_QUARTERS(I32, a.v[i] ^ b.v[i]); }
OUTSIZE_INLINE I32 operator*(I32 a, I32 b) { OUTSIZE_QUARTERS(I32, a.v[i] * b.v[i]); }
OUTSIZE_INLINE I32 operator<<(I32 a, int bits) { OUTSIZE_QUARTERS(I32, a.v[i] << bits); }
OUTSIZE_INLINE I32 operator>>(I32 a, int bits) { OUTSIZE_QUARTERS(I32, a.v[i] >> bits); }
OUTSIZE_INLINE I32 round_to_int(F32 a) {
  OUTSIZE_QUARTERS(I32, vreinterpretq_u32_s32(vcvtnq_s32_f32(a.v[i])));
}
OUTSIZE_INLINE F32 to_float(I32 a) {
  OUTSIZE_QUARTERS(F32, vcvtq_f32_s32(vreinterpretq_s32_u32(a.v[i])));
}
OUTSIZE_INLINE I32 bits_of(F32 a) { OUTSIZE_QUARTERS(I32, vreinterpretq_u32_f32(a.v[i])); }
OUTSIZE_INLINE F32 from_bits(I32 a) { OUTSIZE_QUARTERS(F32, vreinterpretq_f32_u32(a.v[i])); }

OUTSIZE_INLINE I32 load_table(const int8_t* p) { OUTSIZE_QUARTERS(I32, read<uint32x4_t>(p)); }
OUTSIZE_INLINE I32 look_up_bytes(I32 table, I32 a) {
  OUTSIZE_QUARTERS(I32, vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(table.v[0]),
                                                        vreinterpretq_u8_u32(a.v[i]))));
}
template <int kEntries>
OUTSIZE_INLINE I32 look_up_halves(const uint16_t* table, I32 a) {
  uint16_t halves[32];
  store_int(halves, a);
  for (uint16_t& half : halves) half = table[half];
  return load_int(halves);
}

OUTSIZE_INLINE F32 in_register(F32 sum) { return sum; }

OUTSIZE_INLINE I32 dot_signed(I32 sum, I32 a, I32 b) {
  OUTSIZE_QUARTERS(I32, vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sum.v[i]),
                                                        vreinterpretq_s8_u32(a.v[i]),
                                                        vreinterpretq_s8_u32(b.v[i]))));
}
// Both of NEON's operands are signed, so 128 is taken from each byte, and not from the sum.
OUTSIZE_INLINE I32 centred(I32 u) { OUTSIZE_QUARTERS(I32, u.v[i] ^ 0x80808080u); }
constexpr bool kDotsBytes = true;
constexpr int kDotZero = 128;
OUTSIZE_INLINE I32 dot_quad(I32 sum, I32 u, I32 s) { return dot_signed(sum, centred(u), s); }
OUTSIZE_INLINE I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_signed(dot_signed(sum, u, s), next_u, next_s);
}
OUTSIZE_INLINE I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_quad(dot_quad(sum, u, s), next_u, next_s);
}
OUTSIZE_INLINE I32 finish_nibbles(I32 sum) { return sum; }

#undef OUTSIZE_QUARTERS

}  // namespace outsize::OUTSIZE_ISA
