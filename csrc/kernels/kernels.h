// What every instruction set provides. Plain data only: this header is compiled for all of them,
// and an inline function in it could be linked from a build that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outsize {

class Team;

// Layouts are described in docs/formats.md.
enum class Format : int { kF32, kF16, kBF16, kQ8, kQ4 };

constexpr int kPanelRows = 16;
constexpr int kGroupColumns = 32;
constexpr int kPageTokens = 16;
constexpr int kMaxHeadDim = 512;

// Activations as matmul reads them: one record per group of columns and token, group-major.
struct FloatGroup {
  float values[kGroupColumns];
};
struct Int8Group {
  int8_t values[kGroupColumns];
  float scale;
  int32_t q8_bias;  // -128 times the sum of `values`: q8 weights are stored with 128 added.
  float total;      // `scale` times that sum, for q4's offsets.
};

struct PrepareArgs {
  Format format;
  const float* x;
  int64_t tokens, columns;
  void* prepared;
};

struct MatmulArgs {
  Format format;
  const void* prepared;
  int64_t tokens, columns;
  // Consecutive slabs of one weight, `rows` in all. Each but the last holds `slab_rows`.
  const uintptr_t* slabs;
  int64_t slab_rows, rows;
  const float* bias;  // May be null.
  float* out;
  int64_t out_stride;
};

struct PackArgs {
  Format source_format, format;
  const void* source;  // Row-major.
  int64_t rows, columns;
  void* packed;
};

struct AttentionArgs {
  const float *queries, *keys, *values;
  float* out;
  int64_t tokens, heads, kv_heads, head_dim;
  const int32_t* positions;     // Per token.
  const int32_t* table_starts;  // Per token: where its sequence's pages begin in `page_table`.
  const int32_t* page_table;
  char* cache;  // This layer's part of page 0.
  int64_t page_stride;
  Format cache_format;
  int64_t window;  // 0 for none.
  float scale;
};

struct Kernels {
  void (*prepare)(Team&, const PrepareArgs&);
  void (*matmul)(Team&, const MatmulArgs&);
  // False if a value is not finite or too large to quantise.
  bool (*pack)(Team&, const PackArgs&);
  void (*unpack_row)(Format, const void* slab, int64_t row, int64_t columns, float* out);
  void (*attention)(Team&, const AttentionArgs&);
  void (*rms_norm)(Team&, const float* x, const float* gain, float epsilon, int64_t rows,
                   int64_t columns, float* out);
  // `table` holds each token's cosines, then its sines.
  void (*rope)(Team&, const float* x, const float* table, int64_t tokens, int64_t heads,
               int64_t head_dim, float* out);
  void (*swiglu)(Team&, const float* gate, const float* up, int64_t count, float* out);
  // out = x + factor * y, where a null x counts as zero.
  void (*add_scaled)(Team&, const float* x, const float* y, float factor, int64_t count,
                     float* out);
  void (*log_softmax)(Team&, const float* x, int64_t rows, int64_t columns, float* out);
  // out = exp((x - shift) * factor)
  void (*exponentials)(const float* x, float shift, float factor, int64_t count, float* out);
};

}  // namespace outsize
