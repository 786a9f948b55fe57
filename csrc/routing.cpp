#include "routing.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>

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
  for (int expert = 0; expert < rule.experts; ++expert) scores[expert] += offsets[expert];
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

void route(const Kernels& kernels, Routing& routing, const float* logits, const float* offsets,
           int64_t tokens, float* weights) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> scores(experts);
  routing.chosen.resize(tokens * top_k);
  for (int64_t token = 0; token < tokens; ++token, logits += experts, weights += top_k) {
    int32_t* chosen = &routing.chosen[token * top_k];
    (routing.groups ? sigmoid : softmax)(kernels, logits, scores);
    routing.groups ? choose_by_group(routing, scores, offsets, chosen)
                   : choose(logits, experts, top_k, chosen);
    const float total = chosen_total(routing, scores, chosen);
    for (int i = 0; i < top_k; ++i) weights[i] = scores[chosen[i]] / total * routing.scale;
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

void route_gradient(const Kernels& kernels, const Routing& routing, const float* logits,
                    const float* weights, const float* gradient, float* out) {
  FloatMode mode;
  const int experts = routing.experts, top_k = routing.top_k;
  std::vector<float> scores(experts);
  for (int64_t token = 0; token < routing.tokens(); ++token) {
    const int64_t first = token * top_k;
    const float mean =
        std::inner_product(weights + first, weights + first + top_k, gradient + first, 0.f);
    float* row = out + token * experts;
    const int32_t* chosen = &routing.chosen[first];
    if (routing.groups) {
      sigmoid(kernels, logits + token * experts, scores);
      const float total = chosen_total(routing, scores, chosen);
      std::fill_n(row, experts, 0);
      for (int i = 0; i < top_k; ++i) {
        const float score = scores[chosen[i]];
        const float slope = routing.scale * gradient[first + i] - (routing.normalise ? mean : 0);
        row[chosen[i]] = slope / total * score * (1 - score);
      }
      continue;
    }
    if (!routing.normalise) softmax(kernels, logits + token * experts, scores);
    for (int e = 0; e < experts; ++e) row[e] = scores[e] * -mean;
    for (int i = 0; i < top_k; ++i)
      row[chosen[i]] = weights[first + i] * (gradient[first + i] - mean);
  }
}

}  // namespace outsize
