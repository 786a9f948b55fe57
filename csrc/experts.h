// Runs some of a layer's experts on their tokens, in one call.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "routing.h"

namespace outsize {

// One of the matrices of every expert in a layer.
struct ExpertMatrix {
  Format format;
  Activations activations;
  int64_t rows, columns, slab_rows;

  int64_t slabs() const { return (rows + slab_rows - 1) / slab_rows; }
};

// A MoE layer's experts, as one store has them.
struct ExpertLayer {
  std::vector<ExpertMatrix> matrices;  // A gate, if they have one, then `up` and `down`.
  Gating gating;
  std::vector<int> numbers;       // Each expert's in the cache, or -1 if it is another's.
  std::vector<uintptr_t> biases;  // None, or one for each matrix of each expert.
};

// An adapter's update of every expert's `down`, or else of its other matrices, for a run of tokens.
struct ExpertUpdate {
  int64_t first_token, end_token;
  bool of_down;
  int64_t rank;
  float scale;
  const uintptr_t* blocks;  // For each expert: A, and then each matrix's B, transposed.
};

// Experts that are at hand: each one's place in its layer, and the addresses of its gate's, up's
// and down's slabs.
using Wave = std::vector<std::pair<int, std::vector<uintptr_t>>>;

// The scratch that each grouped row needs, if the gates have that shape.
int64_t expert_row_floats(int64_t rows, int64_t columns);

// Writes the wave's grouped rows of `out`.
void run_experts(const Kernels& kernels, Team& team, const ExpertLayer& layer,
                 const Routing& routing, const Wave& wave, std::span<const ExpertUpdate> updates,
                 const float* x, float* scratch, float* out);

}  // namespace outsize
