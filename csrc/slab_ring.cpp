#include "slab_ring.h"

#include <algorithm>
#include <numeric>

namespace outsize {
namespace {

// Divides a pass into the fewest laps of the buffer, and gives each lap's first slab and then the
// end. A lap's length is how far reading runs ahead there, so they are evened out.
std::vector<size_t> divide_into_laps(const std::vector<int64_t>& offsets, int64_t room) {
  std::vector<size_t> laps = {offsets.size() - 1};
  for (size_t end = laps[0]; end > 0; --end) {
    if (offsets[end] - offsets[end - 1] > room) throw std::length_error("a slab exceeds the ring");
    if (offsets[laps.back()] - offsets[end - 1] > room) laps.push_back(end);
  }
  laps.push_back(0);
  std::ranges::reverse(laps);
  // All but the first are now full. Each takes slabs from the next, up to its share of what is
  // left.
  for (size_t next = 1; next + 1 < laps.size(); ++next) {
    const int64_t start = offsets[laps[next - 1]];
    const int64_t share = (offsets.back() - start) / static_cast<int64_t>(laps.size() - next);
    while (offsets[laps[next] + 1] - start <= share) ++laps[next];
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
