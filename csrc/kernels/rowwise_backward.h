// The gradients of the small operations. A weight's gradient is one chain in token order.
#pragma once

#include "kernels/rowwise.h"

namespace outsize::OUTSIZE_ISA {

// Carries on sums[i] = add(sums[i], row, i, floats left) down the rows, for each vector of columns.
template <class Add>
void sum_columns(Team& team, int64_t rows, int64_t columns, float* sums, const Add& add) {
  const int64_t vectors = ceil_div(columns, kLanes), parts = lesser(vectors, team.size());
  parallel_for(team, parts, [&](int64_t part) {
    const int64_t begin = vectors * part / parts * kLanes,
                  end = vectors * (part + 1) / parts * kLanes;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = begin; i < end; i += kLanes) {
        const int64_t left = columns - i;
        store_first(sums + i, left, add(load_first(sums + i, left), row, i, left));
      }
    }
  });
}

inline void bias_gradient(Team& team, const float* gradient, int64_t rows, int64_t columns,
                          float* sums) {
  sum_columns(team, rows, columns, sums, [&](F32 sum, int64_t row, int64_t i, int64_t left) {
    return sum + load_first(gradient + row * columns + i, left);
  });
}

inline void rms_norm_gradient(Team& team, const NormGradientArgs& args) {
  const int64_t columns = args.columns;
  const auto at = [&](const float* matrix, int64_t row, int64_t i) {
    return load_first(matrix + row * columns + i, columns - i);
  };
  parallel_rows(team, args.rows, columns, [&](int64_t row) {
    const auto slope = [&](int64_t i) {
      return at(args.gradient, row, i) * (args.gain ? at(args.gain, 0, i) : splat(1));
    };
    F32 products = zero();
    for (int64_t i = 0; i < columns; i += kLanes)
      products = fma(slope(i), at(args.x, row, i), products);
    const float inverse = inverse_rms(args.x + row * columns, columns, args.epsilon);
    const F32 pull = splat(sum_lanes(products) / columns * inverse * inverse);
    for (int64_t i = 0; i < columns; i += kLanes) {
      store_first(args.x_gradient + row * columns + i, columns - i,
                  (slope(i) - at(args.x, row, i) * pull) * splat(inverse));
    }
    args.inverses[row] = inverse;
  });
  if (!args.gain_gradient) return;
  sum_columns(
      team, args.rows, columns, args.gain_gradient, [&](F32 sum, int64_t row, int64_t i, int64_t) {
        return fma(at(args.gradient, row, i), at(args.x, row, i) * splat(args.inverses[row]), sum);
      });
}

// In place, from log-probabilities to the gradient of the logits under -weight * logprob[label].
inline void loss_gradient(Team& team, float* logprobs, const int32_t* labels, const float* weights,
                          int64_t rows, int64_t columns) {
  parallel_rows(team, rows, columns, [&](int64_t row) {
    float* values = logprobs + row * columns;
    const float own = first_lane(exp(splat(values[labels[row]])));
    for (int64_t i = 0; i < columns; i += kLanes) {
      store_first(values + i, columns - i,
                  exp(load_first(values + i, columns - i)) * splat(weights[row]));
    }
    values[labels[row]] = (own - 1) * weights[row];
  });
}

// Adds each of the `tokens` rows of `gradient` to its row of a slab in the f32 layout.
inline void embedding_gradient(Team& team, const float* gradient, const int32_t* tokens,
                               const int32_t* rows, int64_t count, int64_t columns, float* slab) {
  const int64_t groups = ceil_div(columns, kGroupColumns), parts = lesser(groups, team.size());
  parallel_for(team, parts, [&](int64_t part) {
    const int64_t end = lesser(columns, groups * (part + 1) / parts * kGroupColumns);
    for (int64_t i = 0; i < count; ++i) {
      float* row =
          slab + rows[i] / kPanelRows * groups * kGroupColumns * kPanelRows + rows[i] % kPanelRows;
      for (int64_t column = groups * part / parts * kGroupColumns; column < end; ++column) {
        row[column * kPanelRows] += gradient[tokens[i] * columns + column];
      }
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
