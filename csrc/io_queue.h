// Work that waits for a drive or a bus, on the process's one pool of I/O threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>

namespace outsize {

// A read or a write that goes on beside the arithmetic.
class Transfer {
 public:
  virtual ~Transfer() = default;

  virtual bool done() = 0;
  // Throws if it failed, or at Ctrl-C.
  virtual void wait() = 0;
  // Returns once it can no longer touch its memory. It is cancelled if it has not begun.
  virtual void abandon() = 0;
};

// Waits for a transfer, as a span of the profile if it is not done yet.
void await(Transfer& transfer, const char* span = "wait:transfer");

// Starts the reads of numbered items, such as experts or slabs.
class ItemSource {
 public:
  virtual ~ItemSource() = default;

  virtual std::shared_ptr<Transfer> fetch(int item, uintptr_t address) = 0;
};

// A transfer that runs on an I/O thread.
class IoJob final : public Transfer {
 public:
  explicit IoJob(std::function<void()> work) : work_(std::move(work)) {}

  bool done() override { return done_; }
  void wait() override;
  void abandon() override;
  // Waits, and never throws.
  void join();

 private:
  friend class IoQueue;

  std::function<void()> work_;
  std::exception_ptr error_;
  bool started_ = false;
  std::atomic<bool> done_ = false;
  std::condition_variable finished_;
};

// Starts jobs in order, at most `width` at a time. All queues share their threads, and one is added
// whenever none is idle, so no queue waits for another. A copy is a handle to the same queue.
class IoQueue {
 public:
  explicit IoQueue(int width);

  std::shared_ptr<IoJob> submit(std::function<void()> work) const;
  // Waits until it has no job left.
  void join() const;
  // The same for all queues.
  static void join_all();

  struct State;

 private:
  static void serve();

  std::shared_ptr<State> state_;
};

}  // namespace outsize
