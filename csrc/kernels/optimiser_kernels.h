// What each instruction set provides for the optimisers with less state. Plain data only, as in
// kernels.h.
#pragma once

#include "kernels/kernels.h"

namespace outsize {

// The most values of a row whose 8-bit moments share their two scales.
constexpr int64_t kMomentBlock = 256;

// Weights and gradients are `panels` of 16 interleaved rows, as in a slab.
struct Adam8Args {
  float* weights;
  const float* gradients;  // May be the weights, since each is read before its weight is written.
  char* moments;
  int64_t panels, columns;
  uint32_t seed;  // For the rounding. Each update has another.
};

struct OptimiserKernels {
  const Kernels* base;  // Those of the same instruction set.
  void (*adamw8bit)(Team&, const AdamRule&, const Adam8Args&);
  // Makes the rows orthonormal, in order. There may be at most half as many rows as columns.
  void (*orthonormalise)(float* matrix, int64_t rows, int64_t columns);
};

}  // namespace outsize
