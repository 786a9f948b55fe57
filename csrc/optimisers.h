// The optimisers that keep less state than AdamW does.
#pragma once

#include "kernels/optimiser_kernels.h"

namespace outsize {

// Those that go with a build of the other kernels.
const OptimiserKernels& optimiser_kernels(const Kernels& kernels);

// The size of the 8-bit moments of `panels` of 16 rows.
int64_t moment_bytes(int64_t panels, int64_t columns);

// A slab, whose shorter side GaLore projects to `rank`.
struct Projection {
  int64_t rows, columns, rank;

  int64_t shorter() const { return rows < columns ? rows : columns; }
  int64_t longer() const { return rows < columns ? columns : rows; }
  int64_t vectors() const;  // Those of 16 floats that the projected gradient fills.
  int64_t moment_bytes() const;
  int64_t projector_bytes() const;
};

struct GaloreArgs {
  Projection shape;
  int64_t number, update_steps;  // This update's, from 1, and how many a projector lasts.
  float *weights, *gradient;     // The gradient is overwritten.
  char *moments, *projector;     // Both start as zeros.
  float* workspace;              // For the projected gradient.
};

// Gives whether the projector has changed.
bool galore(const Kernels& kernels, Team& team, const AdamRule& rule, const GaloreArgs& args);

}  // namespace outsize
