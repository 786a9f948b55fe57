// Which experts each token goes to, and moving rows between token order and expert order.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace outsize {

// A choice is one of a token's `top_k` experts, best first. Grouped rows are the choices ordered by
// expert, and within an expert by token.
struct Routing {
  Routing(int experts, int top_k, bool normalise)
      : experts(experts), top_k(top_k), normalise(normalise), starts(experts + 1) {}

  int64_t tokens() const { return chosen.size() / top_k; }

  int experts, top_k;
  bool normalise;                // Whether the softmax is over the chosen experts only.
  std::vector<int32_t> chosen;   // For each choice: its expert,
  std::vector<int32_t> places;   // and its grouped row.
  std::vector<int32_t> sources;  // For each grouped row, its token.
  std::vector<int32_t> starts;   // Each expert's first grouped row, and then their end.
};

// Ties go to the lower index. `weights` gets each choice's weight.
void route(const Kernels& kernels, Routing& routing, const float* logits, int64_t tokens,
           float* weights);

void route_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                    const float* weights, const float* gradient, float* out);

}  // namespace outsize
