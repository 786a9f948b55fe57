// Where each weight format keeps a panel's values, and how they become vectors of 16 rows.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

template <int kBytesPerValue>
struct FloatLayout {
  static constexpr bool kQuantised = false;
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

// Two groups share one cache line of scales, which keeps their codes aligned.
struct Q8Layout {
  static constexpr bool kQuantised = true;
  static constexpr bool kHasOffsets = false;
  static constexpr int64_t kGroupBytes = 544;
  static constexpr int64_t panel_bytes(int64_t groups) { return ceil_div(groups, 2) * 1088; }
  static constexpr int64_t scales_at(int64_t group) {
    return (group >> 1) * 1088 + (group & 1) * 32;
  }
  static constexpr int64_t codes_at(int64_t group) {
    return (group >> 1) * 1088 + 64 + (group & 1) * 512;
  }
  // Columns 4 * index to 4 * index + 3, a byte each.
  static OUTSIZE_INLINE I32 quad(const char* codes, int index) {
    return load_int(codes + index * 64);
  }
};

struct Q4Layout {
  static constexpr bool kQuantised = true;
  static constexpr bool kHasOffsets = true;
  static constexpr int64_t kGroupBytes = 320;
  static constexpr int64_t panel_bytes(int64_t groups) { return groups * kGroupBytes; }
  static constexpr int64_t scales_at(int64_t group) { return group * kGroupBytes; }
  static constexpr int64_t codes_at(int64_t group) { return group * kGroupBytes + 64; }
  static OUTSIZE_INLINE I32 quad(const char* codes, int index) {
    const I32 both = load_int(codes + index / 2 * 64);
    return (index % 2 == 0 ? both : both >> 4) & splat_int(0x0f0f0f0f);
  }
  static OUTSIZE_INLINE F32 offsets(const char* panel, int64_t group, F32) {
    return load_f16(panel + scales_at(group) + 32);
  }
};

// The same codes in 4.5 bits: a scale's last six bits also give the code of zero, in eighths.
struct Q4ZLayout : Q4Layout {
  static constexpr int64_t kGroupBytes = 288;
  static constexpr int kZeroShift = 13;  // Of those bits, in the scale as fp32.
  static constexpr int64_t panel_bytes(int64_t groups) { return ceil_div(groups, 2) * 576; }
  static constexpr int64_t scales_at(int64_t group) {
    return (group >> 1) * 576 + (group & 1) * 32;
  }
  static constexpr int64_t codes_at(int64_t group) {
    return (group >> 1) * 576 + 64 + (group & 1) * 256;
  }
  static OUTSIZE_INLINE F32 offsets(const char*, int64_t, F32 scales) {
    const F32 zeros = to_float(bits_of(scales) & splat_int(63 << kZeroShift));
    return scales * (zeros * splat(-0.125f / (1 << kZeroShift)));
  }
};

}  // namespace outsize::OUTSIZE_ISA
