// Causal grouped-query attention over paged keys and values.
//
// Positions are cut into fixed segments. A query takes its own softmax over each, and merges the
// results left to right. Masked slots add exact zeros, so the bits are the same whichever queries
// share a tile, in prefill and decode alike.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kTileQueries = lesser(6, kAccumulators);

// kQueries queries of one sequence that share a KV head, in ascending position.
template <class Cache, int kQueries>
class AttentionTile {
 public:
  // Queries are numbered token by token, and within a token by head, from `first_token`.
  AttentionTile(const AttentionArgs& args, int64_t kv_head, int64_t first_token,
                int64_t first_query)
      : pages_(args, first_token, kv_head),
        scale_(args.shape.scale),
        from_(args.from),
        until_(args.until),
        vectors_(ceil_div(pages_.value_dim, kLanes)) {
    const AttentionShape& shape = args.shape;
    const int64_t group = shape.heads / shape.kv_heads;
    for (int q = 0; q < kQueries; ++q) {
      const int64_t token = first_token + (first_query + q) / group;
      const int64_t head = kv_head * group + (first_query + q) % group;
      const int64_t at = token * shape.heads + head, end = args.positions[token] + 1;
      Query& query = queries_[q] = {args.queries + at * shape.key_dim,
                                    args.out + at * shape.value_dim,
                                    args.softmax ? args.softmax + 2 * at : nullptr,
                                    shape.window ? greater(0, end - shape.window) : 0,
                                    end,
                                    args.sinks ? args.sinks[head] : -kInfinity,
                                    args.sinks ? 1.f : 0};
      if (from_) query.largest = query.softmax[0], query.total = query.softmax[1];
      for (int64_t v = 0, i = 0; v < vectors_; ++v, i += kLanes) {
        merged_[q][v] = from_ ? load_first(query.out + i, shape.value_dim - i) : zero();
      }
    }
  }

  void run() {
    const int64_t last = lesser(until_, queries_[kQueries - 1].end);
    for (begin_ = greater(from_, queries_[0].begin); begin_ < last; begin_ = end_) {
      end_ = lesser(last, (begin_ / kSegmentTokens + 1) * kSegmentTokens);
      first_page_ = begin_ / kPageTokens;
      page_count_ = ceil_div(end_, kPageTokens) - first_page_;
      in_runs(page_count_, [&]<int kCount>(int64_t page) { score<kCount>(page); });
      for (int q = 0; q < kQueries; ++q) soften(q);
      in_runs(vectors_, [&]<int kCount>(int64_t vector) { gather<kCount>(vector); });
    }
    for (int q = 0; q < kQueries; ++q) {
      const F32 divisor = splat(queries_[q].end <= until_ ? queries_[q].total : 1);
      for (int64_t v = 0; v < vectors_; ++v) {
        store_first(queries_[q].out + v * kLanes, pages_.value_dim - v * kLanes,
                    merged_[q][v] / divisor);
      }
      if (float* softmax = queries_[q].softmax) {
        softmax[0] = queries_[q].largest;
        softmax[1] = queries_[q].total;
      }
    }
  }

 private:
  static constexpr int kRun = lesser(4, kAccumulators / kQueries);
  // With so little arithmetic per byte, the cache is read at the speed of memory.
  static constexpr bool kFetchAhead = kQueries <= 4;

  struct Query {
    const float* values;
    float *out, *softmax;
    int64_t begin, end;  // The positions it sees.
    float largest, total;
    float old_share = 1, new_share = 0;  // How the present segment merges in.
  };

  template <class Body>
  static void in_runs(int64_t count, const Body& body) {
    for (int64_t first = 0; first < count; first += kRun) {
      with_constant<kRun>(count - first,
                          [&]<int kCount>() { body.template operator()<kCount>(first); });
    }
  }

  template <int kPages>
  void score(int64_t page) {
    F32 sums[kQueries][kPages];
    const char *keys[kPages], *next_keys[kPages];
    OUTSIZE_UNROLL for (int p = 0; p < kPages; ++p) {
      keys[p] = pages_.keys(first_page_ + page + p);
      next_keys[p] = pages_.keys(first_page_ + lesser(page + p + kPages, page_count_ - 1));
      OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) sums[q][p] = zero();
    }
    for (int64_t i = 0; i < pages_.key_dim; ++i) {
      F32 key[kPages];
      OUTSIZE_UNROLL for (int p = 0; p < kPages; ++p) {
        key[p] = Cache::key(keys[p], i);
        if constexpr (kFetchAhead) {
          // Even steps fetch this page's values, odd steps the next run's keys.
          const char* later = i % 2 ? next_keys[p] : keys[p] + pages_.key_bytes;
          __builtin_prefetch(later + i * Cache::kColumnBytes, 0, 2);
        }
      }
      OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) {
        const F32 query = splat(queries_[q].values[i]);
        OUTSIZE_UNROLL for (int p = 0; p < kPages; ++p) sums[q][p] = fma(query, key[p], sums[q][p]);
      }
    }
    OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) {
      OUTSIZE_UNROLL for (int p = 0; p < kPages; ++p) {
        store(weights_[q] + (page + p) * kPageTokens, sums[q][p] * splat(scale_));
      }
    }
  }

  // Turns a query's scores into weights, and works out how its segment merges.
  void soften(int q) {
    Query& query = queries_[q];
    float* weights = weights_[q];
    const int64_t slots = page_count_ * kPageTokens, origin = first_page_ * kPageTokens;
    const int64_t begin = query.begin - origin, end = query.end - origin;
    if (begin >= slots || end <= 0) {
      for (int64_t i = 0; i < slots; i += kLanes) store(weights + i, zero());
      query.old_share = 1;
      query.new_share = 0;
      return;
    }
    F32 largest_lanes = splat(-kInfinity), total = zero();
    for (int64_t i = 0; i < slots; i += kLanes) {
      F32 scores = load(weights + i);
      if (i < begin) scores = if_less(lane_numbers(), splat(begin - i), splat(-kInfinity), scores);
      if (i + kLanes > end)
        scores = if_less(lane_numbers(), splat(end - i), scores, splat(-kInfinity));
      store(weights + i, scores);
      largest_lanes = max(largest_lanes, scores);
    }
    const float largest = max_lanes(largest_lanes);
    for (int64_t i = 0; i < slots; i += kLanes) {
      const F32 weight = exp(load(weights + i) - splat(largest));
      store(weights + i, weight);
      total = total + weight;
    }
    const float overall = largest > query.largest ? largest : query.largest;
    query.old_share = first_lane(exp(splat(query.largest - overall)));
    query.new_share = first_lane(exp(splat(largest - overall)));
    query.total = query.total * query.old_share + sum_lanes(total) * query.new_share;
    query.largest = overall;
  }

  template <int kVectors>
  void gather(int64_t vector) {
    F32 sums[kQueries][kVectors];
    OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) {
      OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = zero();
    }
    for (int64_t page = 0; page < page_count_; ++page) {
      const int64_t origin = (first_page_ + page) * kPageTokens;
      const char* values = pages_.values(first_page_ + page);
      const int64_t end = lesser(kPageTokens, end_ - origin);
      for (int64_t slot = greater(0, begin_ - origin); slot < end; ++slot) {
        F32 value[kVectors];
        OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) {
          value[v] = Cache::value(values + slot * pages_.row_bytes, vector + v);
        }
        OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) {
          const F32 weight = splat(weights_[q][page * kPageTokens + slot]);
          OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] =
              fma(weight, value[v], sums[q][v]);
        }
      }
    }
    OUTSIZE_UNROLL for (int q = 0; q < kQueries; ++q) {
      OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) {
        F32& merged = merged_[q][vector + v];
        merged = merged * splat(queries_[q].old_share) + sums[q][v] * splat(queries_[q].new_share);
      }
    }
  }

  const HeadPages<Cache> pages_;
  const float scale_;
  const int64_t from_, until_, vectors_;
  int64_t begin_, end_, first_page_, page_count_;  // The part of the present segment in sight.
  Query queries_[kQueries];
  alignas(64) float weights_[kQueries][kSegmentTokens];
  F32 merged_[kQueries][kMaxHeadDim / kLanes];
};

template <class Cache>
void attention_as(Team& team, const AttentionArgs& args) {
  const AttentionShape& shape = args.shape;
  // All of the batch is written first, so a sequence may read pages that another fills in it.
  parallel_rows(team, shape.kv_heads, 8 * args.tokens * shape.key_dim, [&](int64_t kv_head) {
    for (int64_t token = 0; token < args.tokens; ++token) {
      if (args.positions[token] >= args.until) continue;
      const int64_t at = token * shape.kv_heads + kv_head;
      HeadPages<Cache>(args, token, kv_head)
          .write(args.positions[token], args.keys + at * shape.key_dim,
                 args.values + at * shape.value_dim);
    }
  });

  const int64_t group = shape.heads / shape.kv_heads;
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
