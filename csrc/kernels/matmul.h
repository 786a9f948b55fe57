// The order in which an fp32 matmul visits its tiles: what keeps caches and the memory bus busy.
#pragma once

#include "kernels/loops.h"
#include "kernels/matmul_blocks.h"
#include "kernels/matmul_tiles.h"
#include "kernels/panels.h"

namespace outsize::OUTSIZE_ISA {

// The weights that all of a block's tokens pass over while they stay in the L1 cache.
constexpr int64_t kChunkBytes = 18 << 10;

constexpr int kTileTokens = lesser(kAccumulators, 6);

// For all of the block's columns, from its first token.
template <class Layout>
Tile whole_tile(const MatmulArgs& args, const Block& block) {
  Tile tile{};
  tile.end_group = ceil_div(args.columns, kGroupColumns);
  tile.panels = block.slab + block.first_panel * Layout::panel_bytes(tile.end_group);
  tile.panel_stride = block.spacing * Layout::panel_bytes(tile.end_group);
  tile.activations = static_cast<const FloatGroup*>(args.x) + block.first_token;
  tile.group_stride = args.tokens;
  return tile;
}

// The fewer tokens a tile has, the more panels it reads side by side.
template <class Layout, Turn kTurn>
void multiply_few(Tile tile, int64_t panels, int64_t tokens) {
  with_constant<kTileTokens>(tokens, [&]<int kTokens>() {
    constexpr int kRoom = kAccumulators / kTokens;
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
  constexpr int kTilePanels = kAccumulators / kTileTokens;
  constexpr int64_t kChunkGroups = kChunkBytes / kStreams / Layout::kGroupBytes;
  // The token tiles share the work of fetching the next chunk, so that it is spread evenly.
  const int64_t token_tiles = ceil_div(block.tokens, kTileTokens);
  const int64_t lines_per_group = ceil_div(Layout::kGroupBytes, 64 * token_tiles);

  Tile tile = whole_tile<Layout>(args, block);
  const int64_t groups = tile.end_group;
  const char* panels = tile.panels;
  const FloatGroup* activations = tile.activations;
  for (; tile.first_group < groups; tile.first_group = tile.end_group) {
    tile.end_group = lesser(groups, tile.first_group + kChunkGroups);
    const int64_t chunk_groups = tile.end_group - tile.first_group;
    for (int64_t panel = 0; panel < block.panel_count;) {
      const bool whole = panel + kTilePanels <= block.panel_count;
      tile.panels = panels + panel * tile.panel_stride;
      tile.ahead = tile.panels + (tile.first_group + kChunkGroups) * Layout::kGroupBytes;
      const char* ahead_end = tile.ahead + chunk_groups * Layout::kGroupBytes;
      for (int64_t token = 0; token < block.tokens; token += kTileTokens) {
        tile.activations = activations + token;
        tile.sums = sums + token * kStreams + panel;
        tile.ahead_lines = tile.ahead < ahead_end ? lines_per_group : 0;
        const Range own_tokens = {token, lesser(block.tokens, token + kTileTokens)};
        const Range own_panels = {panel, panel + (whole ? kTilePanels : 1)};
        if (tile.end_group == groups) {
          each_result(block, own_tokens, own_panels,
                      [&](int64_t t, int64_t row, int64_t) { fetch_results(args, t, row); });
        }
        with_constant<kTileTokens>(block.tokens - token, [&]<int kTokens>() {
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
void multiply_block(Layout, const MatmulArgs& args, const Block& block, F32* sums) {
  if (block.tokens > kTileTokens) return multiply_many<Layout>(args, block, sums);
  Tile tile = whole_tile<Layout>(args, block);
  tile.sums = sums;
  multiply_few<Layout, Turn::kLone>(tile, block.panel_count, block.tokens);
  write_block(args, block, sums);
}

template <Coded Layout>
void multiply_block(Layout layout, const MatmulArgs& args, const Block& block, F32* sums) {
  using Plain = typename Layout::Plain;
  constexpr int64_t kChunkGroups = kChunkBytes / kStreams / Plain::kGroupBytes;
  static_assert(kChunkGroups % 2 == 0);
  alignas(64) char chunk[kStreams][kChunkGroups * Plain::kGroupBytes];
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  Tile tile = whole_tile<Plain>(args, block);
  const FloatGroup* activations = tile.activations;
  tile.panels = chunk[0];
  tile.panel_stride = sizeof chunk[0];
  const char* next[kStreams];
  tile.coded = next;
  // The token tiles share the work of fetching the next chunk.
  tile.coded_step = ceil_div(layout.group_bytes(), 16 * ceil_div(block.tokens, kTileTokens));
  for (int64_t first = 0; first < groups; first += kChunkGroups) {
    tile.end_group = lesser(kChunkGroups, groups - first);
    for (int64_t p = 0; p < block.panel_count; ++p) {
      const char* panel = layout.panel(block.slab, block.first_panel + p * block.spacing, groups);
      for (int64_t group = 0; group < tile.end_group; group += 2) {
        layout.expand(panel, groups, (first + group) / 2, chunk[p] + group * Plain::kGroupBytes);
      }
      next[p] = panel + (first + kChunkGroups) * layout.group_bytes() + 128;
    }
    for (int64_t token = 0; token < block.tokens; token += kTileTokens) {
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
