// RoPE on adjacent pairs, among some of each head's columns.
#pragma once

#include "kernels/loops.h"
#include "kernels/sparse_args.h"

namespace outsize::OUTSIZE_ISA {

inline void rope_pairs(Team& team, const PairRotationArgs& args, float* out) {
  parallel_rows(team, args.tokens * args.heads, args.head_dim, [&](int64_t head) {
    const float* x = args.x + head * args.head_dim;
    const float* angles = args.table + head / args.heads * 2 * args.half;
    float* turned = out + head * args.head_dim;
    __builtin_memcpy(turned, x, 4 * args.head_dim);
    for (int64_t pair = 0, i = args.first; pair < args.half; ++pair, i += 2) {
      const float cosine = angles[pair], sine = angles[args.half + pair] * args.direction;
      // As fused multiply-adds, since a compiler may make them so in a complex product anyway.
      turned[i] = __builtin_fmaf(x[i], cosine, -(x[i + 1] * sine));
      turned[i + 1] = __builtin_fmaf(x[i + 1], cosine, x[i] * sine);
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
