// A short causal convolution of each column, and then silu. Its state is a ring of recent inputs.
#pragma once

#include "kernels/loops.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE F32 silu_divisor(F32 sum) { return splat(1) + exp(zero() - sum); }

// A block of columns, wide enough that each token's part of it is worth a look-up and a fetch.
class Convolution {
 public:
  static constexpr int64_t kColumns = 256;

  Convolution(const ConvolutionArgs& args, int64_t column)
      : args_(args), column_(column), count_(lesser(kColumns, args.columns - column)) {
    with_constant<kMaxTaps>(args.width, [&]<int kWidth>() {
      const float* by_column = args.taps + column * kWidth;
      for (int64_t i = 0, count = count_; i < count; ++i) {
        OUTSIZE_UNROLL for (int tap = 0; tap < kWidth; ++tap) taps_[tap][i] =
            by_column[i * kWidth + tap];
      }
    });
  }

  void forward(const Run& run) {
    const int64_t width = args_.width, count = count_;
    const float* window[kMaxTaps];
    float copies[kMaxTaps][kColumns];
    for (int64_t tap = 1; tap < width; ++tap) {
      window[tap] = input(run, run.start + tap - width, copies[tap]);
    }
    for (int64_t position = run.start; position < run.end; ++position) {
      for (int64_t tap = 1; tap < width; ++tap) window[tap - 1] = window[tap];
      window[width - 1] = input(run, position, nullptr);
      const float* ahead = input(run, lesser(position + 2, run.end - 1), nullptr);
      float* out = args_.out + run.row(position) * args_.columns + column_;
      for (int64_t i = 0; i < count; i += kLanes) {
        __builtin_prefetch(ahead + i);
        F32 sum = zero();
        for (int64_t tap = 0; tap < width; ++tap) {
          sum = fma(load_first(taps_[tap] + i, count - i), load_first(window[tap] + i, count - i),
                    sum);
        }
        store_first(out + i, count - i, sum / silu_divisor(sum));
      }
    }
    for (int64_t position = greater(0, run.firm() + 1 - width); position < run.end; ++position) {
      const float* values = input(run, position, copies[0]);
      if (values != run.target(slot(position), count)) run.write(slot(position), count, values);
    }
  }

 private:
  static constexpr float kZeros[kColumns] = {};

  int64_t slot(int64_t position) const {
    return position % (kStateLag + args_.width - 1) * args_.columns + column_;
  }

  // `copy` is for stored inputs that cross pages.
  const float* input(const Run& run, int64_t position, float* copy) const {
    if (position < 0) return kZeros;
    if (!run.is_stored(position)) return args_.x + run.row(position) * args_.columns + column_;
    if (const float* stored = run.source(slot(position), count_)) return stored;
    run.read(slot(position), count_, copy);
    return copy;
  }

  const ConvolutionArgs& args_;
  const int64_t column_, count_;
  alignas(64) float taps_[kMaxTaps][kColumns];
};

// The backward pass of one vector of columns, which has no stored state.
class ConvolutionGradient {
 public:
  ConvolutionGradient(const ConvolutionArgs& args, int64_t column)
      : args_(args), column_(column), count_(lesser(kLanes, args.columns - column)) {
    gather(args.taps, taps_);
  }

  // Here `out` gets the input's gradient. That of the taps is one chain in token order.
  void backward(const float* gradient, float* to_taps) {
    F32 sums[kMaxTaps] = {};
    if (to_taps) gather(to_taps, sums);
    for (int64_t number = 0; number < args_.runs.count; ++number) {
      const Run run(args_.runs, number);
      open(run);
      for (int64_t position = run.start; position < run.end; ++position) {
        const F32 sum = advance(run, position), sigmoid = splat(1) / silu_divisor(sum);
        const F32 slope = load_first(at(gradient, run.row(position)), count_) * sigmoid *
                          fma(sum, splat(1) - sigmoid, splat(1));
        store_first(at(args_.out, run.row(position)), count_, zero());
        for (int64_t tap = greater(0, args_.width - 1 - position); tap < args_.width; ++tap) {
          float* share = at(args_.out, run.row(position + tap + 1 - args_.width));
          store_first(share, count_, fma(slope, taps_[tap], load_first(share, count_)));
          sums[tap] = fma(slope, window_[tap], sums[tap]);
        }
      }
    }
    for (int64_t tap = 0; to_taps && tap < args_.width; ++tap) {
      float lanes[kLanes];
      store(lanes, sums[tap]);
      for (int64_t i = 0; i < count_; ++i) to_taps[(column_ + i) * args_.width + tap] = lanes[i];
    }
  }

 private:
  template <class Float>
  Float* at(Float* matrix, int64_t row) const {
    return matrix + row * args_.columns + column_;
  }

  void gather(const float* by_column, F32* by_tap) const {
    for (int64_t tap = 0; tap < args_.width; ++tap) {
      float lanes[kLanes] = {};
      for (int64_t i = 0; i < count_; ++i) lanes[i] = by_column[(column_ + i) * args_.width + tap];
      by_tap[tap] = load(lanes);
    }
  }

  F32 input(const Run& run, int64_t position) const {
    return position < 0 ? zero() : load_first(at(args_.x, run.row(position)), count_);
  }

  void open(const Run& run) {
    for (int64_t tap = 1; tap < args_.width; ++tap) {
      window_[tap] = input(run, run.start + tap - args_.width);
    }
  }

  F32 advance(const Run& run, int64_t position) {
    F32 sum = zero();
    for (int64_t tap = 0; tap < args_.width; ++tap) {
      window_[tap] = tap + 1 < args_.width ? window_[tap + 1] : input(run, position);
      sum = fma(taps_[tap], window_[tap], sum);
    }
    return sum;
  }

  const ConvolutionArgs& args_;
  const int64_t column_, count_;
  F32 taps_[kMaxTaps], window_[kMaxTaps];
};

inline void convolve(Team& team, const ConvolutionArgs& args) {
  constexpr int64_t kColumns = Convolution::kColumns;
  const int64_t floats = 8 * kColumns * args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(args.columns, kColumns), floats, [&](int64_t block) {
    Convolution columns(args, block * kColumns);
    for (int64_t number = 0; number < args.runs.count; ++number) {
      columns.forward(Run(args.runs, number));
    }
  });
}

inline void convolve_gradient(Team& team, const ConvolutionArgs& args, const float* gradient,
                              float* to_taps) {
  const int64_t floats = 8 * kLanes * args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(args.columns, kLanes), floats, [&](int64_t vector) {
    ConvolutionGradient(args, vector * kLanes).backward(gradient, to_taps);
  });
}

}  // namespace outsize::OUTSIZE_ISA
