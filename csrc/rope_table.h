// The cosines and sines of rotary embeddings, for positions in a line or in the grids of images.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "scalar_math.h"

namespace outsize {

using Coordinates = std::array<int32_t, 3>;  // Time, row and column.

// `grids` is null, or a count and then the fields of each of a sequence's: `Grid` in Python.
inline Coordinates coordinates_of(int32_t position, const int32_t* grids) {
  int32_t shift = 0;
  for (int32_t number = 0; grids && number < grids[0]; ++number) {
    const int32_t* grid = grids + 1 + 4 * number;
    const int32_t start = grid[0], rows = grid[1], columns = grid[2], merge = grid[3];
    if (position < start) break;
    if (const int32_t place = position - start; place < rows * columns) {
      const int32_t square = place / (merge * merge), rest = place % (merge * merge);
      const int32_t across = columns / merge, time = start + shift;
      return {time, time + square / across * merge + rest / merge,
              time + square % across * merge + rest % merge};
    }
    shift += std::max(rows, columns) - rows * columns;
  }
  return {position + shift, position + shift, position + shift};
}

// The factor of `Growth` in Python.
inline float growth_at(int32_t position, double rate, int32_t period, bool stepped) {
  const double periods = stepped ? position / period + 1 : (position + 1.0) / period;
  return rate == 0 || periods <= 1 ? 1 : static_cast<float>(1 + rate * logarithm(periods));
}

// Without `axes`, every frequency follows time.
inline void fill_rope_row(const Coordinates& coordinates, const std::vector<float>& frequencies,
                          const std::vector<int>& axes, float amplitude, float* row) {
  const size_t half = frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    // The angle is rounded to fp32, as it was when the models were trained.
    const float angle =
        static_cast<float>(coordinates[axes.empty() ? 0 : axes[i]]) * frequencies[i];
    double sine, cosine;
    sine_cosine(angle, sine, cosine);
    row[i] = static_cast<float>(cosine) * amplitude;
    row[half + i] = static_cast<float>(sine) * amplitude;
  }
}

}  // namespace outsize
