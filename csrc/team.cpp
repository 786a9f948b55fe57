#include "team.h"

#include <cfenv>
#include <chrono>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace outsize {
namespace {

// Long enough to bridge the Python between two kernels, short beside a wait for the drive.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kSpinsBeforeYield = 4096;

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#endif
}

}  // namespace

#if defined(__x86_64__)
FloatMode::FloatMode() : saved_(_mm_getcsr()) {
  constexpr unsigned kMaskedNearestFlushing = 0x9fc0;
  _mm_setcsr(kMaskedNearestFlushing);
}
FloatMode::~FloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }
#else
FloatMode::FloatMode() : saved_(std::fegetround()) { std::fesetround(FE_TONEAREST); }
FloatMode::~FloatMode() { std::fesetround(static_cast<int>(saved_)); }
#endif

Team::Team(int size) {
  try {
    for (int i = 1; i < size; ++i) workers_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

void Team::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

int Team::size() const { return static_cast<int>(workers_.size()) + 1; }

void Team::run(int64_t count, Task task, const void* context) {
  FloatMode mode;
  if (count <= 1 || workers_.empty()) {
    for (int64_t item = 0; item < count; ++item) task(context, item);
    return;
  }
  task_ = task;
  context_ = context;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count);
  if (sleepers_.load() > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  run_unclaimed();
  for (int64_t spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) {
    spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
  }
}

void Team::run_unclaimed() {
  int64_t left = unclaimed_.load(std::memory_order_relaxed);
  while (left > 0) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
    // The job cannot change while this item is unfinished.
    task_(context_, count_ - left);
    unfinished_.fetch_sub(1, std::memory_order_release);
    left = unclaimed_.load(std::memory_order_relaxed);
  }
}

bool Team::await_items() {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spins = 0; spins < 64; ++spins) {
      if (unclaimed_.load(std::memory_order_relaxed) > 0) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  sleepers_.fetch_add(1);
  // One wake-up is enough: if the items are gone by then, more are about to follow.
  if (!stopping_ && unclaimed_.load() == 0) wake_.wait(lock);
  sleepers_.fetch_sub(1);
  return !stopping_;
}

void Team::work() {
  FloatMode mode;
  while (await_items()) run_unclaimed();
}

}  // namespace outsize
