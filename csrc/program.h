// A recording of native calls, which runs again without Python. It is the CPU's CUDA graph.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace outsize {

// Throws if Ctrl-C was pressed. It is cheap, so long loops and waits call it. The bindings define
// it.
void check_signals();

// A pass's calls, with all their addresses. Only its inputs change from one run to the next.
// A thread records into one Program at a time, and that gets the calls of all objects.
class Program {
 public:
  // An address that follows one of the Program's inputs, if it was one when it was recorded.
  struct Input {
    uintptr_t given;
    const uintptr_t* latest;

    int32_t* get() const { return reinterpret_cast<int32_t*>(latest ? *latest : given); }
  };

  // It bounds a recording's memory. A pass that has more gains little from a replay.
  static constexpr size_t kMostCalls = 1 << 15;

  static bool is_recording() { return recording_ && recording_->whole_; }
  // Adds a call to this thread's recording. It must own what it captures.
  static void record(std::function<void()> call);
  // Makes a call, and records it if this thread is recording.
  template <class Call>
  static void perform(const Call& call) {
    if (is_recording()) record(call);
    call();
  }
  // The same for a call that makes others of its own, which are not recorded.
  template <class Call>
  static void perform_whole(const Call& call) {
    if (is_recording()) record(call);
    struct Pause {
      Program* paused = std::exchange(recording_, nullptr);
      ~Pause() { recording_ = paused; }
    } pause;
    call();
  }
  // For a call that a replay would miss.
  static void spoil() {
    if (recording_) recording_->whole_ = false;
  }
  static Input input(uintptr_t address);

  void start_recording(const std::vector<uintptr_t>& inputs);
  void stop_recording() { recording_ = nullptr; }
  void run(const std::vector<uintptr_t>& inputs);

  // Whether it has all the calls that were made.
  bool whole() const { return whole_; }
  size_t size() const { return calls_.size(); }

 private:
  static inline thread_local Program* recording_ = nullptr;

  std::vector<uintptr_t> inputs_;
  std::vector<std::function<void()>> calls_;
  bool whole_ = true;
};

}  // namespace outsize
