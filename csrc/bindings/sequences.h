// A batch's sequences, for the bindings of kernels that keep a state for each.
#pragma once

#include <array>
#include <vector>

#include "bindings/bindings.h"

namespace outsize {

using Numbers = std::vector<int64_t>;

// A batch's tokens, the addresses of its three tables and of the pages, a page's floats, and the
// layer's offset. The runs are found anew in each replay.
class Sequences {
 public:
  using Given = std::array<Address, 7>;

  Sequences(const Cpu& cpu, const Given& given)
      : given_(given), tables_{cpu.input(given[1]), cpu.input(given[2]), cpu.input(given[3])} {}

  template <class Body>
  void with_runs(const Body& body) const {
    const int32_t *positions = tables_[0].get(), *table_starts = tables_[1].get();
    Numbers bounds, starts;
    for (Address row = 0; row < given_[0]; ++row) {
      if (row && table_starts[row] == table_starts[row - 1]) continue;
      bounds.push_back(row);
      starts.push_back(positions[row]);
    }
    bounds.push_back(given_[0]);
    body(Runs{bounds.data(), starts.data(), std::ssize(starts), table_starts,
              given_[3] ? tables_[2].get() : nullptr, at(given_[4]),
              static_cast<int64_t>(given_[5]), static_cast<int64_t>(given_[6])});
  }

 private:
  Given given_;
  Cpu::Input tables_[3];
};

inline Runs whole_runs(const Numbers& bounds, const Numbers& starts) {
  return {bounds.data(), starts.data(), std::ssize(starts), nullptr, nullptr, nullptr, 0, 0};
}

}  // namespace outsize
