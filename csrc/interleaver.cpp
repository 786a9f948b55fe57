#include "interleaver.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace outsize {
namespace {

constexpr int64_t kRows = Interleaver::kRows, kWrittenAhead = 16 << 10;

// Every processor has vectors of this size.
constexpr int64_t kVectorBytes = 16;
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Pairs = uint16_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class T>
T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(char* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <int... kPlaces, class V>
V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPlaces...);
#else
  return __builtin_shuffle(a, b, V{kPlaces...});
#endif
}

// The lanes of the low or the high halves, in turns.
template <class Lane, int kHalf>
Bytes zip(Bytes a, Bytes b) {
  using V = std::conditional_t<sizeof(Lane) == 4, Words,
                               std::conditional_t<sizeof(Lane) == 2, Pairs, Bytes>>;
  constexpr int kCount = kVectorBytes / sizeof(Lane);
  return [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    return Bytes(shuffle<(kHalf * kCount / 2 + kAt / 2 + kAt % 2 * kCount)...>(V(a), V(b)));
  }(std::make_integer_sequence<int, kCount>{});
}

// See `nibble_run` in interleaver.h.
template <int kRun>
Bytes reorder_nibbles(Bytes bytes) {
  if constexpr (kRun == 0) {
    return bytes;
  } else if constexpr (kRun == 16) {
    const Pairs x = Pairs(bytes);
    const Pairs low = (x & 0xF) | (x >> 4 & 0xF0), high = (x >> 4 & 0xF) | (x >> 8 & 0xF0);
    return shuffle<0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30>(Bytes(low),
                                                                              Bytes(high));
  } else {
    const Words a = Words(zip<uint8_t, 0>(bytes & 15, bytes >> 4));
    const Words b = Words(zip<uint8_t, 1>(bytes & 15, bytes >> 4));
    if (kRun == -4) return Bytes(shuffle<0, 2, 4, 6>(a, b) | shuffle<1, 3, 5, 7>(a, b) << 4);
    if (kRun == -8) return Bytes(shuffle<0, 1, 4, 5>(a, b) | shuffle<2, 3, 6, 7>(a, b) << 4);
    return Bytes(a | b << 4);
  }
}

// One vector of each row, from byte `at`, becomes 16 vectors in which the rows take turns.
template <class Lane, int kNibbleRun>
[[gnu::always_inline]] inline void transpose(const char* const* rows, int64_t at, Bytes flips,
                                             char* out) {
  constexpr int kCount = kVectorBytes / sizeof(Lane);
#pragma GCC unroll 4
  for (int first = 0; first < kRows; first += kCount) {
    Bytes x[kCount], next[kCount];
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      x[i] = reorder_nibbles<kNibbleRun>(load<Bytes>(rows[first + i] + at) ^ flips);
    }
#pragma GCC unroll 4
    for (int round = 1; round < kCount; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        next[2 * i] = zip<Lane, 0>(x[i], x[i + kCount / 2]);
        next[2 * i + 1] = zip<Lane, 1>(x[i], x[i + kCount / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) x[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) store(out + (i * kRows + first) * sizeof(Lane), x[i]);
  }
}

uint32_t widen(Widening from, const char* value) {
  if (from == Widening::kE8M0) return uint32_t{load<uint8_t>(value)} << 23;
  const uint32_t bits = load<uint16_t>(value), size = bits & 0x7FFF;
  if (from == Widening::kBf16) return bits << 16;
  const uint32_t wide = size < 0x400    ? std::bit_cast<uint32_t>(size * 0x1p-24f)
                        : size < 0x7C00 ? (size << 13) + (112 << 23)
                                        : size << 13 | 0x7F800000;
  return wide | bits >> 15 << 31;
}

template <class Work>
auto with_lane(int64_t bytes, const Work& work) {
  return bytes == 4 ? work(uint32_t{}) : bytes == 2 ? work(uint16_t{}) : work(uint8_t{});
}

int64_t packed_size(const RowField& field) {
  return field.widening == Widening::kNone ? field.size : 4;
}

}  // namespace

Interleaver::Interleaver(const BlockLayout& layout, std::vector<RowField> fields, int64_t groups,
                         int nibble_run)
    : layout_(layout), fields_(std::move(fields)), groups_(groups), nibble_run_(nibble_run) {
  const auto is_lane = [](int64_t bytes) { return bytes == 1 || bytes == 2 || bytes == 4; };
  bool fits = is_lane(layout.scale_lane) && is_lane(layout.code_lane) && groups > 0 &&
              !fields_.empty() && std::ssize(fields_) <= kMostFields &&
              fields_[0].size == layout.code_bytes && fields_[0].groups == 1 &&
              fields_[0].row_stride > 0 && layout.code_bytes % layout.code_lane == 0 &&
              (nibble_run == 0 || layout.code_bytes % nibble_run == 0) &&
              std::ranges::count(std::array{0, 16, -4, -8, -16}, nibble_run);
  int64_t scale_bytes = 0;
  for (const RowField& field : fields_) {
    fits &= std::min({field.start, field.row_stride, field.group_stride}) >= 0 &&
            std::min({field.size, field.rows, field.groups}) > 0;
    if (!fits || &field == &fields_[0]) continue;
    scale_bytes += packed_size(field);
    fits = field.widening == Widening::kNone
               ? field.size % layout.scale_lane == 0
               : layout.scale_lane == 4 && field.size == 2 - (field.widening == Widening::kE8M0);
  }
  if (!fits || scale_bytes != layout.scale_bytes) {
    throw std::invalid_argument("the fields do not make up the format");
  }
}

int64_t Interleaver::row_bytes(size_t index) const {
  const RowField& field = fields_[index];
  const int64_t bytes = (groups_ - 1) / field.groups * field.group_stride + field.size;
  return field.row_stride ? std::min(bytes, field.row_stride)
                          : bytes;  // A last group may be short.
}

int64_t Interleaver::block_bytes() const {
  return kRows * layout_.groups * (layout_.scale_bytes + layout_.code_bytes);
}

int64_t Interleaver::panel_bytes() const {
  return (groups_ + layout_.groups - 1) / layout_.groups * block_bytes();
}

void Interleaver::interleave(Rows& rows, int64_t count, char* panel) const {
#if defined(__x86_64__)
  // The same code, with fewer moves and with shuffles of bytes.
  const auto with_avx2 = [&]
      __attribute__((target("avx2"), flatten)) { interleave_panel(rows, count, panel); };
  if (__builtin_cpu_supports("avx2")) return with_avx2();
#endif
  interleave_panel(rows, count, panel);
}

void Interleaver::interleave_panel(Rows& rows, int64_t count, char* panel) const {
  for (auto& field : rows) std::fill(field.begin() + count, field.end(), field[0]);
  if (groups_ % layout_.groups)
    std::fill_n(panel + panel_bytes() - block_bytes(), block_bytes(), 0);
  with_lane(layout_.code_lane, [&]<class Lane>(Lane) {
    if (nibble_run_ == 0) return interleave_codes<Lane, 0>(rows, panel);
    if (nibble_run_ == -4) return interleave_codes<Lane, -4>(rows, panel);
    if (nibble_run_ == -8) return interleave_codes<Lane, -8>(rows, panel);
    if (nibble_run_ == -16) return interleave_codes<Lane, -16>(rows, panel);
    return interleave_codes<Lane, 16>(rows, panel);
  });
  with_lane(layout_.scale_lane, [&]<class Lane>(Lane) { interleave_scales<Lane>(rows, panel); });
  if (count < kRows) clear_rows(count, panel);
}

template <class Lane, int kNibbleRun>
void Interleaver::interleave_codes(const Rows& given, char* panel) const {
  const std::array<const char*, kRows> rows = given[0];  // Copies, which no store can change.
  const int64_t size = layout_.code_bytes, stride = fields_[0].group_stride, end = row_bytes(0);
  const int64_t groups = groups_, in_block = layout_.groups;
  const int64_t scales = kRows * in_block * layout_.scale_bytes;
  const bool by_vectors = kNibbleRun ? size % kVectorBytes == 0 : size >= kVectorBytes;
  // Neither side is in any cache, and the rows are too many streams for the hardware to foresee.
  const char* ahead = rows[0] + kRows * fields_[0].row_stride;
  const Bytes flips = Bytes(Words{} + fields_[0].flips);
  char* out = panel;
  for (int64_t group = 0, left = 0; group < groups; ++group, --left, out += kRows * size) {
    if (left == 0) left = in_block, out += scales;
    const int64_t start = group * stride;
    if (by_vectors && start + size <= end) {
      for (int64_t next = 0; next < size; next += kVectorBytes) {
        for (int line = 0; line < 4; ++line) {
          __builtin_prefetch(ahead + kRows * (start + next) + 64 * line, 0, 2);
          __builtin_prefetch(out + kRows * next + kWrittenAhead + 64 * line, 0, 2);
        }
        const int64_t at = std::min(next, size - kVectorBytes);  // The last may overlap.
        transpose<Lane, kNibbleRun>(rows.data(), start + at, flips, out + kRows * at);
      }
      continue;
    }
    for (int64_t at = 0; at < size; at += kVectorBytes) {
      const int64_t wanted = std::min(kVectorBytes, size - at);
      const int64_t there = std::clamp<int64_t>(end - start - at, 0, wanted);
      char padded[kRows][kVectorBytes] = {}, turned[kRows * kVectorBytes];
      const char* starts[kRows];
      for (int row = 0; row < kRows; ++row) {
        for (int i = 0; i < there; ++i) padded[row][i] = rows[row][start + at + i] ^ flips[i];
        starts[row] = padded[row];
      }
      transpose<Lane, kNibbleRun>(starts, 0, Bytes{}, turned);
      std::memcpy(out + kRows * at, turned, kRows * wanted);
    }
  }
}

template <class Lane>
void Interleaver::interleave_scales(const Rows& given, char* panel) const {
  constexpr int64_t kLane = sizeof(Lane);
  const int64_t groups = groups_, in_block = layout_.groups;
  const int64_t step = kRows * layout_.scale_bytes, codes = kRows * in_block * layout_.code_bytes;
  for (size_t index = 1; index < fields_.size(); ++index) {
    const std::array<const char*, kRows> rows = given[index];
    const RowField field = fields_[index];
    const int64_t end = row_bytes(index);
    char* out = panel;
    for (int64_t group = 0, left = in_block; group < groups; ++group, out += step) {
      const int64_t start = (field.groups == 1 ? group : group / field.groups) * field.group_stride;
      if (field.widening != Widening::kNone) {
        for (int row = 0; row < kRows; ++row) {
          store(out + 4 * row, widen(field.widening, rows[row] + start) ^ field.flips);
        }
      } else {
        for (int64_t at = 0; at < field.size; at += kLane) {
          if (start + at + kLane > end) {
            std::memset(out + kRows * at, 0, kRows * kLane);
            continue;
          }
#pragma GCC unroll 16
          for (int row = 0; row < kRows; ++row) {
            store<Lane>(out + kRows * at + kLane * row,
                        load<Lane>(rows[row] + start + at) ^ field.flips);
          }
        }
      }
      if (--left == 0) left = in_block, out += codes;
    }
    panel += kRows * packed_size(field);
  }
}

void Interleaver::clear_rows(int64_t first, char* panel) const {
  const auto clear = [&](int64_t bytes, int64_t lane) {
    for (int64_t at = 0; at < layout_.groups * bytes; at += lane, panel += kRows * lane) {
      std::memset(panel + first * lane, 0, (kRows - first) * lane);
    }
  };
  for (int64_t group = 0; group < groups_; group += layout_.groups) {
    clear(layout_.scale_bytes, layout_.scale_lane);
    clear(layout_.code_bytes, layout_.code_lane);
  }
}

bool Interleaver::is_sound(const char* panels, int64_t rows) const {
  const int64_t scales = kRows * layout_.groups * layout_.scale_bytes, size = block_bytes();
  if (scales == 0) return true;
  return with_lane(layout_.scale_lane, [&]<class Lane>(Lane) {
    const Lane mask = layout_.scale_mask, limit = layout_.scale_limit;
    for (const char *block = panels, *end = panels + matrix_bytes(rows); block < end;
         block += size) {
      Lane unsound = 0;
      for (int64_t at = 0; at < scales; at += sizeof(Lane)) {
        unsound |= (load<Lane>(block + at) & mask) >= limit;
      }
      for (const uint8_t code : layout_.nan_codes) {
        unsound |= std::memchr(block + scales, code, size - scales) != nullptr;
      }
      if (unsound) return false;
    }
    return true;
  });
}

}  // namespace outsize
