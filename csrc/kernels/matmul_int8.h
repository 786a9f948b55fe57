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
constexpr int kBytesAhead = 1024;

template <bool kRotated>
using Record = std::conditional_t<kRotated, Int8Group, HalvedInt8Group>;

// The integer sums of one token and one panel, over the columns that share a scale.
template <Coding kCoding>
class Dots {
  // Without an instruction for it, x86 sums in 16 bits. Those hold eight quads of four-bit codes,
  // and half as many for each further bit, or four of six bits if the zero is taken off first.
  // Bytes fit two if the activations leave room, and are otherwise split into nibbles.
  static constexpr bool kSplit = !kDotsBytes && kCoding.bits == 8 && !kCoding.rotated;
  static constexpr bool kCentred = !kDotsBytes && kCoding.zero == 32 && kCoding.scales == 2;
  static constexpr bool kNarrow = kSplit || kCentred || (!kDotsBytes && kCoding.bits <= 5);
  static constexpr int kZero = kCoding.zero - (kNarrow ? 0 : kDotZero);

 public:
  Dots() = default;
  OUTSIZE_INLINE Dots(const Record<kCoding.rotated>& x, int half) {
    int32_t bias = x.bias;
    if constexpr (kCoding.scales == 2) bias = x.half_biases[half];
    start_ = splat_int(kZero == 128 ? bias : (bias >> 7) * kZero);
    low_ = kNarrow ? splat_int(0) : start_;
    high_ = splat_int(0);
    if constexpr (kCentred) {
      start_ = splat_int(0);
      low_ = splat_int(read<int32_t>(x.short_biases[half]));
    }
  }

  // For the group's quads `i` and `i + 1`.
  OUTSIZE_INLINE void add(int i, I32 u, I32 s, I32 next_u, I32 next_s) {
    if constexpr (kSplit) {
      const I32 mask = in_every_byte(15);
      low_ = dot_nibbles(low_, u & mask, s, next_u & mask, next_s);
      high_ = dot_nibbles(high_, u >> 4 & mask, s, next_u >> 4 & mask, next_s);
    } else if constexpr (kNarrow) {
      if (kCoding.bits == 5 && kCoding.scales == 1 && i == kQuads / 2) {
        start_ = start_ + finish_nibbles(low_);
        low_ = splat_int(0);
      }
      low_ = dot_nibbles(low_, u, s, next_u, next_s);
    } else if constexpr (!kDotsBytes && kCoding.bits == 7) {
      low_ = dot_quad(dot_quad(low_, u, s), next_u, next_s);
    } else {
      low_ = dot_bytes(low_, u, s, next_u, next_s);
    }
  }

  OUTSIZE_INLINE F32 total() const {
    if constexpr (kSplit)
      return to_float(start_ + finish_nibbles(low_) + (finish_nibbles(high_) << 4));
    return to_float(kNarrow ? start_ + finish_nibbles(low_) : low_);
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
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] = Dots<kCoding>(x[t], half);
    }
    OUTSIZE_UNROLL for (int i = half * kRun; i < (half + 1) * kRun; i += 2) {
      OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
        const I32 input = splat_int(read<int32_t>(x[t].values + 4 * i));
        const I32 next_input = splat_int(read<int32_t>(x[t].values + 4 * i + 4));
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
          dots[t][p].add(i, codes[p].quads[i], input, codes[p].quads[i + 1], next_input);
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
// its bytes in order, so it runs more than a block ahead.
template <class Layout>
OUTSIZE_INLINE void fetch_after(const char* group) {
  OUTSIZE_UNROLL for (int byte = 0; byte < Layout::kBlockBytes / Layout::kGroups; byte += 64) {
    __builtin_prefetch(group + Layout::kBlockBytes + kBytesAhead + byte, 0, 2);
  }
}

// Calls body(group) for a block's groups, or for the first `most`.
template <class Layout, class Body>
OUTSIZE_INLINE void each_group(size_t most, const Body& body) {
  if constexpr (Layout::kUnrolls) {
    OUTSIZE_UNROLL for (size_t group = 0; group < Layout::kGroups; ++group) {
      if (group == most) return;
      body(group);
    }
  } else {
    const size_t count = lesser(most, Layout::kGroups);
    _Pragma("GCC unroll 1") for (size_t group = 0; group < count; ++group) body(group);
  }
}

// With one token, unpacking takes most of the time, and is shortest for a group that is a constant.
template <class Layout>
__attribute__((noinline)) void multiply_one(const MatmulArgs& args, const Block& block, Range,
                                            F32* sums) {
  const int64_t groups = ceil_div(args.columns, kGroupColumns), step = args.tokens;
  const int64_t stride = block.spacing * Layout::panel_bytes(groups);
  const char* blocks = block.slab + block.first_panel * Layout::panel_bytes(groups);
  const auto* x = static_cast<const Record<Layout::kCoding.rotated>*>(args.x) + block.first_token;
  for (int64_t left = groups; left > 0; left -= Layout::kGroups) {
    _Pragma("GCC unroll 1") for (int64_t p = 0; p < block.panel_count; ++p) {
      const char* own = blocks + p * stride;
      const auto* record = opaque(x);
      F32 sum = sums[p];
      each_group<Layout>(left, [&](size_t group) __attribute__((always_inline)) {
        fetch_after<Layout>(own + group * (Layout::kBlockBytes / Layout::kGroups));
        const Codes codes = Layout::unpack(own, group);
        multiply_group<Layout::kCoding, 1, 1>(&codes, record, &sum);
        record += step;
      });
      sums[p] = sum;
    }
    blocks += Layout::kBlockBytes;
    x += Layout::kGroups * step;
  }
}

// An odd panel out is multiplied twice, into sums that nobody reads.
template <class Layout>
__attribute__((noinline)) void multiply_several(const MatmulArgs& args, const Block& block,
                                                Range pass, F32* __restrict sums) {
  constexpr Coding kCoding = common_coding(Layout::kCoding);
  const int64_t groups = ceil_div(args.columns, kGroupColumns), step = args.tokens;
  const int64_t stride = block.spacing * Layout::panel_bytes(groups), count = block.panel_count;
  const int64_t tokens = pass.end - pass.first;
  const char* panels = block.slab + block.first_panel * Layout::panel_bytes(groups);
  const auto* records = static_cast<const Record<kCoding.rotated>*>(args.x);
  records += block.first_token + pass.first;
  for (int64_t group = 0; group < groups; ++group, records += step) {
    // Into the L2 cache, since rows of results often fall in one set of the L1.
    for (int64_t token = pass.first + group; token < pass.end; token += groups) {
      each_result(block, {token, token + 1}, {0, count},
                  [&](int64_t t, int64_t row, int64_t) { fetch_results<2>(args, t, row); });
    }
    _Pragma("GCC unroll 1") for (int64_t first = 0; first < count; first += kInt8Panels) {
      Codes codes[kInt8Panels];
      OUTSIZE_UNROLL for (int p = 0; p < kInt8Panels; ++p) {
        const char* panel = opaque(panels + lesser(first + p, count - 1) * stride);
        fetch_after<Layout>(panel + group * (Layout::kBlockBytes / Layout::kGroups));
        codes[p] = unpack_to_common<Layout>(panel, group);
      }
      const auto *x = opaque(records), *end = x + tokens;
      F32* own = sums + pass.first * kStreams + first;
      for (; x + kInt8Tokens <= end; x += kInt8Tokens, own += kInt8Tokens * kStreams) {
        OUTSIZE_UNROLL for (int t = 0; t < kInt8Tokens; ++t) __builtin_prefetch(x + step + t);
        multiply_group<kCoding, kInt8Panels, kInt8Tokens>(codes, x, own);
      }
      _Pragma("GCC unroll 1") for (; x < end; ++x, own += kStreams) {
        multiply_group<kCoding, kInt8Panels, 1>(codes, x, own);
      }
    }
  }
}

inline void multiply_int8_block(const MatmulArgs& args, const Block& block, F32* sums) {
  void (*multiply)(const MatmulArgs&, const Block&, Range, F32*) = nullptr;
  with_integer_layout(args.format, [&]<class Layout>() {
    multiply = block.tokens == 1 ? multiply_one<Layout> : multiply_several<Layout>;
  });
  const int64_t step = ceil_div(block.tokens, ceil_div(block.tokens, kPassTokens));
  for (int64_t first = 0; first < block.tokens; first += step) {
    const Range pass = {first, lesser(block.tokens, first + step)};
    multiply(args, block, pass, sums);
    write_sums(args, block, sums, pass, {0, block.panel_count});
  }
}

}  // namespace outsize::OUTSIZE_ISA
