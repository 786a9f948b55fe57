// Sixteen lanes in one AVX-512 register. portable.h defines what each operation means.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace outsize::OUTSIZE_ISA {

constexpr int kAccumulators = 24;
constexpr int kInt8Panels = 2, kInt8Tokens = 2;

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

OUTSIZE_INLINE F32 splat(float x) { return {_mm512_set1_ps(x)}; }
OUTSIZE_INLINE F32 load(const float* p) { return {_mm512_loadu_ps(p)}; }
OUTSIZE_INLINE void store(float* p, F32 a) { _mm512_storeu_ps(p, a.v); }
OUTSIZE_INLINE F32 load_f16(const void* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(p)))};
}
OUTSIZE_INLINE void store_f16(void* p, F32 a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}

OUTSIZE_INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
OUTSIZE_INLINE F32 sqrt(F32 a) { return {_mm512_sqrt_ps(a.v)}; }
OUTSIZE_INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
OUTSIZE_INLINE F32 if_less(F32 a, F32 b, F32 then, F32 otherwise) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), otherwise.v, then.v)};
}
template <int kDistance>
OUTSIZE_INLINE F32 exchange(F32 a) {
  if constexpr (kDistance == 8) return {_mm512_shuffle_f32x4(a.v, a.v, 0x4e)};
  if constexpr (kDistance == 4) return {_mm512_shuffle_f32x4(a.v, a.v, 0xb1)};
  if constexpr (kDistance == 2) return {_mm512_permute_ps(a.v, 0x4e)};
  return {_mm512_permute_ps(a.v, 0xb1)};
}
OUTSIZE_INLINE float first_lane(F32 a) { return _mm512_cvtss_f32(a.v); }

OUTSIZE_INLINE I32 splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
OUTSIZE_INLINE I32 load_int(const void* p) { return {_mm512_loadu_si512(p)}; }
OUTSIZE_INLINE I32 load_int8(const char* p) {
  return {_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
OUTSIZE_INLINE I32 load_uint16(const char* p) {
  return {_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))};
}
OUTSIZE_INLINE void store_int(void* p, I32 a) { _mm512_storeu_si512(p, a.v); }
OUTSIZE_INLINE void store_int8(int8_t* p, I32 a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(a.v));
}
OUTSIZE_INLINE I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
OUTSIZE_INLINE I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.v, b.v)}; }
OUTSIZE_INLINE I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.v, b.v)}; }
OUTSIZE_INLINE I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.v, b.v)}; }
OUTSIZE_INLINE I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
OUTSIZE_INLINE I32 operator<<(I32 a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
OUTSIZE_INLINE I32 operator>>(I32 a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
OUTSIZE_INLINE I32 round_to_int(F32 a) { return {_mm512_cvtps_epi32(a.v)}; }
OUTSIZE_INLINE F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.v)}; }
OUTSIZE_INLINE I32 bits_of(F32 a) { return {_mm512_castps_si512(a.v)}; }
OUTSIZE_INLINE F32 from_bits(I32 a) { return {_mm512_castsi512_ps(a.v)}; }

OUTSIZE_INLINE I32 load_table(const int8_t* p) {
  return {_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
OUTSIZE_INLINE I32 look_up_bytes(I32 table, I32 a) { return {_mm512_shuffle_epi8(table.v, a.v)}; }
// By permuting 64 entries at a time, which beats a gather at every size that is in use.
template <int kEntries>
OUTSIZE_INLINE I32 look_up_halves(const uint16_t* table, I32 a) {
  if constexpr (kEntries == 64) {
    return {_mm512_permutex2var_epi16(load_int(table).v, a.v, load_int(table + 32).v)};
  } else {
    constexpr int kHalf = kEntries / 2;
    return {_mm512_mask_blend_epi16(_mm512_test_epi16_mask(a.v, _mm512_set1_epi16(kHalf)),
                                    look_up_halves<kHalf>(table, a).v,
                                    look_up_halves<kHalf>(table + kHalf, a).v)};
  }
}

OUTSIZE_INLINE F32 in_register(F32 sum) { return sum; }

constexpr int kDotZero = 0;
#if defined(OUTSIZE_VNNI)
constexpr bool kDotsBytes = true;
OUTSIZE_INLINE I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return {_mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sum.v, u.v, s.v), next_u.v, next_s.v)};
}
OUTSIZE_INLINE I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return dot_bytes(sum, u, s, next_u, next_s);
}
OUTSIZE_INLINE I32 finish_nibbles(I32 sum) { return sum; }
#define OUTSIZE_DOT_QUADS
// Half of dot_bytes. It keeps its place, or the compiler loads far ahead and runs out of registers.
OUTSIZE_INLINE I32 dot_quad(I32 sum, I32 u, I32 s) {
  __m512i total = _mm512_dpbusd_epi32(sum.v, u.v, s.v);
  asm volatile("" : "+v"(total));
  return {total};
}
#else
constexpr bool kDotsBytes = false;
// Stops the compiler from regrouping a chain of integer sums, which spills every register.
OUTSIZE_INLINE I32 in_order(__m512i sum) {
  asm volatile("" : "+v"(sum));
  return {sum};
}
OUTSIZE_INLINE I32 finish_nibbles(I32 sum) {
  return {_mm512_madd_epi16(sum.v, _mm512_set1_epi16(1))};
}
OUTSIZE_INLINE I32 dot_quad(I32 sum, I32 u, I32 s) {
  return in_order((sum + finish_nibbles({_mm512_maddubs_epi16(u.v, s.v)})).v);
}
OUTSIZE_INLINE I32 half_sums(I32 u, I32 s, I32 next_u, I32 next_s) {
  return {
      _mm512_add_epi16(_mm512_maddubs_epi16(u.v, s.v), _mm512_maddubs_epi16(next_u.v, next_s.v))};
}
OUTSIZE_INLINE I32 dot_bytes(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return in_order((sum + finish_nibbles(half_sums(u, s, next_u, next_s))).v);
}
OUTSIZE_INLINE I32 dot_nibbles(I32 sum, I32 u, I32 s, I32 next_u, I32 next_s) {
  return in_order(_mm512_add_epi16(sum.v, half_sums(u, s, next_u, next_s).v));
}
#endif

}  // namespace outsize::OUTSIZE_ISA
