#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "scalar_math.h"
#include "team.h"

namespace outsize {
namespace {

// A row is looked at in blocks, most of which can be passed over for their largest value alone.
constexpr size_t kBlock = 256;
constexpr size_t kHeatBlocks = 32;  // Those that one thread races at a time.
constexpr float kLowest = -__builtin_inff(), kLightest = std::numeric_limits<float>::min();

size_t blocks_in(std::span<const float> row) { return (row.size() + kBlock - 1) / kBlock; }

std::span<const float> block_of(std::span<const float> row, size_t block) {
  return row.subspan(block * kBlock, std::min(kBlock, row.size() - block * kBlock));
}

// It passes over NaN. Every processor has vectors of this size.
float maximum(std::span<const float> values) {
  using Quad = float __attribute__((vector_size(16)));
  Quad tops[4], next;
  for (Quad& top : tops) top = Quad{kLowest, kLowest, kLowest, kLowest};
  size_t i = 0;
  while (i + 16 <= values.size()) {
    for (Quad& top : tops) {
      std::memcpy(&next, &values[i], sizeof next);
      top = next > top ? next : top;
      i += 4;
    }
  }
  float found = kLowest;
  for (int lane = 0; lane < 16; ++lane) found = std::max<float>(found, +tops[lane / 4][lane % 4]);
  for (; i < values.size(); ++i) found = std::max(found, values[i]);
  return found;
}

struct Candidate {
  float value;
  int32_t token;

  bool precedes(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

// The `count` largest of the values that it is offered, which come in order of token.
class TopK {
 public:
  explicit TopK(size_t count) : count_(count) {}

  bool wants(float value) const { return !dropped_ || value > floor_; }

  void offer(float value, int32_t token) {
    if (!wants(value)) return;
    kept_.push_back({value, token});
    if (kept_.size() >= 2 * count_) trim();
  }

  // Largest first, unless `sorts_all` is false and none was dropped.
  const std::vector<Candidate>& finish(bool sorts_all) {
    if (kept_.size() > count_) trim();
    if (sorts_all || dropped_) std::ranges::sort(kept_, kOrder);
    return kept_;
  }

 private:
  static constexpr auto kOrder = [](Candidate a, Candidate b) { return a.precedes(b); };

  void trim() {
    std::ranges::nth_element(kept_, kept_.begin() + count_ - 1, kOrder);
    kept_.resize(count_);
    floor_ = kept_.back().value;
    dropped_ = true;
  }

  const size_t count_;
  std::vector<Candidate> kept_;
  float floor_ = kLowest;
  bool dropped_ = false;
};

// Each token's probability over the largest one. A block's are worked out when first wanted.
class Weights {
 public:
  // `room` may be the logits' own.
  Weights(const Kernels& kernels, std::span<const float> logits, float temperature, float* room)
      : kernels_(kernels),
        logits_(logits),
        room_(room),
        factor_(1 / temperature),
        bounds_(blocks_in(logits)),
        ready_(bounds_.size()) {
    for (size_t block = 0; block < blocks(); ++block) {
      bounds_[block] = maximum(block_of(logits, block));
    }
    const size_t block = kernels.first_largest(bounds_.data(), blocks());
    const auto own = block_of(logits, block);
    likeliest = block * kBlock + kernels.first_largest(own.data(), own.size());
    top_ = logits[likeliest];
    kernels.exponentials(bounds_.data(), top_, factor_, blocks(), bounds_.data());
    for (float& bound : bounds_)
      bound *= 1.0001f;  // The exponential's last bits are not monotonic.
  }

  size_t blocks() const { return bounds_.size(); }
  size_t size(size_t block) const { return block_of(logits_, block).size(); }
  float bound(size_t block) const { return bounds_[block]; }

  const float* of(size_t block) {
    const size_t first = block * kBlock;
    if (!std::exchange(ready_[block], 1)) {
      kernels_.exponentials(&logits_[first], top_, factor_, size(block), room_ + first);
    }
    return room_ + first;
  }

  // Calls body(weight, token) in order of token, for the blocks whose bound is wanted.
  template <class Wanted, class Body>
  void each(const Wanted& wanted, const Body& body) {
    for (size_t block = 0; block < blocks(); ++block) {
      if (!wanted(bounds_[block])) continue;
      const float* weights = of(block);
      for (size_t i = 0, count = size(block); i < count; ++i) body(weights[i], block * kBlock + i);
    }
  }

  int32_t likeliest;

 private:
  const Kernels& kernels_;
  const std::span<const float> logits_;
  float* const room_;
  float factor_, top_;
  std::vector<float> bounds_;
  std::vector<uint8_t> ready_;
};

// One step of SplitMix64 (Steele, Lea and Flood, 2014), `index` steps on from `state`.
uint64_t mix(uint64_t state, uint64_t index) {
  uint64_t z = state + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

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

  // Enters a block's tokens, as far as `last`. Nearly every one would lose even with the block's
  // largest weight, as its hash alone shows.
  void enter_block(Weights& weights, size_t block, Candidate last) {
    if (!(weights.bound(block) >= last.value)) return;
    const double reach = earliest * weights.bound(block);
    const uint64_t least = reach < 0.5 ? ~(static_cast<uint64_t>(reach * 0x1p52 + 2) << 12) : 0;
    const uint64_t state = key;
    for (size_t i = 0, count = weights.size(block); i < count; ++i) {
      if (const size_t token = block * kBlock + i; mix(state, token) >= least) [[unlikely]] {
        const Candidate own = {weights.of(block)[i], static_cast<int32_t>(token)};
        if (own.value > 0 && !last.precedes(own)) enter(token, own.value);
      }
    }
  }
};

void penalise(std::span<float> logits, const SamplingRule& rule, std::span<const int32_t> history,
              size_t prompt_length) {
  // 0 for tokens not seen, and else one more than the times that they were generated.
  thread_local std::vector<int32_t> kept;
  if (!history.empty()) kept.resize(logits.size());
  const std::span<int32_t> seen = kept;
  for (size_t i = 0; i < history.size(); ++i) {
    int32_t& count = seen[history[i]];
    count = std::max(count, 1) + (i >= prompt_length);
  }
  for (const int32_t token : history) {
    const int32_t generated = std::exchange(seen[token], 0) - 1;
    if (generated < 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / rule.repetition_penalty : logit * rule.repetition_penalty;
    if (generated > 0) logit -= rule.frequency_penalty * generated + rule.presence_penalty;
  }
}

constexpr int32_t kAnyToken = std::numeric_limits<int32_t>::max();

// Tokens this light cannot outweigh the tail even together, so top_p never keeps them.
double negligible(float top_p, double total, size_t count) { return (1 - top_p) * total / count; }

// The last token that top_k keeps, and then top_p, of those that weigh at least `least`.
Candidate last_of_top_k(Weights& weights, const SamplingRule& rule, float least) {
  TopK top(rule.top_k);
  weights.each([&](float bound) { return bound >= least && top.wants(bound); },
               [&](float weight, int32_t token) {
                 if (weight >= least) top.offer(weight, token);
               });
  double total = 0, mass = 0;
  for (const Candidate& each : top.finish(false)) total += each.value;
  const auto& kept = top.finish(true);
  const double light = negligible(rule.top_p, total, kept.size());
  Candidate last = {2, 0};
  for (const Candidate& each : kept) {
    if (rule.top_p < 1 && (each.value < light || mass >= rule.top_p * total)) break;
    mass += (last = each).value;
  }
  return last;
}

// The same for top_p alone, with no sort. Positive floats are in the order of their bits, so a
// histogram of mass narrows down the last token's weight, by a third of those bits a pass.
Candidate last_of_top_p(Weights& weights, float top_p, float least) {
  double total = 0, mass = 0;
  size_t count = 0;
  weights.each([&](float bound) { return bound >= least; },
               [&](float weight, int32_t) {
                 if (weight >= least) total += weight, ++count;
               });
  if (count == 0) return {least, kAnyToken};
  const double light = negligible(top_p, total, count), wanted = top_p * total;
  uint32_t low = std::bit_cast<uint32_t>(std::max(least, static_cast<float>(light)));
  low += std::bit_cast<float>(low) < light;
  const auto lightest = [&] { return std::bit_cast<float>(low); };
  const auto reaches = [&](float bound) { return bound >= lightest(); };
  constexpr int kBinBits = 10;
  for (int shift = 2 * kBinBits; shift >= 0; shift -= kBinBits) {
    double bins[1 << kBinBits] = {};
    weights.each(reaches, [&bins, low, shift](float weight, int32_t) {
      const uint32_t bin = (std::bit_cast<uint32_t>(weight) - low) >> shift;
      if (bin < std::size(bins)) bins[bin] += weight;
    });
    uint32_t bin = std::size(bins) - 1;
    while (bin > 0 && mass + bins[bin] < wanted) mass += bins[bin--];
    low += bin << shift;
  }
  Candidate last = {lightest(), -1};
  weights.each(reaches, [&](float weight, int32_t token) {
    if (weight == last.value && mass < wanted) mass += weight, last.token = token;
  });
  return last;
}

}  // namespace

int32_t sample(const Kernels& kernels, Team& team, std::span<const float> logits,
               const SamplingRule& rule, uint64_t choice, uint64_t position,
               std::span<const int32_t> history, size_t prompt_length) {
  FloatMode mode;
  const bool changed = !rule.biases.empty() || !history.empty();
  thread_local std::vector<float>
      row;  // Kept, since fresh pages would cost more than all the rest.
  if (changed || rule.temperature != 0) row.resize(logits.size());
  if (changed) {
    std::ranges::copy(logits, row.begin());
    for (auto [token, bias] : rule.biases) row[token] += bias;
    penalise(row, rule, history, prompt_length);
    logits = row;
  }
  if (rule.temperature == 0) return kernels.first_largest(logits.data(), logits.size());

  Weights weights(kernels, logits, rule.temperature, row.data());
  Candidate last = {std::max(rule.min_p, kLightest), kAnyToken};
  if (rule.top_k > 0 && static_cast<size_t>(rule.top_k) < logits.size()) {
    last = last_of_top_k(weights, rule, last.value);
  } else if (rule.top_p < 1) {
    last = last_of_top_p(weights, rule.top_p, last.value);
  }
  // The likeliest token runs first, so that few of the others need more than their hash.
  Race start = {mix(mix(mix(rule.seed, 0), choice), position), weights.likeliest};
  start.enter_block(weights, weights.likeliest / kBlock, last);
  std::vector<Race> heats((weights.blocks() + kHeatBlocks - 1) / kHeatBlocks, start);
  team.run(heats.size(), [&](int64_t heat) {
    Race race = start;
    const size_t end = std::min(weights.blocks(), (heat + 1) * kHeatBlocks);
    for (size_t block = heat * kHeatBlocks; block < end; ++block) {
      race.enter_block(weights, block, last);
    }
    heats[heat] = race;
  });
  return std::ranges::min(heats, {}, &Race::earliest).winner;
}

std::vector<int32_t> largest(std::span<const float> values, size_t count) {
  if (count == 0) return {};
  TopK top(std::min(count, values.size()));
  for (size_t block = 0; block < blocks_in(values); ++block) {
    const auto own = block_of(values, block);
    if (!top.wants(maximum(own))) continue;
    for (size_t i = 0; i < own.size(); ++i)
      top.offer(std::max(kLowest, own[i]), block * kBlock + i);
  }
  std::vector<int32_t> ids;
  for (const Candidate& each : top.finish(true)) ids.push_back(each.token);
  return ids;
}

int64_t rank(std::span<const float> values, int32_t token) {
  const float own = values[token];
  const auto split = values.begin() + token;
  return 1 + std::count_if(values.begin(), split, [own](float x) { return x >= own; }) +
         std::count_if(split, values.end(), [own](float x) { return x > own; });
}

}  // namespace outsize
