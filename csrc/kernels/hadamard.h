// The Walsh-Hadamard transform of a group of 32 columns. Applied twice, it multiplies by 32.
//
// Quantised weights and their activations are both transformed, which keeps their product and
// spreads an outlier over its whole group, as in QuaRot (Ashkboos et al., 2024).
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

// One group of a panel. Each lane is a row.
using Columns = F32[kGroupColumns];

OUTSIZE_INLINE void butterfly(F32& low, F32& high) {
  const F32 sum = low + high;
  high = low - high;
  low = sum;
}

inline void hadamard(Columns& columns) {
  for (int distance = kGroupColumns / 2; distance > 0; distance /= 2) {
    for (int i = 0; i < kGroupColumns; ++i) {
      if (!(i & distance)) butterfly(columns[i], columns[i + distance]);
    }
  }
}

template <int kDistance = kLanes / 2>
OUTSIZE_INLINE F32 hadamard_lanes(F32 x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    const F32 signs =
        if_less(lane_numbers(), exchange<kDistance>(lane_numbers()), splat(1), splat(-1));
    return hadamard_lanes<kDistance / 2>(fma(x, signs, exchange<kDistance>(x)));
  }
}

// One group of a single row.
OUTSIZE_INLINE void hadamard(F32& first, F32& second) {
  butterfly(first, second);
  first = hadamard_lanes(first);
  second = hadamard_lanes(second);
}

}  // namespace outsize::OUTSIZE_ISA
