// A short causal convolution of each column, and then silu. Its state is a ring of recent inputs.
#pragma once

#include "kernels/loops.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

// One vector of columns.
class Convolution {
 public:
  Convolution(const ConvolutionArgs& args, int64_t column)
      : args_(args), column_(column), count_(lesser(kLanes, args.columns - column)) {
    gather(args.taps, taps_);
  }

  void forward(const Run& run) {
    open(run);
    for (int64_t position = run.start; position < run.end; ++position) {
      const F32 sum = advance(run, position);
      store_first(at(args_.out, run.row(position)), count_, sum / divisor(sum));
    }
    const int64_t kept = greater(0, run.firm() + 1 - args_.width);
    for (int64_t position = kept; position < run.end; ++position) {
      float values[kLanes];
      store(values, input(run, position));
      run.write(slot(position), count_, values);
    }
  }

  // Here `out` gets the input's gradient. That of the taps is one chain in token order.
  void backward(const float* gradient, float* to_taps) {
    F32 sums[kMaxTaps] = {};
    if (to_taps) gather(to_taps, sums);
    for (int64_t number = 0; number < args_.runs.count; ++number) {
      const Run run(args_.runs, number);
      open(run);
      for (int64_t position = run.start; position < run.end; ++position) {
        const F32 sum = advance(run, position), sigmoid = splat(1) / divisor(sum);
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
  static F32 divisor(F32 sum) { return splat(1) + exp(zero() - sum); }

  template <class Float>
  Float* at(Float* matrix, int64_t row) const {
    return matrix + row * args_.columns + column_;
  }

  int64_t slot(int64_t position) const {
    return position % (kStateLag + args_.width - 1) * args_.columns + column_;
  }

  void gather(const float* by_column, F32* by_tap) const {
    for (int64_t tap = 0; tap < args_.width; ++tap) {
      float lanes[kLanes] = {};
      for (int64_t i = 0; i < count_; ++i) lanes[i] = by_column[(column_ + i) * args_.width + tap];
      by_tap[tap] = load(lanes);
    }
  }

  F32 input(const Run& run, int64_t position) const {
    if (position < 0) return zero();
    if (!run.is_stored(position)) return load_first(at(args_.x, run.row(position)), count_);
    float values[kLanes] = {};
    run.read(slot(position), count_, values);
    return load(values);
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
  const int64_t floats = 8 * kLanes * args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(args.columns, kLanes), floats, [&](int64_t vector) {
    Convolution columns(args, vector * kLanes);
    for (int64_t number = 0; number < args.runs.count; ++number) {
      columns.forward(Run(args.runs, number));
    }
  });
}

inline void convolve_gradient(Team& team, const ConvolutionArgs& args, const float* gradient,
                              float* to_taps) {
  const int64_t floats = 8 * kLanes * args.runs.bounds[args.runs.count];
  parallel_rows(team, ceil_div(args.columns, kLanes), floats, [&](int64_t vector) {
    Convolution(args, vector * kLanes).backward(gradient, to_taps);
  });
}

}  // namespace outsize::OUTSIZE_ISA
