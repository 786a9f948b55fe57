// The one way from Python to a kernel: it runs the call, times it, and may record it for replay.
#pragma once

#include <string>

#include "kernels/kernels.h"
#include "program.h"
#include "team.h"
#include "timeline.h"

namespace outsize {

// One instruction set's kernels and the threads that run them.
class Cpu {
 public:
  using Input = Program::Input;

  Cpu(const std::string& isa, int threads);

  // `work` and `cost` must own what they capture. `cost` is asked for only while profiling.
  template <class Work, class Measure>
  void perform(const char* name, const Work& work, const Measure& cost) {
    if (Program::is_recording()) Program::record([=] { timeline::timed(name, work, cost); });
    timeline::timed(name, work, cost);
  }
  template <class Work>
  void perform(const char* name, const Work& work) {
    perform(name, work, [] { return timeline::Cost{}; });
  }

  // For a call that cannot be replayed.
  template <class Work>
  void perform_once(const char* name, const Work& work, const timeline::Cost& cost = {}) {
    Program::spoil();
    timeline::timed(name, work, [&] { return cost; });
  }

  Input input(uintptr_t address) const { return Program::input(address); }

  const Kernels& kernels;
  Team team;
  double attention_seconds = 0;
};

}  // namespace outsize
