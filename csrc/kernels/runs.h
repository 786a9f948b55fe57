// Sums among the runs of a row's columns. ops/runs.py has their definitions, whose bits these give.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

inline float sum_of(const float* x, int64_t count) {
  F32 total = zero();
  for (int64_t i = 0; i < count; i += kLanes) total = total + load_first(x + i, count - i);
  return sum_lanes(total);
}

// For runs of one column with no weights, whose sums are all alike.
inline void spread_sum(const float* x, int64_t inputs, int64_t outputs, float* out) {
  float total = *x;
  if (inputs > kMostStreams) total = sum_of(x, inputs);
  for (int64_t i = 1; inputs <= kMostStreams && i < inputs; ++i) total += x[i];
  for (int64_t i = 0; i < outputs; i += kLanes) store_first(out + i, outputs - i, splat(total));
}

inline void mix_runs(Team& team, const MixArgs& args, float* results) {
  const int64_t inputs = args.inputs, outputs = args.outputs, run = args.run;
  parallel_rows(team, args.rows, inputs * outputs * run, [&](int64_t row) {
    const float* x = args.x + row * inputs * run;
    const float* weights = args.weights ? args.weights + row * inputs * outputs : nullptr;
    float* out = results + row * outputs * run;
    if (run == 1 && !weights) return spread_sum(x, inputs, outputs, out);
    for (int64_t output = 0; output < outputs; ++output, out += run) {
      for (int64_t i = 0; i < run; i += kLanes) {
        const auto term = [&](int64_t input) {
          const F32 values = load_first(x + input * run + i, run - i);
          return weights ? splat(weights[input * outputs + output]) * values : values;
        };
        F32 total = term(0);
        for (int64_t input = 1; input < inputs; ++input) total = total + term(input);
        store_first(out + i, run - i, total);
      }
    }
  });
}

inline void sinkhorn(Team& team, const float* x, int64_t rows, int size, int rounds, float epsilon,
                     float* out) {
  const int cells = size * size;
  parallel_rows(team, rows, 8 * cells * rounds, [&](int64_t row) {
    float* matrix = out + row * cells;
    for (int i = 0; i < cells; ++i) matrix[i] = x[row * cells + i];
    for (int turn = 0; turn < 2 * rounds - 1; ++turn) {
      const int along = turn % 2 ? 1 : size, across = turn % 2 ? size : 1;
      for (float* line = matrix; line < matrix + size * across; line += across) {
        float total = *line;
        for (int i = 1; i < size; ++i) total += line[i * along];
        for (int i = 0; i < size; ++i) line[i * along] /= total + epsilon;
      }
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
