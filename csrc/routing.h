// Which experts each token goes to, and moving rows between token order and expert order.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace outsize {

// Without groups, an expert's score is its share of a softmax. With them it is DeepSeek's: a
// sigmoid, and only experts in the `top_groups` whose two best add up highest may be chosen.
struct RoutingRule {
  int experts, top_k;
  bool normalise;  // Whether the chosen experts' scores are scaled to add up to 1.
  int groups, top_groups;
  float scale;         // On every weight, with groups.
  bool root_softplus;  // With groups, whether a score is sqrt(softplus) rather than a sigmoid.
  bool hashed;         // Whether the choices are given, as floats after each token's logits.

  int columns() const { return experts + hashed * top_k; }
};

// A choice is one of a token's `top_k` experts, best first. Grouped rows are the choices ordered by
// expert, and within an expert by token.
struct Routing : RoutingRule {
  explicit Routing(RoutingRule rule) : RoutingRule(rule), starts(experts + 1) {}

  int64_t tokens() const { return chosen.size() / top_k; }
  int64_t rows(int expert) const { return starts[expert + 1] - starts[expert]; }

  std::vector<int32_t> chosen;   // For each choice: its expert,
  std::vector<int32_t> places;   // and its grouped row.
  std::vector<int32_t> sources;  // For each grouped row, its token.
  std::vector<int32_t> starts;   // Each expert's first grouped row, and then their end.
};

// Ties go to the lower index. `weights` gets each choice's weight. `per_expert` may be null. With
// groups it is added to the scores for choosing, but not for weighing. Without, it scales weights.
void route(const Kernels& kernels, Routing& routing, const float* logits, const float* per_expert,
           int64_t tokens, float* weights);

// For choices that were made elsewhere, as on a GPU.
void assign(Routing& routing, std::span<const int32_t> chosen);

// In place, makes `weights` and their `gradient` those from before each expert's scale. `to_scales`
// gets each token's share of the scales' gradient.
void unscale_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                      const float* scales, float* weights, float* gradient, float* to_scales);

void route_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                    const float* weights, const float* gradient, float* out);

}  // namespace outsize
