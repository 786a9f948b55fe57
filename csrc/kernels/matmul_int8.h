// Matmul with int8 activations, for every format with integer codes.
//
// A group's sum of products is an exact integer, however it is reached. Each output is one chain of
// fused multiply-adds over those, in ascending order of groups. A group's weights are unpacked
// once, and stay in registers while the tokens pass over them.
#pragma once

#include <type_traits>

#include "kernels/integer_layouts.h"
#include "kernels/matmul_blocks.h"

namespace outsize::OUTSIZE_ISA {

// The tokens whose sums stay in the cache while a block's groups pass over them.
constexpr int64_t kPassTokens = 128;

template <bool kRotated>
using Record = std::conditional_t<kRotated, Int8Group, HalvedInt8Group>;

// The integer sums of one token and one panel, over the columns that share a scale.
template <Coding kCoding>
class Dots {
  // Without an instruction for it, x86 sums in 16 bits. Nibbles never overflow those. Four products
  // fit if the codes have six bits or the activations leave room, and other codes are split in two.
  static constexpr bool kSplit = !kDotsBytes && kCoding.bits > 6 && !kCoding.rotated;
  static constexpr bool kNibbles = kSplit || (!kDotsBytes && kCoding.bits <= 4);

 public:
  Dots() = default;
  OUTSIZE_INLINE explicit Dots(const int32_t& bias) {
    constexpr int kZero = kCoding.zero - (kNibbles ? 0 : kDotZero);
    start_ = splat_int(kZero == 128 ? bias : (bias >> 7) * kZero);
    low_ = kNibbles ? splat_int(0) : start_;
    high_ = splat_int(0);
  }

  OUTSIZE_INLINE void add(I32 u, I32 s, I32 next_u, I32 next_s) {
    if constexpr (kSplit) {
      const I32 mask = in_every_byte(15);
      low_ = dot_nibbles(low_, u & mask, s, next_u & mask, next_s);
      high_ = dot_nibbles(high_, u >> 4 & mask, s, next_u >> 4 & mask, next_s);
    } else {
      low_ = kNibbles ? dot_nibbles(low_, u, s, next_u, next_s)
                      : dot_bytes(low_, u, s, next_u, next_s);
    }
  }

  OUTSIZE_INLINE F32 total() const {
    if constexpr (kSplit)
      return to_float(start_ + finish_nibbles(low_) + (finish_nibbles(high_) << 4));
    return to_float(kNibbles ? start_ + finish_nibbles(low_) : low_);
  }

 private:
  I32 start_, low_, high_;
};

// Carries a chain on by a group with one scale.
template <Coding kCoding>
OUTSIZE_INLINE F32 fold(F32 dots, const Codes& codes, const Int8Group& x, F32 sum) {
  sum = fma(dots, codes.scales[0] * splat(x.scale), sum);
  return kCoding.offsets ? fma(codes.offsets[0], splat(x.total), sum) : sum;
}

// One group of kPanels panels, times kTokens tokens.
template <Coding kCoding, int kPanels, int kTokens>
OUTSIZE_INLINE void multiply_group(const Codes* codes, const Record<kCoding.rotated>* x,
                                   F32* sums) {
  constexpr int kRun = kQuads / kCoding.scales;
  F32 totals[kTokens][kPanels];
  OUTSIZE_UNROLL for (int half = 0; half < kCoding.scales; ++half) {
    Dots<kCoding> dots[kTokens][kPanels];
    OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
      const int32_t* bias = &x[t].bias;
      if constexpr (kCoding.scales == 2) bias = x[t].half_biases + half;
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] = Dots<kCoding>(*bias);
    }
    OUTSIZE_UNROLL for (int i = half * kRun; i < (half + 1) * kRun; i += 2) {
      OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
        const I32 input = splat_int(read<int32_t>(x[t].values + 4 * i));
        const I32 next_input = splat_int(read<int32_t>(x[t].values + 4 * i + 4));
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
          dots[t][p].add(codes[p].quads[i], input, codes[p].quads[i + 1], next_input);
        }
      }
    }
    OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
        const F32 own = dots[t][p].total();
        F32 &total = totals[t][p], &sum = sums[t * kStreams + p];
        if constexpr (kCoding.scales == 1) {
          sum = fold<kCoding>(own, codes[p], x[t], sum);
        } else if (half == 0) {
          total = own * codes[p].scales[0];
        } else {
          F32 next = fma(fma(own, codes[p].scales[1], total), splat(x[t].scale), sum);
          OUTSIZE_UNROLL for (int h = 0; h < 2 * kCoding.offsets; ++h) {
            next = fma(codes[p].offsets[h], splat(x[t].half_totals[h]), next);
          }
          sum = next;
        }
      }
    }
  }
}

// A steady trickle of requests fills the bus better than bursts do. A block's groups do not read
// its bytes in order, so it runs at least a block ahead.
OUTSIZE_INLINE void fetch_group(const char* panel, int64_t group, int64_t block_groups,
                                int64_t block_bytes) {
  const int64_t bytes = block_bytes / block_groups;
  const char* ahead = panel + group * bytes + greater(block_bytes, 1024);
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
}

// With one token, weights go from their bytes to the arithmetic without a copy.
template <class Layout>
__attribute__((noinline)) void multiply_one(const MatmulArgs& args, const Block& block, F32* sums) {
  const int64_t groups = ceil_div(args.columns, kGroupColumns), count = block.panel_count;
  const int64_t stride = block.spacing * Layout::panel_bytes(groups), step = args.tokens;
  const char* panels = block.slab + block.first_panel * Layout::panel_bytes(groups);
  const auto* x = static_cast<const Record<Layout::kCoding.rotated>*>(args.x) + block.first_token;
  for (int64_t group = 0; group < groups; ++group, x += step) {
    _Pragma("GCC unroll 1") for (int64_t p = 0; p < count; ++p) {
      fetch_group(panels + p * stride, group, Layout::kGroups, Layout::kBlockBytes);
      const Codes codes = unpack_in_panel<Layout>(panels + p * stride, group);
      multiply_group<Layout::kCoding, 1, 1>(&codes, x, sums + p);
    }
  }
  write_block(args, block, sums);
}

// `next` has the records that will be wanted after these.
template <Coding kCoding, int kPanels>
__attribute__((noinline)) void multiply_tokens(const Codes* __restrict given,
                                               const Record<kCoding.rotated>* __restrict x,
                                               int64_t tokens, F32* __restrict sums,
                                               const Record<kCoding.rotated>* next) {
  Codes codes[kPanels];
  OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) codes[p].quads[i] = given[p].quads[i];
    OUTSIZE_UNROLL for (int half = 0; half < kCoding.scales; ++half) {
      codes[p].scales[half] = given[p].scales[half];
      if constexpr (kCoding.offsets) codes[p].offsets[half] = given[p].offsets[half];
    }
  }
  int64_t t = 0;
  for (; t + kInt8Tokens <= tokens; t += kInt8Tokens) {
    OUTSIZE_UNROLL for (int i = 0; i < kInt8Tokens; ++i) __builtin_prefetch(next + t + i);
    multiply_group<kCoding, kPanels, kInt8Tokens>(codes, x + t, sums + t * kStreams);
  }
  _Pragma("GCC unroll 1") for (; t < tokens; ++t) {
    multiply_group<kCoding, kPanels, 1>(codes, x + t, sums + t * kStreams);
  }
}

template <Coding kCoding>
__attribute__((noinline)) void multiply_several(const Unpacker& format, const MatmulArgs& args,
                                                const Block& block, F32* sums) {
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  const int64_t stride = block.spacing * format.panel_bytes(groups);
  const char* panels = block.slab + block.first_panel * format.panel_bytes(groups);
  const int64_t group_bytes = format.block_bytes / format.block_groups;
  const int64_t pass = ceil_div(block.tokens, ceil_div(block.tokens, kPassTokens));
  for (int64_t first = 0; first < block.tokens; first += pass) {
    const int64_t tokens = lesser(pass, block.tokens - first);
    const auto* x = static_cast<const Record<kCoding.rotated>*>(args.x) + block.first_token + first;
    for (int64_t group = 0; group < groups; ++group, x += args.tokens) {
      Codes codes[kStreams];
      for (int64_t p = 0; p < block.panel_count; ++p) {
        fetch_group(panels + p * stride + group * group_bytes, 0, 1, group_bytes);
        format.unpack(panels + p * stride, group, codes[p]);
      }
      for (int64_t p = 0; p < block.panel_count;) {
        const bool whole = p + kInt8Panels <= block.panel_count;
        (whole ? multiply_tokens<kCoding, kInt8Panels>
               : multiply_tokens<kCoding, 1>)(codes + p, x, tokens, sums + first * kStreams + p,
                                              x + args.tokens);
        p += whole ? kInt8Panels : 1;
      }
    }
    write_sums(args, block, sums, {first, first + tokens}, {0, block.panel_count});
  }
}

inline void multiply_int8_block(const MatmulArgs& args, const Block& block, F32* sums) {
  with_integer_layout(args.format, [&]<class Layout>() {
    if (block.tokens == 1) return multiply_one<Layout>(args, block, sums);
    multiply_several<kUnpacker<Layout>.coding>(kUnpacker<Layout>, args, block, sums);
  });
}

}  // namespace outsize::OUTSIZE_ISA
