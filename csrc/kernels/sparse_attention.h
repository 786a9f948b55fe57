// Attention over the entries that each token has chosen, or over a window of the latest rows.
//
// A query's sums are chains over its entries in ascending order. Weights are relative to one of its
// scores, which is replaced only when another exceeds it by kSlack. That is decided entry by entry,
// so the bits are the same however the entries are cut into blocks, and into calls.
#pragma once

#include "kernels/entries.h"
#include "kernels/latest_rows.h"

namespace outsize::OUTSIZE_ISA {

inline float exp(float x) { return first_lane(exp(splat(x))); }

// The running softmax of some consecutive queries, for some vectors of their results.
template <class Cache>
class RunningSums {
 public:
  // `before` is where each query's reference score and total were left, unless it is fresh.
  RunningSums(const SparseQueries& args, const EntryShape& shape, int64_t query, int64_t heads,
              int64_t first_vector, int64_t vectors, const float* before)
      : args_(args),
        query_(query),
        heads_(heads),
        first_vector_(first_vector),
        vectors_(vectors),
        dim_(shape.value_dim),
        offset_(value_offset<Cache>(shape)) {
    for (int64_t h = 0; h < heads; ++h) {
      const float sink = args.sinks ? args.sinks[(query + h) % args.heads] : -kInfinity;
      shifts_[h] = args.fresh ? sink : before[2 * (query + h)];
      store(totals(h), splat(args.fresh ? (args.sinks ? 1 : 0) : before[2 * (query + h) + 1]));
      each_vector(h, [&](float* own, float* out, int64_t left) {
        store(own, args.fresh ? zero() : load_first(out, left));
      });
    }
  }

  void add(EntryBlock<Cache>& block, const float* scores, int64_t stride) {
    alignas(64) float weights[kBlockHeads][kBlockEntries], ones[kLanes];
    for (int64_t h = 0; h < heads_; ++h) weigh(block, h, scores + h * stride, weights[h]);
    const Panels<float> sums = {sums_[0][0], kLanes, (kBlockHeads + 1) * kLanes};
    block.add_weighted(weights[0], heads_, offset_, first_vector_, vectors_, sums, false);
    store(ones, splat(1));
    multiply_tiles({weights[0], kBlockEntries, 1}, {ones, 0, 0}, heads_, 1, block.count,
                   sums.from(0, vectors_), false);
  }

  void write(bool finishes) {
    for (int64_t h = 0; h < heads_; ++h) {
      const float total = *totals(h);
      const F32 divisor = splat(finishes && total != 0 ? total : 1);
      each_vector(h, [&](float* own, float* out, int64_t left) {
        store_first(out, left, load(own) / divisor);
      });
      if (first_vector_) continue;
      args_.softmax[2 * (query_ + h)] = shifts_[h];
      args_.softmax[2 * (query_ + h) + 1] = total;
    }
  }

 private:
  static constexpr float kSlack = 16;

  float* totals(int64_t h) { return sums_[vectors_][h]; }

  template <class Body>
  void each_vector(int64_t h, const Body& body) {
    for (int64_t v = 0, i = first_vector_ * kLanes; v < vectors_; ++v, i += kLanes) {
      body(sums_[v][h], args_.out + (query_ + h) * dim_ + i, dim_ - i);
    }
  }

  void weigh(const EntryBlock<Cache>& block, int64_t h, const float* scores, float* weights) {
    if (shifts_[h] == -kInfinity) shifts_[h] = scores[0] * args_.scale;
    F32 largest = splat(-kInfinity);
    for (int64_t i = 0; i < block.count; i += kLanes) {
      const F32 scaled = load(scores + i) * splat(args_.scale);  // Spare lanes repeat the first.
      largest = max(largest, scaled);
      store(weights + i, exp(scaled - splat(shifts_[h])));
    }
    if (max_lanes(largest) > shifts_[h] + kSlack) weigh_singly(block, h, scores, weights);
  }

  // The entries before a new reference score are added here, and are left with no weight.
  __attribute__((noinline)) void weigh_singly(const EntryBlock<Cache>& block, int64_t h,
                                              const float* scores, float* weights) {
    for (int64_t i = 0, added = 0; i < block.count; ++i) {
      const float score = scores[i] * args_.scale;
      if (score > shifts_[h] + kSlack) {
        const F32 kept = splat(exp(shifts_[h] - score));
        for (int64_t v = 0; v <= vectors_; ++v) {
          F32 sum = load(sums_[v][h]);
          for (int64_t j = added; j < i; ++j) {
            const F32 value = v < vectors_ ? block.vector(j, offset_, first_vector_ + v) : splat(1);
            sum = fma(value, splat(weights[j]), sum);
          }
          store(sums_[v][h], sum * kept);
        }
        while (added < i) weights[added++] = 0;
        shifts_[h] = score;
      }
      weights[i] = exp(score - shifts_[h]);
    }
  }

  const SparseQueries& args_;
  const int64_t query_, heads_, first_vector_, vectors_, dim_, offset_;
  float shifts_[kBlockHeads];
  alignas(64) float sums_[kHeadVectors + 1][kBlockHeads + 1][kLanes];  // Then come the totals.
};

// `with_rows(token, KV head, body)` calls body(source of rows, entries seen, whether it finishes).
template <class Cache, class WithRows>
void attend_to_rows(Team& team, const SparseQueries& args, const EntryShape& shape, int64_t tokens,
                    const WithRows& with_rows) {
  const int64_t group = args.heads / shape.kv_heads, shares = ceil_div(group, kBlockHeads);
  const int64_t items = tokens * shape.kv_heads * shares, dim = shape.key_dim;
  const int64_t vectors = ceil_div(shape.value_dim, kLanes);
  // Calls body(first query, heads, ...) for some heads that share their rows.
  const auto with_item = [&](int64_t item, const auto& body) {
    const int64_t head = item / shares, skipped = item % shares * kBlockHeads;
    with_rows(head / shape.kv_heads, head % shape.kv_heads,
              [&](const auto& source, const SeenEntries& seen, bool finishes) {
                body(head * group + skipped, lesser(kBlockHeads, group - skipped), source, seen,
                     finishes);
              });
  };
  constexpr int64_t kMostScores = 1 << 21;  // That are kept at once, outside the workspace.
  const bool are_few = items < 4 * team.size() && items % team.size();
  int64_t blocks = 0;
  for (int64_t token = 0; are_few && token < tokens; ++token) {
    with_rows(token, 0, [&](const auto&, const SeenEntries& seen, bool) {
      blocks = greater(blocks, ceil_div(seen.count, kBlockEntries));
    });
  }
  const int64_t queries = tokens * args.heads, stride = blocks * kBlockEntries + kLanes;
  if (!are_few || queries * stride > kMostScores) {
    return parallel_for(team, items, [&](int64_t item) {
      with_item(item, [&](int64_t query, int64_t heads, auto& source, auto& seen, bool finishes) {
        if (!(seen.count || args.fresh || finishes)) return;
        RunningSums<Cache> sums(args, shape, query, heads, 0, vectors, args.softmax);
        EntryBlock<Cache> block(0, entry_bytes<Cache>(shape));
        alignas(64) float scores[kBlockHeads][kBlockEntries];
        for (int64_t first = 0; first < seen.count; first += kBlockEntries) {
          block.fetch(source, seen, first, seen.count);
          block.turn(0, dim);
          block.dot(args.queries + query * dim, heads, scores[0], kBlockEntries);
          sums.add(block, scores[0], kBlockEntries);
        }
        sums.write(finishes);
      });
    });
  }

  // With too few queries for the threads, they share out the entries, and then the columns.
  float *const scores = new float[queries * (stride + 2)], *const before = scores + queries *stride;
  if (!args.fresh) __builtin_memcpy(before, args.softmax, 8 * queries);
  const int64_t each_part = ceil_div(blocks + 1, 2 * team.size()),
                parts = ceil_div(blocks, each_part);
  parallel_for(team, items * parts, [&](int64_t part) {
    with_item(part / parts, [&](int64_t query, int64_t heads, auto& source, auto& seen, bool) {
      int64_t first = part % parts * each_part * kBlockEntries;
      const int64_t end = lesser(seen.count, first + each_part * kBlockEntries);
      for (EntryBlock<Cache> block(0, Cache::row_bytes(dim)); first < end; first += kBlockEntries) {
        block.fetch(source, seen, first, end);
        block.turn(0, dim);
        block.dot(args.queries + query * dim, heads, scores + query * stride + first, stride);
      }
    });
  });
  const int64_t each = greater(4, ceil_div(vectors, team.size())), strips = ceil_div(vectors, each);
  parallel_for(team, items * strips, [&](int64_t part) {
    const int64_t skipped = part % strips * each;
    with_item(
        part / strips, [&](int64_t query, int64_t heads, auto& source, auto& seen, bool ends) {
          RunningSums<Cache> sums(args, shape, query, heads, skipped,
                                  lesser(each, vectors - skipped), before);
          const auto byte = [&](int64_t vector) {
            return value_offset<Cache>(shape) + Cache::row_bytes(lesser(vector, vectors) * kLanes);
          };
          EntryBlock<Cache> block(byte(skipped), byte(skipped + each));
          for (int64_t first = 0; first < seen.count; first += kBlockEntries) {
            block.fetch(source, seen, first, seen.count);
            sums.add(block, scores + query * stride + first, stride);
          }
          sums.write(ends);
        });
  });
  delete[] scores;
}

inline void attend_to_entries(Team& team, const SparseQueries& args, const EntryPages& pages,
                              const Selection& selection) {
  const int64_t ratio = pages.shape.ratio;
  with_cache(pages.shape.format, [&]<class Cache>() {
    attend_to_rows<Cache>(
        team, args, pages.shape, pages.tokens, [&](int64_t token, int64_t head, const auto& body) {
          const int64_t end = pages.positions[token] + 1;
          body(PagedRows<Cache>(pages, token, head),
               SeenEntries(selection, token, pages.from / ratio, lesser(end, pages.until) / ratio),
               args.finishes && end <= pages.until);
        });
  });
}

// The rows are both keys and values, for all heads, and are not rounded.
inline void attend_to_window(Team& team, const SparseQueries& args, const LatestRows& rows) {
  const int64_t dim = rows.columns, tokens = rows.runs.bounds[rows.runs.count];
  attend_to_rows<FloatCache<float>>(
      team, args, {1, dim, dim, 0, 1, Format::kF32}, tokens,
      [&](int64_t token, int64_t, const auto& body) {
        const Run run = run_of(rows.runs, token);
        const auto source = [&](int64_t position, float* spare) {
          const float* row = latest(rows, run, position, 0, dim, spare);
          if (dim % kLanes) {  // Rows are read by whole vectors.
            for (int64_t i = 0; i < dim; i += kLanes)
              store(spare + i, load_first(row + i, dim - i));
            row = spare;
          }
          return reinterpret_cast<const char*>(row);
        };
        const int64_t end = run.start + token - run.first + 1;
        body(source, SeenEntries({}, token, greater(0, end - rows.reach), end), args.finishes);
      });
}

}  // namespace outsize::OUTSIZE_ISA
