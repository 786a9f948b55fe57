#include "heads.h"

#include <algorithm>
#include <vector>

#include "team.h"

namespace outsize {
namespace {

constexpr int kFewTokens = 16;

// `linear` copies blocks of the weights, which few tokens do not repay. This reads them just once.
void multiply_few(const Kernels& kernels, Team& team, MatmulArgs args) {
  thread_local std::vector<float> prepared;
  const int64_t groups = (args.columns + kGroupColumns - 1) / kGroupColumns;
  prepared.resize(std::max<size_t>(prepared.size(), args.tokens * groups * kGroupColumns));
  int32_t rows[kFewTokens];
  for (int token = 0; token < args.tokens; ++token)
    rows[token] = token * args.x_stride / args.columns;
  kernels.prepare(team, {Activations::kFloat, static_cast<const float*>(args.x), args.tokens,
                         args.columns, prepared.data(), rows});
  args.x = prepared.data();
  args.activations = Activations::kFloat;
  kernels.matmul(team, args);
}

}  // namespace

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
      MatmulArgs product = {args.format, wide,    args.tokens, args.columns,  &slab,      padded,
                            rows,        nullptr, narrow,      narrow_stride, wide_stride};
      return args.tokens > kFewTokens ? kernels.linear(own, product)
                                      : multiply_few(kernels, own, product);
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
