// Parallel loops, and turning small run-time counts into template arguments.
#pragma once

#include "simd/simd.h"
#include "team.h"

namespace outsize::OUTSIZE_ISA {

template <class Body>
void parallel_for(Team& team, int64_t count, const Body& body) {
  team.run(count, body);
}

// Calls body(row) for each row, in items large enough to be worth handing to another thread.
template <class Body>
void parallel_rows(Team& team, int64_t rows, int64_t floats_per_row, const Body& body) {
  constexpr int64_t kItemFloats = 16384;
  const int64_t step = ceil_div(kItemFloats, floats_per_row);
  parallel_for(team, ceil_div(rows, step), [&](int64_t item) {
    for (int64_t row = item * step; row < lesser(rows, (item + 1) * step); ++row) body(row);
  });
}

// Calls body<count>() for a count from 1 to kMost.
template <int kMost, class Body>
OUTSIZE_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

}  // namespace outsize::OUTSIZE_ISA
