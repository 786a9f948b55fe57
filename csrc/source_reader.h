// Reads slabs from a checkpoint's own files. Their rows are not aligned for direct I/O, so each
// request lands in a bounce buffer, from which its thread interleaves it.
#pragma once

#include <memory>

#include "io_queue.h"
#include "source_index.h"

namespace outsize {

// All of a reader's bounce buffers together. The largest panel takes half.
constexpr int64_t kBounceBytes = 16 << 20;

// Each drive has its own queues and buffers, so a slow one holds up no other.
class SourceReader {
 public:
  SourceReader(std::shared_ptr<SourceIndex> index, int64_t request_bytes, int depth);
  ~SourceReader();

  // Lays `slabs` end to end, and checks them. It tries twice. `name` is for the error.
  void read(char* destination, std::span<const SourceSlab> slabs, const std::string& name);
  // The queue for reads that begin with that slab.
  const IoQueue& queue_for(const SourceSlab& slab);
  // Waits for those queues, and hands its buffers and descriptors back.
  void close();

 private:
  struct Drive;
  struct Target;
  struct Request;

  Drive& drive_of(const SourceSlab& slab);
  std::string try_reading(char* destination, std::span<const SourceSlab> slabs,
                          const std::string& name);
  void plan(std::span<Target> targets, int64_t first, int64_t rows, std::vector<Request>& out);
  int64_t locate(Request& request, int64_t gap) const;
  std::string carry_out(const Request& request, const std::string& name);
  void interleave(const Request& request, const char* buffer) const;
  std::shared_ptr<const os::UncachedFile> open(int file);

  const std::shared_ptr<SourceIndex> index_;
  int64_t request_bytes_, buffer_bytes_;
  os::Mapping buffers_{kBounceBytes};
  std::vector<Drive> drives_;
  std::vector<int> drive_numbers_;  // By file.
  std::mutex mutex_;
  std::vector<std::shared_ptr<const os::UncachedFile>> kept_;  // By file, if it stays open.
  int kept_count_ = 0;
  bool closed_ = false;
};

// Items that lie in a checkpoint. Reading one runs no Python, unless it is left to the `others`.
class SourceItems final : public ItemSource {
 public:
  SourceItems(std::shared_ptr<SourceReader> reader, std::shared_ptr<ItemSource> others)
      : reader_(std::move(reader)), others_(std::move(others)) {}

  // With no slabs, the item is the others'.
  void add(std::vector<SourceSlab> slabs, std::string name);
  std::shared_ptr<Transfer> fetch(int item, uintptr_t address) override;

 private:
  const std::shared_ptr<SourceReader> reader_;
  const std::shared_ptr<ItemSource> others_;
  std::vector<std::pair<std::vector<SourceSlab>, std::string>> items_;
};

}  // namespace outsize
