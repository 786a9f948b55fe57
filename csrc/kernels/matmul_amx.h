// Quantised matmul on AMX. One tile product gives a group's integer sums for 16 tokens and a panel,
// and those are folded exactly as in matmul_int8.h.
#pragma once

#include "kernels/limits.h"
#include "kernels/matmul_int8.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kTileRows = 16;

// Tiles 0 and 1 hold sums, 2 and 3 activations, and 4 and 5 weights. Groups use them in turn.
class Tiles {
 public:
  Tiles() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, kGroupColumns, kGroupColumns, 64, 64};
      uint8_t rows[16] = {kTileRows, kTileRows, kTileRows, kTileRows, kQuads, kQuads};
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
    _tile_loadd(inputs, x, sizeof *(x));                            \
    _tile_loadd(weights, lines, 64);                                \
    _tile_dpbsud(sums, inputs, weights);                            \
    _tile_stored(sums, dots, 64);                                   \
    asm volatile("" : : "r"(dots) : "memory");                      \
  } while (false)

// Some groups of one panel, a byte for each weight.
template <Coding kCoding>
struct TileChunk {
  static constexpr int64_t kGroups = 24;

  TileChunk(const Unpacker& format, const char* panel, int64_t first_group, int64_t end_group)
      : first(first_group), end(end_group) {
    for (int64_t group = first; group < end; ++group)
      format.unpack(panel, group, codes[group - first]);
  }

  // A group is folded while the next one is multiplied.
  void multiply(const Record<kCoding.rotated>* x, int64_t group_stride, F32* carried) const {
    F32 sums[kTileRows];
    I32 dots[2][kTileRows];
    OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) sums[t] = carried[t * kStreams];
    for (int64_t next = first; next <= end; ++next) {
      if (next < end && next % 2) {
        OUTSIZE_TILE_PRODUCT(1, 3, 5, x + next * group_stride, codes[next - first].quads, dots[1]);
      } else if (next < end) {
        OUTSIZE_TILE_PRODUCT(0, 2, 4, x + next * group_stride, codes[next - first].quads, dots[0]);
      }
      if (next == first) continue;
      const auto* inputs = x + (next - 1) * group_stride;
      OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) {
        const I32 dot = dots[(next - 1) % 2][t] + splat_int(kCoding.zero ? inputs[t].bias : 0);
        sums[t] = fold<kCoding>(to_float(dot), codes[next - 1 - first], inputs[t], sums[t]);
      }
    }
    OUTSIZE_UNROLL for (int t = 0; t < kTileRows; ++t) carried[t * kStreams] = sums[t];
  }

  int64_t first, end;
  Codes codes[kGroups];
};

template <Coding kCoding>
__attribute__((noinline)) void multiply_whole_tiles(const Unpacker& format, const MatmulArgs& args,
                                                    const Block& block, int64_t tokens, F32* sums) {
  const Tiles tiles;
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  const auto* x = static_cast<const Record<kCoding.rotated>*>(args.x) + block.first_token;
  for (int64_t first = 0; first < groups; first += TileChunk<kCoding>::kGroups) {
    const int64_t end = lesser(groups, first + TileChunk<kCoding>::kGroups);
    for (int64_t p = 0; p < block.panel_count; ++p) {
      const int64_t offset = (block.first_panel + p * block.spacing) * format.panel_bytes(groups);
      const TileChunk<kCoding> chunk(format, block.slab + offset, first, end);
      for (int64_t token = 0; token < tokens; token += kTileRows) {
        chunk.multiply(x + token, args.tokens, sums + token * kStreams + p);
      }
    }
  }
  write_sums(args, block, sums, {0, tokens}, {0, block.panel_count});
}

// The vectors get the tokens that do not fill a tile, and the formats with a scale for each 16
// columns, whose time goes on folding.
inline void multiply_on_tiles(const MatmulArgs& args, const Block& block, F32* sums) {
  int64_t tiled = 0;
  with_integer_layout(args.format, [&]<class Layout>() {
    if constexpr (Layout::kCoding.scales == 1) {
      if (!(tiled = block.tokens / kTileRows * kTileRows)) return;
      multiply_whole_tiles<kUnpacker<Layout>.coding>(kUnpacker<Layout>, args, block, tiled, sums);
    }
  });
  Block rest = block;
  rest.first_token += tiled;
  rest.tokens -= tiled;
  if (rest.tokens) multiply_int8_block(args, rest, sums + tiled * kStreams);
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
