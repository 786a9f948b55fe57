// Between row-major matrices and panels.
#pragma once

#include "kernels/loops.h"
#include "kernels/panels.h"
#include "kernels/quantise.h"
#include "simd/transpose.h"

namespace outsize::OUTSIZE_ISA {

// Copies one group of a panel into a float layout, bit for bit. Padding is zero.
template <class Layout>
void interleave(const PackArgs& args, int64_t panel, int64_t group, char* out) {
  constexpr int64_t kLaneBytes = Layout::kValueBytes * Layout::kColumnsPerLane;
  constexpr int64_t kRowBytes = Layout::kValueBytes * kGroupColumns;
  const int64_t first_column = group * kGroupColumns;
  const int64_t bytes = lesser(kGroupColumns, args.columns - first_column) * Layout::kValueBytes;
  for (int64_t lane = 0; lane < kPanelRows; ++lane) {
    const int64_t row = panel * kPanelRows + lane;
    char padded[kRowBytes];
    const char* values = padded;
    if (row >= args.rows || bytes < kRowBytes) __builtin_memset(padded, 0, kRowBytes);
    if (row < args.rows) {
      const char* source = static_cast<const char*>(args.source) +
                           (row * args.columns + first_column) * Layout::kValueBytes;
      if (bytes == kRowBytes) {
        values = source;
      } else {
        __builtin_memcpy(padded, source, bytes);
      }
    }
    OUTSIZE_UNROLL for (int64_t at = 0; at < kRowBytes; at += kLaneBytes) {
      __builtin_memcpy(out + at * kPanelRows + lane * kLaneBytes, values + at, kLaneBytes);
    }
  }
}

template <class Source, class Layout>
bool pack_panel(const PackArgs& args, int64_t panel) {
  const int64_t groups = ceil_div(args.columns, kGroupColumns);
  char* out = static_cast<char*>(args.packed) + panel * Layout::panel_bytes(groups);
  if constexpr (__is_same(Source, Layout)) {
    for (int64_t group = 0; group < groups; ++group) {
      interleave<Layout>(args, panel, group, out + group * Layout::kGroupBytes);
    }
    return true;
  } else {
    __builtin_memset(out, 0, Layout::panel_bytes(groups));
    F32 outliers = zero();
    for (int64_t group = 0; group < groups; ++group) {
      alignas(64) char interleaved[Source::kGroupBytes];
      interleave<Source>(args, panel, group, interleaved);
      Columns columns;
      for (int i = 0; i < kGroupColumns; ++i) columns[i] = Source::column(interleaved, i);
      hadamard(columns);
      for (const F32& x : columns) {
        outliers = if_less(abs(x), splat(kLargestQuantisable), outliers, splat(1));
      }
      quantise(Layout{}, columns, out, group);
    }
    return max_lanes(outliers) == 0;
  }
}

// Into q8, q4z, or the float format that it has.
inline bool pack(Team& team, const PackArgs& args) {
  bool sound = true;
  with_layout(args.source_format, [&]<class Source>(Source) {
    if constexpr (!Coded<Source>) {
      parallel_for(team, ceil_div(args.rows, kPanelRows), [&](int64_t panel) {
        const bool packed = args.format == Format::kQ8 ? pack_panel<Source, Q8Layout>(args, panel)
                            : args.format == Format::kQ4Z
                                ? pack_panel<Source, Q4ZLayout>(args, panel)
                                : pack_panel<Source, Source>(args, panel);
        if (!packed) __atomic_store_n(&sound, false, __ATOMIC_RELAXED);
      });
    }
  });
  return sound;
}

// Writes a group's 16 rows, as two halves of 16 columns.
template <class Layout>
OUTSIZE_INLINE void unpack_group(Format format, Group<Layout> group, float* out, int64_t row_stride,
                                 int64_t half_stride) {
  const bool rotated = __is_same(Layout, F32Layout) && is_rotated(format);
  Columns columns;
  const float* values = reinterpret_cast<const float*>(group.start);
  if (rotated || !__is_same(Layout, F32Layout)) {
    OUTSIZE_UNROLL for (int i = 0; i < kGroupColumns; ++i) columns[i] = group.column(i);
    values = reinterpret_cast<const float*>(columns);
  }
  if (rotated) {
    hadamard(columns);
    for (F32& column : columns) column = column * splat(1.f / kGroupColumns);
  }
  transpose(values, kLanes, out, row_stride);
  transpose(values + kLanes * kLanes, kLanes, out + half_stride, row_stride);
}

inline void unpack(Team& team, Format format, const void* slab, int64_t first_panel, int64_t rows,
                   int64_t columns, float* out) {
  with_layout(format, [&]<class Layout>(Layout layout) {
    parallel_for(team, ceil_div(rows, kPanelRows), [&](int64_t index) {
      Panel<Layout> panel(layout, slab, first_panel + index, columns);
      for (int64_t column = 0; column < columns; column += kGroupColumns) {
        float values[kPanelRows][kGroupColumns];
        unpack_group(format, panel.group(column / kGroupColumns), values[0], kGroupColumns, kLanes);
        for (int64_t row = index * kPanelRows; row < lesser(rows, (index + 1) * kPanelRows);
             ++row) {
          __builtin_memcpy(out + row * columns + column, values[row % kPanelRows],
                           lesser(kGroupColumns, columns - column) * sizeof(float));
        }
      }
    });
  });
}

inline void unpack_row(Format format, const void* slab, int64_t row, int64_t columns, float* out) {
  with_layout(format, [&]<class Layout>(Layout layout) {
    Panel<Layout> panel(layout, slab, row / kPanelRows, columns);
    for (int64_t column = 0; column < columns; column += kGroupColumns) {
      const auto group = panel.group(column / kGroupColumns);
      float values[kGroupColumns], lanes[kLanes];
      for (int i = 0; i < kGroupColumns; ++i) {
        store(lanes, group.column(i));
        values[i] = lanes[row % kPanelRows];
      }
      F32 first = load(values), second = load(values + kLanes);
      if (is_rotated(format)) {
        hadamard(first, second);
        first = first * splat(1.f / kGroupColumns);
        second = second * splat(1.f / kGroupColumns);
      }
      const int64_t left = columns - column;
      store_first(out + column, left, first);
      if (left > kLanes) store_first(out + column + kLanes, left - kLanes, second);
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
