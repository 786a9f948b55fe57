// Arranges activations for matmul, once for all the weights that read them.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE void fill_group(F32 first, F32 second, FloatGroup& group) {
  store(group.values, first);
  store(group.values + kLanes, second);
}

// The scale also bounds the sum of each pair of neighbours, to 128 after rounding. Their dot
// product with two bytes then fits 16 bits, so processors without VNNI can use their saturating
// byte multiply on full 8-bit weights, and get the same integers.
OUTSIZE_INLINE void fill_group(F32 first, F32 second, Int8Group& group) {
  const auto extent = [](F32 x) { return max(abs(x), abs(x + exchange<1>(x))); };
  const float largest = max_lanes(max(extent(first), extent(second)));
  const F32 inverse = splat(largest > 1e-30f ? 127 / largest : 0);
  const I32 first_codes = round_to_int(clamp(first * inverse, -127, 127));
  const I32 second_codes = round_to_int(clamp(second * inverse, -127, 127));
  store_int8(group.values, first_codes);
  store_int8(group.values + kLanes, second_codes);
  const float sum = sum_lanes(to_float(first_codes + second_codes));
  // The second term is zero, unless an input is not finite. That must reach the output.
  group.scale = largest / 127 + sum_lanes(first * zero() + second * zero());
  group.q8_bias = -128 * static_cast<int32_t>(sum);
  group.total = group.scale * sum;
}

template <class Group>
void prepare_as(Team& team, const PrepareArgs& args) {
  // Writing a few tokens' records at a time fills whole cache lines.
  constexpr int64_t kTokensAtOnce = 8;
  const int64_t tokens = args.tokens, columns = args.columns;
  parallel_rows(team, ceil_div(tokens, kTokensAtOnce), kTokensAtOnce * columns, [&](int64_t run) {
    const int64_t begin = run * kTokensAtOnce, end = lesser(tokens, begin + kTokensAtOnce);
    auto* groups = static_cast<Group*>(args.prepared);
    for (int64_t column = 0; column < columns; column += kGroupColumns, groups += tokens) {
      const int64_t left = columns - column;
      for (int64_t token = begin; token < end; ++token) {
        const float* x = args.x + token * columns + column;
        const F32 second = left > kLanes ? load_first(x + kLanes, left - kLanes) : zero();
        fill_group(load_first(x, left), second, groups[token]);
      }
    }
  });
}

inline void prepare(Team& team, const PrepareArgs& args) {
  const bool quantised = args.format == Format::kQ8 || args.format == Format::kQ4;
  quantised ? prepare_as<Int8Group>(team, args) : prepare_as<FloatGroup>(team, args);
}

}  // namespace outsize::OUTSIZE_ISA
