// Software models of VNNI and AMX, from Intel's descriptions. They stop at what would fault.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace model {

template <class Vector>
Vector dpbusd(Vector sums, Vector u, Vector s) {
  int32_t lanes[sizeof sums / 4];
  uint8_t a[sizeof u];
  int8_t b[sizeof s];
  std::memcpy(lanes, &sums, sizeof sums);
  std::memcpy(a, &u, sizeof u);
  std::memcpy(b, &s, sizeof s);
  for (size_t i = 0; i < sizeof u; ++i) lanes[i / 4] += a[i] * b[i];
  std::memcpy(&sums, lanes, sizeof sums);
  return sums;
}

struct Config {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
inline thread_local Config config;
inline thread_local uint8_t tiles[8][16][64];
inline int64_t products = 0;

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline void use(int tile) { require(config.palette == 1 && config.rows[tile] > 0); }

inline void configure(const void* given) {
  std::memcpy(&config, given, sizeof config);
  std::memset(tiles, 0, sizeof tiles);
  for (uint8_t byte : config.reserved) require(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    require(config.rows[tile] <= (tile < 8 ? 16 : 0) && config.row_bytes[tile] <= 64);
    require((config.rows[tile] == 0) == (config.row_bytes[tile] == 0));
  }
}

inline void zero(int tile) {
  use(tile);
  std::memset(tiles[tile], 0, sizeof tiles[tile]);
}

inline void load(int tile, const void* base, int64_t stride) {
  zero(tile);
  for (int row = 0; row < config.rows[tile]; ++row) {
    std::memcpy(tiles[tile][row], static_cast<const char*>(base) + row * stride,
                config.row_bytes[tile]);
  }
}

inline void store(int tile, void* base, int64_t stride) {
  use(tile);
  for (int row = 0; row < config.rows[tile]; ++row) {
    std::memcpy(static_cast<char*>(base) + row * stride, tiles[tile][row], config.row_bytes[tile]);
  }
}

// Signed bytes in `a`, and unsigned ones in `b`.
inline void dpbsud(int c, int a, int b) {
  use(c), use(a), use(b);
  require(c != a && c != b && a != b && config.rows[c] == config.rows[a]);
  require(config.row_bytes[a] == 4 * config.rows[b] && config.row_bytes[c] == config.row_bytes[b]);
  for (int m = 0; m < config.rows[c]; ++m) {
    for (int n = 0; n < config.row_bytes[c] / 4; ++n) {
      int32_t sum;
      std::memcpy(&sum, tiles[c][m] + 4 * n, 4);
      for (int k = 0; k < config.row_bytes[a]; ++k) {
        sum += static_cast<int8_t>(tiles[a][m][k]) * tiles[b][k / 4][4 * n + k % 4];
      }
      std::memcpy(tiles[c][m] + 4 * n, &sum, 4);
    }
  }
  __atomic_fetch_add(&products, 1, __ATOMIC_RELAXED);
}

}  // namespace model

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_dpbusd_epi32
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _mm256_dpbusd_avx_epi32 model::dpbusd
#define _mm512_dpbusd_epi32 model::dpbusd
#define _tile_loadconfig model::configure
#define _tile_release() model::config = {}
#define _tile_zero model::zero
#define _tile_loadd model::load
#define _tile_stored model::store
#define _tile_dpbsud model::dpbsud
