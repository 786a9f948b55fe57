// Pools groups of tokens into entries: each column by its own softmax over the group's gates, or
// by its mean. An entry lies in the row of its group's last token, and the other rows are zero.
#pragma once

#include "kernels/latest_rows.h"

namespace outsize::OUTSIZE_ISA {

// Some columns of the entry that a position completes.
class PooledStrip {
 public:
  static constexpr int64_t kVectors = 8, kColumns = kVectors * kLanes;

  PooledStrip(const PoolArgs& args, const Run& run, int64_t position, int64_t column)
      : args_(args),
        run_(run),
        origin_(position + 1 - args.parts * args.ratio),
        column_(column),
        count_(lesser(kColumns, args.width - column)) {
    for (int64_t v = 0; v < kVectors; ++v) {
      largest_[v] = splat(-kInfinity);
      total_[v] = pooled_[v] = zero();
    }
    each_input(
        [&](int64_t, int64_t, int64_t v, F32, F32 gate) { largest_[v] = max(largest_[v], gate); });
    each_input([&](int64_t, int64_t, int64_t v, F32 value, F32 gate) {
      const F32 weight = exp(gate - largest_[v]);
      total_[v] = total_[v] + weight;
      pooled_[v] = fma(weight, value, pooled_[v]);
    });
    for (int64_t v = 0; v * kLanes < count_; ++v) pooled_[v] = pooled_[v] / total_[v];
  }

  void write(float* entry) const {
    for (int64_t i = 0; i < count_; i += kLanes) {
      store_first(entry + column_ + i, count_ - i, pooled_[i / kLanes]);
    }
  }

  // Adds to the inputs' gradients, given the entry's.
  void add_gradients(const float* gradient, float* to_inputs) const {
    each_input([&](int64_t position, int64_t column, int64_t v, F32 value, F32 gate) {
      const int64_t i = v * kLanes, left = count_ - i;
      const F32 share =
          exp(gate - largest_[v]) / total_[v] * load_first(gradient + column_ + i, left);
      float* to = to_inputs + run_.row(position) * args_.inputs.columns + column + i;
      store_first(to, left, load_first(to, left) + share);
      if (!args_.bias) return;
      to += args_.parts * args_.width;
      store_first(to, left, load_first(to, left) + share * (value - pooled_[v]));
    });
  }

 private:
  // Calls body(position, the strip's column in its row, vector, values, gates), oldest first.
  template <class Body>
  void each_input(const Body& body) const {
    const int64_t ratio = args_.ratio, all = args_.parts * args_.width;
    float spare[2][kColumns];
    for (int64_t j = greater(0, -origin_); j < args_.parts * ratio; ++j) {
      const int64_t position = origin_ + j, column = j / ratio * args_.width + column_;
      const float* values = latest(args_.inputs, run_, position, column, count_, spare[0]);
      const float* gates =
          args_.bias ? latest(args_.inputs, run_, position, all + column, count_, spare[1])
                     : nullptr;
      for (int64_t i = 0; i < count_; i += kLanes) {
        const int64_t left = count_ - i;
        const F32 gate = gates ? load_first(gates + i, left) +
                                     load_first(args_.bias + j % ratio * all + column + i, left)
                               : zero();
        body(position, column, i / kLanes, load_first(values + i, left), gate);
      }
    }
  }

  const PoolArgs& args_;
  const Run& run_;
  const int64_t origin_, column_, count_;
  F32 largest_[kVectors], total_[kVectors], pooled_[kVectors];
};

inline void pool(Team& team, const PoolArgs& args, float* out) {
  const Runs& runs = args.inputs.runs;
  parallel_rows(team, runs.bounds[runs.count], 4 * args.inputs.columns, [&](int64_t row) {
    const Run run = run_of(runs, row);
    const int64_t position = run.start + row - run.first;
    float* entry = out + row * args.width;
    if ((position + 1) % args.ratio) return void(__builtin_memset(entry, 0, 4 * args.width));
    for (int64_t column = 0; column < args.width; column += PooledStrip::kColumns) {
      PooledStrip(args, run, position, column).write(entry);
    }
  });
}

// A thread takes a strip through all the tokens, so every sum is in their order.
inline void pool_gradient(Team& team, const PoolArgs& args, const float* gradient, float* to_inputs,
                          float* to_bias) {
  const Runs& runs = args.inputs.runs;
  const int64_t columns = args.inputs.columns, all = args.parts * args.width;
  parallel_rows(team, runs.bounds[runs.count], columns,
                [&](int64_t row) { __builtin_memset(to_inputs + row * columns, 0, 4 * columns); });
  const auto each_token = [&](const auto& body) {
    for (int64_t number = 0; number < runs.count; ++number) {
      const Run run(runs, number);
      for (int64_t position = run.start; position < run.end; ++position) body(run, position);
    }
  };
  parallel_for(team, ceil_div(args.width, PooledStrip::kColumns), [&](int64_t strip) {
    each_token([&](const Run& run, int64_t position) {
      if ((position + 1) % args.ratio) return;
      PooledStrip(args, run, position, strip * PooledStrip::kColumns)
          .add_gradients(gradient + run.row(position) * args.width, to_inputs);
    });
  });
  parallel_for(team, to_bias ? ceil_div(all, kLanes) : 0, [&](int64_t vector) {
    const int64_t i = vector * kLanes, left = all - i;
    each_token([&](const Run& run, int64_t position) {
      float* sums = to_bias + position % args.ratio * all + i;
      const float* own = to_inputs + run.row(position) * columns + all + i;
      store_first(sums, left, load_first(sums, left) + load_first(own, left));
    });
  });
}

}  // namespace outsize::OUTSIZE_ISA
