// Matmuls with a weight whose rows are one matrix for each head, one slab of it at a time.
#pragma once

#include "kernels/kernels.h"

namespace outsize {

// What a matmul writes. The third is a gradient in the f32 layout.
enum class HeadResult : int { kNarrow, kWide, kWeight };

struct HeadArgs {
  HeadResult result;
  Format format;
  char* slab;
  int64_t panel_bytes, first_row, rows;
  int64_t heads, head_rows, columns, tokens;  // `head_rows` is a whole number of panels.
  float* narrow;                              // [token][head][row]
  float* wide;                                // [token][head][column]
  bool fresh;                                 // Whether a weight's gradient starts from zero.
};

// narrow = matrix @ wide, wide = matrix.T @ narrow, or matrix += narrow.T @ wide.
void multiply_heads(const Kernels& kernels, Team& team, const HeadArgs& args);

}  // namespace outsize
