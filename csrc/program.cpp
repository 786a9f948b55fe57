#include "program.h"

#include <algorithm>
#include <stdexcept>

namespace outsize {

void Program::record(std::function<void()> call) {
  if (recording_->size() == kMostCalls) return spoil();
  recording_->calls_.push_back(std::move(call));
}

Program::Input Program::input(uintptr_t address) {
  if (!recording_) return {address, nullptr};
  const auto found = std::ranges::find(recording_->inputs_, address);
  return {address, found == recording_->inputs_.end() ? nullptr : &*found};
}

void Program::start_recording(const std::vector<uintptr_t>& inputs) {
  calls_.clear();
  inputs_ = inputs;
  whole_ = true;
  recording_ = this;
}

void Program::run(const std::vector<uintptr_t>& inputs) {
  if (inputs.size() != inputs_.size()) throw std::length_error("recorded with other inputs");
  std::ranges::copy(inputs, inputs_.begin());  // In place, since the calls point at them.
  for (const auto& call : calls_) {
    check_signals();
    call();
  }
}

}  // namespace outsize
