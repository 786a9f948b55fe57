// Grouped-query attention over paged keys and values.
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
        extent_(args.biases.extent),
        vectors_(ceil_div(pages_.value_dim, kLanes)) {
    const AttentionShape& shape = args.shape;
    const int64_t group = shape.heads / shape.kv_heads;
    for (int q = 0; q < kQueries; ++q) {
      const int64_t token = first_token + (first_query + q) / group;
      const int64_t head = kv_head * group + (first_query + q) % group;
      const int64_t at = token * shape.heads + head, position = args.positions[token];
      const float* sink = extent_      ? args.biases.sinks + at
                          : args.sinks ? args.sinks + head
                                       : nullptr;
      Query& query = queries_[q] = {args.queries + at * shape.key_dim,
                                    args.out + at * shape.value_dim,
                                    args.softmax ? args.softmax + 2 * at : nullptr,
                                    args.biases.relative + at * extent_,
                                    position,
                                    shape.window ? greater(0, position + 1 - shape.window) : 0,
                                    args.last_seen[token] + 1,
                                    sink ? *sink : -kInfinity,
                                    sink ? 1.f : 0};
      if constexpr (!kFetchAhead) {  // The next tile's, which lie too far apart to be foreseen.
        for (int64_t i = 0; i < shape.key_dim; i += kLanes) {
          const int64_t later = ceil_div(kQueries, group) * shape.heads;
          __builtin_prefetch(query.values + later * shape.key_dim + i, 0, 2);
          __builtin_prefetch(query.out + i, 1, 2);
        }
      }
      if (from_) query.largest = query.softmax[0], query.total = query.softmax[1];
      for (int64_t v = 0, i = 0; v < vectors_; ++v, i += kLanes) {
        merged_[q][v] = from_ ? load_first(query.out + i, shape.value_dim - i) : zero();
      }
    }
  }

  // What a segment alone gives one query: its largest score and its sum of weights, and from the
  // second vector on, its weighted values.
  static int64_t part_floats(const AttentionShape& shape) {
    return (1 + ceil_div(shape.value_dim, kLanes)) * kLanes;
  }

  // Leaves each query's part in `parts`, and merges nothing.
  void weigh(int64_t segment, float* parts) {
    aside_ = parts;
    begin_ = greater(segment * kSegmentTokens, queries_[0].begin);
    end_ = lesser((segment + 1) * kSegmentTokens, queries_[kQueries - 1].end);
    if (begin_ < end_) visit();
  }

  // With `parts`, which lie `stride` apart for the segments from `from` on, it only merges them.
  void run(const float* parts = nullptr, int64_t stride = 0) {
    const int64_t last = lesser(until_, queries_[kQueries - 1].end);
    for (begin_ = greater(from_, queries_[0].begin); begin_ < last; begin_ = end_) {
      end_ = lesser(last, (begin_ / kSegmentTokens + 1) * kSegmentTokens);
      parts ? merge(parts + (begin_ - from_) / kSegmentTokens * stride) : visit();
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
    const float* bias;
    int64_t position;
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

  __attribute__((noinline)) void visit() {
    first_page_ = begin_ / kPageTokens;
    page_count_ = ceil_div(end_, kPageTokens) - first_page_;
    in_runs(page_count_, [&]<int kCount>(int64_t page) { score<kCount>(page); });
    for (int q = 0; q < kQueries; ++q) soften(q);
    in_runs(vectors_, [&]<int kCount>(int64_t vector) { gather<kCount>(vector); });
  }

  void merge(const float* part) {
    for (int q = 0; q < kQueries; ++q, part += (1 + vectors_) * kLanes) {
      find_shares(queries_[q], part[0], part[1]);
      for (int64_t v = 0; v < vectors_; ++v) mix(q, v, load(part + (1 + v) * kLanes));
    }
  }

  static void find_shares(Query& query, float largest, float total) {
    const float overall = largest > query.largest ? largest : query.largest;
    query.old_share = first_lane(exp(splat(query.largest - overall)));
    query.new_share = first_lane(exp(splat(largest - overall)));
    query.total = query.total * query.old_share + total * query.new_share;
    query.largest = overall;
  }

  OUTSIZE_INLINE void mix(int q, int64_t vector, F32 sums) {
    F32& merged = merged_[q][vector];
    merged = merged * splat(queries_[q].old_share) + sums * splat(queries_[q].new_share);
  }

  float* part(int q) const { return aside_ + q * (1 + vectors_) * kLanes; }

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
    const int64_t own = query.position - origin;
    for (int64_t i = greater(0, own + 1 - extent_); i < lesser(slots, own + 1); ++i)
      weights[i] += query.bias[own - i];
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
    if (!aside_) return find_shares(query, largest, sum_lanes(total));
    part(q)[0] = largest;
    part(q)[1] = sum_lanes(total);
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
        aside_ ? store(part(q) + (1 + vector + v) * kLanes, sums[q][v])
               : mix(q, vector + v, sums[q][v]);
      }
    }
  }

  const HeadPages<Cache> pages_;
  const float scale_;
  const int64_t from_, until_, extent_, vectors_;
  int64_t begin_, end_, first_page_, page_count_;  // The part of the present segment in sight.
  float* aside_ = nullptr;
  Query queries_[kQueries];
  alignas(64) float weights_[kQueries][kSegmentTokens];
  F32 merged_[kQueries][kMaxHeadDim / kLanes];
};

}  // namespace outsize::OUTSIZE_ISA
