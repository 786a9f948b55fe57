// How attention is divided among the threads.
#pragma once

#include "kernels/attention_tile.h"

namespace outsize::OUTSIZE_ISA {

// With too few tiles for the threads, they share out the segments, some at a time, and then merge
// them.
template <class Cache>
void attend_by_segments(Team& team, const AttentionArgs& whole, int64_t longest) {
  constexpr int64_t kSegments = 32;
  const AttentionShape& shape = whole.shape;
  const int64_t group = shape.heads / shape.kv_heads, head_tiles = ceil_div(group, kTileQueries);
  const int64_t queries = whole.tokens * shape.heads,
                tiles = whole.tokens * shape.kv_heads * head_tiles;
  const int64_t part_floats = AttentionTile<Cache, 1>::part_floats(shape),
                stride = queries * part_floats;
  float* const parts = new float[kSegments * stride + 2 * queries];
  AttentionArgs args = whole;
  if (!args.softmax) args.softmax = parts + kSegments * stride;

  // Calls body(tile, its first query's part of the first segment).
  const auto with_tile = [&](int64_t number, const auto& body) {
    const int64_t head = number / head_tiles, token = head / shape.kv_heads;
    const int64_t query = number % head_tiles * kTileQueries;
    if (args.last_seen[token] < args.from) return;
    with_constant<kTileQueries>(group - query, [&]<int kQueries>() {
      AttentionTile<Cache, kQueries> tile(args, head % shape.kv_heads, token, query);
      body(tile, parts + (head * group + query) * part_floats);
    });
  };
  for (; args.from < longest; args.from = args.until) {
    args.until = lesser(whole.until, args.from + kSegments * kSegmentTokens);
    const int64_t segments = ceil_div(lesser(longest, args.until) - args.from, kSegmentTokens);
    parallel_for(team, tiles * segments, [&](int64_t item) {
      with_tile(item / segments, [&](auto& tile, float* own) {
        tile.weigh(args.from / kSegmentTokens + item % segments, own + item % segments * stride);
      });
    });
    parallel_for(team, tiles, [&](int64_t item) {
      with_tile(item, [&](auto& tile, float* own) { tile.run(own, stride); });
    });
  }
  delete[] parts;
}

template <class Cache>
void attention_as(Team& team, const AttentionArgs& args) {
  const AttentionShape& shape = args.shape;
  // All of the batch is written first, so a sequence may read pages that another fills in it.
  // A long batch is cut by pages, so that threads do not both fault in the same new memory.
  const int64_t runs = ceil_div(args.tokens, kPageTokens);
  const int64_t heads = runs >= 2 * team.size() ? shape.kv_heads : 1;
  const int64_t floats = 8 * heads * lesser(args.tokens, kPageTokens) * shape.key_dim;
  parallel_rows(team, runs * shape.kv_heads / heads, floats, [&](int64_t item) {
    const int64_t first = item % runs * kPageTokens, first_head = item / runs;
    for (int64_t kv_head = first_head; kv_head < first_head + heads; ++kv_head) {
      for (int64_t token = first; token < lesser(args.tokens, first + kPageTokens); ++token) {
        if (args.positions[token] < args.from || args.positions[token] >= args.until) continue;
        const int64_t at = token * shape.kv_heads + kv_head;
        HeadPages<Cache>(args, token, kv_head)
            .write(args.positions[token], args.keys + at * shape.key_dim,
                   args.values + at * shape.value_dim);
      }
    }
  });

  const int64_t group = shape.heads / shape.kv_heads;
  if (args.page_table &&
      args.tokens * shape.kv_heads * ceil_div(group, kTileQueries) < 2 * team.size()) {
    int64_t longest = 0;
    for (int64_t token = 0; token < args.tokens; ++token)
      longest = greater(longest, args.last_seen[token] + 1);
    longest = lesser(longest, args.until);
    if (longest > kSegmentTokens) return attend_by_segments<Cache>(team, args, longest);
  }
  const int64_t fair_span = args.tokens * shape.kv_heads / (8 * team.size());
  const int64_t span = fair_span >= 4 * kTileQueries ? 4 * kTileQueries
                                                     : greater(1, lesser(fair_span, kTileQueries));
  const int64_t spans = ceil_div(args.tokens, span);
  // With few KV heads, threads take turns on the tiles of one.
  const int64_t shares = lesser(ceil_div(span * group, kTileQueries),
                                ceil_div(2 * team.size(), shape.kv_heads * spans));
  parallel_for(team, shape.kv_heads * spans * shares, [&](int64_t share) {
    const int64_t item = share / shares, limit = lesser(args.tokens, (item % spans + 1) * span);
    for (int64_t begin = item % spans * span, end = begin; begin < limit; begin = end) {
      while (end < limit && args.table_starts[end] == args.table_starts[begin]) ++end;
      const int64_t queries = (end - begin) * group;
      for (int64_t query = share % shares * kTileQueries; query < queries;
           query += shares * kTileQueries) {
        with_constant<kTileQueries>(queries - query, [&]<int kQueries>() {
          AttentionTile<Cache, kQueries>(args, item / spans, begin, query).run();
        });
      }
    }
  });
}

inline void attention(Team& team, const AttentionArgs& args) {
  if (args.tokens == 0) return;
  with_cache(args.shape.cache_format, [&]<class Cache>() { attention_as<Cache>(team, args); });
}

}  // namespace outsize::OUTSIZE_ISA
