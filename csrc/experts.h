// Runs some of a layer's experts on their tokens, in one call.
#pragma once

#include <span>
#include <utility>

#include "routing.h"

namespace outsize {

// One of the three matrices of every expert in a layer.
struct ExpertMatrix {
  Format format;
  int64_t rows, columns, slab_rows;
  std::vector<std::vector<int64_t>> offsets;  // Of each slab, from its expert's address.
};

struct ExpertShape {
  ExpertMatrix gate, up, down;
  Gating gating;

  // The scratch that each grouped row needs.
  int64_t row_floats() const;
};

// Each of `wave` is an expert and its address. Their grouped rows of `out` are written. `biases` is
// empty, or has the three of each expert in the wave.
void run_experts(const Kernels& kernels, Team& team, const ExpertShape& shape,
                 const Routing& routing, std::span<const std::pair<int, uintptr_t>> wave,
                 std::span<const uintptr_t> biases, const float* x, float* scratch, float* out);

}  // namespace outsize
