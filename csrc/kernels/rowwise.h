// Kernels whose rows are independent. Sums run down 16 lanes, which are then folded.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "scalar_math.h"

namespace outsize::OUTSIZE_ISA {

// Calls body(offset, floats left) for each vector of a flat array.
template <class Body>
void parallel_vectors(Team& team, int64_t count, const Body& body) {
  constexpr int64_t kRun = 4096;
  parallel_rows(team, ceil_div(count, kRun), kRun, [&](int64_t run) {
    const int64_t end = lesser(count, (run + 1) * kRun);
    for (int64_t i = run * kRun; i < end; i += kLanes) body(i, end - i);
  });
}

OUTSIZE_INLINE float inverse_rms(const float* x, int64_t columns, float epsilon) {
  F32 squares = zero();
  for (int64_t i = 0; i < columns; i += kLanes) {
    const F32 value = load_first(x + i, columns - i);
    squares = fma(value, value, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) / columns + epsilon);
}

inline void rms_norm(Team& team, const float* x, const float* gain, float epsilon, int64_t rows,
                     int64_t columns, float* out) {
  parallel_rows(team, rows, columns, [&](int64_t row) {
    const float* in = x + row * columns;
    const F32 inverse = splat(inverse_rms(in, columns, epsilon));
    for (int64_t i = 0; i < columns; i += kLanes) {
      const int64_t left = columns - i;
      const F32 unit = load_first(in + i, left) * inverse;
      store_first(out + row * columns + i, left, gain ? unit * load_first(gain + i, left) : unit);
    }
  });
}

inline void rope(Team& team, const float* x, const float* table, int64_t tokens, int64_t heads,
                 int64_t head_dim, float direction, float* out) {
  const int64_t half = head_dim / 2;
  parallel_rows(team, tokens, heads * head_dim, [&](int64_t token) {
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const F32 cosine = load_first(table + token * head_dim + i, left);
      const F32 sine = load_first(table + token * head_dim + half + i, left) * splat(direction);
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t at = (token * heads + head) * head_dim + i;
        const F32 first = load_first(x + at, left), second = load_first(x + at + half, left);
        store_first(out + at, left, first * cosine - second * sine);
        store_first(out + at + half, left, second * cosine + first * sine);
      }
    }
  });
}

inline void log_softmax(Team& team, const float* x, int64_t rows, int64_t columns, float* out) {
  parallel_rows(team, rows, columns, [&](int64_t row) {
    const auto at = [&](int64_t i) {
      return load_first(x + row * columns + i, columns - i, -kInfinity);
    };
    F32 largest = splat(-kInfinity), total = zero();
    for (int64_t i = 0; i < columns; i += kLanes) largest = max(largest, at(i));
    largest = splat(max_lanes(largest));
    for (int64_t i = 0; i < columns; i += kLanes) total = total + exp(at(i) - largest);
    const F32 log_total = splat(static_cast<float>(logarithm(sum_lanes(total))));
    for (int64_t i = 0; i < columns; i += kLanes) {
      store_first(out + row * columns + i, columns - i, at(i) - largest - log_total);
    }
  });
}

inline int64_t first_largest(const float* x, int64_t count) {
  constexpr int64_t kRun = 256;
  float best = -kInfinity;
  int64_t place = 0;
  for (int64_t run = 0; run < count; run += kRun) {
    F32 lanes = splat(-kInfinity);
    for (int64_t i = run; i < lesser(count, run + kRun); i += kLanes) {
      lanes = max(load_first(x + i, count - i, -kInfinity), lanes);
    }
    if (const float largest = max_lanes(lanes); largest > best) best = largest, place = run;
  }
  while (best > -kInfinity && x[place] != best) ++place;
  return place;
}

inline void exponentials(const float* x, float shift, float factor, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_first(out + i, count - i,
                exp((load_first(x + i, count - i) - splat(shift)) * splat(factor)));
  }
}

}  // namespace outsize::OUTSIZE_ISA
