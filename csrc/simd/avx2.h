// Sixteen lanes in two AVX2 registers. portable.h defines what each operation means.
#pragma once

#include <immintrin.h>

namespace outsize::OUTSIZE_ISA {

constexpr int kAccumulators = 6;
constexpr int kInt8Panels = 1, kInt8Tokens = 3;

struct F32 {
  __m256 low, high;
};
struct I32 {
  __m256i low, high;
};

#define OUTSIZE_BOTH(op, a, b) {op(a.low, b.low), op(a.high, b.high)}

OUTSIZE_INLINE F32 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
OUTSIZE_INLINE F32 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
OUTSIZE_INLINE void store(float* p, F32 a) {
  _mm256_storeu_ps(p, a.low);
  _mm256_storeu_ps(p + 8, a.high);
}
OUTSIZE_INLINE F32 load_f16(const void* p) {
  const auto* halves = static_cast<const __m128i*>(p);
  return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
OUTSIZE_INLINE void store_f16(void* p, F32 a) {
  auto* halves = static_cast<__m128i*>(p);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(a.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(a.high, _MM_FROUND_TO_NEAREST_INT));
}

OUTSIZE_INLINE F32 operator+(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_add_ps, a, b); }
OUTSIZE_INLINE F32 operator-(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_sub_ps, a, b); }
OUTSIZE_INLINE F32 operator*(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_mul_ps, a, b); }
OUTSIZE_INLINE F32 operator/(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_div_ps, a, b); }
OUTSIZE_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
OUTSIZE_INLINE F32 sqrt(F32 a) { return {_mm256_sqrt_ps(a.low), _mm256_sqrt_ps(a.high)}; }
OUTSIZE_INLINE F32 max(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_max_ps, a, b); }
OUTSIZE_INLINE F32 min(F32 a, F32 b) { return OUTSIZE_BOTH(_mm256_min_ps, a, b); }
OUTSIZE_INLINE F32 if_less(F32 a, F32 b, F32 then, F32 otherwise) {
  return {_mm256_blendv_ps(otherwise.low, then.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(otherwise.high, then.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
template <int kDistance>
OUTSIZE_INLINE F32 exchange(F32 a) {
  if constexpr (kDistance == 8) return {a.high, a.low};
  if constexpr (kDistance == 4) {
    return {_mm256_permute2f128_ps(a.low, a.low, 1), _mm256_permute2f128_ps(a.high, a.high, 1)};
  }
  constexpr int kOrder = kDistance == 2 ? 0x4e : 0xb1;
  return {_mm256_permute_ps(a.low, kOrder), _mm256_permute_ps(a.high, kOrder)};
}
OUTSIZE_INLINE float first_lane(F32 a) { return _mm256_cvtss_f32(a.low); }

OUTSIZE_INLINE I32 splat_int(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
OUTSIZE_INLINE I32 load_int(const void* p) {
  const auto* halves = static_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}
OUTSIZE_INLINE I32 load_int8(const char* p) {
  return {_mm256_cvtepi8_epi32(_mm_loadu_si64(p)), _mm256_cvtepi8_epi32(_mm_loadu_si64(p + 8))};
}
OUTSIZE_INLINE I32 load_uint16(const char* p) {
  const auto* halves = reinterpret_cast<const __m128i*>(p);
  return {_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)),
          _mm256_cvtepu16_epi32(_mm_loadu_si128(halves + 1))};
}
OUTSIZE_INLINE void store_int(void* p, I32 a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), a.low);
  _mm256_storeu_si256(static_cast<__m256i*>(p) + 1, a.high);
}
OUTSIZE_INLINE void store_int8(int8_t* p, I32 a) {
  const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.low, a.high), 0xd8);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(p),
      _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
OUTSIZE_INLINE I32 operator+(I32 a, I32 b) { return OUTSIZE_BOTH(_mm256_add_epi32, a, b); }
OUTSIZE_INLINE I32 operator&(I32 a, I32 b) { return OUTSIZE_BOTH(_mm256_and_si256, a, b); }
OUTSIZE_INLINE I32 operator|(I32 a, I32 b) { return OUTSIZE_BOTH(_mm256_or_si256, a, b); }
OUTSIZE_INLINE I32 operator^(I32 a, I32 b) { return OUTSIZE_BOTH(_mm256_xor_si256, a, b); }
OUTSIZE_INLINE I32 operator*(I32 a, I32 b) { return OUTSIZE_BOTH(_mm256_mullo_epi32, a, b); }
OUTSIZE_INLINE I32 operator<<(I32 a, int bits) {
  return {_mm256_slli_epi32(a.low, bits), _mm256_slli_epi32(a.high, bits)};
}
OUTSIZE_INLINE I32 operator>>(I32 a, int bits) {
  return {_mm256_srli_epi32(a.low, bits), _mm256_srli_epi32(a.high, bits)};
}
OUTSIZE_INLINE I32 round_to_int(F32 a) {
  return {_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high)};
}
OUTSIZE_INLINE F32 to_float(I32 a) {
  return {_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)};
}
OUTSIZE_INLINE I32 bits_of(F32 a) {
  return {_mm256_castps_si256(a.low), _mm256_castps_si256(a.high)};
}
OUTSIZE_INLINE F32 from_bits(I32 a) {
  return {_mm256_castsi256_ps(a.low), _mm256_castsi256_ps(a.high)};
}

OUTSIZE_INLINE I32 load_table(const int8_t* p) {
  const __m256i twice =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  return {twice, twice};
}
OUTSIZE_INLINE I32 look_up_bytes(I32 table, I32 a) {
  return OUTSIZE_BOTH(_mm256_shuffle_epi8, table, a);
}
template <int kEntries>
OUTSIZE_INLINE I32 look_up_halves(const uint16_t* table, I32 a) {
  const auto gather = [&](I32 indices) __attribute__((always_inline)) {
    const auto* words = reinterpret_cast<const int*>(table);
    return I32{_mm256_i32gather_epi32(words, indices.low, 2),
               _mm256_i32gather_epi32(words, indices.high, 2)};
  };
  return (gather(a & splat_int(0xffff)) & splat_int(0xffff)) | gather(a >> 16) << 16;
}

OUTSIZE_INLINE F32 in_register(F32 sum) {
  asm volatile("" : "+x"(sum.low), "+x"(sum.high));
  return sum;
}

constexpr int kDotZero = 0;
#if defined(OUTSIZE_VNNI)
constexpr bool kDotsBytes = true;
OUTSIZE_INLINE I32 dot_quad(I32 sum, I32 u, I32 s) {
  return {_mm256_dpbusd_avx_epi32(sum.low, u.low, s.low),
          _mm256_dpbusd_avx_epi32(sum.high, u.high, s.high)};
}
OUTSIZE_INLINE I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_quad(dot_quad(sum, u, s), next_u, next_s);
}
OUTSIZE_INLINE I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_bytes(sum, u, s, next_u, next_s);
}
OUTSIZE_INLINE I32 finish_nibbles(I32 sum) { return sum; }
#else
constexpr bool kDotsBytes = false;
// Stops the compiler from regrouping a chain of integer sums, which spills every register.
OUTSIZE_INLINE I32 in_order(I32 sum) {
  asm volatile("" : "+x"(sum.low), "+x"(sum.high));
  return sum;
}
OUTSIZE_INLINE I32 finish_nibbles(I32 sum) {
  const I32 ones = splat_int(0x00010001);
  return OUTSIZE_BOTH(_mm256_madd_epi16, sum, ones);
}
OUTSIZE_INLINE I32 dot_quad(I32 sum, I32 u, I32 s) {
  return in_order(sum + finish_nibbles(OUTSIZE_BOTH(_mm256_maddubs_epi16, u, s)));
}
OUTSIZE_INLINE I32 half_sums(I32 u, I32 s, I32 next_u, I32 next_s) {
  const I32 pairs = OUTSIZE_BOTH(_mm256_maddubs_epi16, u, s);
  const I32 next_pairs = OUTSIZE_BOTH(_mm256_maddubs_epi16, next_u, next_s);
  return OUTSIZE_BOTH(_mm256_add_epi16, pairs, next_pairs);
}
OUTSIZE_INLINE I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return in_order(sum + finish_nibbles(half_sums(u, s, next_u, next_s)));
}
OUTSIZE_INLINE I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  const I32 halves = half_sums(u, s, next_u, next_s);
  return in_order(OUTSIZE_BOTH(_mm256_add_epi16, sum, halves));
}
#endif

#undef OUTSIZE_BOTH

}  // namespace outsize::OUTSIZE_ISA
