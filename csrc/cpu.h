// The one way from Python to a kernel: it runs the call, times it, and may record it for replay.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "team.h"
#include "timeline.h"

namespace outsize {

// A pass's calls, with all their addresses. Only its inputs change from one run to the next.
struct Program {
  std::array<uintptr_t, 3> inputs;
  std::vector<std::function<void()>> calls;
  bool whole = true;  // Whether it has all the calls that were made.
};

// One instruction set's kernels and the threads that run them.
class Cpu {
 public:
  // An address that follows a Program's input, if it is one.
  struct Input {
    uintptr_t given;
    const uintptr_t* latest;

    int32_t* get() const { return reinterpret_cast<int32_t*>(latest ? *latest : given); }
  };

  Cpu(const std::string& isa, int threads);

  // `work` and `cost` must own what they capture. `cost` is asked for only while profiling.
  template <class Work, class Measure>
  void perform(const char* name, const Work& work, const Measure& cost) {
    if (recording) recording->calls.emplace_back([=] { timed(name, work, cost); });
    timed(name, work, cost);
  }
  template <class Work>
  void perform(const char* name, const Work& work) {
    perform(name, work, [] { return timeline::Cost{}; });
  }

  // For a call that cannot be replayed.
  template <class Work>
  void perform_once(const char* name, const Work& work, const timeline::Cost& cost = {}) {
    if (recording) recording->whole = false;
    timed(name, work, [&] { return cost; });
  }

  Input input(uintptr_t address) const {
    if (!recording) return {address, nullptr};
    const auto found = std::ranges::find(recording->inputs, address);
    return {address, found == recording->inputs.end() ? nullptr : &*found};
  }

  const Kernels& kernels;
  Team team;
  Program* recording = nullptr;
  double attention_seconds = 0;

 private:
  template <class Work, class Measure>
  static void timed(const char* name, const Work& work, const Measure& cost) {
    if (!timeline::is_on()) return work();
    const int64_t start = timeline::now();
    work();
    timeline::add(name, start, cost());
  }
};

}  // namespace outsize
