#include "io_queue.h"

#include <chrono>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "os.h"
#include "program.h"
#include "timeline.h"

namespace outsize {

struct IoQueue::State {
  int width;
  int threads = 0;  // That work on it, or have been called to.
  std::deque<std::shared_ptr<IoJob>> jobs = {};
  const void* pool = nullptr;  // That of those threads, which a forked child does not have.
};

namespace {

constexpr std::chrono::milliseconds kBetweenSignalChecks{100};

struct Threads {
  std::mutex mutex;  // It also guards all queues and jobs.
  std::condition_variable called, rested;
  std::deque<std::shared_ptr<IoQueue::State>> calls;  // Each is a queue's call for one more thread.
  size_t count = 0, idle = 0;
};

// Never freed, since its threads never end. A forked child has none of them, so it starts afresh.
Threads* pool = [] {
  os::after_fork_in_child([] { pool = new Threads; });
  return new Threads;
}();

}  // namespace

void await(Transfer& transfer, const char* span) {
  if (transfer.done()) return transfer.wait();
  timeline::timed(span, [&] { transfer.wait(); }, [] { return timeline::Cost{}; });
}

void IoJob::wait() {
  while (!done()) {
    check_signals();
    std::unique_lock lock(pool->mutex);
    finished_.wait_for(lock, kBetweenSignalChecks, [this] { return done(); });
  }
  if (error_) std::rethrow_exception(error_);
}

void IoJob::abandon() {
  if (std::lock_guard lock(pool->mutex); !started_) {
    error_ = std::make_exception_ptr(std::logic_error("the transfer was cancelled"));
    started_ = done_ = true;
  }
  join();
}

void IoJob::join() {
  std::unique_lock lock(pool->mutex);
  finished_.wait(lock, [this] { return done(); });
}

IoQueue::IoQueue(int width) : state_(new State{width}) {
  if (width < 1) throw std::invalid_argument("a queue needs a width of at least 1");
}

std::shared_ptr<IoJob> IoQueue::submit(std::function<void()> work) const {
  auto job = std::make_shared<IoJob>(std::move(work));
  std::unique_lock lock(pool->mutex);
  bool calls = state_->threads < state_->width;
  if (calls && pool->calls.size() == pool->idle) {
    try {
      std::thread(serve).detach();
      ++pool->count;
      ++pool->idle;
    } catch (const std::system_error&) {
      if (state_->threads == 0) throw;
      calls = false;  // Those that it has will do.
    }
  }
  state_->jobs.push_back(job);
  if (calls) {
    ++state_->threads;
    state_->pool = pool;
    pool->calls.push_back(state_);
    lock.unlock();
    pool->called.notify_one();
  }
  return job;
}

void IoQueue::join() const {
  std::unique_lock lock(pool->mutex);
  pool->rested.wait(lock, [this] { return state_->threads == 0 || state_->pool != pool; });
}

void IoQueue::join_all() {
  std::unique_lock lock(pool->mutex);
  pool->rested.wait(lock, [] { return pool->calls.empty() && pool->idle == pool->count; });
}

void IoQueue::serve() {
  std::unique_lock lock(pool->mutex);
  while (true) {
    pool->called.wait(lock, [] { return !pool->calls.empty(); });
    const std::shared_ptr<State> queue = std::move(pool->calls.front());
    pool->calls.pop_front();
    --pool->idle;
    while (!queue->jobs.empty()) {
      const std::shared_ptr<IoJob> job = std::move(queue->jobs.front());
      queue->jobs.pop_front();
      if (std::exchange(job->started_, true)) continue;
      lock.unlock();
      try {
        std::exchange(job->work_, nullptr)();
      } catch (const std::exception&) {
        job->error_ = std::current_exception();
      }
      lock.lock();
      job->done_ = true;
      job->finished_.notify_all();
    }
    --queue->threads;
    ++pool->idle;
    pool->rested.notify_all();
  }
}

}  // namespace outsize
