// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace outsize {

struct Isa {
  std::string name;
  Kernels kernels;
};

// Fastest first.
const std::vector<Isa>& supported_isas();

}  // namespace outsize
