// An indexer: scores every entry that a token sees, and chooses the best.
//
// A score is the sum over heads of weight * relu(query . key). Ties go to the earlier entry, so the
// choice is the same however the entries are cut into calls.
#pragma once

#include "kernels/entries.h"

namespace outsize::OUTSIZE_ISA {

// How many scores are below `bound`. They are followed by a vector of infinities.
inline int64_t count_below(const float* scores, int64_t count, float bound) {
  F32 below = zero();
  for (int64_t i = 0; i < count; i += kLanes) {
    below = below + if_less(load(scores + i), splat(bound), splat(1), zero());
  }
  return sum_lanes(below);
}

// The largest number that `wanted` scores reach, or one that just so many do. It is found bit by
// bit, as an integer whose order is that of the floats.
inline float find_cut(const float* scores, int64_t count, int64_t wanted) {
  const auto as_float = [](uint32_t key) {
    return __builtin_bit_cast(float, key >> 31 ? key ^ 1u << 31 : ~key);
  };
  uint32_t key = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const int64_t reaching = count - count_below(scores, count, as_float(key | bit));
    if (reaching >= wanted) key |= bit;
    if (reaching == wanted) break;
  }
  return as_float(key);
}

// `scores` are those of the `kept` choices so far, and then of the entries from `low` on.
inline void keep_best(float* scores, int64_t kept, int64_t low, int64_t count, int64_t top_k,
                      float* best, float* chosen) {
  if (count <= top_k) return void(__builtin_memcpy(best, scores, 4 * count));
  store(scores + count, splat(kInfinity));
  const float cut = find_cut(scores, count, top_k);
  int64_t ties = top_k;
  for (int64_t i = 0; i < count; ++i) ties -= scores[i] > cut;
  for (int64_t i = 0, taken = 0; taken < top_k; ++i) {
    const bool tied = (scores[i] == cut) & (ties > 0);
    best[taken] = scores[i];
    chosen[taken] = i < kept ? chosen[i] : low + i - kept;
    taken += (scores[i] > cut) | tied;
    ties -= tied;
  }
}

template <class Cache>
class Indexer {
 public:
  static constexpr int64_t kTokens = 16;  // Of one sequence, they share the widening of its keys.

  Indexer(const IndexArgs& args, int64_t first, int64_t end)
      : args_(args), pages_(args.pages), first_(first), end_(end) {}

  void run(Team& team) {
    constexpr int64_t kEntries = 16384;  // So many are scored at a time, whatever the context.
    int64_t bounds[kTokens + 1], sequences = 0, high = 0;
    for (int64_t token = first_; token < end_; ++token) {
      if (token == first_ || pages_.table_starts[token] != pages_.table_starts[token - 1]) {
        bounds[sequences++] = token;
      }
      if (pages_.from == 0) choose_first(token);
      high = greater(high, scored(token));
    }
    bounds[sequences] = end_;
    low_ = pages_.from / pages_.shape.ratio;
    if (low_ >= high) return;
    stride_ = args_.top_k + lesser(kEntries, high - low_) + kBlockEntries;
    scores_ = new float[(end_ - first_) * stride_];
    for (; low_ < high; low_ += kEntries) {
      const int64_t count = lesser(kEntries, high - low_);
      const int64_t each = ceil_div(count, 4 * team.size() * kBlockEntries) * kBlockEntries;
      parallel_for(team, ceil_div(count, each) * sequences, [&](int64_t item) {
        const int64_t *own = bounds + item % sequences, entry = low_ + item / sequences * each;
        score(own[0], own[1], entry,
              lesser(lesser(entry + each, low_ + count), scored(own[1] - 1)));
      });
      parallel_for(team, end_ - first_, [&](int64_t item) {
        const int64_t token = first_ + item, fresh = lesser(kEntries, scored(token) - low_);
        if (fresh <= 0) return;
        const int64_t kept = lesser(args_.top_k, low_);
        float *scores = new_scores(token) - kept, *best = args_.best + token * args_.best_stride;
        __builtin_memcpy(scores, best, 4 * kept);
        keep_best(scores, kept, low_, kept + fresh, args_.top_k, best, choices(token));
      });
    }
    delete[] scores_;
  }

 private:
  int64_t visible(int64_t token) const {
    return (pages_.positions[token] + 1) / pages_.shape.ratio;
  }
  // Where its entries in these pages end. A token that may choose them all scores none.
  int64_t scored(int64_t token) const {
    if (visible(token) <= args_.top_k) return 0;
    return lesser(visible(token), pages_.until / pages_.shape.ratio);
  }
  float* choices(int64_t token) const { return args_.chosen + token * (args_.top_k + args_.tail); }
  float* new_scores(int64_t token) const {
    return scores_ + (token - first_) * stride_ + args_.top_k;
  }

  void choose_first(int64_t token) const {
    const int64_t count = lesser(args_.top_k, visible(token));
    float* chosen = choices(token);
    for (int64_t i = 0; i < args_.top_k + args_.tail; ++i) chosen[i] = i < count ? i : -1;
    if (args_.tail) chosen[count] = visible(token);
  }

  // Some entries, for some tokens of one sequence.
  void score(int64_t token, int64_t end, int64_t low, int64_t high) const {
    const PagedRows<Cache> rows(pages_, token, 0);
    EntryBlock<Cache> block(0, entry_bytes<Cache>(pages_.shape));
    for (int64_t entry = low; entry < high; entry += kBlockEntries) {
      while (scored(token) <= entry) ++token;
      block.fetch(rows, {{}, 0, 0, high}, entry, high);
      score_block(block, token, end, entry);
    }
  }

  __attribute__((noinline)) void score_block(EntryBlock<Cache>& block, int64_t token, int64_t end,
                                             int64_t entry) const {
    constexpr int64_t kRows = 11 * kProductRows;
    const int64_t heads = args_.heads, dim = pages_.shape.key_dim;
    block.turn(0, dim);
    alignas(64) float products[kRows][kBlockEntries];
    for (int64_t first = token * heads, head = 0; first < end * heads; first += kRows) {
      const int64_t rows = lesser(kRows, end * heads - first);
      block.dot(args_.queries + first * dim, rows, products[0], kBlockEntries);
      for (int64_t row = 0; row < rows; ++row) {
        const F32 weight = splat(args_.weights ? args_.weights[first + row] : 1);
        float* scores = new_scores(token) + entry - low_;
        for (int64_t i = 0; i < block.count; i += kLanes) {
          const F32 sum =
              fma(weight, max(load(products[row] + i), zero()), head ? load(scores + i) : zero());
          store(scores + i, head + 1 < heads ? sum : clamp(sum, -__FLT_MAX__, __FLT_MAX__));
        }
        if (++head == heads) head = 0, ++token;
      }
    }
  }

  const IndexArgs& args_;
  const EntryPages& pages_;
  const int64_t first_, end_;
  int64_t low_, stride_;
  float* scores_;
};

inline void choose_entries(Team& team, const IndexArgs& args) {
  with_cache(args.pages.shape.format, [&]<class Cache>() {
    const int64_t tokens = args.pages.tokens, step = Indexer<Cache>::kTokens;
    for (int64_t first = 0; first < tokens; first += step) {
      Indexer<Cache>(args, first, lesser(tokens, first + step)).run(team);
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
