// The gradient of sparse attention, for whole sequences. Weights are made again from their scores,
// and the rounding of rows passes gradients through.
//
// Threads take some heads of a token and a block of its entries each, and leave their results
// aside. Those are then added up in token order, whatever the number of threads.
#pragma once

#include "kernels/sparse_attention.h"

namespace outsize::OUTSIZE_ISA {

template <class Cache>
class SparseGradient {
 public:
  SparseGradient(Team& team, const SparseGradientArgs& args)
      : team_(team),
        args_(args),
        attention_(args.attention),
        shape_(args.shape),
        key_vectors_(ceil_div(shape_.key_dim, kLanes)),
        value_vectors_(ceil_div(shape_.value_dim, kLanes)),
        stride_((key_vectors_ + shape_.own_values * value_vectors_ + 1) * kLanes),
        room_(greater(4, 2 * team.size())),
        parts_(new Part[room_]),
        results_(new float[room_ * (kBlockHeads + kBlockEntries) * stride_]) {}
  ~SparseGradient() { delete[] parts_, delete[] results_; }

  void run() {
    const int64_t tokens = args_.runs.bounds[args_.runs.count], heads = attention_.heads;
    const int64_t group = heads / shape_.kv_heads, width = shape_.kv_heads * row_floats(shape_);
    parallel_rows(team_, tokens, heads * shape_.key_dim, [&](int64_t token) {
      __builtin_memset(args_.to_rows + token * width, 0, 4 * width);
      if (!attention_.fresh) return;
      const int64_t floats = heads * shape_.key_dim;
      __builtin_memset(args_.to_queries + token * floats, 0, 4 * floats);
    });
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t count = seen_by(token, run_of(args_.runs, token)).count;
      for (int64_t head = 0; head < heads;) {
        const int64_t some = lesser(kBlockHeads, group - head % group);
        for (int64_t first = 0; first < count; first += kBlockEntries) {
          parts_[waiting_++] = {token, head, some, head / group, first, 0, {}};
          if (waiting_ == room_) flush();
        }
        head += some;
      }
    }
    flush();
    parallel_for(team_, args_.to_sinks ? heads : 0, [&](int64_t head) {
      for (int64_t query = head; query < tokens * heads; query += heads) {
        const float* softmax = attention_.softmax + 2 * query;
        const float weight = exp(attention_.sinks[head] - softmax[0]) / softmax[1];
        args_.to_sinks[head] -= weight * mean_slope(query);
      }
    });
  }

 private:
  struct Part {
    int64_t token, head, heads, kv_head, first;
    int64_t count, rows[kBlockEntries];  // Its entries, and their rows in the batch.
  };

  SeenEntries seen_by(int64_t token, const Run& run) const {
    const int64_t end = run.start + token - run.first + 1;
    const int64_t low = args_.window ? greater(0, end - args_.window) : 0;
    return {args_.selection, token, low, end / shape_.ratio};
  }

  // The mean over a query's entries, by their weights, of the weights' gradients.
  float mean_slope(int64_t query) const {
    const int64_t dim = shape_.value_dim;
    return inner_product(attention_.out + query * dim, args_.gradient + query * dim, dim);
  }

  float* to_queries(int64_t part) const {
    return results_ + part * (kBlockHeads + kBlockEntries) * stride_;
  }
  float* to_rows(int64_t part) const { return to_queries(part) + kBlockHeads * stride_; }

  void flush() {
    parallel_for(team_, waiting_, [&](int64_t part) { work_out(part); });
    constexpr int64_t kVectors = 4;
    const int64_t vectors = stride_ / kLanes - 1;
    parallel_for(team_, ceil_div(vectors, kVectors), [&](int64_t strip) {
      for (int64_t part = 0; part < waiting_; ++part) {
        add_up(part, strip * kVectors, lesser(vectors, (strip + 1) * kVectors));
      }
    });
    waiting_ = 0;
  }

  __attribute__((noinline)) void work_out(int64_t number) {
    Part& part = parts_[number];
    const Run run = run_of(args_.runs, part.token);
    const int64_t query = part.token * attention_.heads + part.head, heads = part.heads;
    const float* queries = attention_.queries + query * shape_.key_dim;
    const float* gradient = args_.gradient + query * shape_.value_dim;
    const SeenEntries seen = seen_by(part.token, run);
    EntryBlock<Cache> block;
    block.fetch(
        [&](int64_t entry, float* spare) {
          const int64_t token = run.row((entry + 1) * shape_.ratio - 1);
          const int64_t row = part.rows[part.count++] = token * shape_.kv_heads + part.kv_head;
          char* rounded = reinterpret_cast<char*>(spare);
          round_row<Cache>(shape_, args_.rows + row * row_floats(shape_), rounded);
          return rounded;
        },
        seen, part.first, seen.count);

    alignas(64) float weights[kBlockHeads][kBlockEntries], slopes[kBlockHeads][kBlockEntries];
    block.turn(0, shape_.key_dim);
    block.dot(queries, heads, weights[0], kBlockEntries);
    block.turn(value_offset<Cache>(shape_), shape_.value_dim);
    block.dot(gradient, heads, slopes[0], kBlockEntries);
    for (int64_t h = 0; h < heads; ++h) {
      const float* softmax = attention_.softmax + 2 * (query + h);
      const F32 scale = splat(attention_.scale), mean = splat(mean_slope(query + h));
      for (int64_t i = 0; i < block.count; i += kLanes) {
        const F32 weight =
            exp(load(weights[h] + i) * scale - splat(softmax[0])) / splat(softmax[1]);
        store(weights[h] + i, weight);
        store(slopes[h] + i, weight * (load(slopes[h] + i) - mean) * scale);
      }
    }
    block.add_weighted(slopes[0], heads, 0, 0, key_vectors_, {to_queries(number), stride_, kLanes},
                       true);
    float* keys = to_rows(number);
    spread(slopes[0], queries, shape_.key_dim, part, keys, true);
    spread(weights[0], gradient, shape_.value_dim, part,
           keys + shape_.own_values * key_vectors_ * kLanes, shape_.own_values);
  }

  // out += factors.T @ x, where both have a row for each head.
  void spread(const float* factors, const float* x, int64_t dim, const Part& part, float* out,
              bool fresh) const {
    alignas(64) float panels[kProductPanels][kBlockHeads][kLanes];
    for (int64_t i = 0; i < dim; i += kProductPanels * kLanes) {
      const int64_t some = lesser(kProductPanels, ceil_div(dim - i, kLanes));
      for (int64_t p = 0, column = i; p < some; ++p, column += kLanes) {
        for (int64_t h = 0; h < part.heads; ++h) {
          store(panels[p][h], load_first(x + h * dim + column, dim - column));
        }
      }
      multiply_tiles({factors, 1, kBlockEntries}, {panels[0][0], kLanes, kBlockHeads * kLanes},
                     part.count, some, part.heads, {out + i, stride_, kLanes}, fresh);
    }
  }

  void add_up(int64_t number, int64_t first_vector, int64_t end_vector) const {
    const Part& part = parts_[number];
    const int64_t dim = shape_.key_dim, width = row_floats(shape_);
    const auto add = [&](const float* own, float* sums, int64_t end) {
      for (int64_t v = first_vector; v < end; ++v) {
        const bool is_key = v < key_vectors_;
        const int64_t i = is_key ? v * kLanes : dim + (v - key_vectors_) * kLanes;
        const int64_t left = (is_key ? dim : width) - i;
        store_first(sums + i, left, load_first(sums + i, left) + load(own + v * kLanes));
      }
    };
    for (int64_t h = 0; h < part.heads; ++h) {
      const int64_t query = part.token * attention_.heads + part.head + h;
      add(to_queries(number) + h * stride_, args_.to_queries + query * dim,
          lesser(end_vector, key_vectors_));
    }
    for (int64_t i = 0; i < part.count; ++i) {
      add(to_rows(number) + i * stride_, args_.to_rows + part.rows[i] * width, end_vector);
    }
  }

  Team& team_;
  const SparseGradientArgs& args_;
  const SparseQueries& attention_;
  const EntryShape& shape_;
  const int64_t key_vectors_, value_vectors_, stride_, room_;
  Part* const parts_;
  float* const results_;
  int64_t waiting_ = 0;
};

inline void sparse_attention_gradient(Team& team, const SparseGradientArgs& args) {
  with_cache(args.shape.format, [&]<class Cache>() { SparseGradient<Cache>(team, args).run(); });
}

}  // namespace outsize::OUTSIZE_ISA
