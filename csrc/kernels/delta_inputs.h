// Makes each value head's record for the delta rule, as ops/recurrence.py defines it.
#pragma once

#include "kernels/loops.h"
#include "kernels/states.h"
#include "scalar_math.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE float scalar_exp(float x) { return first_lane(exp(splat(x))); }
OUTSIZE_INLINE float scalar_sigmoid(float x) { return 1 / (1 + scalar_exp(-x)); }
OUTSIZE_INLINE float inverse_length(const float* x, int64_t count) {
  return 1 / __builtin_sqrtf(inner_product(x, x, count) + 1e-6f);
}
OUTSIZE_INLINE float scalar_softplus(float x) {
  return x > 20 ? x : static_cast<float>(logarithm(1.0 + scalar_exp(x)));
}

// Where things lie in a record, and in a token's row of queries, keys and values.
struct DeltaPlaces {
  int64_t key, value, decay, strength, decays, size, group, sides[2], values, columns;

  explicit DeltaPlaces(const DeltaShape& shape)
      : key(shape.key_dim),
        value(2 * key),
        decay(value + shape.value_dim),
        strength(decay + 1),
        decays(decay + 2),
        size(decays + (shape.rule == Rule::kKimi ? key : 0)),
        group(shape.value_heads / shape.key_heads) {
    const int64_t keys = shape.key_heads * key;
    const bool is_reversed = shape.rule == Rule::kMamba2;
    columns = 2 * keys + shape.value_heads * shape.value_dim;
    sides[0] = is_reversed ? columns - keys : 0;
    sides[1] = is_reversed ? columns - 2 * keys : keys;
    values = is_reversed ? 0 : 2 * keys;
  }
};

// The gates of one token's head.
class DeltaGates {
 public:
  DeltaGates(const DeltaInputArgs& args, int64_t place)
      : args_(args),
        shape_(args.shape),
        place_(place),
        head_(place % shape_.value_heads),
        rate_(scalar_exp(args.rates[head_])) {}

  void fill(const DeltaPlaces& at, float* record) const {
    if (shape_.rule == Rule::kKimi) {
      for (int64_t i = 0; i < at.key; i += kLanes) {
        store_first(record + at.decays + i, at.key - i, exp(log_decays(inputs(i))));
      }
    }
    const float own = shape_.rule == Rule::kKimi ? 0 : step();
    record[at.decay] = -rate_ * own;
    record[at.strength] = shape_.rule == Rule::kMamba2 ? own : scalar_sigmoid(args_.b[place_]);
  }

  // `slopes` are the record's gradient.
  void backward(const DeltaPlaces& at, const float* slopes, const DeltaInputSlopes& outs) const {
    if (shape_.rule != Rule::kMamba2) {
      const float strength = scalar_sigmoid(args_.b[place_]);
      outs.to_b[place_] = slopes[at.strength] * strength * (1 - strength);
    }
    if (shape_.rule == Rule::kKimi) return backward_of_decays(slopes + at.decays, outs);
    const float own = step();
    float to_step = -slopes[at.decay] * rate_;
    if (shape_.rule == Rule::kMamba2) {
      to_step = own == scalar_softplus(input()) ? to_step + slopes[at.strength] : 0;
    }
    outs.to_a[place_] = to_step * scalar_sigmoid(input());
    outs.to_rates[place_] = slopes[at.decay] * (-rate_ * own);
  }

 private:
  float input() const { return args_.a[place_] + args_.biases[head_]; }
  float step() const {
    const float own = scalar_softplus(input());
    return own < shape_.least ? shape_.least : own > shape_.most ? shape_.most : own;
  }

  F32 inputs(int64_t i) const {
    const int64_t dim = shape_.key_dim;
    return load_first(args_.a + place_ * dim + i, dim - i) +
           load_first(args_.biases + head_ * dim + i, dim - i);
  }
  F32 log_decays(F32 x) const {
    if (shape_.lower_bound) return splat(shape_.lower_bound) * sigmoid(splat(rate_) * x);
    return splat(-rate_) * softplus(x);
  }

  void backward_of_decays(const float* slopes, const DeltaInputSlopes& outs) const {
    const int64_t dim = shape_.key_dim;
    F32 to_rate = zero();
    for (int64_t i = 0; i < dim; i += kLanes) {
      const F32 x = inputs(i), slope = load_first(slopes + i, dim - i), logs = log_decays(x);
      const F32 to_x =
          slope * splat(rate_) *
          (shape_.lower_bound ? logs * sigmoid(splat(-rate_) * x) : zero() - sigmoid(x));
      store_first(outs.to_a + place_ * dim + i, dim - i, to_x);
      to_rate = shape_.lower_bound ? fma(to_x, x, to_rate) : fma(slope, logs, to_rate);
    }
    outs.to_rates[place_] = sum_lanes(to_rate);
  }

  static F32 sigmoid(F32 x) { return splat(1) / (splat(1) + exp(zero() - x)); }
  // max(x, 0) + log(1 + e^-|x|), by the series of artanh.
  static F32 softplus(F32 x) {
    const F32 small = exp(zero() - abs(x)), ratio = small / (small + splat(2));
    F32 sum = zero();
    OUTSIZE_UNROLL for (int n = 13; n > 0; n -= 2) sum = fma(sum, ratio * ratio, splat(2.f / n));
    return fma(sum, ratio, max(zero(), x));
  }

  const DeltaInputArgs& args_;
  const DeltaShape& shape_;
  const int64_t place_, head_;
  const float rate_;
};

inline void delta_inputs(Team& team, const DeltaInputArgs& args, float* records) {
  const DeltaShape& shape = args.shape;
  const DeltaPlaces at(shape);
  const int64_t dim = shape.key_dim;
  parallel_rows(team, args.tokens * shape.value_heads, at.size, [&](int64_t place) {
    const int64_t head = place % shape.value_heads;
    const float* row = args.qkv + place / shape.value_heads * at.columns;
    float* record = records + place * at.size;
    for (int side = 0; side < 2; ++side) {
      const float* x = row + at.sides[side] + head / at.group * dim;
      const float factor = shape.rule == Rule::kMamba2
                               ? 1
                               : inverse_length(x, dim) / (side ? 1 : __builtin_sqrtf(dim));
      for (int64_t i = 0; i < dim; ++i) record[side * dim + i] = x[i] * factor;
    }
    __builtin_memcpy(record + at.value, row + at.values + head * shape.value_dim,
                     4 * shape.value_dim);
    DeltaGates(args, place).fill(at, record);
  });
}

// `gradient` is the records'.
inline void delta_inputs_gradient(Team& team, const DeltaInputArgs& args, const float* gradient,
                                  const DeltaInputSlopes& outs) {
  const DeltaShape& shape = args.shape;
  const DeltaPlaces at(shape);
  const int64_t dim = shape.key_dim;
  parallel_rows(team, args.tokens * shape.key_heads, at.group * at.size, [&](int64_t item) {
    const int64_t row = item / shape.key_heads * at.columns, first = item * at.group;
    for (int side = 0; side < 2; ++side) {
      const int64_t own = row + at.sides[side] + item % shape.key_heads * dim;
      float slopes[kMaxStateRows] = {};
      for (int64_t place = first; place < first + at.group; ++place) {
        for (int64_t i = 0; i < dim; ++i) slopes[i] += gradient[place * at.size + side * dim + i];
      }
      if (shape.rule == Rule::kMamba2) {
        __builtin_memcpy(outs.to_qkv + own, slopes, 4 * dim);
        continue;
      }
      const float *x = args.qkv + own, inverse = inverse_length(x, dim);
      const float pull = inner_product(slopes, x, dim) * inverse * inverse;
      const float factor = inverse / (side ? 1 : __builtin_sqrtf(dim));
      for (int64_t i = 0; i < dim; ++i) outs.to_qkv[own + i] = (slopes[i] - x[i] * pull) * factor;
    }
    for (int64_t place = first; place < first + at.group; ++place) {
      const float* slopes = gradient + place * at.size;
      __builtin_memcpy(outs.to_qkv + row + at.values + place % shape.value_heads * shape.value_dim,
                       slopes + at.value, 4 * shape.value_dim);
      DeltaGates(args, place).backward(at, slopes, outs);
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
