// A linear layer's three products, for many tokens. No transposed copy of a weight is stored.
#pragma once

#include "kernels/pack.h"
#include "kernels/product.h"

namespace outsize::OUTSIZE_ISA {

inline void linear(Team& team, const MatmulArgs& args) {
  const Product product = {
      {static_cast<const float*>(args.x), args.x_stride, args.tokens, false},
      {args.out, args.out_stride, kLanes},
      args.tokens,
      args.rows,
      args.columns,
      true,
      args.bias || args.epilogue.residual || args.epilogue.gate ? &args : nullptr};
  const int64_t slab_panels = args.slab_rows / kPanelRows;
  with_layout(args.format, [&]<class Layout>(Layout layout) {
    const auto fill = [&](int64_t first_panel, int64_t panels, int64_t first, int64_t depth,
                          Panels<float> block) {
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t index = first_panel + p;
        const auto* slab = reinterpret_cast<const void*>(args.slabs[index / slab_panels]);
        Panel<Layout> panel(layout, slab, index % slab_panels, args.columns);
        for (int64_t k = 0; k < depth; k += kGroupColumns) {
          const auto group = panel.group((first + k) / kGroupColumns);
          OUTSIZE_UNROLL for (int i = 0; i < kGroupColumns; ++i) {
            store(block.from(k + i, p).at, group.column(i));
          }
        }
      }
    };
    multiply_blocked(team, product, fill);
  });
}

inline void linear_input_gradient(Team& team, const SlabArgs& args) {
  const Product product = {{args.gradient, args.gradient_stride, args.tokens, false},
                           {args.inputs, args.inputs_stride, kLanes},
                           args.tokens,
                           args.columns,
                           args.rows,
                           args.fresh};
  with_layout(args.format, [&]<class Layout>(Layout layout) {
    multiply_blocked(team, product,
                     [&](int64_t first_panel, int64_t panels, int64_t first, int64_t depth,
                         Panels<float> block) {
                       for (int64_t k = 0; k < depth; k += kPanelRows) {
                         Panel<Layout> panel(layout, args.slab, (first + k) / kPanelRows,
                                             args.columns);
                         for (int64_t p = 0; p < panels; p += 2) {
                           unpack_group(args.format, panel.group((first_panel + p) / 2),
                                        block.from(k, p).at, kLanes, block.panel_stride);
                         }
                       }
                     });
  });
}

// The result is a slab in the f32 layout, whose padding is zero.
inline void linear_weight_gradient(Team& team, const SlabArgs& args) {
  const int64_t columns = ceil_div(args.columns, kGroupColumns) * kGroupColumns;
  const Product product = {{args.inputs, args.inputs_stride, args.columns, true},
                           {static_cast<float*>(args.slab), kLanes, columns * kLanes},
                           columns,
                           ceil_div(args.rows, kLanes) * kLanes,
                           args.tokens,
                           args.fresh};
  multiply_blocked(
      team, product,
      [&](int64_t first_panel, int64_t panels, int64_t first, int64_t depth, Panels<float> block) {
        for (int64_t k = 0; k < depth; ++k) {
          const float* gradient = args.gradient + (first + k) * args.gradient_stride;
          for (int64_t p = 0, row = first_panel * kLanes; p < panels; ++p, row += kLanes) {
            __builtin_prefetch(gradient + 4 * args.gradient_stride + row, 0, 2);
            store(block.from(k, p).at, load_first(gradient + row, args.rows - row));
          }
        }
      });
}

}  // namespace outsize::OUTSIZE_ISA
