// Sixteen lanes in plain C++: the definition that every instruction set matches bit for bit.
#pragma once

namespace outsize::OUTSIZE_ISA {

// How many vectors of float sums stay in registers, and the tile of a matmul with int8.
constexpr int kAccumulators = 2;
constexpr int kInt8Panels = 1, kInt8Tokens = 2;

struct F32 {
  float v[16];
};
struct I32 {
  uint32_t v[16];
};

#define OUTSIZE_LANES(Vector, expression)                \
  Vector result;                                         \
  for (int i = 0; i < 16; ++i) result.v[i] = expression; \
  return result

inline float from_f16(uint16_t half) {
  const uint32_t sign = (half & 0x8000u) << 16, rest = half & 0x7fffu;
  uint32_t bits = (rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000);
  if (rest < 0x400) bits = __builtin_bit_cast(uint32_t, static_cast<float>(rest) * 0x1p-24f);
  return __builtin_bit_cast(float, sign | bits);
}

inline uint16_t to_f16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  const uint32_t sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest >= 0x47800000) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (rest < 0x38800000) return sign | __builtin_lrintf(__builtin_fabsf(x) * 0x1p24f);
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline F32 splat(float x) { OUTSIZE_LANES(F32, x); }
inline F32 load(const float* p) { return read<F32>(p); }
inline void store(float* p, F32 a) { __builtin_memcpy(p, &a, sizeof a); }
inline F32 load_f16(const void* p) {
  OUTSIZE_LANES(F32, from_f16(read<uint16_t>(static_cast<const char*>(p) + 2 * i)));
}
// Rounds to nearest, ties to even, as every conversion here does.
inline void store_f16(void* p, F32 a) {
  uint16_t halves[16];
  for (int i = 0; i < 16; ++i) halves[i] = to_f16(a.v[i]);
  __builtin_memcpy(p, halves, sizeof halves);
}

inline F32 operator+(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] + b.v[i]); }
inline F32 operator-(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] - b.v[i]); }
inline F32 operator*(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] * b.v[i]); }
inline F32 operator/(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] / b.v[i]); }
inline F32 fma(F32 a, F32 b, F32 c) { OUTSIZE_LANES(F32, __builtin_fmaf(a.v[i], b.v[i], c.v[i])); }
inline F32 sqrt(F32 a) { OUTSIZE_LANES(F32, __builtin_sqrtf(a.v[i])); }
// Both give `b` if either is NaN.
inline F32 max(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }
inline F32 min(F32 a, F32 b) { OUTSIZE_LANES(F32, a.v[i] < b.v[i] ? a.v[i] : b.v[i]); }
inline F32 if_less(F32 a, F32 b, F32 then, F32 otherwise) {
  OUTSIZE_LANES(F32, a.v[i] < b.v[i] ? then.v[i] : otherwise.v[i]);
}
template <int kDistance>
inline F32 exchange(F32 a) {
  OUTSIZE_LANES(F32, a.v[i ^ kDistance]);
}
inline float first_lane(F32 a) { return a.v[0]; }

inline I32 splat_int(int32_t x) { OUTSIZE_LANES(I32, x); }
inline I32 load_int(const void* p) { return read<I32>(p); }
inline I32 load_int8(const char* p) { OUTSIZE_LANES(I32, static_cast<int8_t>(p[i])); }
inline I32 load_uint16(const char* p) { OUTSIZE_LANES(I32, read<uint16_t>(p + 2 * i)); }
inline void store_int(void* p, I32 a) { __builtin_memcpy(p, &a, sizeof a); }
// For lanes that fit.
inline void store_int8(int8_t* p, I32 a) {
  for (int i = 0; i < 16; ++i) p[i] = static_cast<int8_t>(a.v[i]);
}
inline I32 operator+(I32 a, I32 b) { OUTSIZE_LANES(I32, a.v[i] + b.v[i]); }
inline I32 operator&(I32 a, I32 b) { OUTSIZE_LANES(I32, a.v[i] & b.v[i]); }
inline I32 operator|(I32 a, I32 b) { OUTSIZE_LANES(I32, a.v[i] | b.v[i]); }
inline I32 operator^(I32 a, I32 b) { OUTSIZE_LANES(I32, a.v[i] ^ b.v[i]); }
inline I32 operator*(I32 a, I32 b) { OUTSIZE_LANES(I32, a.v[i] * b.v[i]); }
inline I32 operator<<(I32 a, int bits) { OUTSIZE_LANES(I32, a.v[i] << bits); }
inline I32 operator>>(I32 a, int bits) { OUTSIZE_LANES(I32, a.v[i] >> bits); }
inline I32 round_to_int(F32 a) { OUTSIZE_LANES(I32, __builtin_lrintf(a.v[i])); }
inline F32 to_float(I32 a) { OUTSIZE_LANES(F32, static_cast<float>(static_cast<int32_t>(a.v[i]))); }
inline I32 bits_of(F32 a) { return __builtin_bit_cast(I32, a); }
inline F32 from_bits(I32 a) { return __builtin_bit_cast(F32, a); }

// Sixteen bytes, over and over.
inline I32 load_table(const int8_t* p) { OUTSIZE_LANES(I32, read<uint32_t>(p + i % 4 * 4)); }
// Replaces each byte, which is below 16, with its entry in such a table.
inline I32 look_up_bytes(I32 table, I32 indices) {
  auto* bytes = reinterpret_cast<uint8_t*>(indices.v);
  for (int i = 0; i < 64; ++i) bytes[i] = reinterpret_cast<const uint8_t*>(table.v)[bytes[i]];
  return indices;
}
// The same for each half of a lane. The table must have one spare entry.
template <int kEntries>
inline I32 look_up_halves(const uint16_t* table, I32 a) {
  OUTSIZE_LANES(I32, table[a.v[i] & 0xffff] | uint32_t{table[a.v[i] >> 16]} << 16);
}

// Where registers are few, it keeps the compiler from spilling a sum rather than a constant.
inline F32 in_register(F32 sum) { return sum; }

// Adds to each lane the dot product of its four unsigned bytes in `u`, each less kDotZero, and its
// signed bytes in `s`. Unless the processor kDotsBytes, each half must sum within 16 bits.
inline I32 dot_quad(I32 sum, I32 u, I32 s) {
  for (int shift = 0; shift < 32; shift += 8) {
    for (int i = 0; i < 16; ++i) {
      sum.v[i] += static_cast<uint8_t>(u.v[i] >> shift) * static_cast<int8_t>(s.v[i] >> shift);
    }
  }
  return sum;
}
// Two of those. Without kDotsBytes, the low halves of both must sum within 16 bits, and so must the
// high halves.
constexpr bool kDotsBytes = true;
constexpr int kDotZero = 0;
inline I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_quad(dot_quad(sum, u, s), next_u, next_s);
}
// For small unsigned bytes, as they are. From zero, up to four calls with bytes below 16 or two
// with bytes below 32, and then `finish_nibbles`. Unless it kDotsBytes, a lane is two 16-bit sums.
inline I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_bytes(sum, u, s, next_u, next_s);
}
inline I32 finish_nibbles(I32 sum) { return sum; }

#undef OUTSIZE_LANES

}  // namespace outsize::OUTSIZE_ISA
