// The ring for weights that stream.
#pragma once

#include "ring.h"

namespace outsize {

struct StreamedSlab {
  size_t hash;  // Its number in the pass.
  int64_t size, place;

  bool operator==(const StreamedSlab&) const = default;
};

// Reads a pass's slabs round and round, so the drive works on into the next pass. Each slab has a
// fixed place in the buffer, so a recorded kernel finds it there in every pass.
class SlabRing final : Ring<StreamedSlab> {
 public:
  using Ring::drain;
  using Ring::Ring;

  // `sizes` are those of the source's items, in their order of use.
  void cycle(std::shared_ptr<ItemSource> source, const std::vector<int64_t>& sizes);
  uintptr_t address(size_t slab) const { return address_ + slabs_.at(slab).place; }
  // Waits until a slab is at its address. A pass may begin anywhere, also after one that failed.
  void take(size_t slab);
  void release(size_t slab);

  int64_t streamed_bytes = 0;  // Released so far.

 private:
  std::optional<StreamedSlab> next_in_trace() override;
  std::shared_ptr<Transfer> fetch(const StreamedSlab& slab, uintptr_t address) override;

  std::shared_ptr<ItemSource> source_;
  std::vector<StreamedSlab> slabs_;
  size_t turn_ = 0;
};

}  // namespace outsize
