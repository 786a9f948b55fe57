#include "plain_factors.h"

#include <algorithm>

namespace outsize {
namespace {

constexpr int kSums = 16;  // A dot product has so many running sums, which take columns in turn.
constexpr int64_t kItemRows = 16, kItemColumns = 512;
constexpr int64_t kBlockDepth = 8;  // So many rows of an item's columns stay in the L1 cache.

template <int kLanes>
struct Vectors {
  typedef float Type __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

// Calls `work` with the number of floats in this CPU's vectors, compiled for those.
template <class Work>
void with_widest(const Work& work) {
#if defined(__x86_64__)
  const auto with_avx512 = [&]
      __attribute__((target("avx512f"), flatten)) { work.template operator()<16>(); };
  const auto with_avx2 = [&]
      __attribute__((target("avx2"), flatten)) { work.template operator()<8>(); };
  if (__builtin_cpu_supports("avx512f")) return with_avx512();
  if (__builtin_cpu_supports("avx2")) return with_avx2();
#endif
  work.template operator()<4>();
}

// Of `x` with each of some consecutive rows.
template <int kLanes, int kRows>
void dot_products(const float* x, const float* rows, int64_t columns, float* out) {
  using Vector = typename Vectors<kLanes>::Type;
  constexpr int kParts = kSums / kLanes;
  Vector sums[kRows][kParts] = {};
  const int64_t whole = columns / kSums * kSums;
  for (int64_t column = 0; column < whole; column += kSums) {
    _Pragma("GCC unroll 4") for (int row = 0; row < kRows; ++row) {
      _Pragma("GCC unroll 4") for (int part = 0; part < kParts; ++part) {
        const int64_t at = column + part * kLanes;
        sums[row][part] += *reinterpret_cast<const Vector*>(x + at) *
                           *reinterpret_cast<const Vector*>(rows + row * columns + at);
      }
    }
  }
  _Pragma("GCC unroll 4") for (int row = 0; row < kRows; ++row) {
    float lanes[kSums];
    for (int part = 0; part < kParts; ++part) {
      *reinterpret_cast<Vector*>(lanes + part * kLanes) = sums[row][part];
    }
    for (int64_t column = whole; column < columns; ++column) {
      lanes[column - whole] += x[column] * rows[row * columns + column];
    }
    for (int half = kSums / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    out[row] = lanes[0];
  }
}

// out += left @ right, where `right` and `out` have rows of `columns` floats.
struct Product {
  const float* left;
  int64_t row_step, depth_step;
  const float* right;
  float* out;
  int64_t rows, columns, depth;
};

template <int kLanes>
void add_to_row(const Product& product, int64_t row, int64_t first, int64_t end,
                int64_t first_depth, int64_t end_depth) {
  using Vector = typename Vectors<kLanes>::Type;
  constexpr int kParts = 4;
  const float* left = product.left + row * product.row_step;
  float* out = product.out + row * product.columns;
  int64_t column = first;
  for (; column + kParts * kLanes <= end; column += kParts * kLanes) {
    Vector* const results = reinterpret_cast<Vector*>(out + column);
    Vector sums[kParts] = {results[0], results[1], results[2], results[3]};
    for (int64_t k = first_depth; k < end_depth; ++k) {
      const Vector* right =
          reinterpret_cast<const Vector*>(product.right + k * product.columns + column);
      const float value = left[k * product.depth_step];
      _Pragma("GCC unroll 4") for (int part = 0; part < kParts; ++part) {
        sums[part] += right[part] * value;
      }
    }
    _Pragma("GCC unroll 4") for (int part = 0; part < kParts; ++part) results[part] = sums[part];
  }
  for (int64_t k = first_depth; column < end && k < end_depth; ++k) {
    for (int64_t rest = column; rest < end; ++rest) {
      out[rest] += product.right[k * product.columns + rest] * left[k * product.depth_step];
    }
  }
}

void add_product(Team& team, const Product& product) {
  const int64_t across = (product.columns + kItemColumns - 1) / kItemColumns;
  team.run((product.rows + kItemRows - 1) / kItemRows * across, [&](int64_t item) {
    const int64_t first_row = item / across * kItemRows, first = item % across * kItemColumns;
    const int64_t end_row = std::min(product.rows, first_row + kItemRows);
    const int64_t end = std::min(product.columns, first + kItemColumns);
    with_widest([&]<int kLanes>() {
      for (int64_t k = 0; k < product.depth; k += kBlockDepth) {
        for (int64_t row = first_row; row < end_row; ++row) {
          add_to_row<kLanes>(product, row, first, end, k, std::min(product.depth, k + kBlockDepth));
        }
      }
    });
  });
}

}  // namespace

void project(Team& team, const float* x, const int32_t* rows, int64_t tokens, PlainFactor factor,
             float scale, float* low, bool fresh) {
  team.run((tokens + kItemRows - 1) / kItemRows, [&](int64_t item) {
    const int64_t first = item * kItemRows, end = std::min(tokens, first + kItemRows);
    with_widest([&]<int kLanes>() {
      constexpr int kTogether = kLanes == 4 ? 2 : 4;  // As many as there are registers for.
      for (int64_t k = 0, count; k < factor.rank; k += count) {
        count = k + kTogether <= factor.rank ? kTogether : 1;
        const float* own_rows = factor.at + k * factor.columns;
        for (int64_t token = first; token < end; ++token) {
          const float* own = x + (rows ? rows[token] : token) * factor.columns;
          float found[kTogether] = {}, *results = low + token * factor.rank + k;
          count == 1 ? dot_products<kLanes, 1>(own, own_rows, factor.columns, found)
                     : dot_products<kLanes, kTogether>(own, own_rows, factor.columns, found);
          for (int64_t row = 0; row < count; ++row) {
            results[row] = (fresh ? 0 : results[row]) + scale * found[row];
          }
        }
      }
    });
  });
}

void add_expanded(Team& team, const float* low, int64_t tokens, PlainFactor factor, float* out) {
  add_product(team, {low, factor.rank, 1, factor.at, out, tokens, factor.columns, factor.rank});
}

void factor_gradient(Team& team, const float* low, const float* x, int64_t tokens, PlainFactor sums,
                     bool fresh) {
  if (fresh) std::fill_n(sums.at, sums.rank * sums.columns, 0.0f);
  add_product(team, {low, 1, sums.rank, x, sums.at, sums.rank, sums.columns, tokens});
}

}  // namespace outsize
