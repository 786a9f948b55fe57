#include "os.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/mempolicy.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

namespace outsize::os {
namespace {

[[noreturn]] void fail(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

// Some file systems accept O_DIRECT at open and refuse it at the first read.
bool reads_directly(int descriptor) {
  alignas(4096) char block[4096];
  return pread(descriptor, block, sizeof block, 0) >= 0;
}

}  // namespace

Mapping::Mapping(size_t size) : size_((size + kHugePage - 1) / kHugePage * kHugePage) {
  start_ = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start_ == MAP_FAILED) fail("cannot reserve address space");
  data_ = static_cast<char*>(start_) + (-reinterpret_cast<uintptr_t>(start_) & (kHugePage - 1));
  // Both are advice. A forked child must not share pages that direct reads are filling.
  madvise(data_, size_, MADV_HUGEPAGE);
  madvise(data_, size_, MADV_DONTFORK);
}

Mapping::~Mapping() { munmap(start_, size_ + kHugePage); }

void Mapping::discard(size_t offset, size_t size) {
  if (offset > size_ || size > size_ - offset) throw std::out_of_range("outside the mapping");
  if (madvise(data_ + offset, size, MADV_DONTNEED) != 0) fail("cannot release memory");
}

bool Mapping::interleave(const std::vector<int>& nodes) {
  constexpr int kMostNodes = 1024;
  int policy;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT) {
    return false;
  }
  uint64_t mask[kMostNodes / 64] = {};
  for (unsigned node : nodes) {
    if (node < kMostNodes) mask[node / 64] |= uint64_t{1} << node % 64;
  }
  return syscall(SYS_mbind, data_, size_, MPOL_INTERLEAVE, mask, kMostNodes + 1, 0) == 0;
}

UncachedFile::UncachedFile(const std::string& path, bool try_direct) {
  if (try_direct) descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  direct_ = descriptor_ >= 0 && reads_directly(descriptor_);
  if (direct_) return;
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail(path);
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);  // The caller does its own read-ahead.
}

UncachedFile::~UncachedFile() { close(descriptor_); }

int UncachedFile::read(char* destination, size_t size, int64_t offset, size_t wanted) const {
  for (size_t done = 0; done < wanted;) {
    const ssize_t count = pread(descriptor_, destination + done, size - done, offset + done);
    if (count == 0) return ENODATA;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) done += count;
  }
  if (!direct_) posix_fadvise(descriptor_, offset, size, POSIX_FADV_DONTNEED);
  return 0;
}

FileStamp stamp_of(const std::string& path) {
  struct stat info;
  if (stat(path.c_str(), &info) != 0) return {};
  const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  return {info.st_ino, info.st_size, nanoseconds(info.st_mtim), nanoseconds(info.st_ctim)};
}

bool is_memory_backed(const std::string& path) {
  struct statfs info;
  if (statfs(path.c_str(), &info) != 0) fail(path);
  return info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC;
}

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

bool append(int descriptor, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = write(descriptor, static_cast<const char*>(data) + done, size - done);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) done += count;
  }
  return true;
}

bool allow_amx() {
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_neon_dot_product() {
#if defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

void after_fork_in_child(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

int thread_id() { return syscall(SYS_gettid); }

bool is_main_thread() { return thread_id() == getpid(); }

}  // namespace outsize::os
