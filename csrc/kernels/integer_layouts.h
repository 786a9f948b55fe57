// From a format with integer codes to its layout.
#pragma once

#include "kernels/fp4_layouts.h"
#include "kernels/gguf_codebooks.h"
#include "kernels/rotated_layouts.h"
#include "kernels/scaled_layouts.h"

namespace outsize::OUTSIZE_ISA {

// Calls body<Layout>().
template <class Body>
OUTSIZE_INLINE void with_integer_layout(Format format, const Body& body) {
#define OUTSIZE_CASE(name, code, bits, ...) \
  case Format::name: return body.template operator()<__VA_ARGS__>();
  switch (format) {
    OUTSIZE_INTEGER_FORMATS(OUTSIZE_CASE)
    default: __builtin_trap();
  }
#undef OUTSIZE_CASE
}

inline const Unpacker& unpacker_of(Format format) {
  const Unpacker* found = nullptr;
  with_integer_layout(format, [&]<class Layout>() { found = &kUnpacker<Layout>; });
  return *found;
}

}  // namespace outsize::OUTSIZE_ISA
