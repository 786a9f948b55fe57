#include "reader.h"

#include <algorithm>
#include <system_error>

#include "compression.h"
#include "timeline.h"
#include "xxh3.h"

namespace outsize {
namespace {

// Gives what went wrong, if anything did.
std::string try_reading(const Reader& reader, char* data, std::span<const Extent> extents) {
  const int64_t offset = extents[0].offset;
  const int64_t size = extents.back().offset + extents.back().size - offset;
  try {
    timeline::timed(
        "disk:read", [&] { reader.read(data, size, offset); },
        [&] { return timeline::Cost{.bytes = static_cast<double>(size)}; });
  } catch (const std::system_error& error) {
    return "cannot be read (" + error.code().message() + ")";
  }
  for (const Extent& extent : extents) {
    const char* slab = data + (extent.offset - offset);
    if (xxh3_64(slab, extent.size) != extent.checksum) return "fails its checksum";
    // A packed model may come from anyone, with checksums to match.
    if (extent.rows && !is_well_formed(slab, extent.size, extent.rows, extent.columns)) {
      return "is not well formed";
    }
  }
  return "";
}

}  // namespace

Reader::Reader(const std::string& path, size_t request_bytes, int depth, bool try_direct)
    : file_(path, try_direct), request_bytes_(request_bytes), requests_(depth) {}

void Reader::read(char* destination, size_t size, int64_t offset) const {
  std::atomic<int> error = 0;
  if (size == 0) return;
  if (size <= 2 * request_bytes_) {  // Waking another thread would cost more than it saves.
    error = file_.read(destination, size, offset);
  } else {
    // Or all the threads that meet a new huge page each clear one of their own.
    for (size_t at = 0; at < size + os::kHugePage; at += os::kHugePage)
      destination[std::min(at, size - 1)] = 0;
    std::vector<std::shared_ptr<IoJob>> requests;
    for (size_t at = 0; at < size; at += request_bytes_) {
      requests.push_back(requests_.submit([&, at] {
        const size_t part = std::min(request_bytes_, size - at);
        if (const int code = file_.read(destination + at, part, offset + at)) error = code;
      }));
    }
    // The last first, so that this thread is seldom woken twice.
    for (; !requests.empty(); requests.pop_back()) requests.back()->join();
  }
  if (error != 0) throw std::system_error(error, std::generic_category());
}

CheckedFile::CheckedFile(const std::string& path, size_t request_bytes, int depth)
    : shared_(new Shared{path, std::make_shared<Reader>(path, request_bytes, depth, true)}) {}

void CheckedFile::read(char* destination, std::span<const Extent> extents,
                       const std::string& name) const {
  for (size_t first = 0, end = 1; first < extents.size(); ++end) {
    const int64_t reached = extents[end - 1].offset + extents[end - 1].size;
    if (end < extents.size() && extents[end].offset == reached) continue;
    read_adjacent(destination, extents.subspan(first, end - first), name);
    destination += reached - extents[first].offset;
    first = end;
  }
}

std::shared_ptr<Transfer> CheckedFile::fetch(char* destination, std::vector<Extent> extents,
                                             std::string name) const {
  return shared_->queue.submit([destination, file = *this, extents = std::move(extents),
                                name = std::move(name)] { file.read(destination, extents, name); });
}

void CheckedFile::close() const {
  shared_->queue.join();
  std::lock_guard lock(shared_->mutex);
  shared_->reader.reset();
}

void CheckedFile::read_unchecked(char* destination, size_t size, int64_t offset,
                                 const std::string& name) const {
  try {
    open_reader()->read(destination, size, offset);
  } catch (const std::system_error& error) {
    throw Damaged(shared_->path + " is damaged: " + name + " cannot be read (" +
                  error.code().message() + ").");
  }
}

std::shared_ptr<const Reader> CheckedFile::open_reader() const {
  std::lock_guard lock(shared_->mutex);
  if (!shared_->reader) throw std::logic_error("the file is closed");
  return shared_->reader;
}

void CheckedFile::read_adjacent(char* destination, std::span<const Extent> extents,
                                const std::string& name) const {
  const std::shared_ptr<const Reader> reader = open_reader();
  std::string fault;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    fault = try_reading(*reader, destination, extents);
    if (fault.empty()) return;
  }
  throw Damaged(shared_->path + " is damaged: " + name + " " + fault + ".");
}

void FileSource::add(const CheckedFile& file, std::vector<Extent> extents, std::string name) {
  items_.push_back({file, std::move(extents), std::move(name)});
}

std::shared_ptr<Transfer> FileSource::fetch(int item, uintptr_t address) {
  const auto& [file, extents, name] = items_.at(item);
  return file.fetch(reinterpret_cast<char*>(address), extents, name);
}

}  // namespace outsize
