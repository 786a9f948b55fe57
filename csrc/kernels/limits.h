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

// Independent multiply-adds in registers. Gives the number of operations.
inline double spin(Arithmetic arithmetic, int64_t rounds) {
  constexpr int kChains = lesser(12, kAccumulators), kSums = lesser(8, kInt8Accumulators);
  alignas(64) float memory[kLanes] = {};
  const auto opaque = [&] {
    asm volatile("" : : "r"(memory) : "memory");
    return load(memory);
  };
  if (arithmetic == Arithmetic::kFloat) {
    F32 sums[kChains], factor = opaque();
    OUTSIZE_UNROLL for (F32& sum : sums) sum = opaque();
    for (int64_t round = 0; round < rounds; ++round) {
      OUTSIZE_UNROLL for (F32& sum : sums) sum = in_register(fma(factor, factor, sum));
    }
    OUTSIZE_UNROLL for (F32& sum : sums) store(memory, sum + opaque());
    opaque();
    return 2.0 * kLanes * kChains * rounds;
  }
  I32 sums[kSums], codes = bits_of(opaque());
  OUTSIZE_UNROLL for (I32& sum : sums) sum = bits_of(opaque());
  const auto repeat = [&](auto dot) {
    for (int64_t round = 0; round < rounds; ++round) {
      OUTSIZE_UNROLL for (I32& sum : sums) sum = dot(sum, afresh(codes), afresh(codes));
    }
  };
  if (arithmetic == Arithmetic::kBytes) {
    repeat([](I32 sum, I32 a, I32 b) { return dot_bytes(sum, a, a, b, b); });
  } else {
    repeat([](I32 sum, I32 a, I32 b) { return dot_nibbles(sum, a, a, b, b); });
  }
  OUTSIZE_UNROLL for (I32& sum : sums) store(memory, from_bits(sum) + opaque());
  opaque();
  return 2.0 * 8 * kLanes * kSums * rounds;
}

}  // namespace outsize::OUTSIZE_ISA
