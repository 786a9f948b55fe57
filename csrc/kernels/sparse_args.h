// What the kernels of sparse attention take. Plain data only, as in kernels.h.
#pragma once

#include "kernels/kernels.h"

namespace outsize {

// An entry stands for `ratio` positions, and has a row for each KV head. A row is a key, and then
// its value if it has `own_values`. Otherwise the value is the key's first columns.
struct EntryShape {
  int64_t kv_heads, key_dim, value_dim, own_values, ratio;
  Format format;
};

// A layer's entries for the positions from `from` to `until`, and the tokens that use them.
struct EntryPages {
  EntryShape shape;
  int64_t tokens;
  const int32_t *positions, *table_starts, *page_table;
  char* cache;
  int64_t page_stride, from, until;
};

// A batch's rows, of which each sequence's state keeps enough for a token to see `reach` of them.
struct LatestRows {
  Runs runs;
  const float* x;
  int64_t columns, reach;
};

// Each token's choices, in ascending order and padded with -1. Choice c is the `span` entries from
// c * span on. Without `chosen`, a token sees every entry.
struct Selection {
  const float* chosen;
  int64_t columns, span;
};

struct SparseQueries {
  int64_t heads;
  float scale;
  const float *queries, *sinks;  // The second may be null.
  float *out, *softmax;
  // Several calls may share a softmax. Only the first is `fresh`, and only the last `finishes`.
  bool fresh, finishes;
};

struct SparseGradientArgs {
  EntryShape shape;
  Runs runs;
  Selection selection;
  int64_t window;           // 0 for none.
  SparseQueries attention;  // Unless it is `fresh`, the queries' gradient is added to.
  const float *rows, *gradient;
  float *to_queries, *to_rows, *to_sinks;  // The last may be null, and is added to.
};

struct IndexArgs {
  EntryPages pages;
  int64_t heads, top_k;
  bool tail;                       // Whether the group that is not yet whole is chosen too.
  const float *queries, *weights;  // Null weights count as ones.
  float *chosen, *best;            // The choices so far, and their scores.
  int64_t best_stride;
};

// A row of the inputs is `parts` runs of `width` values, and then as many gates if there is a
// `bias` for them. An entry takes run `parts` - 1 from its own group, and those before from earlier
// groups.
struct PoolArgs {
  LatestRows inputs;
  int64_t width, ratio, parts;
  const float* bias;
};

// `half` pairs of each head's columns turn, from column `first` on.
struct PairRotationArgs {
  const float *x, *table;
  int64_t tokens, heads, head_dim, first, half;
  float direction;
};

}  // namespace outsize
