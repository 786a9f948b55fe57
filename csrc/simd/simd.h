// The vector types of this build's instruction set, and the helpers written once on top of them.
// Kernels use nothing inline from the standard library, for the reason given in kernels.h.
#pragma once

#include <cstdint>

#if !defined(OUTSIZE_LOOPS) && \
    (defined(OUTSIZE_SIMD_AVX512) || defined(OUTSIZE_SIMD_AVX2) || defined(OUTSIZE_SIMD_NEON))
#define OUTSIZE_INLINE inline __attribute__((always_inline))
#define OUTSIZE_UNROLL _Pragma("GCC unroll 16")
#else  // With plain lanes or sanitizers, these would gain nothing and take minutes to compile.
#define OUTSIZE_INLINE inline
#define OUTSIZE_UNROLL
#endif

namespace outsize::OUTSIZE_ISA {

template <class T>
OUTSIZE_INLINE T read(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

}  // namespace outsize::OUTSIZE_ISA

#if defined(OUTSIZE_SIMD_AVX512)
#include "simd/avx512.h"
#elif defined(OUTSIZE_SIMD_AVX2)
#include "simd/avx2.h"
#elif defined(OUTSIZE_SIMD_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace outsize::OUTSIZE_ISA {

constexpr int kLanes = 16;
constexpr float kInfinity = __builtin_inff();

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

OUTSIZE_INLINE F32 zero() { return splat(0); }
OUTSIZE_INLINE F32 abs(F32 a) { return from_bits(bits_of(a) & splat_int(0x7fffffff)); }
// NaN becomes `low`.
OUTSIZE_INLINE F32 clamp(F32 a, float low, float high) {
  return min(max(a, splat(low)), splat(high));
}

OUTSIZE_INLINE F32 lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Reads `count` floats, or 16 if there are more. The other lanes hold `filler`.
OUTSIZE_INLINE F32 load_first(const float* p, int64_t count, float filler = 0) {
  if (count >= kLanes) return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : filler;
  return load(lanes);
}

OUTSIZE_INLINE void store_first(float* p, int64_t count, F32 a) {
  if (count >= kLanes) return store(p, a);
  float lanes[kLanes];
  store(lanes, a);
  for (int i = 0; i < count; ++i) p[i] = lanes[i];
}

// Every horizontal reduction uses this one tree.
OUTSIZE_INLINE float sum_lanes(F32 a) {
  a = a + exchange<8>(a);
  a = a + exchange<4>(a);
  a = a + exchange<2>(a);
  return first_lane(a + exchange<1>(a));
}

OUTSIZE_INLINE float max_lanes(F32 a) {
  a = max(a, exchange<8>(a));
  a = max(a, exchange<4>(a));
  a = max(a, exchange<2>(a));
  return first_lane(max(a, exchange<1>(a)));
}

// Good to about one unit in the last place. Exactly 1 at 0, 0 below -87, and level above 88.
OUTSIZE_INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88), max(splat(-87), x));  // Keeps NaN.
  const I32 twos = round_to_int(bounded * splat(1.44269504f));
  const F32 n = to_float(twos);
  const F32 rest = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0.693145752f), bounded));
  constexpr float kSeries[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  F32 sum = splat(1 / 5040.f);
  OUTSIZE_UNROLL for (float term : kSeries) sum = fma(sum, rest, splat(term));
  return if_less(x, splat(-87), zero(), sum * from_bits((twos + splat_int(127)) << 23));
}

}  // namespace outsize::OUTSIZE_ISA
