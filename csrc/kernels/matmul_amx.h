// Quantised matmul on AMX. One tile product gives a group's integer sums for 16 tokens and a panel,
// and those are folded exactly as in matmul_tiles.h.
#pragma once

#include "kernels/limits.h"
#include "kernels/matmul.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kTileRows = 16, kGroupLines = kGroupColumns / 4;

// Tiles 0 and 1 hold sums, 2 and 3 activations, and 4 and 5 weights. Groups use them in turn.
class Tiles {
 public:
  Tiles() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, kGroupColumns, kGroupColumns, 64, 64};
      uint8_t rows[16] = {kTileRows, kTileRows, kTileRows, kTileRows, kGroupLines, kGroupLines};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~Tiles() { _tile_release(); }
};

// The instructions take their tiles' numbers as literals, and do not tell GCC what they read.
#define OUTSIZE_TILE_PRODUCT(sums, inputs, weights, x, lines, dots) \
  do {                                                              \
    asm volatile("" : : "r"(lines) : "memory");                     \
    _tile_zero(sums);                                               \
    _tile_loadd(inputs, x, sizeof(Int8Group));                      \
    _tile_loadd(weights, lines, 64);                                \
    _tile_dpbsud(sums, inputs, weights);                            \
    _tile_stored(sums, dots, 64);                                   \
    asm volatile("" : : "r"(dots) : "memory");                      \
  } while (false)

// Some groups of one panel, a byte for each weight.
template <class Layout>
struct TileChunk {
  static constexpr int64_t kGroups = 32;

  TileChunk(const char* given_panel, int64_t first_group, int64_t end_group)
      : panel(given_panel), first(first_group), end(end_group) {
    for (int64_t group = first; group < end; ++group) {
      OUTSIZE_UNROLL for (int line = 0; line < kGroupLines; ++line) {
        lines[group - first][line] = Layout::quad(panel + Layout::codes_at(group), line);
      }
    }
  }

  // A group is folded while the next one is multiplied.
  void multiply(const Int8Group* x, int64_t group_stride, F32* carried) const {
    F32 sums[kTileRows];
    I32 dots[2][kTileRows];
    OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) sums[t] = carried[t * kStreams];
    for (int64_t next = first; next <= end; ++next) {
      if (next < end && next % 2) {
        OUTSIZE_TILE_PRODUCT(1, 3, 5, x + next * group_stride, lines[next - first], dots[1]);
      } else if (next < end) {
        OUTSIZE_TILE_PRODUCT(0, 2, 4, x + next * group_stride, lines[next - first], dots[0]);
      }
      if (next == first) continue;
      const Scaling<Layout> scaling(panel, next - 1);
      const Int8Group* inputs = x + (next - 1) * group_stride;
      OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) {
        const I32 dot = dots[(next - 1) % 2][t];
        sums[t] = scaling.fold(Layout::kHasOffsets ? dot : dot + splat_int(inputs[t].q8_bias),
                               inputs[t], sums[t]);
      }
    }
    OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) carried[t * kStreams] = sums[t];
  }

  const char* panel;
  int64_t first, end;
  I32 lines[kGroups][kGroupLines];
};

// Tokens that do not fill a tile are left to the vectors.
template <class Layout>
void multiply_on_tiles(const MatmulArgs& args, const Block& block, F32* sums) {
  const int64_t tiled = block.tokens / kTileRows * kTileRows;
  if (tiled) {
    const Tiles tiles;
    const Tile whole = whole_tile<Layout>(args, block);
    const auto* x = static_cast<const Int8Group*>(whole.activations);
    for (int64_t first = 0; first < whole.end_group; first += TileChunk<Layout>::kGroups) {
      const int64_t end = lesser(whole.end_group, first + TileChunk<Layout>::kGroups);
      for (int64_t panel = 0; panel < block.panel_count; ++panel) {
        const TileChunk<Layout> chunk(whole.panels + panel * whole.panel_stride, first, end);
        for (int64_t token = 0; token < tiled; token += kTileRows) {
          chunk.multiply(x + token, whole.group_stride, sums + token * kStreams + panel);
        }
      }
    }
    write_sums(args, block, sums, {0, tiled}, {0, block.panel_count});
  }
  Block rest = block;
  rest.first_token += tiled;
  rest.tokens -= tiled;
  if (rest.tokens) multiply_block<Layout>(args, rest, sums + tiled * kStreams);
}

inline double spin_on_tiles(Arithmetic arithmetic, int64_t rounds) {
  if (arithmetic == Arithmetic::kFloat) return spin(arithmetic, rounds);
  const Tiles tiles;
  for (int64_t round = 0; round < rounds; round += 8) {
    _tile_dpbsud(0, 2, 4);
    _tile_dpbsud(1, 3, 5);
  }
  return 2.0 * kTileRows * kPanelRows * kGroupColumns * 2 * ceil_div(rounds, 8);
}

#undef OUTSIZE_TILE_PRODUCT

}  // namespace outsize::OUTSIZE_ISA
