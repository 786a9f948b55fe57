// The threads that run kernels.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace outsize {

// Flushes denormals to zero while in scope, so results never depend on the caller's mode.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  uint64_t saved_;
};

// Each thread has a share of consecutive items, on a cache line of its own, and then takes what is
// left of the others'. So a worker that is asleep or descheduled delays nobody.
// No result may depend on which thread runs an item. While it is busy, other callers work alone.
class Team {
 public:
  using Task = void (*)(const void* context, int64_t item);

  explicit Team(int size);
  ~Team();

  int size() const;
  // Runs items 0 to count - 1, on the calling thread too, and returns when all are done.
  void run(int64_t count, Task task, const void* context);
  template <class Body>
  void run(int64_t count, const Body& body) {
    run(
        count,
        [](const void* context, int64_t item) { (*static_cast<const Body*>(context))(item); },
        &body);
  }
  // The most items that any job has had since the last call.
  int64_t take_widest();

 private:
  struct alignas(64) Share {
    std::atomic<uint64_t> items{0};  // The first in the low half, and the end in the high one.

    bool is_empty() const;
    int64_t claim(bool from_end);  // Or -1.
  };

  void work(int own);
  void run_shares(int own, bool others);
  bool await_items(const Share& share);
  void stop();

  std::vector<Share> shares_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0, widest_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace outsize
