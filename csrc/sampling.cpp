#include "sampling.h"

#include <algorithm>
#include <numeric>

#include "scalar_math.h"
#include "team.h"

namespace outsize {
namespace {

auto descending(std::span<const float> values) {
  return [values](int32_t a, int32_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
}

// One step of SplitMix64 (Steele, Lea and Flood, 2014), `index` steps on from `state`.
uint64_t mix(uint64_t state, uint64_t index) {
  uint64_t z = state + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// The tokens that one thread races at a time.
constexpr size_t kHeatTokens = 8192;

// An exponential race: each token arrives after noise / weight, and the first one wins.
struct Race {
  uint64_t key;
  int32_t winner;
  double earliest = __builtin_inf();

  void enter(int32_t token, float weight) {
    const double uniform = ((mix(key, token) >> 12) + 0.5) * 0x1p-52;
    if (1 - uniform >= earliest * weight) return;  // The noise is at least 1 - uniform.
    const double arrival = -logarithm(uniform) / weight;
    if (arrival < earliest) {
      earliest = arrival;
      winner = token;
    }
  }

  // Nearly every token would lose even with its block's largest weight, as its hash alone shows.
  Race among(const Kernels& kernels, std::span<const float> weights, size_t first,
             size_t end) const {
    constexpr size_t kBlock = 256;
    Race race = *this;
    for (; first < end; first += kBlock) {
      const size_t count = std::min(kBlock, end - first);
      const double reach =
          race.earliest * weights[first + kernels.first_largest(&weights[first], count)];
      const uint64_t least = reach < 0.5 ? ~(static_cast<uint64_t>(reach * 0x1p52 + 2) << 12) : 0;
      for (size_t token = first; token < first + count; ++token) {
        if (mix(key, token) >= least && weights[token] > 0) [[unlikely]] {
          race.enter(token, weights[token]);
        }
      }
    }
    return race;
  }
};

void penalise(std::vector<float>& logits, const SamplingRule& rule,
              std::span<const int32_t> history, size_t prompt_length) {
  if (history.empty()) return;
  std::vector<int32_t> generated(logits.size(), -1);  // -1 for tokens not seen at all.
  for (size_t i = 0; i < history.size(); ++i) {
    int32_t& count = generated[history[i]];
    count = std::max(count, 0) + (i >= prompt_length);
  }
  for (size_t token = 0; token < logits.size(); ++token) {
    if (generated[token] < 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / rule.repetition_penalty : logit * rule.repetition_penalty;
    if (generated[token] > 0)
      logit -= rule.frequency_penalty * generated[token] + rule.presence_penalty;
  }
}

// `weights` are probabilities over the largest one.
std::vector<int32_t> candidates(std::span<const float> weights, const SamplingRule& rule) {
  std::vector<int32_t> kept;
  for (size_t token = 0; token < weights.size(); ++token) {
    if (weights[token] > 0 && weights[token] >= rule.min_p) kept.push_back(token);
  }
  if (rule.top_k > 0 && static_cast<size_t>(rule.top_k) < kept.size()) {
    std::partial_sort(kept.begin(), kept.begin() + rule.top_k, kept.end(), descending(weights));
    kept.resize(rule.top_k);
  }
  if (rule.top_p < 1) {
    double total = 0;
    for (int32_t token : kept) total += weights[token];
    // Tokens this light cannot outweigh the tail even together, so they need no sorting.
    const double light = (1 - rule.top_p) * total / kept.size();
    std::erase_if(kept, [&](int32_t token) { return weights[token] < light; });
    std::sort(kept.begin(), kept.end(), descending(weights));
    size_t count = 0;
    for (double mass = 0; count < kept.size() && mass < rule.top_p * total;)
      mass += weights[kept[count++]];
    kept.resize(count);
  }
  return kept;
}

}  // namespace

int32_t sample(const Kernels& kernels, Team& team, std::span<const float> logits,
               const SamplingRule& rule, uint64_t choice, uint64_t position,
               std::span<const int32_t> history, size_t prompt_length) {
  FloatMode mode;
  if (rule.temperature == 0 && rule.biases.empty() && history.empty()) {
    return kernels.first_largest(logits.data(), logits.size());
  }
  std::vector<float> row(logits.begin(), logits.end());
  for (auto [token, bias] : rule.biases) row[token] += bias;
  penalise(row, rule, history, prompt_length);
  int32_t winner = kernels.first_largest(row.data(), row.size());
  if (rule.temperature == 0) return winner;

  const float top = row[winner], factor = 1 / rule.temperature;
  Race race = {mix(mix(mix(rule.seed, 0), choice), position), winner};
  if (rule.top_k > 0 || rule.top_p < 1 || rule.min_p > 0) {
    kernels.exponentials(row.data(), top, factor, row.size(), row.data());
    for (int32_t token : candidates(row, rule)) race.enter(token, row[token]);
    return race.winner;
  }
  std::vector<Race> heats((row.size() + kHeatTokens - 1) / kHeatTokens, race);
  team.run(heats.size(), [&](int64_t heat) {
    const size_t first = heat * kHeatTokens, count = std::min(kHeatTokens, row.size() - first);
    kernels.exponentials(&row[first], top, factor, count, &row[first]);
    heats[heat] = race.among(kernels, row, first, first + count);
  });
  return std::ranges::min(heats, {}, &Race::earliest).winner;
}

std::vector<int32_t> largest(std::span<const float> values, size_t count) {
  if (count == 0) return {};
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  count = std::min(count, ids.size());
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), descending(values));
  ids.resize(count);
  return ids;
}

int64_t rank(std::span<const float> values, int32_t token) {
  const float own = values[token];
  const auto split = values.begin() + token;
  return 1 + std::count_if(values.begin(), split, [own](float x) { return x >= own; }) +
         std::count_if(split, values.end(), [own](float x) { return x > own; });
}

}  // namespace outsize
