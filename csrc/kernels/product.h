// The fp32 product of two large matrices, blocked for the caches as in Goto and van de Geijn
// (2008).
//
// Each result is one chain of fused multiply-adds in ascending depth, which may carry on from what
// the result held. So the bits are those of matmul_tiles.h, however the depth is cut into calls.
#pragma once

#include "kernels/epilogue.h"
#include "simd/transpose.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kProductRows = lesser(6, kAccumulators);
constexpr int kProductPanels = lesser(4, kAccumulators / kProductRows);
// A block of the right matrix stays in the L2 cache while bands of the left pass over it.
constexpr int64_t kBlockDepth = 288, kBlockPanels = 16, kBandRows = 48;
constexpr int64_t kBandStride = kBlockDepth + kLanes;

// Values are broadcast from it, one at a time.
struct Scalars {
  const float* at;
  int64_t row_stride, depth_stride;
};

// Each panel is 16 adjacent columns.
template <class Float>
struct Panels {
  Float* at;
  int64_t row_stride, panel_stride;

  Panels from(int64_t row, int64_t panel) const {
    return {at + row * row_stride + panel * panel_stride, row_stride, panel_stride};
  }
};

template <int kRows, int kPanels>
OUTSIZE_INLINE void product_tile(Scalars left, Panels<const float> right, int64_t depth,
                                 Panels<float> result, bool fresh) {
  F32 sums[kRows][kPanels];
  OUTSIZE_UNROLL for (int r = 0; r < kRows; ++r) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
      sums[r][p] = fresh ? zero() : load(result.from(r, p).at);
    }
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    F32 columns[kPanels];
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) columns[p] = load(right.from(k, p).at);
    OUTSIZE_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 value = splat(left.at[r * left.row_stride + k * left.depth_stride]);
      OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) {
        sums[r][p] = fma(columns[p], value, sums[r][p]);
      }
    }
  }
  OUTSIZE_UNROLL for (int r = 0; r < kRows; ++r) {
    OUTSIZE_UNROLL for (int p = 0; p < kPanels; ++p) store(result.from(r, p).at, sums[r][p]);
  }
}

// For operands that are in the cache already. `before_tile(row, panel)` may fetch ahead.
template <class BeforeTile>
OUTSIZE_INLINE void product_tiles(Scalars left, Panels<const float> right, int64_t rows,
                                  int64_t panels, int64_t depth, Panels<float> result, bool fresh,
                                  const BeforeTile& before_tile) {
  for (int64_t row = 0; row < rows;
       row += kProductRows, left.at += kProductRows * left.row_stride) {
    for (int64_t panel = 0; panel < panels;) {
      const bool whole = panel + kProductPanels <= panels;
      before_tile(row, panel);
      with_constant<kProductRows>(rows - row, [&]<int kRows>() __attribute__((always_inline)) {
        const auto columns = right.from(0, panel);
        const auto sums = result.from(row, panel);
        if (kProductPanels == 1 || whole) {
          product_tile<kRows, kProductPanels>(left, columns, depth, sums, fresh);
        } else {
          product_tile<kRows, 1>(left, columns, depth, sums, fresh);
        }
      });
      panel += whole ? kProductPanels : 1;
    }
  }
}

// A row-major matrix, or with `transposed`, one whose stored rows run along the depth.
struct Left {
  const float* at;
  int64_t stride, rows;  // Any further rows count as zeros.
  bool transposed;
};

struct Product {
  Left left;
  Panels<float> result;
  int64_t rows, columns, depth;
  bool fresh;                         // Whether the chains start from zero.
  const MatmulArgs* layer = nullptr;  // For its bias and epilogue.
};

// One thread's share of a product: some rows and panels, through all of the depth.
class ProductPart {
 public:
  ProductPart(const Product& product, int64_t first_row, int64_t end_row, int64_t first_panel,
              int64_t panels)
      : product_(product),
        first_row_(first_row),
        end_row_(end_row),
        first_panel_(first_panel),
        panels_(panels),
        columns_(lesser(panels * kLanes, product.columns - first_panel * kLanes)) {}

  // fill(first_panel, panels, first_depth, depth, block) writes part of the right matrix. Starts
  // are whole groups, and it may write on to the end of one.
  template <class Fill>
  void run(const Fill& fill) {
    const int64_t groups = ceil_div(product_.depth, kGroupColumns);
    const int64_t step =
        ceil_div(groups, ceil_div(groups, kBlockDepth / kGroupColumns)) * kGroupColumns;
    for (first_ = 0; first_ < product_.depth; first_ += step) {
      depth_ = lesser(step, product_.depth - first_);
      block_stride_ = step * kLanes;
      fill(first_panel_, panels_, first_, depth_, Panels<float>{block_, kLanes, block_stride_});
      for (int64_t row = first_row_; row < end_row_; row += kBandRows) {
        const int64_t rows = lesser(kBandRows, end_row_ - row);
        product_.left.transposed ? transpose_band(row, rows) : copy_band(row, rows);
        multiply_band(row, rows);
        if (columns_ % kLanes) multiply_edge(row, rows);
        if (product_.layer && first_ + depth_ == product_.depth) finish(row, rows);
      }
    }
  }

 private:
  bool fresh() const { return product_.fresh && first_ == 0; }

  void copy_band(int64_t first_row, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* values = product_.left.at + (first_row + row) * product_.left.stride + first_;
      for (int64_t k = 0; k < depth_; k += kLanes) {
        store(band_ + row * kBandStride + k, load_first(values + k, depth_ - k));
      }
    }
  }

  void transpose_band(int64_t first_row, int64_t rows) {
    const Left& left = product_.left;
    for (int64_t k = 0; k < depth_; k += kLanes) {
      for (int64_t row = 0; row < rows; row += kLanes) {
        const float* values = left.at + (first_ + k) * left.stride + first_row + row;
        const int64_t width = left.rows - first_row - row;
        float* out = band_ + row * kBandStride + k;
        if (width >= kLanes && k + kLanes <= depth_) {
          transpose(values, left.stride, out, kBandStride);
          continue;
        }
        float padded[kLanes * kLanes];
        for (int64_t i = 0; i < kLanes; ++i) {
          store(padded + i * kLanes,
                load_first(values + i * left.stride, k + i < depth_ ? width : 0));
        }
        transpose(padded, kLanes, out, kBandStride);
      }
    }
  }

  // Between tiles, it fetches the next tile's sums and a share of the next band.
  __attribute__((noinline)) void multiply_band(int64_t first_row, int64_t rows) {
    const Left& left = product_.left;
    const int64_t panels = columns_ / kLanes, next_row = first_row + kBandRows;
    if (panels == 0) return;
    const int64_t runs = next_row >= end_row_ ? 0 : left.transposed ? depth_ : kBandRows;
    const int64_t run_floats = left.transposed ? kBandRows : depth_;
    const float* next = left.at + (left.transposed ? first_ * left.stride + next_row
                                                   : next_row * left.stride + first_);
    const int64_t share = ceil_div(runs * ceil_div(run_floats, kLanes),
                                   ceil_div(rows, kProductRows) * ceil_div(panels, kProductPanels));
    int64_t run = 0, offset = 0;
    const Panels<float> result = product_.result.from(first_row, first_panel_);
    product_tiles({band_, kBandStride, 1}, {block_, kLanes, block_stride_}, rows, panels, depth_,
                  result, fresh(), [&](int64_t row, int64_t panel) {
                    const auto sums = panel + kProductPanels < panels
                                          ? result.from(row, panel + kProductPanels)
                                          : result.from(row + kProductRows, 0);
                    OUTSIZE_UNROLL for (int r = 0; r < kProductRows; ++r) {
                      OUTSIZE_UNROLL for (int p = 0; p < kProductPanels; ++p) {
                        __builtin_prefetch(sums.from(r, p).at, 1);
                      }
                    }
                    for (int64_t line = 0; line < share && run < runs; ++line) {
                      __builtin_prefetch(next + run * left.stride + offset, 0, 2);
                      if ((offset += kLanes) >= run_floats) offset = 0, ++run;
                    }
                  });
  }

  // The last panel, where the result is too narrow to hold it.
  void multiply_edge(int64_t first_row, int64_t rows) {
    const int64_t panel = columns_ / kLanes, width = columns_ % kLanes;
    const Panels<float> result = product_.result.from(first_row, first_panel_ + panel);
    float sums[kBandRows * kLanes];
    for (int64_t row = 0; row < rows; ++row) {
      store(sums + row * kLanes, load_first(result.from(row, 0).at, fresh() ? 0 : width));
    }
    product_tiles({band_, kBandStride, 1}, {block_ + panel * block_stride_, kLanes, 0}, rows, 1,
                  depth_, {sums, kLanes, 0}, false, [](int64_t, int64_t) {});
    for (int64_t row = 0; row < rows; ++row) {
      store_first(result.from(row, 0).at, width, load(sums + row * kLanes));
    }
  }

  void finish(int64_t first_row, int64_t rows) {
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const float* sums = product_.result.from(row, first_panel_ + panel).at;
        finish_sums(*product_.layer, row, (first_panel_ + panel) * kLanes,
                    load_first(sums, columns_ - panel * kLanes));
      }
    }
  }

  const Product product_;
  const int64_t first_row_, end_row_, first_panel_, panels_, columns_;
  int64_t first_, depth_, block_stride_;  // The part of the depth that the block holds.
  alignas(64) float block_[kBlockPanels * kBlockDepth * kLanes];
  alignas(64) float band_[kBandRows * kBandStride];
};

template <class Fill>
void multiply_blocked(Team& team, const Product& product, const Fill& fill) {
  constexpr int64_t kPair = kGroupColumns / kLanes;
  // Every part fills its own blocks, so rows are cut only as far as keeps the threads level.
  constexpr int64_t kPartBands = 16;
  if (product.rows == 0 || product.depth == 0) return;
  const int64_t panels = ceil_div(product.columns, kLanes), pairs = ceil_div(panels, kPair);
  const int64_t bands = ceil_div(product.rows, kBandRows),
                tiles = ceil_div(product.rows, kProductRows);
  const int64_t across = ceil_div(panels, kBlockPanels);
  int64_t down = across >= 8 * team.size() ? 1 : ceil_div(bands, kPartBands);
  while (down < bands && across * down < 8 * team.size() && across * down % team.size()) ++down;
  parallel_for(team, across * down, [&](int64_t item) {
    const auto panel = [&](int64_t part) { return lesser(panels, pairs * part / across * kPair); };
    const auto row = [&](int64_t part) {
      const int64_t at = product.left.transposed ? bands * part / down * kBandRows
                                                 : tiles * part / down * kProductRows;
      return lesser(product.rows, at);
    };
    const int64_t x = item / down, y = item % down;
    ProductPart(product, row(y), row(y + 1), panel(x), panel(x + 1) - panel(x)).run(fill);
  });
}

}  // namespace outsize::OUTSIZE_ISA
