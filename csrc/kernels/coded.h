// Formats that take fewer bytes than the floats that they are computed in. Each expands a pair of
// groups into a `Plain` layout, in the L1 cache and just ahead of the arithmetic.
#pragma once

#include "kernels/integer_layouts.h"
#include "kernels/layouts.h"

namespace outsize::OUTSIZE_ISA {

// bf16 in 11 bits, with a patch for each value whose exponent is not among its row's usual eight.
struct CompressedLayout {
  using Plain = BF16Layout;

  static constexpr int64_t group_bytes() { return kCompressedGroupBytes; }
  static const char* panel(const char* slab, int64_t index, int64_t) {
    return slab + read<uint32_t>(slab + 4 * index);
  }

  static OUTSIZE_INLINE void expand(const char* panel, int64_t groups, int64_t pair, char* out) {
    if (read<uint32_t>(panel) == kUncompressedPanel) {
      __builtin_memcpy(out, panel + 64 + pair * 2 * Plain::kGroupBytes, 2 * Plain::kGroupBytes);
      return;
    }
    const I32 bases = load_int(panel);
    for (int half = 0; half < 2; ++half) {
      const char* lines = panel + 64 + (2 * pair + half) * kCompressedGroupBytes;
      expand_group(lines, bases, out + half * Plain::kGroupBytes);
    }
    const int64_t pairs = ceil_div(groups, 2);
    const char* starts = panel + 64 + pairs * 2 * kCompressedGroupBytes;
    const char* patches = starts + 4 * (pairs + 1);
    const char* patch = patches + 2 * int64_t{read<uint32_t>(starts + 4 * pair)};
    const char* end = patches + 2 * int64_t{read<uint32_t>(starts + 4 * pair + 4)};
    __builtin_prefetch(end + 128);
    for (; patch < end; patch += 2) {
      const uint32_t entry = read<uint16_t>(patch), place = entry & 0x3ff;
      const uint16_t value = read<uint16_t>(out + 2 * place) + (entry - place);
      __builtin_memcpy(out + 2 * place, &value, 2);
    }
  }

 private:
  // Eleven lines keep their own sign and low bits, and carry those of the other five.
  static OUTSIZE_INLINE void expand_group(const char* lines, I32 bases, char* out) {
    const auto own = [&](int index) {
      const I32 line = load_int(lines + 64 * index);
      store_int(out + 64 * index, (line & in_both_halves(0x83ff)) + bases);
      return line;
    };
    const I32 signs = own(10);
    OUTSIZE_UNROLL for (int index = 0; index < 5; ++index) {
      const I32 low = own(2 * index) >> 10 & in_both_halves(0x001f);
      const I32 high = own(2 * index + 1) >> 5 & in_both_halves(0x03e0);
      const I32 sign = signs << (5 - index) & in_both_halves(0x8000);
      store_int(out + 64 * (11 + index), low + high + (sign + bases));
    }
  }
};

// A code's magnitude lies one bit too high for an f16. As an f16 it is the right number times a
// power of two, subnormals included, which the scales make up for.
struct FP8Layout {
  using Plain = F32Layout;
  bool scales_each_group;  // Rather than each four. A block then has two groups.

  int64_t group_bytes() const { return scales_each_group ? 576 : 528; }
  const char* panel(const char* slab, int64_t index, int64_t groups) const {
    const int64_t block_groups = scales_each_group ? 2 : 4;
    return slab + index * ceil_div(groups, block_groups) * block_groups * group_bytes();
  }

  OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) const {
    const char* block = panel + (scales_each_group ? 2 * pair : pair / 2 * 4) * group_bytes();
    const char* lines = block + (scales_each_group ? 128 : 64 + pair % 2 * 1024);
    expand_group(block, lines, out);
    expand_group(block + 64 * scales_each_group, lines + 512, out + Plain::kGroupBytes);
  }

 private:
  static OUTSIZE_INLINE void expand_group(const char* scale_line, const char* lines, char* out) {
    const F32 scales = from_bits(load_int(scale_line)) * splat(0x1p8f);
    float* columns = reinterpret_cast<float*>(out);
    for (int first = 0; first < kGroupColumns; first += 4, lines += 64) {
      const I32 line = load_int(lines);
      OUTSIZE_UNROLL for (int byte = 0; byte < 2; ++byte) {
        const I32 top = line << (8 - 8 * byte);
        alignas(64) char halves[64];
        store_int(halves, (top & in_both_halves(0x8000)) + (top >> 1 & in_both_halves(0x3f80)));
        store(columns + (first + byte) * kLanes, load_f16(halves) * scales);
        store(columns + (first + 2 + byte) * kLanes, load_f16(halves + 32) * scales);
      }
    }
  }
};

// Any format with integer codes, as floats. Rotated ones stay rotated.
struct DequantisedLayout {
  using Plain = F32Layout;
  const Unpacker& format;

  int64_t group_bytes() const { return format.block_bytes / format.block_groups; }
  const char* panel(const char* slab, int64_t index, int64_t groups) const {
    return slab + index * format.panel_bytes(groups);
  }

  __attribute__((noinline)) void expand(const char* panel, int64_t groups, int64_t pair,
                                        char* out) const {
    const Coding coding = format.coding;
    float* columns = reinterpret_cast<float*>(out);
    for (int64_t group = 2 * pair; group < lesser(groups, 2 * pair + 2); ++group) {
      Codes codes;
      format.unpack(panel, group, codes);
      for (int half = 0; half < 2; ++half) {
        const int own = half & (coding.scales - 1);
        const F32 scale = codes.scales[own];
        const F32 offset = coding.offsets ? codes.offsets[own] : scale * splat(-coding.zero);
        OUTSIZE_UNROLL for (int i = 0; i < kLanes; ++i, columns += kLanes) {
          const I32 code = codes.quads[4 * half + i / 4] >> i % 4 * 8 & splat_int(255);
          store(columns, fma(to_float(code), scale, offset));
        }
      }
    }
  }
};

template <class Layout>
concept Coded = requires { typename Layout::Plain; };

}  // namespace outsize::OUTSIZE_ISA
