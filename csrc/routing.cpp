#include "routing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "scalar_math.h"
#include "team.h"

namespace outsize {
namespace {

void softmax(const Kernels& kernels, const float* logits, std::vector<float>& out) {
  const float largest = *std::max_element(logits, logits + out.size());
  kernels.exponentials(logits, largest, 1, out.size(), out.data());
  const float total = std::accumulate(out.begin(), out.end(), 0.f);
  for (float& value : out) value /= total;
}

void sigmoid(const Kernels& kernels, const float* logits, std::vector<float>& out) {
  kernels.exponentials(logits, 0, -1, out.size(), out.data());
  for (float& value : out) value = 1 / (1 + value);
}

void root_softplus(const Kernels& kernels, const float* logits, std::vector<float>& out) {
  std::transform(logits, logits + out.size(), out.begin(), [](float x) { return std::abs(x); });
  kernels.exponentials(out.data(), 0, -1, out.size(), out.data());
  for (float& value : out) {
    const float rest = value > 1e-7f ? logarithm(1.0 + value) : value;
    value = std::sqrt(std::max(*logits++, 0.f) + rest);
  }
}

void score(const Kernels& kernels, const RoutingRule& rule, const float* logits,
           std::vector<float>& out) {
  (rule.root_softplus ? root_softplus : rule.groups ? sigmoid : softmax)(kernels, logits, out);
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

void choose_by_group(const RoutingRule& rule, std::vector<float> scores, const float* offsets,
                     int32_t* chosen) {
  const int size = rule.experts / rule.groups;
  for (int expert = 0; offsets && expert < rule.experts; ++expert)
    scores[expert] += offsets[expert];
  std::vector<float> merits(rule.groups);
  for (int group = 0; group < rule.groups; ++group) {
    int32_t best[2];
    choose(&scores[group * size], size, 2, best);
    merits[group] = scores[group * size + best[0]] + scores[group * size + best[1]];
  }
  std::vector<int32_t> order(rule.groups);
  choose(merits.data(), rule.groups, rule.groups, order.data());
  for (int place = rule.top_groups; place < rule.groups; ++place) {
    std::fill_n(&scores[order[place] * size], size, -std::numeric_limits<float>::infinity());
  }
  choose(scores.data(), rule.experts, rule.top_k, chosen);
}

float chosen_total(const RoutingRule& rule, const std::vector<float>& scores,
                   const int32_t* chosen) {
  float total = 0;
  for (int i = 0; i < rule.top_k; ++i) total += scores[chosen[i]];
  return !rule.normalise ? 1 : rule.groups ? total + 1e-20f : total;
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

void route(const Kernels& kernels, Routing& routing, const float* logits, const float* per_expert,
           int64_t tokens, float* weights) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> scores(experts);
  routing.chosen.resize(tokens * top_k);
  for (int64_t token = 0; token < tokens; ++token, logits += routing.columns(), weights += top_k) {
    int32_t* chosen = &routing.chosen[token * top_k];
    score(kernels, routing, logits, scores);
    if (routing.hashed) {
      for (int i = 0; i < top_k; ++i) {
        const float given = logits[experts + i];
        chosen[i] = given >= 0 && given < experts ? given : 0;
      }
    } else {
      routing.groups ? choose_by_group(routing, scores, per_expert, chosen)
                     : choose(logits, experts, top_k, chosen);
    }
    const float total = chosen_total(routing, scores, chosen);
    for (int i = 0; i < top_k; ++i) {
      const float scale = per_expert && !routing.groups ? per_expert[chosen[i]] : routing.scale;
      weights[i] = scores[chosen[i]] / total * scale;
    }
  }
  group(routing);
}

void assign(Routing& routing, std::span<const int32_t> chosen) {
  for (int32_t expert : chosen) {
    if (expert < 0 || expert >= routing.experts) throw std::out_of_range("no such expert");
  }
  routing.chosen.assign(chosen.begin(), chosen.end());
  group(routing);
}

void unscale_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                      const float* scales, float* weights, float* gradient, float* to_scales) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> scores(experts);
  std::fill_n(to_scales, routing.tokens() * experts, 0);
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    const int32_t* chosen = &routing.chosen[token * top_k];
    softmax(kernels, logits + token * experts, scores);
    const float total = chosen_total(routing, scores, chosen);
    for (int i = 0; i < top_k; ++i, ++weights, ++gradient) {
      *weights = scores[chosen[i]] / total;
      to_scales[token * experts + chosen[i]] = *gradient * *weights;
      *gradient *= scales[chosen[i]];
    }
  }
}

void route_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                    const float* weights, const float* gradient, float* out) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> scores(experts), opens(experts);
  for (int64_t token = 0; token < routing.tokens(); ++token, logits += routing.columns()) {
    const int64_t first = token * top_k;
    const float mean =
        std::inner_product(weights + first, weights + first + top_k, gradient + first, 0.f);
    float* row = out + token * routing.columns();
    const int32_t* chosen = &routing.chosen[first];
    if (routing.groups) {
      score(kernels, routing, logits, scores);
      if (routing.root_softplus) sigmoid(kernels, logits, opens);
      const float total = chosen_total(routing, scores, chosen);
      std::fill_n(row, routing.columns(), 0);
      for (int i = 0; i < top_k; ++i) {
        const float own = scores[chosen[i]];
        const float slope = routing.scale * gradient[first + i] - (routing.normalise ? mean : 0);
        if (!routing.root_softplus) {
          row[chosen[i]] += slope / total * own * (1 - own);
        } else if (own > 0) {
          row[chosen[i]] += slope / total * opens[chosen[i]] / (2 * own);
        }
      }
      continue;
    }
    if (!routing.normalise) softmax(kernels, logits, scores);
    for (int e = 0; e < experts; ++e) row[e] = scores[e] * -mean;
    for (int i = 0; i < top_k; ++i)
      row[chosen[i]] = weights[first + i] * (gradient[first + i] - mean);
  }
}

}  // namespace outsize
