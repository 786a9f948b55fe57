// Preloaded, this makes one folder's files fail under a program, at the level of the C library.
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

enum Fault { kFull, kReadOnly, kUnreadable, kFlipped, kDeleted, kInterrupted, kKilled };
enum Use { kReads, kGrows, kChanges };

char root[4096];
Fault fault;
long first;
// The calls that could have met the fault. It is shared, so that a parent can read it.
auto* const chances = static_cast<std::atomic<long>*>(
    mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

bool has_checksums(const char* path) {
  for (const char* name : {".outsize", ".bin", ".kv", "outsize.json", "checkpoint.json"}) {
    if (strstr(path, name)) return true;
  }
  return false;
}

// Gives an errno, or -1 for a flipped byte. A drive that has begun to fail goes on failing.
int strike(const char* path, Use use) {
  if (!*root || strncmp(path, root, strlen(root))) return 0;
  const bool applies[] = {use == kGrows, use != kReads, use == kReads,
                          use == kReads && has_checksums(path)};
  if (fault < kDeleted && !applies[fault]) return 0;
  const long turn = (*chances)++;
  if (turn < first) return 0;
  if (fault == kDeleted && turn == first) {
    char cache[4200], gone[4200];
    snprintf(cache, sizeof cache, "%s/cache", root);
    snprintf(gone, sizeof gone, "%s/gone", root);
    REAL(rename)(cache, gone);
  }
  if (fault > kDeleted && turn == first) kill(getpid(), fault == kKilled ? SIGKILL : SIGINT);
  const int errors[] = {ENOSPC, EROFS, EIO, turn < first + 2 ? -1 : 0, 0, 0, 0};
  return errors[fault];
}

int strike(int descriptor, Use use) {
  char link[64], path[4096] = {};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return *root && readlink(link, path, sizeof path - 1) > 0 ? strike(path, use) : 0;
}

int failure(int error) {
  errno = error;
  return -1;
}

ssize_t flipped(int error, void* data, ssize_t size) {
  if (error && size > 0) static_cast<char*>(data)[size / 2] ^= 0x10;
  return size;
}

}  // namespace

extern "C" {

void arm(const char* folder, int kind, long turn) {
  snprintf(root, sizeof root, "%s", folder);
  fault = static_cast<Fault>(kind);
  first = turn;
  *chances = 0;
}

long count_chances() { return *chances; }

ssize_t read(int descriptor, void* data, size_t size) {
  const int error = strike(descriptor, kReads);
  return error > 0 ? failure(error) : flipped(error, data, REAL(read)(descriptor, data, size));
}

ssize_t pread64(int descriptor, void* data, size_t size, off_t at) {
  const int error = strike(descriptor, kReads);
  return error > 0 ? failure(error)
                   : flipped(error, data, REAL(pread64)(descriptor, data, size, at));
}

ssize_t pread(int descriptor, void* data, size_t size, off_t at) {
  return pread64(descriptor, data, size, at);
}

ssize_t write(int descriptor, const void* data, size_t size) {
  const int error = strike(descriptor, kGrows);
  return error ? failure(error) : REAL(write)(descriptor, data, size);
}

ssize_t pwrite64(int descriptor, const void* data, size_t size, off_t at) {
  const int error = strike(descriptor, kGrows);
  return error ? failure(error) : REAL(pwrite64)(descriptor, data, size, at);
}

int posix_fallocate64(int descriptor, off_t at, off_t size) {
  const int error = strike(descriptor, kGrows);
  return error ? error : REAL(posix_fallocate64)(descriptor, at, size);
}

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  const int error = (flags & O_ACCMODE) == O_RDONLY ? 0 : strike(path, kChanges);
  return error ? failure(error) : REAL(open64)(path, flags, mode);
}

int mkdir(const char* path, mode_t mode) {
  const int error = access(path, F_OK) ? strike(path, kGrows) : 0;
  return error ? failure(error) : REAL(mkdir)(path, mode);
}

int rename(const char* from, const char* to) noexcept {
  const int error = strike(to, kChanges);
  return error ? failure(error) : REAL(rename)(from, to);
}

int unlink(const char* path) noexcept {
  const int error = strike(path, kChanges);
  return error ? failure(error) : REAL(unlink)(path);
}
}
