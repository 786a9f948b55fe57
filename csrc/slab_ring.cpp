#include "slab_ring.h"

#include <numeric>
#include <utility>

namespace outsize {
namespace {

// Divides a pass into the fewest laps of the buffer, and gives each lap's first slab and then the
// end. A lap's length is how far reading runs ahead there, so they are evened out.
std::vector<size_t> divide_into_laps(const std::vector<int64_t>& offsets, int64_t room) {
  std::vector<size_t> laps = {0};
  for (size_t end = 1; end < offsets.size(); ++end) {
    if (offsets[end] - offsets[end - 1] > room) throw std::length_error("a slab exceeds the ring");
    if (offsets[end] - offsets[laps.back()] > room) laps.push_back(end - 1);
  }
  laps.push_back(offsets.size() - 1);
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t lap = laps.size() - 2; lap > 0; --lap) {
      // It takes the last slab of the lap before, as long as it stays shorter than that one was.
      const int64_t start = offsets[laps[lap - 1]], end = offsets[laps[lap + 1]];
      for (; end - offsets[laps[lap] - 1] < offsets[laps[lap]] - start; --laps[lap]) moved = true;
    }
  }
  return laps;
}

}  // namespace

void SlabRing::cycle(std::shared_ptr<ItemSource> source, const std::vector<int64_t>& sizes) {
  drain();
  std::vector<int64_t> offsets(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), offsets.begin() + 1);
  const std::vector<size_t> laps = divide_into_laps(offsets, size_);
  slabs_.clear();
  for (size_t lap = 0; lap + 1 < laps.size(); ++lap) {
    for (size_t slab = laps[lap]; slab < laps[lap + 1]; ++slab) {
      slabs_.push_back({slab, sizes[slab], offsets[slab] - offsets[laps[lap]]});
    }
  }
  source_ = std::move(source);
  turn_ = 0;
}

void SlabRing::take(size_t slab) {
  if (!awaits(slabs_.at(slab))) {
    restart();
    turn_ = slab;
  }
  Ring::take(slabs_[slab]);
}

void SlabRing::release(size_t slab) {
  Ring::release(slabs_.at(slab));
  streamed_bytes += slabs_[slab].size;
}

std::optional<StreamedSlab> SlabRing::next_in_trace() { return slabs_[turn_++ % slabs_.size()]; }

std::shared_ptr<Transfer> SlabRing::fetch(const StreamedSlab& slab, uintptr_t address) {
  return source_->fetch(slab.hash, address);
}

}  // namespace outsize
