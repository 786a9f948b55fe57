// A sequence's latest rows, which its state keeps in a ring: position p lies in slot p % slots.
// So a step that is taken back needs no undoing.
#pragma once

#include "kernels/loops.h"
#include "kernels/sparse_args.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

inline int64_t ring_slots(const LatestRows& rows) { return rows.reach - 1 + kStateLag; }

// The run that a row of the batch is in.
inline Run run_of(const Runs& runs, int64_t row) {
  int64_t low = 0, high = runs.count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (runs.bounds[middle] <= row ? low : high) = middle;
  }
  return Run(runs, low);
}

// Some columns of a position's row. They are copied to `spare` if they cross from page to page.
inline const float* latest(const LatestRows& rows, const Run& run, int64_t position, int64_t column,
                           int64_t count, float* spare) {
  if (!run.is_stored(position)) return rows.x + run.row(position) * rows.columns + column;
  const int64_t at = position % ring_slots(rows) * rows.columns + column;
  if (const float* whole = run.source(at, count)) return whole;
  run.read(at, count, spare);
  return spare;
}

inline void keep_latest(Team& team, const LatestRows& rows) {
  constexpr int64_t kSlots = 16, kFloats = 1024;
  const int64_t slots = ring_slots(rows), items = ceil_div(slots, kSlots), columns = rows.columns;
  parallel_rows(team, rows.runs.count * items, columns, [&](int64_t item) {
    const Run run(rows.runs, item / items);
    const bool moves = run.source(0, 1) != run.target(0, 1);
    for (int64_t slot = item % items * kSlots; slot < lesser(slots, (item % items + 1) * kSlots);
         ++slot) {
      const int64_t position = run.end - 1 - (run.end - 1 + slots - slot) % slots;
      if (position >= run.start) {
        run.write(slot * columns, columns, rows.x + run.row(position) * columns);
      } else if (moves && position >= 0) {
        float part[kFloats];
        for (int64_t i = 0; i < columns; i += kFloats) {
          run.read(slot * columns + i, lesser(kFloats, columns - i), part);
          run.write(slot * columns + i, lesser(kFloats, columns - i), part);
        }
      }
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
