// What a matmul does with each finished vector of sums, while that is still in a register.
#pragma once

#include "kernels/elementwise.h"

namespace outsize::OUTSIZE_ISA {

// `row` is the weight's first for this vector. The bits are those of elementwise.h.
OUTSIZE_INLINE void finish_sums(const MatmulArgs& args, int64_t token, int64_t row, F32 sums) {
  const int64_t at = token * args.out_stride + row, left = args.rows - row;
  const Epilogue& epilogue = args.epilogue;
  if (args.bias) sums = sums + load_first(args.bias + row, left);
  if (epilogue.residual) {
    sums = load_first(epilogue.residual + at, left) + sums * splat(epilogue.factor);
  } else if (epilogue.gate) {
    sums = gated(epilogue.gating, load_first(epilogue.gate + at, left), sums);
  }
  store_first(args.out + at, left, sums);
}

// Fetches what `finish_sums` will read and write.
template <int kLocality = 3>
OUTSIZE_INLINE void fetch_results(const MatmulArgs& args, int64_t token, int64_t row) {
  const int64_t at = token * args.out_stride + row;
  const float* other = args.epilogue.residual ? args.epilogue.residual : args.epilogue.gate;
  if (other) __builtin_prefetch(other + at, 0, kLocality);
  __builtin_prefetch(args.out + at, 1, kLocality);
}

}  // namespace outsize::OUTSIZE_ISA
