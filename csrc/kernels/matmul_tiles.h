// The arithmetic of matmul. Each output is one chain of fused multiply-adds in ascending column
// order (float weights), or over exact integer sums of ascending groups (quantised weights).
// The tile's shape changes only how many chains advance together.
#pragma once

#include "kernels/layouts.h"
#include "kernels/matmul_blocks.h"

namespace outsize::OUTSIZE_ISA {

// Where bytes multiply this fast, loads and stores are the limit. A smaller tile, whose fp32 sums
// stay in registers too, then does better.
#if defined(OUTSIZE_DOT_QUADS)
constexpr bool kCarriesInt8Sums = true;
#else
constexpr bool kCarriesInt8Sums = false;
#endif

struct Tile {
  const char* panels;
  int64_t panel_stride;
  int64_t first_group, end_group;
  const void* activations;  // The record of group 0 and the tile's first token.
  int64_t group_stride;     // In records.
  F32* sums;                // [token][panel], carried from one range of groups to the next.
  // With each group, a shared tile fetches this many cache lines of each panel, from `ahead` on.
  const char* ahead;
  int64_t ahead_lines;
  // An expanded tile fetches `coded_step` bytes for each pair of columns, from each panel's place.
  const char* const* coded;
  int64_t coded_step;
};

// A lone tile has all the tokens, and reads its weights once, straight from memory. Shared tiles
// take turns on weights that are in the cache, and fetch the next ones between them. An expanded
// one works on a copy, while the next part of the original is on its way.
enum class Turn { kLone, kShared, kExpanded };

// Or the compiler keeps an offset on the stack for every load from it.
OUTSIZE_INLINE const char* opaque(const char* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// And the next tile's activations, which follow `x`.
template <int kPanels, int kTokens>
OUTSIZE_INLINE void fetch_share(const Tile& tile, const char*& ahead, const Int8Group* x) {
  for (int64_t line = 0; line < tile.ahead_lines; ++line, ahead += 64) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
      __builtin_prefetch(ahead + p * tile.panel_stride, 0, 2);
    }
  }
  OUTSIZE_UNROLL for (unsigned byte = 0; byte < kTokens * sizeof *x; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(x + kTokens) + byte);
  }
}

// A steady trickle, with a few dozen lines under way in all, fills the bus better than bursts do.
template <int kPanels, int kBytes>
OUTSIZE_INLINE void fetch_beyond(const char* weights) {
  constexpr int kBytesUnderWay = 2304;
  OUTSIZE_UNROLL for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(weights + kBytesUnderWay / kPanels + byte, 0, 2);
  }
}

template <class Layout, int kPanels, int kTokens, Turn kTurn>
  requires(!Layout::kQuantised)
void multiply_tile(const Tile& tile) {
  F32 sums[kTokens][kPanels];
  OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = tile.sums[t * kStreams + p];
  }
  const char* ahead = tile.ahead;
  [[maybe_unused]] int64_t fetched = 0;
  for (int64_t group = tile.first_group; group < tile.end_group; ++group) {
    const auto* x = static_cast<const FloatGroup*>(tile.activations) + group * tile.group_stride;
    const char* weights = tile.panels + group * Layout::kGroupBytes;
    for (int pair = 0; pair < kGroupColumns; pair += 2, weights += Layout::kGroupBytes / 16) {
      if constexpr (kTurn == Turn::kLone) {
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
          fetch_beyond<kPanels, Layout::kGroupBytes / 16>(weights + p * tile.panel_stride);
        }
      } else if constexpr (kTurn == Turn::kExpanded) {
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p)
            __builtin_prefetch(tile.coded[p] + fetched, 0, 2);
        fetched += tile.coded_step;
      } else {
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p)
            __builtin_prefetch(ahead + p * tile.panel_stride, 0, 3);
        ahead += tile.ahead_lines * 64 / (kGroupColumns / 2);
        // The next tile's, a line at a time.
        if (pair < 4 * kTokens) __builtin_prefetch(x[kTokens].values + pair * 8);
      }
      OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
        F32 column[kPanels];
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
          // Or the compiler loads fp32 again for each token, and loads become the limit.
          column[p] = in_register(Layout::column(weights + p * tile.panel_stride, half));
        }
        OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
          const F32 input = splat(x[t].values[pair + half]);
          OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] =
              in_register(fma(column[p], input, sums[t][p]));
        }
        asm volatile("" ::: "memory");  // Loading bf16 pairs again is cheaper than spilling sums.
      }
    }
  }
  OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) tile.sums[t * kStreams + p] = sums[t][p];
  }
}

// Adds a group's integer sums for one panel to the chains.
template <class Layout>
struct Scaling {
  F32 scales, offsets;

  Scaling() = default;
  OUTSIZE_INLINE Scaling(const char* panel, int64_t group)
      : scales(load_f16(panel + Layout::scales_at(group))) {
    if constexpr (Layout::kHasOffsets) offsets = Layout::offsets(panel, group, scales);
  }

  OUTSIZE_INLINE F32 fold(I32 dots, const Int8Group& x, F32 sum) const {
    sum = fma(to_float(dots), scales * splat(x.scale), sum);
    if constexpr (Layout::kHasOffsets) sum = fma(offsets, splat(x.total), sum);
    return sum;
  }
};

template <class Layout, int kPanels, int kTokens, Turn kTurn>
  requires(Layout::kQuantised && !(kCarriesInt8Sums && kTurn == Turn::kShared))
void multiply_tile(const Tile& given) {
  const Tile tile = given;  // Stores to the sums could otherwise alias it.
  const char* ahead = tile.ahead;
  for (int64_t group = tile.first_group; group < tile.end_group; ++group) {
    const auto* x = static_cast<const Int8Group*>(tile.activations) + group * tile.group_stride;
    if constexpr (kTurn == Turn::kShared) fetch_share<kPanels, kTokens>(tile, ahead, x);
    I32 dots[kTokens][kPanels];
    OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
      const I32 start = Layout::kHasOffsets ? splat_int(0) : start_bytes(x[t].q8_bias);
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] = start;
    }
    const char* codes[kPanels];
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = opaque(tile.panels + Layout::codes_at(group) + p * tile.panel_stride);
    }
    OUTSIZE_UNROLL for (int index = 0; index < kGroupColumns / 4; index += 2) {
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
        if constexpr (kTurn == Turn::kLone) {
          constexpr int kStepBytes = Layout::kHasOffsets ? 64 : 128;
          fetch_beyond<kPanels, kStepBytes>(codes[p] + index / 2 * kStepBytes);
        }
        const I32 quad = Layout::quad(codes[p], index);
        const I32 next_quad = Layout::quad(codes[p], index + 1);
        OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
          const I32 input = splat_int(read<int32_t>(x[t].values + 4 * index));
          const I32 next_input = splat_int(read<int32_t>(x[t].values + 4 * index + 4));
          I32& dot = dots[t][p];
          dot = Layout::kHasOffsets ? dot_nibbles(dot, quad, input, next_quad, next_input)
                                    : dot_bytes(dot, quad, input, next_quad, next_input);
        }
      }
    }
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
      const char* panel = tile.panels + p * tile.panel_stride;
      if constexpr (kTurn == Turn::kLone)
        fetch_beyond<kPanels, 1>(panel + Layout::scales_at(group));
      const Scaling<Layout> scaling(panel, group);
      OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
        F32& sum = tile.sums[t * kStreams + p];
        sum =
            scaling.fold(Layout::kHasOffsets ? finish_nibbles(dots[t][p]) : dots[t][p], x[t], sum);
      }
    }
  }
}

#if defined(OUTSIZE_DOT_QUADS)
template <class Layout, int kPanels, int kTokens, Turn kTurn>
  requires(Layout::kQuantised && kTurn == Turn::kShared)
void multiply_tile(const Tile& given) {
  const Tile tile = given;
  const char* ahead = tile.ahead;
  F32 sums[kTokens][kPanels];
  OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = tile.sums[t * kStreams + p];
  }
  for (int64_t group = tile.first_group; group < tile.end_group; ++group) {
    const auto* x = static_cast<const Int8Group*>(tile.activations) + group * tile.group_stride;
    fetch_share<kPanels, kTokens>(tile, ahead, x);
    I32 dots[kTokens][kPanels], quads[kPanels];
    OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
      const I32 start = splat_int(Layout::kHasOffsets ? 0 : x[t].q8_bias);
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] = start;
    }
    const char* codes[kPanels];
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = opaque(tile.panels + Layout::codes_at(group) + p * tile.panel_stride);
    }
    OUTSIZE_UNROLL for (int index = 0; index < kGroupColumns / 4; ++index) {
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) quads[p] = Layout::quad(codes[p], index);
      OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
        const I32 input = splat_int(read<int32_t>(x[t].values + 4 * index));
        OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] =
            dot_quads(dots[t][p], quads[p], input);
      }
    }
    Scaling<Layout> scalings[kPanels];
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p)
        scalings[p] = {tile.panels + p * tile.panel_stride, group};
    OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] =
          scalings[p].fold(dots[t][p], x[t], sums[t][p]);
    }
  }
  OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) tile.sums[t * kStreams + p] = sums[t][p];
  }
}
#endif

}  // namespace outsize::OUTSIZE_ISA
