// The order in which matmul visits its tiles: what keeps caches and the memory bus busy.
#pragma once

#include "kernels/loops.h"
#include "kernels/matmul_blocks.h"
#include "kernels/matmul_tiles.h"
#include "kernels/panels.h"

namespace outsize::OUTSIZE_ISA {

// The weights that all of a block's tokens pass over while they stay in the L1 cache.
constexpr int64_t kChunkBytes = 18 << 10;

template <class Layout>
constexpr int kTileSums = Layout::kQuantised ? kInt8Accumulators : kAccumulators;
template <class Layout>
constexpr int kTileTokens = lesser(kTileSums<Layout>, Layout::kQuantised ? 4 : 6);

template <class Layout>
constexpr int64_t kRecordBytes = Layout::kQuantised ? sizeof(Int8Group) : sizeof(FloatGroup);

// For all of the block's columns, from its first token.
template <class Layout>
Tile whole_tile(const MatmulArgs& args, const Block& block) {
  Tile tile{};
  tile.end_group = ceil_div(args.columns, kGroupColumns);
  tile.panels = block.slab + block.first_panel * Layout::panel_bytes(tile.end_group);
  tile.panel_stride = block.spacing * Layout::panel_bytes(tile.end_group);
  tile.activations = static_cast<const char*>(args.x) + block.first_token * kRecordBytes<Layout>;
  tile.group_stride = args.tokens;
  return tile;
}

// The fewer tokens a tile has, the more panels it reads side by side.
template <class Layout, Turn kTurn>
void multiply_few(Tile tile, int64_t panels, int64_t tokens) {
  with_constant<kTileTokens<Layout>>(tokens, [&]<int kTokens>() {
    constexpr int kRoom = kTileSums<Layout> / kTokens;
    constexpr int kPanels = kRoom >= kStreams ? kStreams : lesser(kRoom, 2);
    while (panels > 0) {
      const int64_t taken = panels >= kPanels ? kPanels : 1;
      panels >= kPanels ? multiply_tile<Layout, kPanels, kTokens, kTurn>(tile)
                        : multiply_tile<Layout, 1, kTokens, kTurn>(tile);
      tile.panels += taken * tile.panel_stride;
      tile.sums += taken;
      if constexpr (kTurn == Turn::kExpanded) tile.coded += taken;
      panels -= taken;
    }
  });
}

// Each tile's results are written as soon as they are whole, behind the next one's arithmetic.
template <class Layout>
void multiply_many(const MatmulArgs& args, const Block& block, F32* sums) {
  constexpr bool kCarried = Layout::kQuantised && kCarriesInt8Sums;
  constexpr int kMostTokens = kCarried ? 6 : kTileTokens<Layout>;
  constexpr int kTilePanels = (kCarried ? kAccumulators / 2 : kTileSums<Layout>) / kMostTokens;
  constexpr int64_t kChunkGroups = kChunkBytes / kStreams / Layout::kGroupBytes;
  // The token tiles share the work of fetching the next chunk, so that it is spread evenly.
  const int64_t token_tiles = ceil_div(block.tokens, kMostTokens);
  const int64_t lines_per_group = ceil_div(Layout::kGroupBytes, 64 * token_tiles);

  Tile tile = whole_tile<Layout>(args, block);
  const int64_t groups = tile.end_group;
  const char* panels = tile.panels;
  const char* activations = static_cast<const char*>(tile.activations);
  for (; tile.first_group < groups; tile.first_group = tile.end_group) {
    tile.end_group = lesser(groups, tile.first_group + kChunkGroups);
    const int64_t chunk_groups = tile.end_group - tile.first_group;
    for (int64_t panel = 0; panel < block.panel_count;) {
      const bool whole = panel + kTilePanels <= block.panel_count;
      tile.panels = panels + panel * tile.panel_stride;
      tile.ahead = tile.panels + (tile.first_group + kChunkGroups) * Layout::kGroupBytes;
      const char* ahead_end = tile.ahead + chunk_groups * Layout::kGroupBytes;
      for (int64_t token = 0; token < block.tokens; token += kMostTokens) {
        tile.activations = activations + token * kRecordBytes<Layout>;
        tile.sums = sums + token * kStreams + panel;
        tile.ahead_lines = tile.ahead < ahead_end ? lines_per_group : 0;
        const Range own_tokens = {token, lesser(block.tokens, token + kMostTokens)};
        const Range own_panels = {panel, panel + (whole ? kTilePanels : 1)};
        if (tile.end_group == groups) {
          each_result(block, own_tokens, own_panels,
                      [&](int64_t t, int64_t row, int64_t) { fetch_results(args, t, row); });
        }
        with_constant<kMostTokens>(block.tokens - token, [&]<int kTokens>() {
          whole ? multiply_tile<Layout, kTilePanels, kTokens, Turn::kShared>(tile)
                : multiply_tile<Layout, 1, kTokens, Turn::kShared>(tile);
        });
        tile.ahead += tile.ahead_lines * chunk_groups * 64;
        if (tile.end_group == groups) write_sums(args, block, sums, own_tokens, own_panels);
      }
      panel += whole ? kTilePanels : 1;
    }
  }
}

template <class Layout>
void multiply_block(const MatmulArgs& args, const Block& block, F32* sums) {
  if (block.tokens > kTileTokens<Layout>) return multiply_many<Layout>(args, block, sums);
  Tile tile = whole_tile<Layout>(args, block);
  tile.sums = sums;
  multiply_few<Layout, Turn::kLone>(tile, block.panel_count, block.tokens);
  write_block(args, block, sums);
}

// With one token, weights go from their codes to the arithmetic without a copy.
template <class Layout>
void multiply_codes(const MatmulArgs& args, const Block& block, F32* sums) {
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  const char* panels[kStreams];
  for (int64_t p = 0; p < block.panel_count; ++p) {
    panels[p] = Layout::panel(block.slab, block.first_panel + p * block.spacing, groups);
  }
  const auto group = [&]<int kHalf>(int64_t pair) __attribute__((always_inline)) {
    const int64_t own = 2 * pair + kHalf;
    const auto* x = static_cast<const FloatGroup*>(args.x) + own * args.tokens + block.first_token;
    for (int64_t p = 0; p < block.panel_count; ++p) {
      fetch_beyond<1, Layout::kCodedGroupBytes>(panels[p] + own * Layout::kCodedGroupBytes);
      F32 sum = sums[p];
      Layout::template visit<kHalf>(Layout::block(panels[p], pair), pair % 4,
                                    [&](int i, F32 values) __attribute__((always_inline)) {
                                      sum = fma(values, splat(x->values[i]), sum);
                                    });
      sums[p] = sum;
    }
  };
  for (int64_t pair = 0; 2 * pair < groups; ++pair) {
    group.template operator()<0>(pair);
    if (2 * pair + 1 < groups) group.template operator()<1>(pair);
  }
  write_block(args, block, sums);
}

template <Coded Layout>
void multiply_block(const MatmulArgs& args, const Block& block, F32* sums) {
  if constexpr (requires { Layout::kVisits; }) {
    if (block.tokens == 1) return multiply_codes<Layout>(args, block, sums);
  }
  using Plain = typename Layout::Plain;
  constexpr int64_t kChunkGroups = kChunkBytes / kStreams / Plain::kGroupBytes;
  static_assert(kChunkGroups % 2 == 0);
  alignas(64) char chunk[kStreams][kChunkGroups * Plain::kGroupBytes];
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  Tile tile = whole_tile<Plain>(args, block);
  const auto* activations = static_cast<const FloatGroup*>(tile.activations);
  tile.panels = chunk[0];
  tile.panel_stride = sizeof chunk[0];
  const char* next[kStreams];
  tile.coded = next;
  // The token tiles share the work of fetching the next chunk.
  tile.coded_step =
      ceil_div(Layout::kCodedGroupBytes, 16 * ceil_div(block.tokens, kTileTokens<Plain>));
  for (int64_t first = 0; first < groups; first += kChunkGroups) {
    tile.end_group = lesser(kChunkGroups, groups - first);
    for (int64_t p = 0; p < block.panel_count; ++p) {
      const char* panel = Layout::panel(block.slab, block.first_panel + p * block.spacing, groups);
      for (int64_t group = 0; group < tile.end_group; group += 2) {
        Layout::expand(panel, groups, (first + group) / 2, chunk[p] + group * Plain::kGroupBytes);
      }
      next[p] = panel + (first + kChunkGroups) * Layout::kCodedGroupBytes + 128;
    }
    for (int64_t token = 0; token < block.tokens; token += kTileTokens<Plain>) {
      tile.activations = activations + first * args.tokens + token;
      tile.sums = sums + token * kStreams;
      multiply_few<Plain, Turn::kExpanded>(tile, block.panel_count, block.tokens - token);
      for (int64_t p = 0; p < block.panel_count; ++p)
        next[p] += 16 * kChunkGroups * tile.coded_step;
    }
  }
  write_block(args, block, sums);
}

}  // namespace outsize::OUTSIZE_ISA
