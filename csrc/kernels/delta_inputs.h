// Makes each value head's record for the delta rule, as ops/interface.py defines it.
#pragma once

#include "kernels/loops.h"
#include "scalar_math.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE float inner_product(const float* x, const float* y, int64_t count) {
  F32 sums = zero();
  for (int64_t i = 0; i < count; i += kLanes) {
    sums = fma(load_first(x + i, count - i), load_first(y + i, count - i), sums);
  }
  return sum_lanes(sums);
}

OUTSIZE_INLINE float scalar_exp(float x) { return first_lane(exp(splat(x))); }
OUTSIZE_INLINE float scalar_sigmoid(float x) { return 1 / (1 + scalar_exp(-x)); }
OUTSIZE_INLINE float inverse_length(const float* x, int64_t count) {
  return 1 / __builtin_sqrtf(inner_product(x, x, count) + 1e-6f);
}

// Where things lie in a record, and in a token's row of queries, keys and values.
struct DeltaPlaces {
  int64_t key, value, decay, strength, size, group, values, columns;

  explicit DeltaPlaces(const DeltaShape& shape)
      : key(shape.key_dim),
        value(2 * key),
        decay(value + shape.value_dim),
        strength(decay + 1),
        size(decay + 2),
        group(shape.value_heads / shape.key_heads),
        values(2 * shape.key_heads * shape.key_dim),
        columns(values + shape.value_heads * shape.value_dim) {}
};

OUTSIZE_INLINE float log_decay(const DeltaInputArgs& args, int64_t place, int64_t head) {
  const float x = args.a[place] + args.biases[head];
  const float softplus = x > 20 ? x : static_cast<float>(logarithm(1.0 + scalar_exp(x)));
  return -scalar_exp(args.rates[head]) * softplus;
}

inline void delta_inputs(Team& team, const DeltaInputArgs& args, float* records) {
  const DeltaShape& shape = args.shape;
  const DeltaPlaces at(shape);
  const int64_t dim = shape.key_dim;
  parallel_rows(team, args.tokens * shape.value_heads, at.size, [&](int64_t place) {
    const int64_t head = place % shape.value_heads;
    const float* row = args.qkv + place / shape.value_heads * at.columns;
    float* record = records + place * at.size;
    for (int side = 0; side < 2; ++side) {
      const float* x = row + (side * shape.key_heads + head / at.group) * dim;
      const float factor = inverse_length(x, dim) / (side ? 1 : __builtin_sqrtf(dim));
      for (int64_t i = 0; i < dim; ++i) record[side * dim + i] = x[i] * factor;
    }
    __builtin_memcpy(record + at.value, row + at.values + head * shape.value_dim,
                     4 * shape.value_dim);
    record[at.decay] = log_decay(args, place, head);
    record[at.strength] = scalar_sigmoid(args.b[place]);
  });
}

// `outs` get the gradients of qkv, a and b, and each token's share of the rates'.
inline void delta_inputs_gradient(Team& team, const DeltaInputArgs& args, const float* gradient,
                                  float* const* outs) {
  const DeltaShape& shape = args.shape;
  const DeltaPlaces at(shape);
  const int64_t dim = shape.key_dim;
  parallel_rows(team, args.tokens * shape.key_heads, at.group * at.size, [&](int64_t item) {
    const int64_t row = item / shape.key_heads * at.columns, first = item * at.group;
    for (int side = 0; side < 2; ++side) {
      const int64_t own = row + (side * shape.key_heads + item % shape.key_heads) * dim;
      float slopes[kMaxDeltaDim] = {};
      for (int64_t place = first; place < first + at.group; ++place) {
        for (int64_t i = 0; i < dim; ++i) slopes[i] += gradient[place * at.size + side * dim + i];
      }
      const float *x = args.qkv + own, inverse = inverse_length(x, dim);
      const float pull = inner_product(slopes, x, dim) * inverse * inverse;
      const float factor = inverse / (side ? 1 : __builtin_sqrtf(dim));
      for (int64_t i = 0; i < dim; ++i) outs[0][own + i] = (slopes[i] - x[i] * pull) * factor;
    }
    for (int64_t place = first; place < first + at.group; ++place) {
      const int64_t head = place % shape.value_heads;
      const float *slopes = gradient + place * at.size, strength = scalar_sigmoid(args.b[place]);
      __builtin_memcpy(outs[0] + row + at.values + head * shape.value_dim, slopes + at.value,
                       4 * shape.value_dim);
      outs[1][place] = -slopes[at.decay] * scalar_exp(args.rates[head]) *
                       scalar_sigmoid(args.a[place] + args.biases[head]);
      outs[2][place] = slopes[at.strength] * strength * (1 - strength);
      outs[3][place] = slopes[at.decay] * log_decay(args, place, head);
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
