// Sums each token's experts' results in the order of its choices, whichever expert ran first.
#pragma once

#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

inline void combine(Team& team, const CombineArgs& args, float* out) {
  const int64_t columns = args.columns;
  parallel_rows(team, args.tokens, args.top_k * columns, [&](int64_t token) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      F32 sum = zero();
      for (int64_t choice = token * args.top_k; choice < (token + 1) * args.top_k; ++choice) {
        const F32 weight = splat(args.weights ? args.weights[choice] : 1);
        sum = fma(load_first(args.grouped + args.places[choice] * columns + i, columns - i), weight,
                  sum);
      }
      store_first(out + token * columns + i, columns - i, sum);
    }
  });
}

inline void combine_gradient(Team& team, const CombineArgs& args, const float* gradient,
                             float* to_grouped, float* to_weights) {
  const int64_t columns = args.columns;
  parallel_rows(team, args.tokens * args.top_k, columns, [&](int64_t choice) {
    const int64_t at = args.places[choice] * columns;
    F32 products = zero();
    for (int64_t i = 0; i < columns; i += kLanes) {
      const F32 slope = load_first(gradient + choice / args.top_k * columns + i, columns - i);
      products = fma(slope, load_first(args.grouped + at + i, columns - i), products);
      store_first(to_grouped + at + i, columns - i, slope * splat(args.weights[choice]));
    }
    to_weights[choice] = sum_lanes(products);
  });
}

}  // namespace outsize::OUTSIZE_ISA
