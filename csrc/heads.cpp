#include "heads.h"

#include <algorithm>

#include "team.h"

namespace outsize {

void multiply_heads(const Kernels& kernels, Team& team, const HeadArgs& args) {
  const int64_t first_head = args.first_row / args.head_rows, end = args.first_row + args.rows;
  const int64_t narrow_stride = args.heads * args.head_rows,
                wide_stride = args.heads * args.columns;
  const int64_t heads = (end - 1) / args.head_rows + 1 - first_head;
  const auto multiply = [&](Team& own, int64_t item) {
    const int64_t head = first_head + item, top = head * args.head_rows;
    const int64_t first = std::max(top, args.first_row);
    const int64_t rows = std::min(top + args.head_rows, end) - first;
    char* panels = args.slab + (first - args.first_row) / kPanelRows * args.panel_bytes;
    float *narrow = args.narrow + first, *wide = args.wide + head * args.columns;
    if (args.result == HeadResult::kNarrow) {
      const auto slab = reinterpret_cast<uintptr_t>(panels);
      const int64_t padded = (rows + kPanelRows - 1) / kPanelRows * kPanelRows;
      return kernels.linear(own, {args.format, wide, args.tokens, args.columns, &slab, padded, rows,
                                  nullptr, narrow, narrow_stride, wide_stride});
    }
    const bool to_wide = args.result == HeadResult::kWide;
    (to_wide ? kernels.linear_input_gradient : kernels.linear_weight_gradient)(
        own, {args.format, panels, rows, args.columns, args.tokens, narrow, narrow_stride, wide,
              to_wide ? first == top : args.fresh, wide_stride});
  };
  if (heads == 1) return multiply(team, 0);
  team.run(heads, [&](int64_t item) {
    thread_local Team alone(1);
    multiply(alone, item);
  });
}

}  // namespace outsize
