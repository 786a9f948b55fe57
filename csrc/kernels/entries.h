// A cache of entries, which are read a few here and a few there, and so lie as rows.
//
// An entry is in the page of its last position, whose hash therefore covers all that it is made of.
// A layer's part of a page is [KV head][slot][row], and a row is rounded as kv_pages.h rounds
// values.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/loops.h"
#include "kernels/product.h"
#include "kernels/sparse_args.h"

namespace outsize::OUTSIZE_ISA {

constexpr int64_t kBlockEntries = 64, kBlockHeads = 64, kHeadVectors = kMaxHeadDim / kLanes;

inline int64_t row_floats(const EntryShape& shape) {
  return shape.key_dim + shape.own_values * shape.value_dim;
}

// Where a row's value begins, in bytes.
template <class Cache>
int64_t value_offset(const EntryShape& shape) {
  return shape.own_values * Cache::row_bytes(shape.key_dim);
}

template <class Cache>
int64_t entry_bytes(const EntryShape& shape) {
  return Cache::row_bytes(shape.key_dim) + shape.own_values * Cache::row_bytes(shape.value_dim);
}

template <class Cache>
void round_row(const EntryShape& shape, const float* x, char* row) {
  Cache::round(x, shape.key_dim, row);
  if (!shape.own_values) return;
  Cache::round(x + shape.key_dim, shape.value_dim, row + value_offset<Cache>(shape));
}

// The rows of one KV head of one token's sequence.
template <class Cache>
class PagedRows {
 public:
  PagedRows(const EntryPages& pages, int64_t token, int64_t kv_head)
      : ratio_(pages.shape.ratio),
        row_bytes_(entry_bytes<Cache>(pages.shape)),
        page_stride_(pages.page_stride),
        table_start_(pages.table_starts[token]),
        table_(pages.page_table),
        base_(pages.cache + kv_head * ceil_div(kPageTokens, ratio_) * row_bytes_) {}

  char* at(int64_t entry) const {
    const uint32_t last = (entry + 1) * ratio_ - 1;
    return base_ + table_[table_start_ + last / kPageTokens] * page_stride_ +
           last % kPageTokens / ratio_ * row_bytes_;
  }

 private:
  const uint32_t ratio_;
  const int64_t row_bytes_, page_stride_, table_start_;
  const int32_t* table_;
  char* base_;
};

inline void write_entries(Team& team, const EntryPages& pages, const float* rows) {
  const EntryShape& shape = pages.shape;
  with_cache(shape.format, [&]<class Cache>() {
    parallel_rows(team, pages.tokens * shape.kv_heads, row_floats(shape), [&](int64_t row) {
      const int64_t token = row / shape.kv_heads, end = pages.positions[token] + 1;
      if (end > pages.until || end % shape.ratio) return;
      const PagedRows<Cache> own(pages, token, row % shape.kv_heads);
      round_row<Cache>(shape, rows + row * row_floats(shape), own.at(end / shape.ratio - 1));
    });
  });
}

// The entries from `low` to `high` that a token sees, in ascending order.
class SeenEntries {
 public:
  SeenEntries(const Selection& selection, int64_t token, int64_t low, int64_t high)
      : chosen_(selection.chosen ? selection.chosen + token * selection.columns : nullptr),
        span_(selection.span),
        first_(chosen_ ? count_below(low, selection.columns) : low),
        count(greater(0, (chosen_ ? count_below(high, selection.columns) : high) - first_)) {}

  int64_t operator[](int64_t place) const {
    return chosen_ ? entry(first_ + place) : first_ + place;
  }

 private:
  int64_t entry(uint32_t place) const {
    return static_cast<int64_t>(chosen_[place / span_]) * span_ + place % span_;
  }

  int64_t count_below(int64_t bound, int64_t columns) const {
    int64_t low = 0, high = columns * span_;
    while (low < high) {
      const int64_t middle = (low + high) / 2, found = entry(middle);
      0 <= found&& found < bound ? low = middle + 1 : high = middle;
    }
    return low;
  }

  const float* chosen_;
  const uint32_t span_;
  const int64_t first_;

 public:
  const int64_t count;
};

// One copy of the tiles serves every product here.
__attribute__((noinline)) inline void multiply_tiles(Scalars left, Panels<const float> right,
                                                     int64_t rows, int64_t panels, int64_t depth,
                                                     Panels<float> result, bool fresh) {
  // A tile of one or two rows would wait on its own sums, so the last two tiles share their rows.
  const bool shares = rows > 6 && rows % 6 && rows % 6 < 3;
  for (int64_t done = 0, some; done < rows; done += some) {
    const int64_t rest = rows - done;
    some = !shares || rest <= 4 ? rest : rest <= 8 ? 4 : rest / 6 * 6 - 6;
    product_tiles({left.at + done * left.row_stride, left.row_stride, left.depth_stride}, right,
                  some, panels, depth, result.from(done, 0), fresh, [](int64_t, int64_t) {});
  }
}

// Some entries' rows, which are widened once for all the heads that read them. Every product is
// one chain in ascending depth, so no bit depends on which entries share a block.
template <class Cache>
class EntryBlock {
 public:
  // Its user reads each row from byte `begin` to `end`.
  explicit EntryBlock(int64_t begin = 0, int64_t end = 0) : begin_(begin), end_(end) {}

  // `source(entry, spare)` gives an entry's row, for which it may use the spare room.
  template <class Source>
  void fetch(const Source& source, const SeenEntries& seen, int64_t first, int64_t end) {
    count = lesser(kBlockEntries, end - first);
    for (int64_t i = 0; i < count; ++i) rows_[i] = source(seen[first + i], spare_[i]);
    for (int64_t i = count; i % kLanes; ++i) rows_[i] = rows_[0];
  }

  // Rows in pages are too scattered for the processor to foresee. So blocks must come in turn up to
  // `end`, and each one's rows are prefetched, a few at a time, during the work on the one before.
  void fetch(const PagedRows<Cache>& source, const SeenEntries& seen, int64_t first, int64_t end) {
    const auto look_ahead = [&](int64_t from) {
      coming_ = greater(0, lesser(kBlockEntries, end - from)), asked_ = 0;
      for (int64_t i = 0; i < coming_; ++i) next_[i] = source.at(seen[from + i]);
    };
    if (!coming_) look_ahead(first);
    prefetch(kBlockEntries);
    count = coming_;
    for (int64_t i = 0; i < count || i % kLanes; ++i) rows_[i] = next_[i < count ? i : 0];
    look_ahead(first + count);
  }

  F32 vector(int64_t entry, int64_t offset, int64_t number) const {
    return Cache::value(rows_[entry] + offset, number);
  }

  // Takes `dim` columns from byte `offset` on, and gives each entry a lane.
  void turn(int64_t offset, int64_t dim) {
    dim_ = dim;
    alignas(64) float square[kLanes][kLanes];
    for (int64_t first = 0; first < count; first += kLanes) {
      for (int64_t v = 0; v * kLanes < dim; ++v) {
        OUTSIZE_UNROLL for (int i = 0; i < kLanes; ++i) {
          store(square[i], vector(first + i, offset, v));
        }
        if (v % 2) prefetch(1);
        transpose(square[0], kLanes, turned_[first / kLanes][v * kLanes], kLanes);
      }
    }
  }

  // The dot products of some rows of `x` with those columns. It writes whole vectors.
  void dot(const float* x, int64_t rows, float* out, int64_t out_stride) {
    prefetch(2);
    multiply_tiles({x, dim_, 1}, {turned_[0][0], kLanes, kTurnedColumns * kLanes}, rows,
                   ceil_div(count, kLanes), dim_, {out, out_stride, kLanes}, true);
  }

  // sums += weights @ some vectors of the rows.
  void add_weighted(const float* weights, int64_t heads, int64_t offset, int64_t first_vector,
                    int64_t vectors, Panels<float> sums, bool fresh) {
    alignas(64) float panels[kProductPanels][kBlockEntries][kLanes];
    for (int64_t done = 0; done < vectors; done += kProductPanels) {
      const int64_t some = lesser(kProductPanels, vectors - done);
      for (int64_t p = 0; p < some; ++p) {
        for (int64_t i = 0; i < count; ++i) {
          store(panels[p][i], vector(i, offset, first_vector + done + p));
        }
      }
      prefetch(ceil_div(some * (coming_ - asked_), vectors - done));
      multiply_tiles({weights, kBlockEntries, 1}, {panels[0][0], kLanes, kBlockEntries * kLanes},
                     heads, some, count, sums.from(0, done), fresh);
    }
  }

  int64_t count;

 private:
  static constexpr int64_t kTurnedColumns = kMaxHeadDim + 1;  // Or panels would share cache sets.

  void prefetch(int64_t rows) {
    for (; rows && asked_ < coming_; --rows, ++asked_) {
      for (int64_t i = begin_; i < end_; i += 64) __builtin_prefetch(next_[asked_] + i, 0, 2);
    }
  }

  const int64_t begin_, end_;
  int64_t dim_, coming_ = 0, asked_ = 0;
  const char *rows_[kBlockEntries], *next_[kBlockEntries];
  alignas(64) float turned_[kBlockEntries / kLanes][kTurnedColumns][kLanes];
  alignas(64) float spare_[kBlockEntries][2 * kMaxHeadDim + kLanes];
};

}  // namespace outsize::OUTSIZE_ISA
