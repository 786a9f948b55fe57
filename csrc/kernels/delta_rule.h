// The gated delta rule (Yang et al., 2024) and its kin, token by token in prefill, decode and
// training alike. ops/recurrence.py has the rules.
//
// A head's stored state is its matrix, and then a ring of the records that the matrix has yet to
// take in. So a step's last tokens may still be taken back.
#pragma once

#include "kernels/delta_gradient.h"
#include "kernels/delta_inputs.h"
#include "kernels/states.h"

namespace outsize::OUTSIZE_ISA {

// One head of one run. Its matrix has a row for each column of a key, and is too large for the L1
// cache. But the columns are independent, so a strip of them takes in all the tokens at a time.
// Every sum over rows is one chain in ascending order.
template <Rule kRule>
class DeltaHead {
 public:
  DeltaHead(const DeltaArgs& args, int64_t number, int64_t head, float* out)
      : args_(args),
        run_(args.runs, number),
        at_(args.shape),
        head_(head),
        rows_(args.shape.key_dim),
        width_(args.shape.value_dim),
        kept_(at_.size - at_.key),
        origin_(head * (rows_ * width_ + kStateLag * kept_)),
        out_(out) {}

  void scan() {
    const int64_t taken = run_.taken(), firm = run_.firm();
    for (int64_t position = taken; run_.is_stored(position); ++position) {
      run_.read(slot(position), kept_, stored_[position - taken] + at_.key);
    }
    const float* from[kMaxStateRows];
    float* to[kMaxStateRows];
    if (taken) run_.sources(origin_, rows_, width_, to);
    for (int64_t i = 0; i < rows_; ++i) from[i] = taken ? source_row(i, to[i]) : kZeros;
    if (taken && head_ + 1 < args_.shape.value_heads) {
      run_.sources(origin_ + rows_ * width_ + kStateLag * kept_, rows_, width_, following_);
      fetched_ = 0;
    }
    if (firm > run_.end) return take_in(taken, run_.end, from, nullptr);

    run_.targets(origin_, rows_, width_, to);
    for (int64_t i = 0; i < rows_; ++i) {
      if (!to[i] || width_ % kStrip) to[i] = copies_[i];
      if (taken == firm && to[i] != from[i]) __builtin_memcpy(to[i], from[i], 4 * padded_width());
    }
    take_in(taken, firm, from, to);
    for (int64_t i = 0; i < rows_; ++i) {
      if (to[i] == copies_[i]) run_.write(origin_ + i * width_, width_, to[i]);
    }
    take_in(firm, run_.end, to, nullptr);
    for (int64_t position = firm; position < run_.end; ++position) {
      run_.write(slot(position), kept_, record(position) + at_.key);
    }
  }

 private:
  // Each vector of a strip keeps three registers, and the strip takes half of the L1 cache at most.
  static constexpr int kVectors = kAccumulators >= 12 ? 2 : 1, kStrip = kVectors * kLanes;
  static constexpr float kZeros[kMaxStateRows] = {};

  int64_t padded_width() const { return ceil_div(width_, kStrip) * kStrip; }
  int64_t place(int64_t position) const {
    return run_.row(position) * args_.shape.value_heads + head_;
  }
  int64_t slot(int64_t position) const {
    return origin_ + rows_ * width_ + position % kStateLag * kept_;
  }
  const float* record(int64_t position) const {
    if (run_.is_stored(position)) return stored_[position - run_.taken()];
    return args_.records + place(position) * at_.size;
  }

  // A row is used where it lies, unless it crosses pages or is not a whole number of strips.
  const float* source_row(int64_t i, const float* row) {
    if (row && width_ % kStrip == 0) return row;
    run_.read(origin_ + i * width_, width_, copies_[i]);
    for (int64_t j = width_; j < padded_width(); ++j) copies_[i][j] = 0;
    return copies_[i];
  }

  // The matrix in `from` takes in some positions, and is left in `to`, if that is given.
  void take_in(int64_t first, int64_t end, const float* const* from, float* const* to) {
    for (int64_t column = 0; first < end && column < width_; column += kStrip) {
      alignas(64) float strip[kMaxStateRows][kStrip];
      const auto own = [&](int64_t i) { return strip[i]; };
      F32 recalled[kVectors];
      pass<false, true>(
          first - 1, column, [&](int64_t i) { return from[i] + column; }, own, recalled);
      for (int64_t position = first; position + 1 < end; ++position) {
        if (position + 2 < end) fetch(record(position + 2), column);
        pass<true, true>(position, column, own, own, recalled);
      }
      const auto last = [&](int64_t i) { return to ? to[i] + column : strip[i]; };
      pass<true, false>(end - 1, column, own, last, recalled);
    }
  }

  // One head's records lie too far apart for the processor to foresee.
  void fetch(const float* record, int64_t column) const {
    for (int64_t i = 0; i < at_.value; i += kLanes) __builtin_prefetch(record + i);
    for (int i = 0; i <= kStrip; i += kLanes) __builtin_prefetch(record + at_.value + column + i);
    for (int64_t i = at_.decay; i < at_.size; i += kLanes) __builtin_prefetch(record + i);
  }

  // The part of the next head's matrix that a pass is to fetch, half a strip's worth. So one
  // token's passes fetch it all, and the memory bus works while they do. This thread most likely
  // takes it.
  const float* next_part(const float* otherwise) {
    if (fetched_ >= rows_ * width_) return otherwise;
    const int64_t row = fetched_ / width_, column = fetched_ % width_;
    fetched_ += rows_ * kStrip / 2;
    return following_[row] ? following_[row] + column : otherwise;
  }

  // One pass over a strip. With kAdds it takes in the value at `position`, less what it `recalled`
  // for that key, and answers the query. With kDecays it then decays, and recalls for the next key.
  template <bool kAdds, bool kDecays, class From, class To>
  OUTSIZE_INLINE void pass(int64_t position, int64_t column, const From& from, const To& to,
                           F32* recalled) {
    const float *now = record(position + !kAdds), *next = record(position + kDecays);
    const bool answers = kAdds && position >= run_.start;
    const float *key = now + at_.key, *query = answers ? now : kZeros, *next_key = next + at_.key;
    const float* decays = next + at_.decays;
    F32 decay = kDecays && kRule != Rule::kKimi ? splat(scalar_exp(next[at_.decay])) : zero();
    F32 change[kVectors], result[kVectors], recall[kVectors];
    OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) {
      change[v] = result[v] = recall[v] = zero();
      if constexpr (kAdds) {
        const int64_t first = lesser(column + v * kLanes, width_);
        const F32 value = load_first(now + at_.value + first, width_ - first);
        change[v] = (value - recalled[v]) * splat(now[at_.strength]);
      }
    }
    const float* ahead = kAdds && kDecays ? nullptr : next_part(kZeros);
    for (int64_t i = 0, rows = rows_; i < rows; ++i) {
      if constexpr (!kAdds || !kDecays) __builtin_prefetch(ahead + i * kStrip / 2, 0, 2);
      const float* in = from(i);
      float* out = to(i);
      const F32 weight = splat(key[i]), asked = splat(query[i]), probe = splat(next_key[i]);
      if constexpr (kDecays && kRule == Rule::kKimi) decay = splat(decays[i]);
      OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) {
        F32 value = load(in + v * kLanes);
        if constexpr (kAdds) {
          value = fma(weight, change[v], value);
          result[v] = fma(value, asked, result[v]);
        }
        if constexpr (kDecays) {
          value = fma(value, decay, zero());
          if constexpr (kRule != Rule::kMamba2) recall[v] = fma(value, probe, recall[v]);
        }
        store(out + v * kLanes, value);
      }
    }
    OUTSIZE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t first = lesser(column + v * kLanes, width_);
      if (kRule == Rule::kMamba2 && answers) {
        const F32 value = load_first(now + at_.value + first, width_ - first);
        result[v] = fma(value, splat(args_.skips[head_]), result[v]);
      }
      if (answers) store_first(out_ + place(position) * width_ + first, width_ - first, result[v]);
      recalled[v] = recall[v];
    }
  }

  const DeltaArgs& args_;
  const Run run_;
  const DeltaPlaces at_;
  const int64_t head_, rows_, width_, kept_, origin_;  // A stored record keeps all but its query.
  float* const out_;
  float* following_[kMaxStateRows];  // The next head's rows.
  int64_t fetched_ = rows_ * width_;
  float stored_[kStateLag][2 * kMaxStateRows + kMaxDeltaDim + 2];
  alignas(64) float copies_[kMaxStateRows][kMaxDeltaDim];
};

inline void delta_rule(Team& team, const DeltaArgs& args, float* out) {
  const int64_t heads = args.shape.value_heads;
  with_constant<3>(static_cast<int>(args.shape.rule) + 1, [&]<int kCount>() {
    parallel_for(team, args.runs.count * heads, [&](int64_t item) {
      DeltaHead<static_cast<Rule>(kCount - 1)>(args, item / heads, item % heads, out).scan();
    });
  });
}

}  // namespace outsize::OUTSIZE_ISA
