// The checksum of slabs: XXH3's 64-bit hash, with the default secret and no seed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outsize {

uint64_t xxh3_64(const char* data, size_t size);

}  // namespace outsize
