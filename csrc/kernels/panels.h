// Reads any format's panels as floats, group by group.
#pragma once

#include "kernels/coded.h"

namespace outsize::OUTSIZE_ISA {

// Calls body(layout).
template <class Body>
OUTSIZE_INLINE void with_layout(Format format, const Body& body) {
  switch (format) {
    case Format::kF32: return body(F32Layout{});
    case Format::kF16: return body(F16Layout{});
    case Format::kBF16: return body(BF16Layout{});
    case Format::kCompressed: return body(CompressedLayout{});
    case Format::kFP8:
    case Format::kFP8_G32: return body(FP8Layout{format == Format::kFP8_G32});
    default: return body(DequantisedLayout{unpacker_of(format)});
  }
}

// A group in a plain layout.
template <class Layout>
struct Group {
  const char* start;

  OUTSIZE_INLINE F32 column(int column) const { return Layout::column(start, column); }
};

template <class Layout>
class Panel {
 public:
  Panel(Layout, const void* slab, int64_t index, int64_t columns)
      : panel_(static_cast<const char*>(slab) +
               index * Layout::panel_bytes(ceil_div(columns, kGroupColumns))) {}

  Group<Layout> group(int64_t index) { return {panel_ + index * Layout::kGroupBytes}; }

 private:
  const char* panel_;
};

// Each group is good until the next is asked for.
template <Coded Layout>
class Panel<Layout> {
 public:
  using Plain = typename Layout::Plain;

  Panel(Layout layout, const void* slab, int64_t index, int64_t columns)
      : layout_(layout),
        groups_(ceil_div(columns, kGroupColumns)),
        panel_(layout.panel(static_cast<const char*>(slab), index, groups_)) {}

  Group<Plain> group(int64_t index) {
    if (pair_ != index / 2) layout_.expand(panel_, groups_, pair_ = index / 2, expanded_);
    return {expanded_ + index % 2 * Plain::kGroupBytes};
  }

 private:
  const Layout layout_;
  const int64_t groups_;
  const char* panel_;
  int64_t pair_ = -1;
  alignas(64) char expanded_[2 * Plain::kGroupBytes];
};

}  // namespace outsize::OUTSIZE_ISA
