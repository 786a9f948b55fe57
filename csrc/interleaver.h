// Turns a checkpoint's rows into a format's panels. It only moves bytes, so nothing is rounded.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace outsize {

// The type of a stored scale that becomes an fp32.
enum class Widening { kNone, kF16, kBf16, kE8M0 };

// A matrix's codes, or one part of its scales, as they are stored: formats/interleaving.py.
struct RowField {
  int64_t start, row_stride, group_stride, size;
  int64_t rows = 1, groups = 1;  // So many share one entry.
  Widening widening = Widening::kNone;
  uint32_t flips = 0;  // The bits to flip in each scale, or in each four bytes of codes.

  int64_t row_start(int64_t row) const {
    return start + (rows == 1 ? row : row / rows) * row_stride;
  }
};

// A format's geometry, and what its bytes may not be. formats/layouts.py describes blocks.
struct BlockLayout {
  int64_t groups, scale_bytes, scale_lane, code_bytes, code_lane;
  uint32_t scale_mask, scale_limit;  // A sound scale's masked bits are below the limit.
  std::vector<uint8_t> nan_codes;
};

// Interleaves one matrix, a panel at a time. Its fields are the codes, and then the scales' parts.
class Interleaver {
 public:
  static constexpr int64_t kRows = 16, kMostFields = 4;
  using Rows = std::array<std::array<const char*, kRows>, kMostFields>;  // By field.

  // The layout must outlive it. A run of bytes holds its first half of the codes in the low
  // nibbles. A `nibble_run` of 16 turns such runs into adjacent nibbles, and -4, -8 and -16 do the
  // reverse.
  Interleaver(const BlockLayout& layout, std::vector<RowField> fields, int64_t groups,
              int nibble_run);

  std::span<const RowField> fields() const { return fields_; }
  // How much of a stored row it reads.
  int64_t row_bytes(size_t field) const;
  int64_t panel_bytes() const;
  int64_t matrix_bytes(int64_t rows) const { return (rows + kRows - 1) / kRows * panel_bytes(); }

  // From the first `count` of `rows`. The others are overwritten, and the padding is zero.
  void interleave(Rows& rows, int64_t count, char* panel) const;
  // Whether interleaved rows hold only numbers.
  bool is_sound(const char* panels, int64_t rows) const;

 private:
  void interleave_panel(Rows& rows, int64_t count, char* panel) const;
  template <class Lane, int kNibbleRun>
  void interleave_codes(const Rows& rows, char* panel) const;
  template <class Lane>
  void interleave_scales(const Rows& rows, char* panel) const;
  void clear_rows(int64_t first, char* panel) const;
  int64_t block_bytes() const;

  const BlockLayout& layout_;
  const std::vector<RowField> fields_;
  const int64_t groups_;
  const int nibble_run_;
};

}  // namespace outsize
