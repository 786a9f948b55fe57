// The bindings for mixtures of experts.
#include "experts.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/bindings.h"

namespace outsize {
namespace {

// A recorded call keeps such an argument alive.
template <class T>
using Shared = std::shared_ptr<T>;

timeline::Cost experts_cost(const ExpertShape& shape, const Routing& routing,
                            const std::vector<std::pair<int, Address>>& wave) {
  timeline::Cost cost;
  for (const auto& [expert, address] : wave) {
    const int64_t tokens = routing.starts[expert + 1] - routing.starts[expert];
    for (const ExpertMatrix* matrix : {&shape.gate, &shape.up, &shape.down}) {
      cost = cost + timeline::product_cost(matrix->format, tokens, matrix->rows, matrix->columns);
    }
  }
  return cost;
}

CombineArgs combining(const Routing& routing, Address grouped, Address weights, int64_t columns) {
  return {at(grouped),      at(weights),   routing.places.data(),
          routing.tokens(), routing.top_k, columns};
}

void bind_types(nb::module_& module) {
  nb::class_<Routing>(module, "Routing")
      .def("__init__",
           [](Routing* self, int experts, int top_k, bool normalise, int groups, int top_groups,
              float scale) {
             new (self) Routing({experts, top_k, normalise, groups, top_groups, scale});
           })
      .def_ro("starts", &Routing::starts)
      .def_ro("places", &Routing::places)
      .def_ro("sources", &Routing::sources)
      .def("used", [](const Routing& self) {
        std::vector<int> used;
        for (int expert = 0; expert < self.experts; ++expert) {
          if (self.starts[expert + 1] > self.starts[expert]) used.push_back(expert);
        }
        return used;
      });
  nb::class_<ExpertMatrix>(module, "ExpertMatrix")
      .def("__init__", [](ExpertMatrix* self, int format, int64_t rows, int64_t columns,
                          int64_t slab_rows, const std::vector<std::vector<int64_t>>& offsets) {
        new (self) ExpertMatrix{Format{format}, rows, columns, slab_rows, offsets};
      });
  nb::class_<ExpertShape>(module, "ExpertShape")
      .def(nb::init<ExpertMatrix, ExpertMatrix, ExpertMatrix, Gating>())
      .def_prop_ro("row_floats", &ExpertShape::row_floats);
}

}  // namespace

void bind_experts(nb::module_& module, nb::class_<Cpu>& cpu) {
  bind_types(module);
  cpu.def(
      "route",
      [](Cpu& self, Shared<Routing> routing, Address logits, Address offsets, int64_t tokens,
         Address weights) {
        self.perform("route", [=, &self] {
          route(self.kernels, *routing, at(logits), at(offsets), tokens, at(weights));
        });
      },
      Unlocked());
  cpu.def(
      "run_experts",
      [](Cpu& self, Shared<ExpertShape> shape, Shared<Routing> routing,
         const std::vector<std::pair<int, Address>>& wave, const std::vector<Address>& biases,
         Address x, Address scratch, Address out) {
        self.perform(
            "experts",
            [=, &self] {
              run_experts(self.kernels, self.team, *shape, *routing, wave, biases, at(x),
                          at(scratch), at(out));
            },
            [=] { return experts_cost(*shape, *routing, wave); });
      },
      Unlocked());
  cpu.def(
      "dispatch",
      [](Cpu& self, const Routing& routing, Address x, int64_t columns, Address out) {
        self.perform_once("copy", [&] {
          for (size_t row = 0; row < routing.sources.size(); ++row) {
            std::copy_n(at(x) + routing.sources[row] * columns, columns, at(out) + row * columns);
          }
        });
      },
      Unlocked());
  cpu.def(
      "combine",
      [](Cpu& self, Shared<Routing> routing, Address grouped, Address weights, int64_t columns,
         Address out) {
        self.perform("combine", [=, &self] {
          self.kernels.combine(self.team, combining(*routing, grouped, weights, columns), at(out));
        });
      },
      Unlocked());
  cpu.def(
      "combine_gradient",
      [](Cpu& self, const Routing& routing, Address grouped, Address weights, int64_t columns,
         Address gradient, Address to_grouped, Address to_weights) {
        self.perform_once("combine", [&] {
          self.kernels.combine_gradient(self.team, combining(routing, grouped, weights, columns),
                                        at(gradient), at(to_grouped), at(to_weights));
        });
      },
      Unlocked());
  cpu.def(
      "route_gradient",
      [](Cpu& self, const Routing& routing, Address logits, Address weights, Address gradient,
         Address out) {
        self.perform_once("route", [&] {
          route_gradient(self.kernels, routing, at(logits), at(weights), at(gradient), at(out));
        });
      },
      Unlocked());
}

}  // namespace outsize
