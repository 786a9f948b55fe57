// The products of an adapter's factors that lie as plain rows of floats, as those on experts do.
// Nothing is fused, and every sum has one order, so any width of vector gives the same bits.
#pragma once

#include <cstdint>

#include "team.h"

namespace outsize {

// `rank` rows of `columns` floats.
struct PlainFactor {
  float* at;
  int64_t rank, columns;
};

// low += scale * x @ factor.T, or with `fresh`, only that. `rows` has each token's in `x`, if they
// are not in order.
void project(Team& team, const float* x, const int32_t* rows, int64_t tokens, PlainFactor factor,
             float scale, float* low, bool fresh);

// out += low @ factor
void add_expanded(Team& team, const float* low, int64_t tokens, PlainFactor factor, float* out);

// sums += low.T @ x, or with `fresh`, only that. Each is one chain, in the order of the tokens.
void factor_gradient(Team& team, const float* low, const float* x, int64_t tokens, PlainFactor sums,
                     bool fresh);

}  // namespace outsize
