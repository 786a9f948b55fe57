// Modified Gram-Schmidt, with each row taken through it twice, which is enough for fp32.
#pragma once

#include "kernels/noise.h"
#include "team.h"

namespace outsize::OUTSIZE_ISA {

inline float dot_rows(const float* x, const float* y, int64_t count) {
  F32 sum = zero();
  for (int64_t i = 0; i < count; i += kLanes) {
    sum = fma(load_first(x + i, count - i), load_first(y + i, count - i), sum);
  }
  return sum_lanes(sum);
}

// Scales a row to length 1, and gives the length that it had. That is 0 if it has no direction.
inline double normalise(float* row, int64_t columns) {
  double squares = 0;  // In fp32, those of small gradients would vanish.
  for (int64_t i = 0; i < columns; ++i) squares += static_cast<double>(row[i]) * row[i];
  if (!(squares > 0 && squares < __builtin_inf())) return 0;
  const double length = __builtin_sqrt(squares), inverse = 1 / length;
  for (int64_t i = 0; i < columns; ++i) row[i] = static_cast<float>(row[i] * inverse);
  return length;
}

// Makes a row orthonormal to the `count` before it. False if only rounding is left of it.
inline bool orthonormalise_row(float* matrix, int64_t count, int64_t columns) {
  constexpr double kLeastLeft[] = {1e-6, 0.5};
  float* row = matrix + count * columns;
  if (normalise(row, columns) == 0) return false;
  for (const double least : kLeastLeft) {
    for (const float* other = matrix; other < row; other += columns) {
      const F32 share = splat(-dot_rows(row, other, columns));
      for (int64_t i = 0, left = columns; left > 0; i += kLanes, left -= kLanes) {
        const F32 rest = fma(load_first(other + i, left), share, load_first(row + i, left));
        store_first(row + i, left, rest);
      }
    }
    if (normalise(row, columns) < least) return false;
  }
  return true;
}

// A row that is zero, or that depends on those before it, gives way to a random one.
inline void orthonormalise(float* matrix, int64_t rows, int64_t columns) {
  const FloatMode mode;
  for (int64_t row = 0; row < rows; ++row) {
    for (Noise noise(0, row); !orthonormalise_row(matrix, row, columns);) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        store_first(matrix + row * columns + i, columns - i, noise.centred());
      }
    }
  }
}

}  // namespace outsize::OUTSIZE_ISA
