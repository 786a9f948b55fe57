// Reads any format's panels, group by group.
#pragma once

#include "kernels/gguf_blocks.h"

namespace outsize::OUTSIZE_ISA {

// Calls body<Layout>().
template <class Body>
OUTSIZE_INLINE void with_layout(Format format, const Body& body) {
#define OUTSIZE_CASE(name, bits, ...) \
  case Format::name: return body.template operator()<__VA_ARGS__>();
  switch (format) { OUTSIZE_FORMATS(OUTSIZE_CASE) }
}

// A group, as a layout that is not coded holds it.
template <class Layout>
struct Group {
  const char* panel;
  int64_t index;

  OUTSIZE_INLINE F32 column(int column) const {
    if constexpr (!Layout::kQuantised) {
      return Layout::column(panel + index * Layout::kGroupBytes, column);
    } else {
      const I32 quad = Layout::quad(panel + Layout::codes_at(index), column / 4);
      const F32 code = to_float(quad >> column % 4 * 8 & splat_int(255));
      const F32 scale = load_f16(panel + Layout::scales_at(index));
      if constexpr (Layout::kHasOffsets) {
        return fma(code, scale, Layout::offsets(panel, index, scale));
      } else {
        return (code - splat(128)) * scale;
      }
    }
  }
};

template <class Layout>
class Panel {
 public:
  Panel(const void* slab, int64_t index, int64_t columns)
      : panel_(static_cast<const char*>(slab) +
               index * Layout::panel_bytes(ceil_div(columns, kGroupColumns))) {}

  Group<Layout> group(int64_t index) { return {panel_, index}; }

 private:
  const char* panel_;
};

// Each group is good until the next is asked for.
template <Coded Layout>
class Panel<Layout> {
 public:
  using Plain = typename Layout::Plain;

  Panel(const void* slab, int64_t index, int64_t columns)
      : groups_(ceil_div(columns, kGroupColumns)),
        panel_(Layout::panel(static_cast<const char*>(slab), index, groups_)) {}

  Group<Plain> group(int64_t index) {
    if (pair_ != index / 2) Layout::expand(panel_, groups_, pair_ = index / 2, expanded_);
    return {expanded_, index % 2};
  }

 private:
  const int64_t groups_;
  const char* panel_;
  int64_t pair_ = -1;
  alignas(64) char expanded_[2 * Plain::kGroupBytes];
};

}  // namespace outsize::OUTSIZE_ISA
