// Adds adapters' low-rank updates to a matmul's result, each for its own tokens.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace outsize {

// out += scale * (x @ down.T) @ up.T, for some consecutive tokens. Both matrices are packed.
struct LowRankUpdate {
  int64_t first_token, tokens, rank;
  Format format;
  uintptr_t down, up;
  float scale;
};

void add_low_rank(const Kernels& kernels, Team& team, std::span<const LowRankUpdate> updates,
                  const float* x, int64_t columns, float* out, int64_t rows);

}  // namespace outsize
