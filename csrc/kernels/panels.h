// Reads any format's panels, group by group.
#pragma once

#include "kernels/gguf_blocks.h"

namespace outsize::OUTSIZE_ISA {

// Calls body<Layout>().
template <class Body>
OUTSIZE_INLINE void with_layout(Format format, const Body& body) {
  switch (format) {
    case Format::kF32: return body.template operator()<F32Layout>();
    case Format::kF16: return body.template operator()<F16Layout>();
    case Format::kBF16: return body.template operator()<BF16Layout>();
    case Format::kQ8: return body.template operator()<Q8Layout>();
    case Format::kQ4: return body.template operator()<Q4Layout>();
    case Format::kQ4Z: return body.template operator()<Q4ZLayout>();
    case Format::kCompressed: return body.template operator()<CompressedLayout>();
    case Format::kFP8: return body.template operator()<FP8Layout>();
    case Format::kMXFP4: return body.template operator()<MXFP4Layout>();
    case Format::kQ4_0: return body.template operator()<GgufLayout<4, false>>();
    case Format::kQ4_1: return body.template operator()<GgufLayout<4, true>>();
    case Format::kQ5_0: return body.template operator()<GgufLayout<5, false>>();
    case Format::kQ5_1: return body.template operator()<GgufLayout<5, true>>();
    case Format::kQ8_0: return body.template operator()<GgufLayout<8, false>>();
    case Format::kQ4_K: return body.template operator()<GgufKLayout<4>>();
    case Format::kQ5_K: return body.template operator()<GgufKLayout<5>>();
    case Format::kQ6_K: return body.template operator()<GgufQ6KLayout>();
  }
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
