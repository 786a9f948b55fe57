#include "routing.h"

#include <algorithm>
#include <numeric>

#include "team.h"

namespace outsize {
namespace {

void softmax(const Kernels& kernels, const float* logits, std::vector<float>& out) {
  const float largest = *std::max_element(logits, logits + out.size());
  kernels.exponentials(logits, largest, 1, out.size(), out.data());
  const float total = std::accumulate(out.begin(), out.end(), 0.f);
  for (float& value : out) value /= total;
}

// By insertion, which gives distinct experts even if the logits are NaN.
void choose(const float* logits, int experts, int top_k, int32_t* chosen) {
  for (int expert = 0; expert < experts; ++expert) {
    int place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < top_k) chosen[place] = chosen[place - 1];
    }
    if (place < top_k) chosen[place] = expert;
  }
}

void group(Routing& routing) {
  std::vector<int32_t> next(routing.experts + 1);
  for (int32_t expert : routing.chosen) ++next[expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  routing.starts = next;
  routing.places.resize(routing.chosen.size());
  routing.sources.resize(routing.chosen.size());
  for (size_t choice = 0; choice < routing.chosen.size(); ++choice) {
    routing.places[choice] = next[routing.chosen[choice]]++;
    routing.sources[routing.places[choice]] = choice / routing.top_k;
  }
}

}  // namespace

void route(const Kernels& kernels, Routing& routing, const float* logits, int64_t tokens,
           float* weights) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> probabilities(experts);
  routing.chosen.resize(tokens * top_k);
  for (int64_t token = 0; token < tokens; ++token, logits += experts, weights += top_k) {
    int32_t* chosen = &routing.chosen[token * top_k];
    choose(logits, experts, top_k, chosen);
    softmax(kernels, logits, probabilities);
    float total = 0;
    for (int i = 0; i < top_k; ++i) total += weights[i] = probabilities[chosen[i]];
    for (int i = 0; i < top_k && routing.normalise; ++i) weights[i] /= total;
  }
  group(routing);
}

void route_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                    const float* weights, const float* gradient, float* out) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> probabilities(experts);
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    const int64_t first = token * top_k;
    const float mean =
        std::inner_product(weights + first, weights + first + top_k, gradient + first, 0.f);
    float* row = out + token * experts;
    if (!routing.normalise) softmax(kernels, logits + token * experts, probabilities);
    for (int e = 0; e < experts; ++e) row[e] = probabilities[e] * -mean;
    for (int64_t choice = first; choice < first + top_k; ++choice) {
      row[routing.chosen[choice]] = weights[choice] * (gradient[choice] - mean);
    }
  }
}

}  // namespace outsize
