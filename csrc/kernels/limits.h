// The least work that shows what the hardware can do: rooflines are measured with these.
#pragma once

#include "kernels/kernels.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

// Reads `streams` equal parts of the bytes side by side, fetching `ahead` bytes before it.
inline float read_memory(const char* data, int64_t size, int streams, int ahead) {
  F32 largest = zero();
  with_constant<8>(streams, [&]<int kStreams>() {
    const int64_t part = size / kStreams / 64 * 64;
    I32 sum = splat_int(0);
    for (const char* line = data; line < data + part; line += 64) {
      OUTSIZE_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        if (ahead) __builtin_prefetch(line + stream * part + ahead / kStreams, 0, 2);
        sum = sum + load_int(line + stream * part);
      }
    }
    largest = to_float(sum);
  });
  return max_lanes(largest);
}

// Runs step(sum, seed) on independent sums, which stay in registers.
template <int kSums, class Step>
__attribute__((noinline)) void repeat(int64_t rounds, const Step& step) {
  alignas(64) float memory[kSums + 1][kLanes] = {};
  const auto escape = [&] { asm volatile("" : : "r"(memory) : "memory"); };
  escape();
  F32 sums[kSums], seed = load(memory[kSums]);
  OUTSIZE_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = load(memory[i]);
  for (int64_t round = 0; round < rounds; ++round) {
    OUTSIZE_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = step(sums[i], seed);
  }
  OUTSIZE_UNROLL for (int i = 0; i < kSums; ++i) store(memory[i], sums[i]);
  escape();
}

// Multiply-adds and nothing else. Gives the number of operations.
inline double spin(Arithmetic arithmetic, int64_t rounds) {
  constexpr int kSums = lesser(16, kAccumulators);
  if (arithmetic == Arithmetic::kFloat) {
    repeat<kSums>(rounds, [](F32 sum, F32 seed) { return fma(seed, seed, sum); });
    return 2.0 * kLanes * kSums * rounds;
  }
#if defined(OUTSIZE_DOT_QUADS)
  repeat<kSums>(2 * rounds, [](F32 sum, F32 seed) {
    return from_bits(dot_quad(bits_of(sum), bits_of(seed), bits_of(seed)));
  });
#else
  // Each sum is also an operand, so that no product can be made ahead of the loop.
  const auto with = [&](auto dot) {
    repeat<kSums>(rounds,
                  [&](F32 sum, F32 seed) { return from_bits(dot(bits_of(sum), bits_of(seed))); });
  };
  if (arithmetic == Arithmetic::kBytes) {
    with([](I32 sum, I32 seed) { return dot_bytes(sum, seed, sum, sum, seed); });
  } else {
    with([](I32 sum, I32 seed) { return dot_nibbles(sum, seed, sum, sum, seed); });
  }
#endif
  return 2.0 * 8 * kLanes * kSums * rounds;
}

}  // namespace outsize::OUTSIZE_ISA
