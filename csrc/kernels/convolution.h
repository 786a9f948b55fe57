// A short causal convolution of each column. Its state is a ring of recent inputs.
#pragma once

#include "kernels/loops.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE F32 silu_divisor(F32 sum) { return splat(1) + exp(zero() - sum); }

// Where taps lie. They are counted from the oldest input's, which is the order of every sum.
struct TapPlaces : ConvolutionShape {
  int64_t lag(int64_t tap) const { return (width - 1 - tap) * dilation; }
  int64_t head_dim() const { return columns / heads; }
  int64_t of_column(int64_t column, int64_t tap) const {
    return heads ? (width - 1 - tap) * columns + column : column * width + tap;
  }
  int64_t of_head(int64_t row, int64_t head, int64_t tap) const {
    return (row * heads + head) * width + width - 1 - tap;
  }
};

// A block of columns, wide enough that each token's part of it is worth a look-up and a fetch.
class Convolution {
 public:
  static constexpr int64_t kColumns = 256;

  Convolution(const ConvolutionArgs& args, int64_t column)
      : args_(args),
        at_{args.shape},
        column_(column),
        count_(lesser(kColumns, at_.columns - column)) {
    if (at_.heads) return;
    with_constant<kMaxTaps>(at_.width, [&]<int kWidth>() {
      const float* by_column = args.taps + column * kWidth;
      for (int64_t i = 0, count = count_; i < count; ++i) {
        OUTSIZE_UNROLL for (int tap = 0; tap < kWidth; ++tap) taps_[tap][i] =
            by_column[i * kWidth + tap];
      }
    });
  }

  void forward(const Run& run) {
    const int64_t width = at_.width, count = count_;
    const float *window[kMaxTaps], *bias = args_.bias ? args_.bias + column_ : kZeros;
    const bool silu = at_.silu;
    float copies[kMaxTaps][kColumns];
    for (int64_t position = run.start; position < run.end; ++position) {
      for (int64_t tap = 0; tap < width; ++tap) {
        window[tap] = input(run, position - at_.lag(tap), copies[tap]);
      }
      if (at_.heads) use_taps_of(run.row(position));
      const float* ahead = input(run, lesser(position + 2, run.end - 1), nullptr);
      float* out = args_.out + run.row(position) * at_.columns + column_;
      for (int64_t i = 0; i < count; i += kLanes) {
        __builtin_prefetch(ahead + i);
        F32 sum = load_first(bias + i, count - i);
        for (int64_t tap = 0; tap < width; ++tap) {
          sum = fma(load_first(taps_[tap] + i, count - i), load_first(window[tap] + i, count - i),
                    sum);
        }
        store_first(out + i, count - i, silu ? sum / silu_divisor(sum) : sum);
      }
    }
    for (int64_t position = greater(0, run.firm() - at_.lag(0)); position < run.end; ++position) {
      const float* values = input(run, position, copies[0]);
      if (values != run.target(slot(position), count)) run.write(slot(position), count, values);
    }
  }

 private:
  static constexpr float kZeros[kColumns] = {};

  int64_t slot(int64_t position) const {
    return position % (kStateLag + at_.lag(0)) * at_.columns + column_;
  }

  void use_taps_of(int64_t row) {
    const int64_t dim = at_.head_dim();
    for (int64_t head = column_ / dim; head * dim < column_ + count_; ++head) {
      const int64_t end = lesser(count_, (head + 1) * dim - column_);
      for (int64_t tap = 0; tap < at_.width; ++tap) {
        const float* fixed = args_.taps + at_.of_column(column_, tap);
        const float own = args_.token_taps[at_.of_head(row, head, tap)];
        for (int64_t i = greater(0, head * dim - column_); i < end; ++i) {
          taps_[tap][i] = fixed[i] + own;
        }
      }
    }
  }

  // `copy` is for stored inputs that cross pages.
  const float* input(const Run& run, int64_t position, float* copy) const {
    if (position < 0) return kZeros;
    if (!run.is_stored(position)) return args_.x + run.row(position) * at_.columns + column_;
    if (const float* stored = run.source(slot(position), count_)) return stored;
    run.read(slot(position), count_, copy);
    return copy;
  }

  const ConvolutionArgs& args_;
  const TapPlaces at_;
  const int64_t column_, count_;
  alignas(64) float taps_[kMaxTaps][kColumns];
};

// The backward pass of one vector of columns, which has no stored state.
class ConvolutionGradient {
 public:
  ConvolutionGradient(const ConvolutionArgs& args, int64_t column)
      : args_(args),
        at_{args.shape},
        column_(column),
        count_(lesser(kLanes, at_.columns - column)) {
    gather(args.taps, taps_);
    for (int64_t i = 0; at_.heads && i < count_; ++i) heads_[i] = (column + i) / at_.head_dim();
  }

  // Here `out` gets the input's gradient. That of the taps is one chain in token order.
  void backward(const ConvolutionSlopes& slopes) {
    const F32 bias = args_.bias ? load_first(args_.bias + column_, count_) : zero();
    F32 sums[kMaxTaps] = {}, window[kMaxTaps], taps[kMaxTaps];
    if (slopes.to_taps) gather(slopes.to_taps, sums);
    for (int64_t number = 0; number < args_.runs.count; ++number) {
      const Run run(args_.runs, number);
      for (int64_t position = run.start; position < run.end; ++position) {
        const int64_t row = run.row(position);
        F32 sum = bias, slope = load_first(at(slopes.gradient, row), count_);
        for (int64_t tap = 0; tap < at_.width; ++tap) {
          window[tap] = input(run, position - at_.lag(tap));
          taps[tap] = at_.heads ? taps_[tap] + token_tap(row, tap) : taps_[tap];
          sum = fma(taps[tap], window[tap], sum);
        }
        if (at_.silu) {
          const F32 sigmoid = splat(1) / silu_divisor(sum);
          slope = slope * sigmoid * fma(sum, splat(1) - sigmoid, splat(1));
        }
        if (slopes.to_sums) store_first(at(slopes.to_sums, row), count_, slope);
        store_first(at(args_.out, row), count_, zero());
        for (int64_t tap = 0; tap < at_.width; ++tap) {
          if (position < at_.lag(tap)) continue;
          float* share = at(args_.out, run.row(position - at_.lag(tap)));
          store_first(share, count_, fma(slope, taps[tap], load_first(share, count_)));
          sums[tap] = fma(slope, window[tap], sums[tap]);
        }
      }
    }
    for (int64_t tap = 0; slopes.to_taps && tap < at_.width; ++tap) {
      float lanes[kLanes];
      store(lanes, sums[tap]);
      for (int64_t i = 0; i < count_; ++i)
        slopes.to_taps[at_.of_column(column_ + i, tap)] = lanes[i];
    }
  }

 private:
  template <class Float>
  Float* at(Float* matrix, int64_t row) const {
    return matrix + row * at_.columns + column_;
  }

  void gather(const float* stored, F32* by_tap) const {
    for (int64_t tap = 0; tap < at_.width; ++tap) {
      float lanes[kLanes] = {};
      for (int64_t i = 0; i < count_; ++i) lanes[i] = stored[at_.of_column(column_ + i, tap)];
      by_tap[tap] = load(lanes);
    }
  }

  F32 token_tap(int64_t row, int64_t tap) const {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = args_.token_taps[at_.of_head(row, heads_[i], tap)];
    return load(lanes);
  }

  F32 input(const Run& run, int64_t position) const {
    return position < 0 ? zero() : load_first(at(args_.x, run.row(position)), count_);
  }

  const ConvolutionArgs& args_;
  const TapPlaces at_;
  const int64_t column_, count_;
  int64_t heads_[kLanes] = {};  // Each column's.
  F32 taps_[kMaxTaps];
};

inline void convolve(Team& team, const ConvolutionArgs& args) {
  constexpr int64_t kColumns = Convolution::kColumns;
  const int64_t floats = 8 * kColumns * args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(args.shape.columns, kColumns), floats, [&](int64_t block) {
    Convolution columns(args, block * kColumns);
    for (int64_t number = 0; number < args.runs.count; ++number) {
      columns.forward(Run(args.runs, number));
    }
  });
}

inline void convolve_gradient(Team& team, const ConvolutionArgs& args,
                              const ConvolutionSlopes& slopes) {
  const TapPlaces at{args.shape};
  const int64_t tokens = args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(at.columns, kLanes), 8 * kLanes * tokens, [&](int64_t vector) {
    ConvolutionGradient(args, vector * kLanes).backward(slopes);
  });
  if (!at.heads) return;
  parallel_for(team, args.runs.count * at.heads, [&](int64_t item) {
    const Run run(args.runs, item / at.heads);
    const int64_t head = item % at.heads, dim = at.head_dim();
    const auto place = [&](int64_t position) {
      return run.row(position) * at.columns + head * dim;
    };
    for (int64_t position = run.start; position < run.end; ++position) {
      for (int64_t tap = 0; tap < at.width; ++tap) {
        const int64_t seen = position - at.lag(tap);
        slopes.to_token_taps[at.of_head(run.row(position), head, tap)] =
            seen < 0 ? 0
                     : inner_product(slopes.to_sums + place(position), args.x + place(seen), dim);
      }
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
