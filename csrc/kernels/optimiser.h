// AdamW (Loshchilov and Hutter, 2019) in one pass over memory, and the norm that clips it.
#pragma once

#include "kernels/rowwise.h"

namespace outsize::OUTSIZE_ISA {

inline void adamw(Team& team, const AdamRule& given, float* weights, const float* gradients,
                  float* first_moments, float* second_moments, int64_t count) {
  parallel_vectors(team, count, [=, rule = given](int64_t i, int64_t left) {
    const F32 gradient = load_first(gradients + i, left) * splat(rule.clip);
    F32 first = load_first(first_moments + i, left), second = load_first(second_moments + i, left);
    first = fma(gradient - first, splat(rule.first_rate), first);
    second = fma(gradient * splat(rule.second_rate), gradient, second * splat(rule.second_decay));
    const F32 spread = fma(sqrt(second), splat(rule.second_correction), splat(rule.epsilon));
    F32 kept = load_first(weights + i, left) * splat(rule.weight_decay);
    if (rule.centre) kept = kept + splat(rule.centre * (1 - rule.weight_decay));
    store_first(weights + i, left, fma(first / spread, splat(-rule.step), kept));
    store_first(first_moments + i, left, first);
    store_first(second_moments + i, left, second);
  });
}

// Short runs are summed in fp32 lanes, and the runs in fp64, in a fixed number of fixed parts.
inline double sum_squares(Team& team, const float* x, int64_t count) {
  constexpr int64_t kRun = 512, kParts = 64;
  const int64_t runs = ceil_div(count, kRun), parts = lesser(kParts, ceil_div(runs, 32));
  double sums[kParts];
  parallel_for(team, parts, [&](int64_t part) {
    double sum = 0;
    for (int64_t run = runs * part / parts; run < runs * (part + 1) / parts; ++run) {
      F32 squares = zero();
      for (int64_t i = run * kRun; i < lesser(count, (run + 1) * kRun); i += kLanes) {
        const F32 value = load_first(x + i, count - i);
        squares = fma(value, value, squares);
      }
      sum += sum_lanes(squares);
    }
    sums[part] = sum;
  });
  double total = 0;
  for (int64_t part = 0; part < parts; ++part) total += sums[part];
  return total;
}

}  // namespace outsize::OUTSIZE_ISA
