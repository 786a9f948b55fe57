// Runs some of a layer's experts on their tokens, in one call.
#pragma once

#include <span>
#include <utility>

#include "routing.h"

namespace outsize {

// One of the three matrices of every expert in a layer.
struct ExpertMatrix {
  Format format;
  int64_t rows, columns;
  int64_t offset;  // From the expert's address.
  int64_t slab_rows, slab_bytes;
};

struct ExpertShape {
  ExpertMatrix gate, up, down;

  // The scratch that each grouped row needs.
  int64_t row_floats() const;
};

// Each of `wave` is an expert and its address. Their grouped rows of `out` are written.
void run_experts(const Kernels& kernels, Team& team, const ExpertShape& shape,
                 const Routing& routing, std::span<const std::pair<int, uintptr_t>> wave,
                 const float* x, float* scratch, float* out);

}  // namespace outsize
