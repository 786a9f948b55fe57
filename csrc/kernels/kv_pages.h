// The keys and values of one KV head of one sequence, as they lie in pages.
//
// Keys are [dimension][token], so a vector scores 16 tokens with no horizontal sum. Values follow
// as a row for each token. Every type saturates, so a masked value times a zero weight is zero.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace outsize::OUTSIZE_ISA {

template <class Value>
struct FloatCache {
  static constexpr int64_t kColumnBytes = kPageTokens * sizeof(Value);
  static constexpr int64_t key_bytes(int64_t dim) { return dim * kColumnBytes; }
  static constexpr int64_t row_bytes(int64_t dim) { return ceil_div(dim, kLanes) * kColumnBytes; }

  static OUTSIZE_INLINE F32 key(const char* keys, int64_t i) { return value(keys, i); }
  static OUTSIZE_INLINE F32 value(const char* row, int64_t vector) {
    const char* at = row + vector * kColumnBytes;
    return sizeof(Value) == 2 ? load_f16(at) : from_bits(load_int(at));
  }

  static void round(const float* x, int64_t dim, char* row) {
    for (int64_t i = 0; i < dim; i += kLanes, row += kColumnBytes) {
      const F32 values = load_first(x + i, dim - i);
      sizeof(Value) == 2 ? store_f16(row, clamp(values, -65504, 65504))
                         : store_int(row, bits_of(clamp(values, -__FLT_MAX__, __FLT_MAX__)));
    }
  }

  static void place_key(const char* row, int64_t dim, int64_t slot, char* keys) {
    for (int64_t i = 0; i < dim; ++i) {
      __builtin_memcpy(keys + i * kColumnBytes + slot * sizeof(Value), row + i * sizeof(Value),
                       sizeof(Value));
    }
  }
};

// A byte for each value, after an fp32 scale for each token's group of 32.
struct Q8Cache {
  static constexpr int64_t kGroupBytes = 4 + kGroupColumns, kColumnBytes = 18;
  static constexpr int64_t key_bytes(int64_t dim) { return kPageTokens * row_bytes(dim); }
  static constexpr int64_t row_bytes(int64_t dim) {
    return ceil_div(dim, kGroupColumns) * kGroupBytes;
  }

  static OUTSIZE_INLINE F32 key(const char* keys, uint64_t i) {
    const char* group = keys + i / kGroupColumns * kPageTokens * kGroupBytes;
    const I32 codes = load_int8(group + (4 + i % kGroupColumns) * kPageTokens);
    return to_float(codes) * from_bits(load_int(group));
  }
  static OUTSIZE_INLINE F32 value(const char* row, uint64_t vector) {
    const char* group = row + vector / 2 * kGroupBytes;
    return to_float(load_int8(group + 4 + vector % 2 * kLanes)) * splat(read<float>(group));
  }

  static void round(const float* x, int64_t dim, char* row) {
    for (int64_t i = 0; i < dim; i += kGroupColumns, row += kGroupBytes) {
      const F32 first = clamp(load_first(x + i, dim - i), -1e30f, 1e30f);
      const F32 second = clamp(load_first(x + i + kLanes, dim - i - kLanes), -1e30f, 1e30f);
      const float largest = max_lanes(max(abs(first), abs(second))), scale = largest / 127;
      const F32 inverse = splat(largest > 1e-30f ? 127 / largest : 0);
      __builtin_memcpy(row, &scale, 4);
      store_int8(reinterpret_cast<int8_t*>(row) + 4, round_to_int(first * inverse));
      store_int8(reinterpret_cast<int8_t*>(row) + 4 + kLanes, round_to_int(second * inverse));
    }
  }

  static void place_key(const char* row, int64_t dim, int64_t slot, char* keys) {
    for (; dim > 0; dim -= kGroupColumns, row += kGroupBytes, keys += kPageTokens * kGroupBytes) {
      __builtin_memcpy(keys + 4 * slot, row, 4);
      for (int i = 4; i < kGroupBytes; ++i) keys[i * kPageTokens + slot] = row[i];
    }
  }
};

// Calls body<Cache>().
template <class Body>
OUTSIZE_INLINE void with_cache(Format format, const Body& body) {
  if (format == Format::kF16) return body.template operator()<FloatCache<uint16_t>>();
  if (format == Format::kF32) return body.template operator()<FloatCache<float>>();
  body.template operator()<Q8Cache>();
}

template <class Cache>
struct HeadPages {
  int64_t key_dim, value_dim, key_bytes, row_bytes, page_stride, first_page;
  char* base;
  const int32_t* table;

  HeadPages(const AttentionArgs& args, int64_t token, int64_t kv_head)
      : key_dim(args.shape.key_dim),
        value_dim(args.shape.value_dim),
        key_bytes(Cache::key_bytes(key_dim)),
        row_bytes(Cache::row_bytes(value_dim)),
        page_stride(args.page_stride),
        first_page(args.from / kPageTokens),
        base(args.cache + kv_head * (key_bytes + kPageTokens * row_bytes)),
        table(args.page_table ? args.page_table + args.table_starts[token] : nullptr) {}

  char* keys(int64_t page) const {
    return base + (table ? table[page] : page - first_page) * page_stride;
  }
  char* values(int64_t page) const { return keys(page) + key_bytes; }

  void write(int64_t position, const float* key, const float* value) const {
    const int64_t page = position / kPageTokens, slot = position % kPageTokens;
    char row[Cache::row_bytes(kMaxHeadDim)];
    Cache::round(key, key_dim, row);
    Cache::place_key(row, key_dim, slot, keys(page));
    Cache::round(value, value_dim, values(page) + slot * row_bytes);
  }
};

}  // namespace outsize::OUTSIZE_ISA
