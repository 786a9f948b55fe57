#include "team.h"

#include <algorithm>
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
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

#if defined(__x86_64__)
FloatMode::FloatMode() : saved_(_mm_getcsr()) {
  constexpr unsigned kMaskedNearestFlushing = 0x9fc0;
  _mm_setcsr(kMaskedNearestFlushing);
}
FloatMode::~FloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }
#elif defined(__aarch64__)
FloatMode::FloatMode() {
  constexpr uint64_t kNearestFlushing = 1 << 24;
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(kNearestFlushing) : "memory");
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#else
FloatMode::FloatMode() : saved_(std::fegetround()) { std::fesetround(FE_TONEAREST); }
FloatMode::~FloatMode() { std::fesetround(static_cast<int>(saved_)); }
#endif

bool Team::Share::is_empty() const {
  const uint64_t left = items.load();
  return static_cast<uint32_t>(left) == left >> 32;
}

int64_t Team::Share::claim(bool from_end) {
  uint64_t left = items.load(std::memory_order_relaxed);
  while (static_cast<uint32_t>(left) != left >> 32) {
    const uint64_t rest = from_end ? left - (uint64_t{1} << 32) : left + 1;
    if (items.compare_exchange_weak(left, rest, std::memory_order_acquire)) {
      return from_end ? rest >> 32 : static_cast<uint32_t>(left);
    }
  }
  return -1;
}

Team::Team(int size) : shares_(size) {
  try {
    for (int i = 1; i < size; ++i) workers_.emplace_back([this, i] { work(i); });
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

int Team::size() const { return static_cast<int>(shares_.size()); }

int64_t Team::take_widest() { return std::atomic_ref(widest_).exchange(0); }

void Team::run(int64_t count, Task task, const void* context) {
  FloatMode mode;
  if (std::atomic_ref widest(widest_); count > widest) widest = count;
  // The caller counts as unfinished too, which keeps out another, such as the sampler beside a
  // lane.
  int64_t idle = 0;
  if (count <= 1 || workers_.empty() || !unfinished_.compare_exchange_strong(idle, count + 1)) {
    for (int64_t item = 0; item < count; ++item) task(context, item);
    return;
  }
  task_ = task;
  context_ = context;
  count_ = count;
  const uint64_t threads = std::min<int64_t>(count, size());
  for (uint64_t i = 0; i < threads; ++i) {
    shares_[i].items.store(count * (i + 1) / threads << 32 | count * i / threads,
                           std::memory_order_release);
  }
  // As a read-modify-write, it orders those stores against a worker that is falling asleep.
  if (sleepers_.fetch_add(0) > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  run_shares(0, true);
  for (int64_t spins = 0; unfinished_.load(std::memory_order_acquire) > 1; ++spins) {
    spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
  }
  unfinished_.store(0, std::memory_order_release);
}

// The job cannot change while an item that this thread claimed counts as unfinished.
void Team::run_shares(int own, bool others) {
  int64_t done = 0;
  for (int64_t item; (item = shares_[own].claim(false)) >= 0; ++done) task_(context_, item);
  // With an item each at most, looking through all the shares would only disturb their owners.
  others = others || (done && count_ > size());
  for (int step = 1; others && step < size(); ++step) {
    Share& share = shares_[(own + step) % size()];
    for (int64_t item; (item = share.claim(true)) >= 0; ++done) task_(context_, item);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

bool Team::await_items(const Share& share) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spins = 0; spins < 64; ++spins) {
      if (!share.is_empty()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  sleepers_.fetch_add(1);
  // One wake-up is enough: if the items are gone by then, more are about to follow.
  if (!stopping_ && share.is_empty()) wake_.wait(lock);
  sleepers_.fetch_sub(1);
  return !stopping_;
}

void Team::work(int own) {
  FloatMode mode;
  while (await_items(shares_[own])) run_shares(own, false);
}

}  // namespace outsize
