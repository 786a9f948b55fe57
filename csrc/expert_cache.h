// The experts that are in memory. Unlike a dense pass, their use is skewed, so they are cached.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "experts.h"
#include "io_queue.h"

namespace outsize {

// A moving average of how often an expert is chosen, after one more step.
float blend_score(float score, const Routing& routing, int expert);

// Keeps the experts with the best scores, in slots of one size. They are numbered through all
// layers.
//
// A layer calls `request`, perhaps `prefetch` for the next layer, and then takes its waves. It may
// stop anywhere: the next `request` tidies up. The addresses may be a device's, if `resize` never
// has to move an expert.
class ExpertCache {
 public:
  // `sizes` has those of the slabs of each expert of the source. The `resident` ones follow, as the
  // addresses of their slabs, and need no slot. `scores` has a float for each, and is the caller's.
  ExpertCache(std::shared_ptr<ItemSource> source, const std::vector<std::vector<int64_t>>& sizes,
              const std::vector<std::vector<uintptr_t>>& resident, float* scores, uintptr_t address,
              int64_t slot_bytes);
  ExpertCache(const ExpertCache&) = delete;

  // Between steps. The best experts stay, and move down if their slot goes.
  void resize(int slots);
  // Loads the best experts into the free slots, and tells `on_read` each one's size.
  void fill(const std::function<void(int64_t)>& on_read);
  // As `fill`, a little between each two steps: it keeps up to `most` reads under way, and never
  // waits for one.
  void top_up(int most);

  // Starts to read the chosen experts that are missing, other than the `skipped`.
  void request(const ExpertLayer& layer, const Routing& routing, std::span<const int> skipped);
  void observe(const ExpertLayer& layer, const Routing& routing);
  // Starts to read a later layer's likely experts, but never at the cost of the present one.
  void prefetch(const ExpertLayer& layer, const Routing& likely);
  // The requested experts that are at hand, while others are on their way. They are good until the
  // next call. It is empty once all have been given.
  const Wave& next_wave();
  // The chosen experts that are not even on their way.
  std::vector<int> missing(const ExpertLayer& layer, const Routing& routing) const;

  // Where an expert is, or is being read to. It is 0 if it has no slot.
  uintptr_t slot(int number) const { return experts_.at(number).slot; }
  // Whether an expert can be used where it lies, until the next call that may load another.
  bool is_present(int number) const {
    return !experts_.at(number).is_missing() && !experts_[number].arriving;
  }
  int slots() const { return slots_; }
  bool is_whole() const { return present_ == experts_.size(); }

  // A requested expert is a hit if it is present, prefetched if it is on its way, or else a miss.
  int64_t hits = 0, prefetched = 0, misses = 0, loads = 0;

 private:
  struct Expert {
    std::vector<uintptr_t> slabs;  // From the start of its slot, or addresses if it is resident.
    uintptr_t slot = 0;
    std::shared_ptr<Transfer> arriving = nullptr;
    bool resident = false;

    bool is_missing() const { return !slot && !resident; }
  };
  struct Choice {
    int expert, number;  // In its layer, and in the cache.
  };
  // The evictable expert with the lowest score among kGroup, so a search scans only changed groups.
  struct Group {
    int lowest = -1;
    bool changed = false;
  };
  static constexpr int kGroup = 256;

  std::vector<Choice> chosen(const ExpertLayer& layer, const Routing& routing) const;
  std::vector<int> best_missing(size_t count) const;
  void pin(int number, bool pinned);
  void unpin_all();
  int victim(int end);
  void load_all(const std::vector<Choice>& choices);
  void load(int number);
  bool has_arrived(int number);
  void receive(int number);
  void evict(int number);

  const std::shared_ptr<ItemSource> source_;
  float* const scores_;
  const uintptr_t address_;
  const int64_t slot_bytes_;
  std::vector<Expert> experts_;
  std::vector<char> evictable_;
  std::vector<Group> groups_;
  std::vector<uintptr_t> free_;
  int slots_ = 0;
  int passed_ = 0;  // In a step that chooses most experts, the end of the layers reached so far.
  size_t present_ = 0;
  // These are all pinned: yet to be given, given in the last wave, and prefetched.
  std::vector<Choice> wanted_, running_, expected_;
  Wave wave_;
};

}  // namespace outsize
