// The gradient of attention, for whole sequences, with weights made again from their scores as in
// FlashAttention (Dao et al., 2022). The rounding of keys and values passes gradients through.
//
// A segment that starts beyond position 0 is a branch: it continues the last one that does not.
// One thread sums a KV head of a trunk and its branches, in an order that depends on nothing else.
#pragma once

#include "kernels/kv_pages.h"
#include "kernels/product.h"

namespace outsize::OUTSIZE_ISA {

// The mean over a query's positions, by their weights, of the weights' gradients.
inline float mean_slope(const AttentionGradientArgs& args, int64_t query) {
  const int64_t dim = args.shape.value_dim, at = query * dim;
  F32 products = zero();
  for (int64_t i = 0; i < dim; i += kLanes) {
    products = fma(load_first(args.out + at + i, dim - i),
                   load_first(args.gradient + at + i, dim - i), products);
  }
  return sum_lanes(products);
}

template <class Cache>
class HeadGradient {
 public:
  HeadGradient(const AttentionGradientArgs& args, int64_t kv_head)
      : args_(args),
        shape_(args.shape),
        kv_head_(kv_head),
        group_(shape_.heads / shape_.kv_heads),
        panels_(ceil_div(greater(shape_.key_dim, shape_.value_dim), kLanes)),
        width_(panels_ * kLanes) {}

  void run(int64_t trunk) {
    int64_t end = trunk + 1;
    while (end < args_.segments && args_.starts[end]) ++end;
    for (int64_t token = args_.bounds[trunk]; token < args_.bounds[end]; ++token) {
      float* row =
          args_.query_gradient + (token * shape_.heads + kv_head_ * group_) * shape_.key_dim;
      __builtin_memset(row, 0, group_ * shape_.key_dim * sizeof(float));
      if (const int64_t extent = args_.biases.extent) {
        row = args_.bias_gradients.relative + (token * shape_.heads + kv_head_ * group_) * extent;
        __builtin_memset(row, 0, group_ * extent * sizeof(float));
      }
    }
    for (int64_t segment = trunk; segment < end; ++segment)
      add_keys(segment, segment == trunk ? end : segment + 1);
  }

 private:
  static constexpr int64_t kKeys = 96, kQueries = 24;

  // The keys of a segment, which it and those after it see, up to `seers_end`.
  void add_keys(int64_t segment, int64_t seers_end) {
    const int64_t *bounds = args_.bounds, *starts = args_.starts;
    for (first_key_ = bounds[segment]; first_key_ < bounds[segment + 1]; first_key_ += kKeys) {
      const int64_t keys = lesser(kKeys, bounds[segment + 1] - first_key_);
      load_keys(keys);
      const int64_t position = starts[segment] + first_key_ - bounds[segment];
      for (int64_t head = kv_head_ * group_; head < (kv_head_ + 1) * group_; ++head) {
        for (int64_t seer = segment; seer < seers_end; ++seer) {
          // The token that the first key would be, if it lay in the seer.
          const int64_t origin =
              first_key_ + (bounds[seer] - starts[seer]) - (bounds[segment] - starts[segment]);
          int64_t end = bounds[seer + 1];
          if (shape_.window) end = lesser(end, origin + keys - 1 + shape_.window);
          const auto keys_seen = [&](int64_t token) {
            return 1 + (args_.last_seen ? args_.last_seen[token] - position : token - origin);
          };
          int64_t first = greater(origin, bounds[seer]);
          while (first > bounds[seer] && keys_seen(first - 1) > 0) --first;
          for (; first < end; first += kQueries) {
            const int64_t queries = lesser(kQueries, end - first);
            for (int64_t q = 0; q < queries; ++q) ends_[q] = keys_seen(first + q);
            add_queries(head, first, queries, first - origin, lesser(keys, ends_[queries - 1]));
          }
        }
      }
      for (int64_t key = 0; key < keys; ++key) {
        write(key_gradients_ + key * width_, args_.key_gradient, key_row(key), shape_.key_dim);
        write(value_gradients_ + key * width_, args_.value_gradient, key_row(key),
              shape_.value_dim);
      }
    }
  }

  int64_t key_row(int64_t key) const { return (first_key_ + key) * shape_.kv_heads + kv_head_; }

  // Keys and values are both padded with zeros to the width of the wider.
  void read(const float* matrix, int64_t row, int64_t dim, float* to) const {
    for (int64_t i = 0; i < width_; i += kLanes)
      store(to + i, load_first(matrix + row * dim + i, dim - i));
  }

  static void write(const float* from, float* matrix, int64_t row, int64_t dim) {
    for (int64_t i = 0; i < dim; i += kLanes)
      store_first(matrix + row * dim + i, dim - i, load(from + i));
  }

  void load_keys(int64_t keys) {
    const int64_t padded = ceil_div(keys, kLanes) * kLanes;
    const auto round_and_transpose = [&](const float* source, int64_t dim, float* columns) {
      for (int64_t key = 0; key < padded; ++key) {
        char rounded[Cache::row_bytes(kMaxHeadDim)];
        if (key < keys) Cache::round(source + key_row(key) * dim, dim, rounded);
        for (int64_t i = 0; i < width_; i += kLanes) {
          store(keys_ + key * width_ + i,
                key < keys && i < dim ? Cache::value(rounded, i / kLanes) : zero());
        }
      }
      for (int64_t key = 0; key < padded; key += kLanes) {
        for (int64_t i = 0; i < width_; i += kLanes) {
          transpose(keys_ + key * width_ + i, width_, columns + key * width_ + i * kLanes, kLanes);
        }
      }
    };
    round_and_transpose(args_.values, shape_.value_dim, value_columns_);
    round_and_transpose(args_.keys, shape_.key_dim, key_columns_);
    __builtin_memset(key_gradients_, 0, keys * width_ * sizeof(float));
    __builtin_memset(value_gradients_, 0, keys * width_ * sizeof(float));
  }

  __attribute__((noinline)) static void multiply(Scalars left, Panels<const float> right,
                                                 int64_t rows, int64_t panels, int64_t depth,
                                                 Panels<float> result, bool fresh) {
    product_tiles(left, right, rows, panels, depth, result, fresh, [](int64_t, int64_t) {});
  }

  // The first query lies `distance` positions after the first key.
  void add_queries(int64_t head, int64_t first, int64_t queries, int64_t distance, int64_t keys) {
    const auto query = [&](int64_t q) { return (first + q) * shape_.heads + head; };
    for (int64_t q = 0; q < queries; ++q) {
      read(args_.queries, query(q), shape_.key_dim, queries_ + q * width_);
      read(args_.gradient, query(q), shape_.value_dim, gradients_ + q * width_);
      read(args_.query_gradient, query(q), shape_.key_dim, query_gradients_ + q * width_);
    }
    const int64_t key_panels = ceil_div(keys, kLanes);
    multiply({queries_, width_, 1}, {key_columns_, kLanes, width_ * kLanes}, queries, key_panels,
             shape_.key_dim, {weights_, kKeys, kLanes}, true);
    multiply({gradients_, width_, 1}, {value_columns_, kLanes, width_ * kLanes}, queries,
             key_panels, shape_.value_dim, {slopes_, kKeys, kLanes}, true);
    for (int64_t q = 0; q < queries; ++q) soften(q, query(q), distance + q, keys);
    multiply({slopes_, kKeys, 1}, {keys_, width_, kLanes}, queries, panels_, keys,
             {query_gradients_, width_, kLanes}, false);
    multiply({slopes_, 1, kKeys}, {queries_, width_, kLanes}, keys, panels_, queries,
             {key_gradients_, width_, kLanes}, false);
    multiply({weights_, 1, kKeys}, {gradients_, width_, kLanes}, keys, panels_, queries,
             {value_gradients_, width_, kLanes}, false);
    for (int64_t q = 0; q < queries; ++q) {
      write(query_gradients_ + q * width_, args_.query_gradient, query(q), shape_.key_dim);
    }
  }

  // Turns scores into weights, and the weights' gradients into the scores'.
  void soften(int64_t q, int64_t query, int64_t distance, int64_t keys) {
    const F32 mean = splat(mean_slope(args_, query)), scale = splat(shape_.scale);
    const F32 largest = splat(args_.softmax[2 * query]),
              inverse = splat(1 / args_.softmax[2 * query + 1]);
    const int64_t begin = shape_.window ? distance + 1 - shape_.window : 0, end = ends_[q];
    const int64_t extent = args_.biases.extent, own_bias = query * extent + distance;
    for (int64_t i = 0; i < keys; i += kLanes) {
      float *weights = weights_ + q * kKeys + i, *slopes = slopes_ + q * kKeys + i;
      const int64_t first_biased = greater(0, distance + 1 - extent - i);
      const int64_t end_biased = lesser(kLanes, lesser(keys, distance + 1) - i);
      store(weights, load(weights) * scale);
      for (int64_t lane = first_biased; lane < end_biased; ++lane)
        weights[lane] += args_.biases.relative[own_bias - i - lane];
      F32 weight = exp(load(weights) - largest) * inverse;
      if (i < begin) weight = if_less(lane_numbers(), splat(begin - i), zero(), weight);
      if (i + kLanes > end) weight = if_less(lane_numbers(), splat(end - i), weight, zero());
      store(weights, weight);
      store(slopes, weight * (load(slopes) - mean));
      for (int64_t lane = first_biased; lane < end_biased; ++lane)
        args_.bias_gradients.relative[own_bias - i - lane] = slopes[lane];
      store(slopes, load(slopes) * scale);
    }
  }

  const AttentionGradientArgs& args_;
  const AttentionShape shape_;
  const int64_t kv_head_, group_, panels_, width_;
  int64_t first_key_, ends_[kQueries];  // Where each query's sight ends, from the first key.
  alignas(64) float keys_[kKeys * kMaxHeadDim], key_columns_[kKeys * kMaxHeadDim],
      value_columns_[kKeys * kMaxHeadDim];
  alignas(64) float key_gradients_[kKeys * kMaxHeadDim], value_gradients_[kKeys * kMaxHeadDim];
  alignas(64) float queries_[kQueries * kMaxHeadDim], gradients_[kQueries * kMaxHeadDim],
      query_gradients_[kQueries * kMaxHeadDim];
  alignas(64) float weights_[kQueries * kKeys], slopes_[kQueries * kKeys];
};

inline void attention_gradient(Team& team, const AttentionGradientArgs& args) {
  const int64_t heads = args.shape.heads, kv_heads = args.shape.kv_heads;
  parallel_for(team, args.segments * kv_heads, [&](int64_t item) {
    if (args.starts[item / kv_heads]) return;
    with_cache(args.shape.cache_format, [&]<class Cache>() {
      HeadGradient<Cache>(args, item % kv_heads).run(item / kv_heads);
    });
  });
  const bool by_query = args.biases.sinks;
  if (!args.sink_gradient && !by_query) return;
  parallel_for(team, heads, [&](int64_t head) {
    for (int64_t query = head; query < args.bounds[args.segments] * heads; query += heads) {
      const float* softmax = args.softmax + 2 * query;
      const float sink = by_query ? args.biases.sinks[query] : args.sinks[head];
      const float weight = first_lane(exp(splat(sink - softmax[0]))) / softmax[1];
      const float slope = weight * mean_slope(args, query);
      by_query ? args.bias_gradients.sinks[query] = -slope : args.sink_gradient[head] -= slope;
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
