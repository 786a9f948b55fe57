// A sequence's recurrent state, which is a run of floats that lies across pages.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE float inner_product(const float* x, const float* y, int64_t count) {
  F32 sums = zero();
  for (int64_t i = 0; i < count; i += kLanes) {
    sums = fma(load_first(x + i, count - i), load_first(y + i, count - i), sums);
  }
  return sum_lanes(sums);
}

// The tokens that one sequence has in a batch. ops/batch.py says what its table holds.
class Run {
 public:
  Run(const Runs& runs, int64_t number)
      : first(runs.bounds[number]),
        start(runs.starts[number]),
        end(start + runs.bounds[number + 1] - first),
        runs_(runs),
        table_(runs.page_table ? runs.page_table + runs.table_starts[first] : nullptr) {
    while (!table_ && number > 0 && runs.starts[number] > 0) --number;
    trunk_ = runs.bounds[number];
  }

  // Without pages, what comes before a run is in the batch too.
  bool is_stored(int64_t position) const { return table_ && position < start; }
  int64_t row(int64_t position) const {
    return position < start ? trunk_ + position : first + position - start;
  }
  // How many tokens the state has taken in, and how many it is to have once this step is over.
  int64_t taken() const { return table_ ? table_[-1] : 0; }
  int64_t firm() const { return table_ ? table_[-2] : kNever; }

  void read(int64_t at, int64_t count, float* out) const {
    each_part(at, count, -3, [&](float* part, int64_t done, int64_t size) {
      __builtin_memcpy(out + done, part, 4 * size);
    });
  }
  void write(int64_t at, int64_t count, const float* values) const {
    each_part(at, count, -4, [&](float* part, int64_t done, int64_t size) {
      __builtin_memcpy(part, values + done, 4 * size);
    });
  }

  // Where those floats lie, or null if they cross from one page to another.
  const float* source(int64_t at, int64_t count) const { return whole(at, count, -3); }
  float* target(int64_t at, int64_t count) const { return whole(at, count, -4); }

  // The same for each of so many `rows` that lie end to end, with one look-up for each page.
  void sources(int64_t at, int64_t rows, int64_t width, float** out) const {
    whole_rows(at, rows, width, -3, out);
  }
  void targets(int64_t at, int64_t rows, int64_t width, float** out) const {
    whole_rows(at, rows, width, -4, out);
  }

  const int64_t first, start, end;  // Its first row, and its positions.

 private:
  static constexpr int64_t kNever = int64_t{1} << 40;

  float* whole(int64_t at, int64_t count, int side) const {
    float* found = nullptr;
    each_part(at, count, side, [&](float* part, int64_t, int64_t size) {
      if (size == count) found = part;
    });
    return found;
  }

  void whole_rows(int64_t at, int64_t rows, int64_t width, int side, float** out) const {
    int64_t row = 0;
    each_part(at, rows * width, side, [&](float* part, int64_t done, int64_t size) {
      for (; row * width < done + size; ++row) {
        out[row] = (row + 1) * width <= done + size ? part + (row * width - done) : nullptr;
      }
    });
  }

  template <class Body>
  void each_part(int64_t at, int64_t count, int side, const Body& body) const {
    at += runs_.offset;
    for (int64_t done = 0, size; done < count; done += size) {
      const int64_t page = (at + done) / runs_.page_floats;
      const int64_t within = at + done - page * runs_.page_floats;
      size = lesser(count - done, runs_.page_floats - within);
      body(runs_.pages + table_[side - 2 * page] * runs_.page_floats + within, done, size);
    }
  }

  const Runs& runs_;
  const int32_t* table_;
  int64_t trunk_;
};

}  // namespace outsize::OUTSIZE_ISA
