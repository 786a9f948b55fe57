// Everything that the native code asks of the operating system. Failures throw std::system_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace outsize::os {

constexpr size_t kHugePage = 2 << 20;

// Address space, aligned to huge pages, that costs memory only where it has been touched.
class Mapping {
 public:
  explicit Mapping(size_t size);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  char* data() const { return data_; }
  // Hands whole pages back. They read as zeros afterwards.
  void discard(size_t offset, size_t size);
  // Spreads its pages over NUMA nodes, unless the process has a policy. False if it did not.
  bool interleave(const std::vector<int>& nodes);

 private:
  void* start_;
  char* data_;
  size_t size_;
};

// A file read past the page cache: directly where allowed, else by dropping the pages read.
class UncachedFile {
 public:
  UncachedFile(const std::string& path, bool try_direct);
  ~UncachedFile();
  UncachedFile(const UncachedFile&) = delete;

  // Returns 0 or an errno value; ENODATA if the file ends early. Arguments are 4 KiB-aligned.
  int read(char* destination, size_t size, int64_t offset) const {
    return read(destination, size, offset, size);
  }
  // The same, but the file may end after the first `wanted` bytes.
  int read(char* destination, size_t size, int64_t offset, size_t wanted) const;

 private:
  int descriptor_ = -1;
  bool direct_ = false;
};

// What changes whenever a file's bytes may have. Unlike mtime, ctime cannot be set back.
struct FileStamp {
  uint64_t inode = 0;
  int64_t size = -1, mtime = 0, ctime = 0;

  bool operator==(const FileStamp&) const = default;
};

// A file that is gone has the default one.
FileStamp stamp_of(const std::string& path);

// Whether files under `path` occupy RAM, as on tmpfs.
bool is_memory_backed(const std::string& path);

// Hands the allocator's free pages back.
void trim_heap();

// These three give false rather than throw.
bool append(int descriptor, const void* data, size_t size);
bool allow_amx();
bool has_neon_dot_product();

void after_fork_in_child(void (*handler)());
int thread_id();
bool is_main_thread();

}  // namespace outsize::os
