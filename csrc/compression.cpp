#include "compression.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "team.h"

namespace outsize {
namespace {

constexpr int kLineValues = 32, kGroupValues = kPanelRows * kGroupColumns;
constexpr int kPairValues = 2 * kGroupValues;
constexpr uint16_t kPatchBits = 0x7c00;

int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

struct Geometry {
  Geometry(int64_t rows, int64_t columns)
      : panels((rows + kPanelRows - 1) / kPanelRows),
        groups((columns + kGroupColumns - 1) / kGroupColumns),
        pairs((groups + 1) / 2) {}

  int64_t table_bytes() const { return whole_lines(4 * panels); }
  int64_t uncompressed_bytes() const { return 64 + pairs * 2 * kPairValues; }
  int64_t starts_at() const { return 64 + pairs * 2 * kCompressedGroupBytes; }
  int64_t patches_at() const { return starts_at() + 4 * (pairs + 1); }

  int64_t panels, groups, pairs;
};

uint32_t word_at(const char* place) {
  uint32_t word;
  std::memcpy(&word, place, sizeof word);
  return word;
}

// For each row, the first of the eight adjacent exponents that most of its values have. Returns
// how many values have another.
int64_t choose_bases(const uint16_t* values, int64_t count, uint16_t* bases) {
  uint32_t counts[kPanelRows][256] = {};
  for (int64_t line = 0; line < count; line += kLineValues) {
    for (int i = 0; i < kLineValues; ++i) ++counts[i / 2][values[line + i] >> 7 & 255];
  }
  for (int row = 0; row < kPanelRows; ++row) {
    int64_t covered = 0, most = -1;
    for (int last = 0; last < 256; ++last) {
      covered += int64_t{counts[row][last]} - (last >= 8 ? counts[row][last - 8] : 0);
      if (last < 7 || covered <= most) continue;
      most = covered;
      bases[2 * row] = bases[2 * row + 1] = (last - 7) << 7;
    }
    count -= most;
  }
  return count;
}

void fold_group(const uint16_t* values, uint16_t* out) {
  for (int i = 0; i < 11 * kLineValues; ++i) out[i] = values[i] & ~kPatchBits;
  for (int line = 0; line < 5; ++line) {
    for (int i = 0; i < kLineValues; ++i) {
      const uint16_t value = values[(11 + line) * kLineValues + i];
      out[2 * line * kLineValues + i] |= (value & 0x001f) << 10;
      out[(2 * line + 1) * kLineValues + i] |= (value & 0x03e0) << 5;
      out[10 * kLineValues + i] |= (value & 0x8000) >> (5 - line);
    }
  }
}

int64_t compress_panel(const uint16_t* values, const Geometry& shape, char* out) {
  const int64_t count = shape.groups * kGroupValues;
  uint16_t bases[kLineValues];
  const int64_t size = whole_lines(shape.patches_at() + 2 * choose_bases(values, count, bases));
  if (size >= shape.uncompressed_bytes()) {
    std::memset(out, 0, shape.uncompressed_bytes());
    std::memcpy(out, &kUncompressedPanel, 4);
    std::memcpy(out + 64, values, 2 * count);
    return shape.uncompressed_bytes();
  }
  std::memset(out, 0, size);
  std::memcpy(out, bases, sizeof bases);
  uint32_t patched = 0;
  for (int64_t group = 0; group < shape.groups; ++group, values += kGroupValues) {
    uint16_t rests[kGroupValues], folded[kCompressedGroupBytes / 2], patches[kGroupValues];
    for (int line = 0; line < kGroupValues; line += kLineValues) {
      for (int i = 0; i < kLineValues; ++i) rests[line + i] = values[line + i] - bases[i];
    }
    fold_group(rests, folded);
    std::memcpy(out + 64 + group * kCompressedGroupBytes, folded, sizeof folded);
    int found = 0;
    for (int i = 0; i < kGroupValues; ++i) {
      patches[found] = (rests[i] & kPatchBits) | (group % 2 * kGroupValues + i);
      found += (rests[i] & kPatchBits) != 0;
    }
    std::memcpy(out + shape.patches_at() + 2 * int64_t{patched}, patches, 2 * found);
    patched += found;
    std::memcpy(out + shape.starts_at() + 4 * (group / 2 + 1), &patched, 4);
  }
  return size;
}

}  // namespace

int64_t compressed_room(int64_t rows, int64_t columns) {
  const Geometry shape(rows, columns);
  return shape.table_bytes() + shape.panels * shape.uncompressed_bytes();
}

int64_t compress(Team& team, const char* plain, int64_t rows, int64_t columns, char* out) {
  const Geometry shape(rows, columns);
  std::vector<int64_t> sizes(shape.panels);
  const auto room = [&](int64_t panel) {
    return out + shape.table_bytes() + panel * shape.uncompressed_bytes();
  };
  team.run(shape.panels, [&](int64_t panel) {
    const auto* values = reinterpret_cast<const uint16_t*>(plain);
    sizes[panel] = compress_panel(values + panel * shape.groups * kGroupValues, shape, room(panel));
  });
  uint32_t end = shape.table_bytes();
  std::memset(out, 0, end);
  for (int64_t panel = 0; panel < shape.panels; end += sizes[panel++]) {
    std::memcpy(out + 4 * panel, &end, 4);
    std::memmove(out + end, room(panel), sizes[panel]);
  }
  return end;
}

bool is_well_formed(const char* slab, int64_t size, int64_t rows, int64_t columns) {
  const Geometry shape(rows, columns);
  if (shape.table_bytes() > size) return false;
  for (int64_t index = 0; index < shape.panels; ++index) {
    const int64_t start = word_at(slab + 4 * index), room = size - start;
    if (room < shape.patches_at()) return false;
    const char* panel = slab + start;
    int64_t need = shape.uncompressed_bytes();
    if (word_at(panel) != kUncompressedPanel) {
      uint32_t most = 0;
      for (int64_t pair = 0; pair <= shape.pairs; ++pair) {
        most = std::max(most, word_at(panel + shape.starts_at() + 4 * pair));
      }
      need = shape.patches_at() + 2 * int64_t{most};
    }
    if (need > room) return false;
  }
  return true;
}

}  // namespace outsize
