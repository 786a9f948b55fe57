// Writes and checks the lossless format of bf16. docs/formats.md describes its bytes.
#pragma once

#include "kernels/kernels.h"

namespace outsize {

// The room that `compress` needs, which is a little more than the matrix takes in bf16.
int64_t compressed_room(int64_t rows, int64_t columns);

// From a slab in the bf16 layout. Returns the bytes that the result takes.
int64_t compress(Team& team, const char* plain, int64_t rows, int64_t columns, char* out);

// Whether the kernels, which trust a slab's offsets, would stay within it.
bool is_well_formed(const char* slab, int64_t size, int64_t rows, int64_t columns);

}  // namespace outsize
