// The delta rule's backward pass. It needs whole rows of a head's matrix, and no stored state.
#pragma once

#include "kernels/delta_inputs.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

// A row for each column of a key. Every sum over rows is one chain in ascending order.
struct DeltaMatrix {
  static constexpr int64_t kVectors = kMaxDeltaDim / kLanes;

  explicit DeltaMatrix(const DeltaShape& shape)
      : rows(shape.key_dim), width(shape.value_dim), vectors(ceil_div(width, kLanes)) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t v = 0; v < vectors; ++v) store(values[i] + v * kLanes, zero());
    }
  }

  // It becomes factor * itself + left * right^T, and then out = itself^T * probe. With no `left`
  // nothing is added, and with no `probe` there is no result.
  void update(float factor, const float* left, const float* right, const float* probe, float* out) {
    for (int64_t first = 0; first < vectors; first += 4) {
      with_constant<4>(vectors - first, [&]<int kCount>() {
        F32 added[kCount], sums[kCount];
        OUTSIZE_UNROLL for (int v = 0; v < kCount; ++v) {
          const int64_t column = (first + v) * kLanes;
          added[v] = left ? load_first(right + column, width - column) : zero();
          sums[v] = zero();
        }
        for (int64_t i = 0; i < rows; ++i) {
          const F32 weight = splat(left ? left[i] : 0), seen = splat(probe ? probe[i] : 0);
          OUTSIZE_UNROLL for (int v = 0; v < kCount; ++v) {
            float* own = values[i] + (first + v) * kLanes;
            const F32 value = fma(weight, added[v], load(own) * splat(factor));
            store(own, value);
            sums[v] = fma(value, seen, sums[v]);
          }
        }
        for (int v = 0; probe && v < kCount; ++v) {
          store_first(out + (first + v) * kLanes, width - (first + v) * kLanes, sums[v]);
        }
      });
    }
  }

  void scale_rows(const float* factors) {
    for (int64_t i = 0; i < rows; ++i) {
      for (float* own = values[i]; own < values[i] + width; own += kLanes) {
        store(own, load(own) * splat(factors[i]));
      }
    }
  }

  float row_times(int64_t row, const float* x) const {
    return inner_product(values[row], x, width);
  }

  const int64_t rows, width, vectors;
  alignas(64) float values[kMaxStateRows][kMaxDeltaDim];
};

// One head of one run.
class DeltaScan {
 public:
  DeltaScan(const DeltaArgs& args, int64_t number, int64_t head)
      : run(args.runs, number), at(args.shape), matrix(args.shape), args_(args), head_(head) {}

  int64_t place(int64_t position) const {
    return run.row(position) * args_.shape.value_heads + head_;
  }

  // For each of the run's own tokens, calls decayed(place) before the matrix takes its value in,
  // and then done(place, result).
  template <class Decayed, class Done>
  void scan(const Decayed& decayed, const Done& done) {
    for (int64_t position = 0; position < run.end; ++position) {
      const bool own = position >= run.start;
      const float* record = args_.records + place(position) * at.size;
      float change[kMaxDeltaDim], result[kMaxDeltaDim];
      const Rule rule = args_.shape.rule;
      const float decay = scalar_exp(record[at.decay]);
      if (rule == Rule::kKimi) matrix.scale_rows(record + at.decays);
      const bool recalls = rule != Rule::kMamba2;
      if (recalls) matrix.update(decay, nullptr, nullptr, record + at.key, error);
      for (int64_t i = 0; i < matrix.width; ++i) {
        error[i] = record[at.value + i] - (recalls ? error[i] : 0);
        change[i] = error[i] * record[at.strength];
      }
      if (own) decayed(place(position));
      matrix.update(recalls ? 1 : decay, record + at.key, change, own ? record : nullptr, result);
      if (own) done(place(position), result);
    }
  }

  const Run run;
  const DeltaPlaces at;
  DeltaMatrix matrix;
  float error[kMaxDeltaDim];  // The latest value, less what the matrix recalled for its key.

 private:
  const DeltaArgs& args_;
  const int64_t head_;
};

template <class Body>
void each_scan(Team& team, const DeltaArgs& args, const Body& body) {
  const int64_t heads = args.shape.value_heads;
  parallel_for(team, args.runs.count * heads, [&](int64_t item) {
    DeltaScan scan(args, item / heads, item % heads);
    body(scan);
  });
}

// Goes back through one run with the matrix's gradient. `out` holds each token's error, and its
// result times that result's gradient. Gives the gradient of the first decay's logarithm.
inline double scan_back(const DeltaArgs& args, const Run& run, int64_t head, const float* gradient,
                        DeltaMatrix& slopes, double later, float* out) {
  const DeltaPlaces at(args.shape);
  const int64_t width = slopes.width;
  for (int64_t position = run.end - 1; position >= run.start; --position) {
    const int64_t place = run.row(position) * args.shape.value_heads + head;
    const float *record = args.records + place * at.size, strength = record[at.strength];
    float *to = out + place * at.size, *error = to + at.value;
    float to_change[kMaxDeltaDim], to_recalled[kMaxDeltaDim];
    slopes.update(1, record, gradient + place * width, record + at.key, to_change);
    for (int64_t i = 0; i < slopes.rows; ++i)
      to[at.key + i] = slopes.row_times(i, error) * strength;
    to[at.strength] = inner_product(to_change, error, width);
    later += to[at.decay] - double{strength} * inner_product(to_change, record + at.value, width);
    to[at.decay] = static_cast<float>(later);
    const float decay = scalar_exp(record[at.decay]);
    for (int64_t i = 0; i < width; ++i) {
      to[at.value + i] = to_change[i] * strength;
      to_recalled[i] = -to[at.value + i] * decay;
    }
    const Rule rule = args.shape.rule;
    slopes.update(decay, rule == Rule::kMamba2 ? nullptr : record + at.key, to_recalled, nullptr,
                  nullptr);
    if (rule == Rule::kKimi) slopes.scale_rows(record + at.decays);
  }
  return later;
}

// The gradient of a key column's decay is a sum over its token and all later ones, branches
// included. `out` holds the terms, which nearly cancel, and so are added in fp64.
inline void sum_later_terms(const DeltaArgs& args, int64_t trunk, int64_t head, float* out) {
  const DeltaPlaces at(args.shape);
  const auto add = [&](const Run& run, double* later) {
    for (int64_t position = run.end - 1; position >= run.start; --position) {
      float* to = out + (run.row(position) * args.shape.value_heads + head) * at.size;
      for (int64_t i = 0; i < at.key; ++i) {
        to[at.decays + i] = static_cast<float>(later[i] += to[at.decays + i]);
      }
      to[at.decay] = 0;
    }
  };
  double total[kMaxDeltaDim] = {};
  for (int64_t n = trunk + 1; n < args.runs.count && args.runs.starts[n]; ++n) {
    double branch[kMaxDeltaDim] = {};
    add(Run(args.runs, n), branch);
    for (int64_t i = 0; i < at.key; ++i) total[i] += branch[i];
  }
  add(Run(args.runs, trunk), total);
}

// Forwards, backwards and forwards again, so that no token's matrix has to be kept. Any decay's
// gradient is that of its logarithm. `to_skips` gets each token's share of the skips'.
inline void delta_rule_gradient(Team& team, const DeltaArgs& args, const float* gradient,
                                float* out, float* to_skips) {
  const DeltaPlaces at(args.shape);
  const int64_t width = args.shape.value_dim, heads = args.shape.value_heads;
  each_scan(team, args, [&](DeltaScan& head) {
    head.scan([](int64_t) {},
              [&](int64_t place, const float* result) {
                float* to = out + place * at.size;
                __builtin_memcpy(to + at.value, head.error, 4 * width);
                to[at.decay] = inner_product(result, gradient + place * width, width);
              });
  });
  parallel_for(team, args.runs.count * heads, [&](int64_t item) {
    const int64_t trunk = item / heads, head = item % heads;
    if (args.runs.starts[trunk]) return;
    DeltaMatrix total(args.shape);
    double later = 0;
    for (int64_t n = trunk + 1; n < args.runs.count && args.runs.starts[n]; ++n) {
      DeltaMatrix branch(args.shape);
      later += scan_back(args, Run(args.runs, n), head, gradient, branch, 0, out);
      for (int64_t i = 0; i < total.rows; ++i) {
        for (int64_t j = 0; j < width; ++j) total.values[i][j] += branch.values[i][j];
      }
    }
    scan_back(args, Run(args.runs, trunk), head, gradient, total, later, out);
  });
  const Rule rule = args.shape.rule;
  each_scan(team, args, [&](DeltaScan& head) {
    head.scan(
        [&](int64_t place) {
          const float* key = args.records + place * at.size + at.key;
          float* to = out + place * at.size;
          for (int64_t i = 0; rule != Rule::kMamba2 && i < at.key; ++i) {
            const float less = head.matrix.row_times(i, to + at.value);
            if (rule == Rule::kKimi) to[at.decays + i] = -key[i] * (to[at.key + i] + less);
            to[at.key + i] -= less;
          }
        },
        [&](int64_t place, const float*) {
          const float *record = args.records + place * at.size, *slopes = gradient + place * width;
          float* to = out + place * at.size;
          for (int64_t i = 0; i < at.key; ++i) {
            to[i] = head.matrix.row_times(i, slopes);
            if (rule == Rule::kKimi) to[at.decays + i] += record[i] * to[i];
          }
          if (rule != Rule::kMamba2) return;
          const float skip = args.skips[place % heads];
          for (int64_t i = 0; i < width; ++i) to[at.value + i] += skip * slopes[i];
          to_skips[place] = inner_product(slopes, record + at.value, width);
        });
  });
  if (rule != Rule::kKimi) return;
  parallel_for(team, args.runs.count * heads, [&](int64_t item) {
    if (!args.runs.starts[item / heads]) sum_later_terms(args, item / heads, item % heads, out);
  });
}

}  // namespace outsize::OUTSIZE_ISA
