// What all formats with integer codes have in common. Each only says how a group is unpacked.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kQuads = kGroupColumns / 4;

// One group of a panel, unpacked. Each lane is a row, and a weight is
// scale * (code - zero) + offset.
struct Codes {
  I32 quads[kQuads];  // Four columns each, as unsigned bytes.
  F32 scales[2], offsets[2];
};

// The kind of Codes that a format gives.
struct Coding {
  int bits;  // That a code needs.
  int zero = 0;
  int scales = 1;        // With 2, each half of the group has its own scale and offset.
  bool offsets = false;  // Only with a `zero` of 0.
  bool rotated = false;  // See hadamard.h.
};

// A layout has these, and `static Codes unpack(const char* block, int group)`.
template <int kBlockGroups, int kRowBytes, Coding kOwnCoding>
struct IntegerLayout {
  static constexpr int kGroups = kBlockGroups;
  static constexpr int64_t kBlockBytes = kPanelRows * kRowBytes;
  static constexpr Coding kCoding = kOwnCoding;
  static constexpr bool kUnrolls = true;  // False where that gains little for its compile time.

  static constexpr int64_t panel_bytes(int64_t groups) {
    return ceil_div(groups, kGroups) * kBlockBytes;
  }
};

OUTSIZE_INLINE I32 in_every_byte(uint32_t bits) { return splat_int(bits * 0x01010101u); }
OUTSIZE_INLINE I32 in_both_halves(uint32_t bits) { return splat_int(bits * 0x10001u); }

// Or the compiler keeps on the stack an offset for every load from it, and what was last read
// there.
template <class T>
OUTSIZE_INLINE const T* opaque(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// The rows' bytes, which take turns four at a time.
struct Words {
  const char* start;

  OUTSIZE_INLINE I32 operator[](size_t word) const { return load_int(start + 64 * word); }
  // `width` bits of each row, from its bit `first` on, within one word.
  OUTSIZE_INLINE I32 bits(size_t first, int width) const {
    return (*this)[first / 32] >> first % 32 & splat_int((1 << width) - 1);
  }
  // The bits of `mask` in each of a word's bytes, once those are moved down by `shift`, or up.
  OUTSIZE_INLINE I32 quad(size_t word, int shift, int mask) const {
    return (shift < 0 ? (*this)[word] << -shift : (*this)[word] >> shift) & in_every_byte(mask);
  }
};

// Multiplying by it copies a word's lowest bits so that bit i lands on bit 8 * i.
constexpr int32_t kSpreader = 0x00204081;

// Four bits, each to that place in a byte of its own.
OUTSIZE_INLINE I32 spread(I32 four_bits, int place) {
  return four_bits * splat_int(kSpreader << place) & in_every_byte(1 << place);
}

// The f16 in each lane's low half. An infinite one is taken for a large number.
OUTSIZE_INLINE F32 from_f16_bits(I32 half) {
  const I32 size = half & splat_int(0x7fff);
  const F32 normal = from_bits((size << 13) + splat_int(112 << 23));
  const F32 value = if_less(normal, splat(0x1p-14f), to_float(size) * splat(0x1p-24f), normal);
  return from_bits(bits_of(value) | half >> 15 << 31);
}

// With many tokens, it pays to move the codes' zero to 128, for which the activations have their
// sums ready. Narrow codes stay narrow where that makes their multiplication faster.
constexpr Coding common_coding(Coding own) {
  if (!kDotsBytes && own.bits < 8) return own;
  own.bits = 8;
  if (own.zero) own.zero = 128;
  return own;
}

// A format with integer codes, for kernels that are not compiled for each.
struct Unpacker {
  Coding coding;
  int64_t block_groups, block_bytes;
  void (*unpack)(const char* panel, int64_t group, Codes& out);

  int64_t panel_bytes(int64_t groups) const { return ceil_div(groups, block_groups) * block_bytes; }
};

template <class Layout>
OUTSIZE_INLINE Codes unpack_to_common(const char* panel, size_t group) {
  const char* block = panel + group / Layout::kGroups * Layout::kBlockBytes;
  Codes codes = Layout::unpack(block, group % Layout::kGroups);
  const I32 moved = in_every_byte(common_coding(Layout::kCoding).zero - Layout::kCoding.zero);
  OUTSIZE_UNROLL for (I32& quad : codes.quads) quad = quad + moved;
  return codes;
}

template <class Layout>
void unpack_into(const char* panel, int64_t group, Codes& out) {
  constexpr Coding kCoding = Layout::kCoding;
  const Codes codes = unpack_to_common<Layout>(panel, group);
  OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] = codes.quads[i];
  OUTSIZE_UNROLL for (int half = 0; half < kCoding.scales; ++half) {
    out.scales[half] = codes.scales[half];
    if constexpr (kCoding.offsets) out.offsets[half] = codes.offsets[half];
  }
}

template <class Layout>
constexpr Unpacker kUnpacker = {common_coding(Layout::kCoding), Layout::kGroups,
                                Layout::kBlockBytes, unpack_into<Layout>};

}  // namespace outsize::OUTSIZE_ISA
