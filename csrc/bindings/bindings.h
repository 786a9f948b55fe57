// What the parts of the Python module share. Buffers cross as plain addresses: the callers in
// Python check their shapes.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <string>

#include "cpu.h"

namespace nb = nanobind;

namespace outsize {

using Address = uintptr_t;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T = float>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Gating gating_named(const std::string& function, const std::array<float, 3>& constants);

void bind_attention(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_recurrence(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_experts(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_measuring(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_matmul(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_replay(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_sources(nb::module_& module);
void bind_sparse(nb::class_<Cpu>& cpu);
void bind_storage(nb::module_& module);
void bind_tables(nb::module_& module);
void bind_training(nb::module_& module, nb::class_<Cpu>& cpu);

}  // namespace outsize
