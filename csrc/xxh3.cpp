// Written from xxHash's specification, whose names it keeps. All our targets are little-endian.
#include "xxh3.h"

#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace outsize {
namespace {

constexpr uint64_t kPrime32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr uint64_t kPrime64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
constexpr uint64_t kPrimeMix[] = {0x165667919E3779F9, 0x9FB21C651E98DF25};
constexpr size_t kSecretBytes = 192, kStripeBytes = 64;
constexpr size_t kBlockStripes = (kSecretBytes - kStripeBytes) / 8;
constexpr size_t kBlockBytes = kBlockStripes * kStripeBytes;
constexpr char kSecret[kSecretBytes + 1] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c"
    "\xde\xd4\x6d\xe9\x83\x90\x97\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f"
    "\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c"
    "\x3c\x28\x52\xbb\x91\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3"
    "\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d"
    "\x8a\x51\xe0\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64"
    "\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e"
    "\x2b\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce"
    "\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

using Sums = uint64_t[8];

template <class T = uint64_t>
T load(const char* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

uint64_t folded_product(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

uint64_t avalanche(uint64_t x) {
  x = (x ^ x >> 37) * kPrimeMix[0];
  return x ^ x >> 32;
}

uint64_t avalanche_xxh64(uint64_t x) {
  x = (x ^ x >> 33) * kPrime64[1];
  x = (x ^ x >> 29) * kPrime64[2];
  return x ^ x >> 32;
}

uint64_t mix_step(const char* data, size_t secret) {
  return folded_product(load(data) ^ load(kSecret + secret),
                        load(data + 8) ^ load(kSecret + secret + 8));
}

// Up to 16 bytes.
uint64_t hash_small(const char* data, size_t size) {
  const auto key = [](size_t at) { return load(kSecret + at) ^ load(kSecret + at + 8); };
  if (size == 0) return avalanche_xxh64(key(56));
  if (size < 4) {
    const auto byte = [&](size_t at) -> uint64_t { return load<uint8_t>(data + at); };
    const uint64_t combined = byte(size - 1) | size << 8 | byte(0) << 16 | byte(size / 2) << 24;
    return avalanche_xxh64(combined ^ load<uint32_t>(kSecret) ^ load<uint32_t>(kSecret + 4));
  }
  if (size <= 8) {
    uint64_t x = (load<uint32_t>(data + size - 4) | uint64_t{load<uint32_t>(data)} << 32) ^ key(8);
    x = (x ^ std::rotl(x, 49) ^ std::rotl(x, 24)) * kPrimeMix[1];
    x = (x ^ ((x >> 35) + size)) * kPrimeMix[1];
    return x ^ x >> 28;
  }
  const uint64_t low = load(data) ^ key(24), high = load(data + size - 8) ^ key(40);
  return avalanche(size + __builtin_bswap64(low) + high + folded_product(low, high));
}

// Up to 240 bytes.
uint64_t hash_medium(const char* data, size_t size) {
  uint64_t sum = size * kPrime64[0];
  if (size <= 128) {
    for (size_t i = 0; i <= (size - 1) / 32; ++i) {
      sum += mix_step(data + 16 * i, 32 * i) + mix_step(data + size - 16 * (i + 1), 32 * i + 16);
    }
    return avalanche(sum);
  }
  for (size_t i = 0; i < 8; ++i) sum += mix_step(data + 16 * i, 16 * i);
  sum = avalanche(sum);
  for (size_t i = 8; i < size / 16; ++i) sum += mix_step(data + 16 * i, 16 * (i - 8) + 3);
  return avalanche(sum + mix_step(data + size - 16, 119));
}

void accumulate(Sums& sums, const char* stripe, size_t secret) {
  for (int i = 0; i < 8; ++i) {
    const uint64_t value = load(stripe + 8 * i), keyed = value ^ load(kSecret + secret + 8 * i);
    sums[i ^ 1] += value;
    sums[i] += (keyed & 0xFFFFFFFF) * (keyed >> 32);
  }
}

void add_blocks(Sums& sums, const char* data, const char* end) {
  for (; data < end; data += kBlockBytes) {
    for (size_t n = 0; n < kBlockStripes; ++n) accumulate(sums, data + n * kStripeBytes, 8 * n);
    for (int i = 0; i < 8; ++i) {
      const uint64_t key = load(kSecret + kSecretBytes - kStripeBytes + 8 * i);
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ key) * kPrime32[0];
    }
  }
}

#if defined(__x86_64__)
// The same, at the speed of memory: every streamed byte is checked, on the cores that also
// multiply.
__attribute__((target("avx2"))) void add_blocks_avx2(Sums& sums, const char* data,
                                                     const char* end) {
  using Lanes = uint64_t __attribute__((vector_size(32), aligned(1), may_alias));
  constexpr size_t kAhead = 2048;  // A slab has just come from the drive, so it is in no cache.
  Lanes* const stored = reinterpret_cast<Lanes*>(sums);
  Lanes halves[2] = {stored[0], stored[1]};
  for (; data < end; data += kBlockBytes) {
    for (size_t n = 0; n < kBlockStripes; ++n) {
      __builtin_prefetch(data + n * kStripeBytes + kAhead);
      for (int i = 0; i < 2; ++i) {
        const Lanes value = reinterpret_cast<const Lanes*>(data + n * kStripeBytes)[i];
        const Lanes keyed = value ^ reinterpret_cast<const Lanes*>(kSecret + 8 * n)[i];
        const Lanes swapped = {value[1], value[0], value[3], value[2]};
        halves[i] += swapped + Lanes(_mm256_mul_epu32(__m256i(keyed), __m256i(keyed >> 32)));
      }
    }
    for (int i = 0; i < 2; ++i) {
      const Lanes key = reinterpret_cast<const Lanes*>(kSecret + kSecretBytes - kStripeBytes)[i];
      halves[i] = (halves[i] ^ halves[i] >> 47 ^ key) * kPrime32[0];
    }
  }
  stored[0] = halves[0];
  stored[1] = halves[1];
}
#endif

uint64_t hash_large(const char* data, size_t size) {
  Sums sums = {kPrime32[2], kPrime64[0], kPrime64[1], kPrime64[2],
               kPrime64[3], kPrime32[1], kPrime64[4], kPrime32[0]};
  const char* const rest = data + (size - 1) / kBlockBytes * kBlockBytes;
  const char* portable = data;
#if defined(__x86_64__)
  // The last block is left to the portable code, so that every machine tests that too.
  if (rest > data && __builtin_cpu_supports("avx2")) {
    portable = rest - kBlockBytes;
    add_blocks_avx2(sums, data, portable);
  }
#endif
  add_blocks(sums, portable, rest);
  for (size_t n = 0; n < (size - 1) % kBlockBytes / kStripeBytes; ++n) {
    accumulate(sums, rest + n * kStripeBytes, 8 * n);
  }
  accumulate(sums, data + size - kStripeBytes, kSecretBytes - kStripeBytes - 7);
  uint64_t merged = size * kPrime64[0];
  for (int i = 0; i < 8; i += 2) {
    const char* key = kSecret + 11 + 8 * i;
    merged += folded_product(sums[i] ^ load(key), sums[i + 1] ^ load(key + 8));
  }
  return avalanche(merged);
}

}  // namespace

uint64_t xxh3_64(const char* data, size_t size) {
  return (size <= 16 ? hash_small : size <= 240 ? hash_medium : hash_large)(data, size);
}

}  // namespace outsize
