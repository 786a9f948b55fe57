// Chooses a token from one row of logits.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace outsize {

// Applied in this order. Token ids must lie within the row.
struct SamplingRule {
  std::vector<std::pair<int32_t, float>> biases;
  float repetition_penalty, frequency_penalty, presence_penalty;
  float temperature;  // 0 takes the largest logit.
  float min_p;
  int64_t top_k;  // 0 for no limit.
  float top_p;
  uint64_t seed;
};

// The noise depends on (seed, choice, position, token) alone. Ties go to the lower id.
// `history` holds the prompt and then the output, and is read only for penalties.
int32_t sample(const Kernels& kernels, Team& team, std::span<const float> logits,
               const SamplingRule& rule, uint64_t choice, uint64_t position,
               std::span<const int32_t> history, size_t prompt_length);

// The ids of the `count` largest values, largest first.
std::vector<int32_t> largest(std::span<const float> values, size_t count);

// A token's place in that order, from 1.
int64_t rank(std::span<const float> values, int32_t token);

}  // namespace outsize
