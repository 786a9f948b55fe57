#include "expert_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "program.h"
#include "reader.h"

namespace outsize {

float blend_score(float score, const Routing& routing, int expert) {
  constexpr double kTokenShare = 0.04;  // How much of a score one token replaces.
  constexpr int64_t kMostTokens = 16;   // A prompt says less about its reply.
  const int64_t tokens = routing.tokens();
  double kept = 1;
  for (int64_t token = 0; token < std::min(tokens, kMostTokens); ++token) kept *= 1 - kTokenShare;
  return score + (1 - kept) * (static_cast<double>(routing.rows(expert)) / tokens - score);
}

ExpertCache::ExpertCache(std::shared_ptr<ItemSource> source,
                         const std::vector<std::vector<int64_t>>& sizes,
                         const std::vector<std::vector<uintptr_t>>& resident, float* scores,
                         uintptr_t address, int64_t slot_bytes)
    : source_(std::move(source)),
      scores_(scores),
      address_(address),
      slot_bytes_(slot_bytes),
      experts_(sizes.size() + resident.size()),
      evictable_(experts_.size()),
      groups_((experts_.size() + kGroup - 1) / kGroup) {
  for (size_t number = 0; number < sizes.size(); ++number) {
    std::vector<uintptr_t>& slabs = experts_[number].slabs;
    slabs.resize(sizes[number].size());
    std::exclusive_scan(sizes[number].begin(), sizes[number].end(), slabs.begin(), uintptr_t{0});
  }
  for (const std::vector<uintptr_t>& slabs : resident) {
    experts_[sizes.size() + present_++] = {.slabs = slabs, .resident = true};
  }
}

void ExpertCache::resize(int slots) {
  if (slots == slots_) return;
  unpin_all();
  for (int number = 0; number < std::ssize(experts_); ++number) {
    if (experts_[number].arriving) evict(number);
  }
  while (slots_ - std::ssize(free_) > slots) evict(victim(experts_.size()));
  const uintptr_t end = address_ + slots * slot_bytes_;
  std::erase_if(free_, [&](uintptr_t slot) { return slot >= end; });
  for (int slot = slots_; slot < slots; ++slot) free_.push_back(address_ + slot * slot_bytes_);
  std::ranges::sort(free_, std::greater());
  for (Expert& expert : experts_) {
    if (!expert.slot || expert.slot < end) continue;
    std::memcpy(reinterpret_cast<void*>(free_.back()), reinterpret_cast<void*>(expert.slot),
                slot_bytes_);
    expert.slot = free_.back();
    free_.pop_back();
  }
  slots_ = slots;
}

void ExpertCache::fill(const std::function<void(int64_t)>& on_read) {
  unpin_all();
  std::vector<int> best = best_missing(free_.size());
  // From several stretches of the model in turns, which may lie on different drives.
  constexpr size_t kStretches = 8;
  std::ranges::sort(best);
  const std::vector<int> in_order = std::exchange(best, {});
  const size_t length = (in_order.size() + kStretches - 1) / kStretches;
  for (size_t first = 0; first < length; ++first) {
    for (size_t at = first; at < in_order.size(); at += length) best.push_back(in_order[at]);
  }
  for (size_t received = 0, started = 0; received < best.size(); ++received) {
    for (; started < std::min(best.size(), received + 2 * kSlabsInFlight); ++started) {
      load(best[started]);
      pin(best[started], false);
    }
    receive(best[received]);
    on_read(slot_bytes_);
  }
}

void ExpertCache::top_up(int most) {
  if (is_whole() || (free_.empty() && slots_ < std::ssize(experts_))) return;
  unpin_all();
  for (int number = 0; number < std::ssize(experts_); ++number) {
    most -= experts_[number].arriving && !has_arrived(number);
  }
  for (int number : best_missing(std::clamp<int>(most, 0, free_.size()))) {
    load(number);
    pin(number, false);
  }
}

void ExpertCache::request(const ExpertLayer& layer, const Routing& routing,
                          std::span<const int> skipped) {
  unpin_all();
  wanted_ = chosen(layer, routing);
  passed_ = 2 * std::ssize(wanted_) > routing.experts ? std::ranges::max(layer.numbers) + 1 : 0;
  std::erase_if(wanted_, [&](Choice choice) { return std::ranges::count(skipped, choice.expert); });
  for (const Choice& choice : wanted_) {
    const Expert& expert = experts_[choice.number];
    ++(expert.is_missing() ? misses : expert.arriving ? prefetched : hits);
    pin(choice.number, true);
  }
  load_all(wanted_);
}

void ExpertCache::observe(const ExpertLayer& layer, const Routing& routing) {
  for (int expert = 0; expert < routing.experts; ++expert) {
    const int number = layer.numbers.at(expert);
    if (number < 0) continue;
    groups_.at(number / kGroup).changed = true;
    scores_[number] = blend_score(scores_[number], routing, expert);
  }
}

void ExpertCache::prefetch(const ExpertLayer& layer, const Routing& likely) {
  if (std::ranges::any_of(wanted_, [&](Choice c) { return experts_[c.number].is_missing(); })) {
    return;
  }
  for (const Choice& choice : chosen(layer, likely)) {
    expected_.push_back(choice);
    pin(choice.number, true);
  }
  load_all(expected_);
}

const Wave& ExpertCache::next_wave() {
  for (; !running_.empty(); running_.pop_back()) pin(running_.back().number, false);
  load_all(wanted_);
  while (!wanted_.empty()) {
    for (const Choice& choice : wanted_) {
      if (has_arrived(choice.number)) running_.push_back(choice);
    }
    if (!running_.empty()) break;
    const auto first =
        std::ranges::find_if(wanted_, [&](Choice c) { return !!experts_[c.number].arriving; });
    if (first == wanted_.end()) throw std::length_error("the expert cache has no slot");
    receive(first->number);
  }
  std::erase_if(wanted_, [&](Choice choice) {
    return !experts_[choice.number].is_missing() && !experts_[choice.number].arriving;
  });
  wave_.resize(running_.size());
  for (size_t member = 0; member < running_.size(); ++member) {
    const Expert& expert = experts_[running_[member].number];
    wave_[member].first = running_[member].expert;
    wave_[member].second = expert.slabs;
    for (uintptr_t& slab : wave_[member].second) slab += expert.slot;
  }
  return wave_;
}

std::vector<int> ExpertCache::missing(const ExpertLayer& layer, const Routing& routing) const {
  std::vector<int> absent;
  for (const Choice& choice : chosen(layer, routing)) {
    if (experts_[choice.number].is_missing()) absent.push_back(choice.expert);
  }
  return absent;
}

std::vector<ExpertCache::Choice> ExpertCache::chosen(const ExpertLayer& layer,
                                                     const Routing& routing) const {
  std::vector<Choice> choices;
  for (int expert = 0; expert < routing.experts; ++expert) {
    if (routing.rows(expert) == 0) continue;
    const int number = layer.numbers.at(expert);
    if (number >= std::ssize(experts_)) throw std::out_of_range("a layer of another cache");
    if (number >= 0) choices.push_back({expert, number});
  }
  return choices;
}

std::vector<int> ExpertCache::best_missing(size_t count) const {
  std::vector<int> best(count ? experts_.size() : 0);
  std::iota(best.begin(), best.end(), 0);
  std::erase_if(best, [&](int number) { return !experts_[number].is_missing(); });
  std::ranges::stable_sort(best, [&](int a, int b) { return scores_[a] > scores_[b]; });
  best.resize(std::min(best.size(), count));
  return best;
}

void ExpertCache::pin(int number, bool pinned) {
  evictable_[number] = !pinned && experts_[number].slot;
  groups_[number / kGroup].changed = true;
}

void ExpertCache::unpin_all() {
  for (std::vector<Choice>* choices : {&wanted_, &running_, &expected_}) {
    for (const Choice& choice : *choices) pin(choice.number, false);
    choices->clear();
  }
}

// Among the numbers before `end`, or -1. Ties go to the lowest number.
int ExpertCache::victim(int end) {
  const auto lower = [&](int a, int b) {
    return a < 0 || (b >= 0 && scores_[b] < scores_[a]) ? b : a;
  };
  const auto lowest_in = [&](int first, int last) {
    int lowest = -1;
    for (int number = first; number < last; ++number) {
      if (evictable_[number]) lowest = lower(lowest, number);
    }
    return lowest;
  };
  int lowest = -1;
  for (int first = 0; first < end; first += kGroup) {
    const int last = std::min<int>(first + kGroup, experts_.size());
    if (last > end) return lower(lowest, lowest_in(first, end));
    Group& group = groups_[first / kGroup];
    if (group.changed) group = {lowest_in(first, last), false};
    lowest = lower(lowest, group.lowest);
  }
  return lowest;
}

// As many as there is room for.
void ExpertCache::load_all(const std::vector<Choice>& choices) {
  for (const Choice& choice : choices) {
    if (!experts_[choice.number].is_missing()) continue;
    if (free_.empty()) {
      // Such a step would only read a later layer's expert again.
      int evicted = victim(passed_);
      if (evicted < 0) evicted = victim(experts_.size());
      if (evicted < 0) return;
      evict(evicted);
    }
    load(choice.number);
  }
}

void ExpertCache::load(int number) {
  experts_[number].arriving = source_->fetch(number, free_.back());
  experts_[number].slot = free_.back();
  free_.pop_back();
  ++loads;
}

bool ExpertCache::has_arrived(int number) {
  const Expert& expert = experts_[number];
  if (expert.arriving && expert.arriving->done()) receive(number);
  return !expert.is_missing() && !expert.arriving;
}

void ExpertCache::receive(int number) {
  try {
    await(*experts_[number].arriving);
  } catch (...) {
    evict(number);
    throw;
  }
  experts_[number].arriving = nullptr;
  ++present_;
  // The later layers of this step will not prefetch, so it is no model for other steps.
  if (is_whole()) Program::spoil();
}

void ExpertCache::evict(int number) {
  Expert& expert = experts_[number];
  if (expert.arriving) {
    expert.arriving->abandon();
    expert.arriving = nullptr;
  } else {
    --present_;
  }
  free_.push_back(std::exchange(expert.slot, 0));
  pin(number, true);
}

}  // namespace outsize
