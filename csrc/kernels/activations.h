// Arranges activations for matmul, once for all the weights that read them.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE void fill_group(F32 first, F32 second, FloatGroup& group) {
  store(group.values, first);
  store(group.values + kLanes, second);
}

// Without VNNI, x86 sums byte products in 16 bits, here of columns i, i + 1, i + 4 and i + 5. The
// scale keeps the positive codes among any such four, and the negative ones, to a sum of 128 after
// rounding. Full 8-bit weights then cannot overflow, and every processor gets the same integers.
OUTSIZE_INLINE void fill_group(F32 first, F32 second, Int8Group& group) {
  constexpr float kReach = 126;
  const auto four = [](F32 x) {
    const F32 two = x + exchange<1>(x);
    return two + exchange<4>(two);
  };
  const auto extent = [&](F32 x) { return (four(abs(x)) + abs(four(x))) * splat(0.5f); };
  hadamard(first, second);
  const float largest = max_lanes(max(extent(first), extent(second)));
  const F32 inverse = splat(largest > 1e-30f ? kReach / largest : 0);
  const I32 first_codes = round_to_int(clamp(first * inverse, -kReach, kReach));
  const I32 second_codes = round_to_int(clamp(second * inverse, -kReach, kReach));
  store_int8(group.values, first_codes);
  store_int8(group.values + kLanes, second_codes);
  const float sum = sum_lanes(to_float(first_codes + second_codes));
  // The second term is zero, unless any input is not finite. That must reach the output.
  group.scale = largest / (kReach * kGroupColumns) + first_lane(first * zero());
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
  is_quantised(args.format) ? prepare_as<Int8Group>(team, args)
                            : prepare_as<FloatGroup>(team, args);
}

}  // namespace outsize::OUTSIZE_ISA
