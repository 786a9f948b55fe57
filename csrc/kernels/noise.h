// Random bits that depend on a seed and a place alone.
#pragma once

#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

// A linear congruential generator in each lane, which starts from a hash.
class Noise {
 public:
  Noise(uint32_t seed, int64_t stream)
      : state_(mix(mix(splat_int(seed)) + round_to_int(lane_numbers()) +
                   (splat_int(static_cast<int32_t>(stream)) << 4))) {}

  // From 0 to 65,535. These are the state's high bits, since its low ones repeat soon.
  OUTSIZE_INLINE I32 next() {
    state_ = state_ * splat_int(1664525) + splat_int(1013904223);
    return state_ >> 16;
  }

  // Uniform between -1/2 and 1/2.
  OUTSIZE_INLINE F32 centred() {
    return fma(to_float(next()), splat(0x1p-16f), splat(0x1p-17f - 0.5f));
  }

 private:
  // MurmurHash3's finaliser.
  static OUTSIZE_INLINE I32 mix(I32 x) {
    x = (x ^ x >> 16) * splat_int(static_cast<int32_t>(0x85ebca6b));
    x = (x ^ x >> 13) * splat_int(static_cast<int32_t>(0xc2b2ae35));
    return x ^ x >> 16;
  }

  I32 state_;
};

}  // namespace outsize::OUTSIZE_ISA
