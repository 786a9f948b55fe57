// Where each plain float format keeps a panel's values, and how they become vectors of 16 rows.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

template <int kBytesPerValue>
struct FloatLayout {
  static constexpr int64_t kValueBytes = kBytesPerValue;
  static constexpr int64_t kGroupBytes = kPanelRows * kGroupColumns * kValueBytes;
  static constexpr int64_t panel_bytes(int64_t groups) { return groups * kGroupBytes; }
};

struct F32Layout : FloatLayout<4> {
  static constexpr int kColumnsPerLane = 1;
  static OUTSIZE_INLINE F32 column(const char* group, int index) {
    return load(reinterpret_cast<const float*>(group) + index * kPanelRows);
  }
};

struct F16Layout : FloatLayout<2> {
  static constexpr int kColumnsPerLane = 1;
  static OUTSIZE_INLINE F32 column(const char* group, int index) {
    return load_f16(group + index * 32);
  }
};

struct BF16Layout : FloatLayout<2> {
  static constexpr int kColumnsPerLane = 2;
  static OUTSIZE_INLINE F32 column(const char* group, int index) {
    const I32 pair = load_int(group + index / 2 * 64);
    return from_bits(index % 2 == 0 ? pair << 16 : pair & splat_int(-65536));
  }
};

}  // namespace outsize::OUTSIZE_ISA
