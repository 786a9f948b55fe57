// Arranges activations for matmul, once for all the weights that read them.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

// Writing a few tokens' records at a time fills whole cache lines.
constexpr int64_t kTokensAtOnce = 8;
using GroupInputs = F32[kTokensAtOnce][2];

OUTSIZE_INLINE void fill_groups(GroupInputs& x, int64_t count, FloatGroup* groups) {
  for (int64_t t = 0; t < count; ++t) {
    store(groups[t].values, x[t][0]);
    store(groups[t].values + kLanes, x[t][1]);
  }
}

// Without VNNI, x86 sums byte products in 16 bits, here of columns i, i + 1, i + 4 and i + 5. The
// scale keeps the positive codes among any such four, and the negative ones, to a sum of 128 after
// rounding. Full 8-bit weights then cannot overflow, and every processor gets the same integers.
// Each stage is a long chain, so it is done for all the tokens before the next, and they overlap.
OUTSIZE_INLINE void fill_groups(GroupInputs& x, int64_t count, Int8Group* groups) {
  constexpr float kReach = 126;
  const auto four = [](F32 x) {
    const F32 two = x + exchange<1>(x);
    return two + exchange<4>(two);
  };
  const auto extent = [&](F32 x) { return (four(abs(x)) + abs(four(x))) * splat(0.5f); };
  float largest[kTokensAtOnce], inverses[kTokensAtOnce];
  for (int64_t t = 0; t < count; ++t) hadamard(x[t][0], x[t][1]);
  for (int64_t t = 0; t < count; ++t) largest[t] = max_lanes(max(extent(x[t][0]), extent(x[t][1])));
  for (int64_t t = 0; t < count; ++t) {
    inverses[t] = largest[t] > 1e-30f ? kReach / largest[t] : 0;
    // The second term is zero, unless any input is not finite. That must reach the output.
    groups[t].scale = largest[t] / (kReach * kGroupColumns) + first_lane(x[t][0]) * 0;
  }
  for (int64_t t = 0; t < count; ++t) {
    const I32 first = round_to_int(clamp(x[t][0] * splat(inverses[t]), -kReach, kReach));
    const I32 second = round_to_int(clamp(x[t][1] * splat(inverses[t]), -kReach, kReach));
    store_int8(groups[t].values, first);
    store_int8(groups[t].values + kLanes, second);
    const float sum = sum_lanes(to_float(first + second));
    groups[t].bias = -128 * static_cast<int32_t>(sum);
    groups[t].total = groups[t].scale * sum;
  }
}

// Each group takes the whole range of a byte.
OUTSIZE_INLINE void fill_groups(GroupInputs& x, int64_t count, HalvedInt8Group* groups) {
  constexpr float kReach = 127;
  // NaN becomes infinity, which reaches the output through the scale.
  const auto size = [](F32 x) { return min(abs(x), splat(kInfinity)); };
  float largest[kTokensAtOnce], inverses[kTokensAtOnce];
  for (int64_t t = 0; t < count; ++t) largest[t] = max_lanes(max(size(x[t][0]), size(x[t][1])));
  for (int64_t t = 0; t < count; ++t) {
    inverses[t] = largest[t] > 1e-30f ? kReach / largest[t] : 0;
    groups[t].scale = largest[t] / kReach;
  }
  for (int64_t t = 0; t < count; ++t) {
    HalvedInt8Group& group = groups[t];
    float sums[2];
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      const I32 codes = round_to_int(clamp(x[t][half] * splat(inverses[t]), -kReach, kReach));
      store_int8(group.values + half * kLanes, codes);
      F32 pairs = to_float(codes);
      pairs = pairs + exchange<8>(pairs);
      pairs = pairs + exchange<4>(pairs);
      pairs = pairs + exchange<1>(pairs);
      const float even = first_lane(pairs), odd = first_lane(exchange<2>(pairs));
      sums[half] = even + odd;
      group.short_biases[half][0] = -32 * static_cast<int32_t>(even);
      group.short_biases[half][1] = -32 * static_cast<int32_t>(odd);
      group.half_biases[half] = -128 * static_cast<int32_t>(sums[half]);
      group.half_totals[half] = group.scale * sums[half];
    }
    group.bias = group.half_biases[0] + group.half_biases[1];
    group.total = group.scale * (sums[0] + sums[1]);
  }
}

template <class Group>
void prepare_as(Team& team, const PrepareArgs& args) {
  const int64_t tokens = args.tokens, columns = args.columns;
  const int64_t groups = ceil_div(columns, kGroupColumns);
  // One token's records are adjacent too, so there its groups take the place of tokens.
  const bool lone = tokens == 1;
  const int64_t count = lone ? groups : tokens;
  const int64_t floats = kTokensAtOnce * (lone ? 8 * kGroupColumns : columns);
  parallel_rows(team, ceil_div(count, kTokensAtOnce), floats, [&](int64_t run) {
    const int64_t begin = run * kTokensAtOnce, taken = lesser(kTokensAtOnce, count - begin);
    for (int64_t group = 0; group < (lone ? 1 : groups); ++group) {
      GroupInputs inputs;
      for (int64_t t = 0; t < taken; ++t) {
        const int64_t token = lone ? 0 : begin + t,
                      first = (lone ? begin + t : group) * kGroupColumns;
        const float* x = args.x + (args.rows ? args.rows[token] : token) * columns + first;
        const int64_t left = columns - first;
        inputs[t][0] = load_first(x, left);
        inputs[t][1] = left > kLanes ? load_first(x + kLanes, left - kLanes) : zero();
      }
      fill_groups(inputs, taken, static_cast<Group*>(args.prepared) + group * tokens + begin);
    }
  });
}

inline void prepare(Team& team, const PrepareArgs& args) {
  switch (args.activations) {
    case Activations::kFloat: return prepare_as<FloatGroup>(team, args);
    case Activations::kRotatedInt8: return prepare_as<Int8Group>(team, args);
    case Activations::kInt8: return prepare_as<HalvedInt8Group>(team, args);
  }
}

}  // namespace outsize::OUTSIZE_ISA
