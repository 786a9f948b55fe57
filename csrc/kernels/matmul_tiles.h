// The arithmetic of matmul in fp32. Each output is one chain of fused multiply-adds in ascending
// column order. The tile's shape changes only how many chains advance together.
#pragma once

#include "kernels/layouts.h"
#include "kernels/matmul_blocks.h"

namespace outsize::OUTSIZE_ISA {

struct Tile {
  const char* panels;
  int64_t panel_stride;
  int64_t first_group, end_group;
  const FloatGroup* activations;  // The record of group 0 and the tile's first token.
  int64_t group_stride;           // In records.
  F32* sums;                      // [token][panel], carried from one range of groups to the next.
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

// A steady trickle, with a few dozen lines under way in all, fills the bus better than bursts do.
template <int kPanels, int kBytes>
OUTSIZE_INLINE void fetch_beyond(const char* weights) {
  constexpr int kBytesUnderWay = 2304;
  OUTSIZE_UNROLL for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(weights + kBytesUnderWay / kPanels + byte, 0, 2);
  }
}

template <class Layout, int kPanels, int kTokens, Turn kTurn>
void multiply_tile(const Tile& tile) {
  F32 sums[kTokens][kPanels];
  OUTSIZE_UNROLL for (int t = 0; t < kTokens; ++t) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = tile.sums[t * kStreams + p];
  }
  const char* ahead = tile.ahead;
  [[maybe_unused]] int64_t fetched = 0;
  for (int64_t group = tile.first_group; group < tile.end_group; ++group) {
    const auto* x = tile.activations + group * tile.group_stride;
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

}  // namespace outsize::OUTSIZE_ISA
