// Rounds one group of 16 rows. Each lane is a row, so the search needs no horizontal step.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/rotated_layouts.h"

namespace outsize::OUTSIZE_ISA {

// With this bound every scale fits f16.
constexpr float kLargestQuantisable = 60000;

OUTSIZE_INLINE F32 rounded_to_f16(F32 x) {
  uint16_t halves[kLanes];
  store_f16(halves, x);
  return load_f16(halves);
}

// The values scale * code + offset, for whole codes from `lowest` to `highest`.
struct Grid {
  F32 scale, offset, inverse;
  float lowest, highest;

  Grid(F32 stored_scale, F32 given_offset, float lowest_code, float highest_code)
      : scale(stored_scale),
        offset(given_offset),
        inverse(if_less(zero(), abs(scale), splat(1) / scale, zero())),
        lowest(lowest_code),
        highest(highest_code) {}

  I32 code(F32 x) const { return round_to_int(clamp((x - offset) * inverse, lowest, highest)); }

  F32 error(const Columns& columns) const {
    F32 total = zero();
    for (const F32& x : columns) {
      const F32 miss = fma(to_float(code(x)), scale, offset) - x;
      total = fma(miss, miss, total);
    }
    return total;
  }
};

// Keeps, row by row, the best of the grids it is offered.
struct GridSearch {
  const Columns& columns;
  Grid best;
  F32 least = best.error(columns);

  void offer(const Grid& grid) {
    const F32 error = grid.error(columns);
    best.scale = if_less(error, least, grid.scale, best.scale);
    best.offset = if_less(error, least, grid.offset, best.offset);
    best.inverse = if_less(error, least, grid.inverse, best.inverse);
    least = min(error, least);
  }
};

// The scale is signed, so the largest value lands near -128. Rounding errors differ from one
// scale to the next almost at random, and the best of 16 is well below the average.
inline void quantise(Q8Layout, const Columns& columns, char* panel, int64_t group) {
  F32 extreme = zero();
  for (const F32& x : columns) extreme = if_less(abs(extreme), abs(x), x, extreme);
  const auto reaching = [&](float code) {
    return Grid(rounded_to_f16(extreme / splat(code)), zero(), -128, 127);
  };
  GridSearch search{columns, reaching(-128.25f)};
  for (int step = 1; step < 16; ++step) search.offer(reaching(-128.25f + 0.5f * step));

  store_f16(panel + Q8Layout::scales_at(group), search.best.scale);
  for (int index = 0; index < kGroupColumns / 4; ++index) {
    I32 quad = splat_int(0);
    for (int byte = 0; byte < 4; ++byte) {
      quad = quad + ((search.best.code(columns[4 * index + byte]) + splat_int(128)) << 8 * byte);
    }
    store_int(panel + Q8Layout::codes_at(group) + index * 64, quad);
  }
}

// The nearest grid that q4z can store. A negative scale counts the codes down, so zero's code need
// never be above the middle.
inline Grid storable(F32 scale, F32 offset) {
  constexpr int kShift = Q4ZLayout::kZeroShift;
  const F32 middle = splat(7.5f), upwards = clamp((zero() - offset) / scale, 0, 15);
  const F32 eighths = if_less(middle, upwards, splat(15) - upwards, upwards) * splat(8);
  const I32 low_bits = round_to_int(eighths) << kShift;
  const I32 rounded =
      bits_of(max(scale, splat(0x1p-30f))) + (round_to_int(splat(32) - eighths) << kShift);
  const F32 size = from_bits((rounded & splat_int(-(64 << kShift))) + low_bits);
  const F32 stored = rounded_to_f16(if_less(middle, upwards, zero() - size, size));
  return Grid(stored, Q4ZLayout::offsets(stored), 0, 15);
}

// From the least-squares scale and offset for the codes that `grid` gives.
inline Grid refitted(const Grid& grid, const Columns& columns) {
  F32 codes = zero(), squares = zero(), values = zero(), products = zero();
  for (const F32& x : columns) {
    const F32 code = to_float(grid.code(x));
    codes = codes + code;
    squares = fma(code, code, squares);
    values = values + x;
    products = fma(code, x, products);
  }
  const F32 count = splat(kGroupColumns);
  const F32 spread = count * squares - codes * codes;
  const F32 scale = if_less(zero(), spread, (count * products - codes * values) / spread, zero());
  return storable(scale, (values - scale * codes) / count);
}

// Tries the whole range and narrower and wider ones, each refitted.
inline void quantise(Q4ZLayout, const Columns& columns, char* panel, int64_t group) {
  F32 low = zero(), high = zero();
  for (const F32& x : columns) {
    low = min(low, x);
    high = max(high, x);
  }
  const F32 range = high - low;
  GridSearch search{columns, storable(range / splat(15), low)};
  constexpr float kCodesCutOff[] = {-0.4f, -0.1f, 0.2f, 0.5f, 0.8f};
  for (float below : kCodesCutOff) {
    for (float above : kCodesCutOff) {
      const F32 scale = range / splat(15 + below + above);
      search.offer(refitted(Grid(scale, fma(scale, splat(below), low), 0, 15), columns));
    }
  }

  store_f16(panel + Q4ZLayout::scales_at(group), search.best.scale);
  for (int index = 0; index < kGroupColumns / 8; ++index) {
    I32 both = splat_int(0);
    for (int i = 0; i < 8; ++i) {
      both = both + (search.best.code(columns[8 * index + i]) << (i % 4 * 8 + i / 4 * 4));
    }
    store_int(panel + Q4ZLayout::codes_at(group) + index * 64, both);
  }
}

}  // namespace outsize::OUTSIZE_ISA
