// Reading from a drive: keeping its queue full, and checking what arrives.
#pragma once

#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "io_queue.h"
#include "os.h"

namespace outsize {

// While some slabs are being checked, or wait for a core, the others keep the drive's queue full.
constexpr int kSlabsInFlight = 8;
constexpr int kAttempts = 2;  // At a checked read.

// Cuts reads into requests of one size and serves them in order of arrival, `depth` at a time.
class Reader {
 public:
  Reader(const std::string& path, size_t request_bytes, int depth, bool try_direct);

  // Sleeps until the bytes have arrived. Any number of threads may call it at once.
  void read(char* destination, size_t size, int64_t offset) const;

 private:
  const os::UncachedFile file_;
  const size_t request_bytes_;
  const IoQueue requests_;
};

// A slab's place in a file, and what it must look like on arrival.
struct Extent {
  int64_t offset, size;
  uint64_t checksum;
  int64_t rows = 0, columns = 0;  // Only if it is compressed.
};

// Python's DamagedError.
struct Damaged : std::runtime_error {
  using runtime_error::runtime_error;
};

// A file whose reads are checked. Each has its own queue, so a slow drive holds up no other.
// A copy is a handle to the same file.
class CheckedFile {
 public:
  CheckedFile(const std::string& path, size_t request_bytes, int depth);

  // Lays `extents` end to end. Neighbours in the file are one request, which is tried twice.
  // `name` is for the error.
  void read(char* destination, std::span<const Extent> extents, const std::string& name) const;
  // The same, on an I/O thread.
  std::shared_ptr<Transfer> fetch(char* destination, std::vector<Extent> extents,
                                  std::string name) const;
  // Whole pages from within an extent, for which there is no checksum.
  void read_unchecked(char* destination, size_t size, int64_t offset,
                      const std::string& name) const;
  // Waits for what was fetched.
  void close() const;

 private:
  struct Shared {
    std::string path;
    std::shared_ptr<const Reader> reader;  // Null once it is closed.
    IoQueue queue{kSlabsInFlight};
    std::mutex mutex = {};
  };

  std::shared_ptr<const Reader> open_reader() const;
  void read_adjacent(char* destination, std::span<const Extent> extents,
                     const std::string& name) const;

  std::shared_ptr<Shared> shared_;
};

// Items that lie in checked files. Reading one runs no Python.
class FileSource final : public ItemSource {
 public:
  void add(const CheckedFile& file, std::vector<Extent> extents, std::string name);
  std::shared_ptr<Transfer> fetch(int item, uintptr_t address) override;

 private:
  struct Item {
    CheckedFile file;
    std::vector<Extent> extents;
    std::string name;
  };

  std::vector<Item> items_;
};

}  // namespace outsize
