// The keys and values of one KV head of one sequence, as they lie in pages.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

// Both types saturate, so a masked slot times a zero weight is always zero.
struct F16Cache {
  using Value = uint16_t;
  static OUTSIZE_INLINE F32 widen(const Value* p) { return load_f16(p); }
  static OUTSIZE_INLINE void narrow(Value* p, F32 x) { store_f16(p, clamp(x, -65504, 65504)); }
};

struct F32Cache {
  using Value = float;
  static OUTSIZE_INLINE F32 widen(const Value* p) { return load(p); }
  static OUTSIZE_INLINE void narrow(Value* p, F32 x) {
    store(p, clamp(x, -__FLT_MAX__, __FLT_MAX__));
  }
};

// Keys are [dimension][token], so a vector scores 16 tokens with no horizontal sum. Values follow
// as [token][dimension], padded to whole vectors.
template <class Cache>
struct HeadPages {
  using Value = typename Cache::Value;

  int64_t head_dim, value_stride, page_stride;
  char* base;
  const int32_t* table;

  HeadPages(const AttentionArgs& args, int64_t token, int64_t kv_head)
      : head_dim(args.head_dim),
        value_stride(ceil_div(head_dim, kLanes) * kLanes),
        page_stride(args.page_stride),
        base(args.cache + kv_head * (head_dim + value_stride) * kPageTokens * sizeof(Value)),
        table(args.page_table + args.table_starts[token]) {}

  Value* keys(int64_t page) const {
    return reinterpret_cast<Value*>(base + table[page] * page_stride);
  }
  Value* values(int64_t page) const { return keys(page) + head_dim * kPageTokens; }

  void write(int64_t position, const float* key, const float* value) const {
    const int64_t page = position / kPageTokens, slot = position % kPageTokens;
    Value* key_column = keys(page) + slot;
    for (int64_t i = 0; i < head_dim; i += kLanes) {
      Value lanes[kLanes];
      Cache::narrow(lanes, load_first(key + i, head_dim - i));
      for (int64_t lane = 0; lane < lesser(kLanes, head_dim - i); ++lane) {
        key_column[(i + lane) * kPageTokens] = lanes[lane];
      }
      Cache::narrow(values(page) + slot * value_stride + i, load_first(value + i, head_dim - i));
    }
  }
};

}  // namespace outsize::OUTSIZE_ISA
