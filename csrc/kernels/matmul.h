// The order in which matmul visits its tiles: what keeps caches and the memory bus busy.
#pragma once

#include "kernels/loops.h"
#include "kernels/matmul_tiles.h"
#include "kernels/panels.h"

namespace outsize::OUTSIZE_ISA {

// Panels that a thread reads side by side. One sequential stream cannot fill the bus.
constexpr int kStreams = 4;
// The weights that all of a block's tokens pass over while they stay in the L1 cache.
constexpr int64_t kChunkBytes = 18 << 10;
constexpr int64_t kBlockTokens = 256;
constexpr int64_t kItemsPerThread = 8;

// Up to kStreams panels, `spacing` panels apart, and the tokens to multiply by them.
struct Block {
  const char* slab;
  int64_t first_panel;  // Within the slab.
  int64_t first_row, panel_count, spacing;
  int64_t first_token, tokens;
};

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
  tile.sums_stride = kStreams;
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

template <class Layout>
void multiply_many(const MatmulArgs& args, const Block& block, F32* sums) {
  constexpr int kTilePanels = kTileSums<Layout> / kTileTokens<Layout>;
  constexpr int64_t kChunkGroups = kChunkBytes / kStreams / Layout::kGroupBytes;
  // The token tiles share the work of fetching the next chunk, so that it is spread evenly.
  const int64_t token_tiles = ceil_div(block.tokens, kTileTokens<Layout>);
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
      for (int64_t token = 0; token < block.tokens; token += kTileTokens<Layout>) {
        tile.activations = activations + token * kRecordBytes<Layout>;
        tile.sums = sums + token * kStreams + panel;
        tile.ahead_lines = tile.ahead < ahead_end ? lines_per_group : 0;
        with_constant<kTileTokens<Layout>>(block.tokens - token, [&]<int kTokens>() {
          whole ? multiply_tile<Layout, kTilePanels, kTokens, Turn::kShared>(tile)
                : multiply_tile<Layout, 1, kTokens, Turn::kShared>(tile);
        });
        tile.ahead += tile.ahead_lines * chunk_groups * 64;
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
}

template <Coded Layout>
void multiply_block(const MatmulArgs& args, const Block& block, F32* sums) {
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
}

inline void write_block(const MatmulArgs& args, const Block& block, const F32* sums) {
  for (int64_t token = 0; token < block.tokens; ++token) {
    float* out = args.out + (block.first_token + token) * args.out_stride;
    for (int64_t panel = 0; panel < block.panel_count; ++panel) {
      const int64_t row = block.first_row + panel * block.spacing * kPanelRows;
      F32 sum = sums[token * kStreams + panel];
      if (args.bias) sum = sum + load_first(args.bias + row, args.rows - row);
      store_first(out + row, args.rows - row, sum);
    }
  }
}

// An item is a span of one slab's panels for one block of tokens. Each stream takes consecutive
// panels of the span, so fetching past the end of a panel fetches the one that it needs next.
template <class Layout>
void matmul_as(Team& team, const MatmulArgs& args) {
  const int64_t panels = ceil_div(args.rows, kPanelRows);
  const int64_t slab_panels = lesser(panels, args.slab_rows / kPanelRows);
  const int64_t token_blocks = ceil_div(args.tokens, kBlockTokens);
  const int64_t wanted_spans = args.tokens > 32 ? panels : kItemsPerThread * team.size();
  const int64_t span_panels =
      kStreams * greater(1, lesser(panels / wanted_spans, slab_panels) / kStreams);
  const int64_t slab_spans = ceil_div(slab_panels, span_panels);
  const int64_t spans = ceil_div(panels, slab_panels) * slab_spans;

  parallel_for(team, token_blocks * spans, [&](int64_t item) {
    const int64_t slab = item % spans / slab_spans;
    const int64_t begin = item % slab_spans * span_panels;
    const int64_t count =
        lesser(span_panels, lesser(slab_panels, panels - slab * slab_panels) - begin);
    Block block;
    block.slab = reinterpret_cast<const char*>(args.slabs[slab]);
    block.spacing = ceil_div(count, kStreams);
    block.first_token = item / spans * kBlockTokens;
    block.tokens = lesser(kBlockTokens, args.tokens - block.first_token);
    for (int64_t step = 0; step < block.spacing; ++step) {
      block.first_panel = begin + step;
      block.first_row = (slab * slab_panels + begin + step) * kPanelRows;
      block.panel_count = ceil_div(count - step, block.spacing);
      F32 sums[kBlockTokens * kStreams];
      for (int64_t i = 0; i < block.tokens * kStreams; ++i) sums[i] = zero();
      multiply_block<Layout>(args, block, sums);
      write_block(args, block, sums);
    }
  });
}

inline void matmul(Team& team, const MatmulArgs& args) {
  if (args.tokens == 0) return;
  with_layout(args.format, [&]<class Layout>() { matmul_as<Layout>(team, args); });
}

}  // namespace outsize::OUTSIZE_ISA
