// Transposes 16 by 16 floats, from memory to memory.
#pragma once

#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

#if defined(__AVX2__)

OUTSIZE_INLINE void transpose(const float* in, int64_t in_stride, float* out, int64_t out_stride) {
  for (int row = 0; row < kLanes; row += 8) {
    OUTSIZE_UNROLL for (int column = 0; column < kLanes; column += 4) {
      __m256 rows[4];
      OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) {
        const float* low = in + (row + i) * in_stride + column;
        rows[i] = _mm256_loadu2_m128(low + 4 * in_stride, low);
      }
      const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]),
                   b = _mm256_unpacklo_ps(rows[2], rows[3]);
      const __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]),
                   d = _mm256_unpackhi_ps(rows[2], rows[3]);
      float* to = out + column * out_stride + row;
      _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, 0x44));
      _mm256_storeu_ps(to + out_stride, _mm256_shuffle_ps(a, b, 0xee));
      _mm256_storeu_ps(to + 2 * out_stride, _mm256_shuffle_ps(c, d, 0x44));
      _mm256_storeu_ps(to + 3 * out_stride, _mm256_shuffle_ps(c, d, 0xee));
    }
  }
}

#else

OUTSIZE_INLINE void transpose(const float* in, int64_t in_stride, float* out, int64_t out_stride) {
  for (int row = 0; row < kLanes; ++row) {
    for (int column = 0; column < kLanes; ++column) {
      out[column * out_stride + row] = in[row * in_stride + column];
    }
  }
}

#endif

}  // namespace outsize::OUTSIZE_ISA
