// The bindings for mixtures of experts.
#include "experts.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "expert_cache.h"
#include "plain_factors.h"

namespace outsize {
namespace {

// A recorded call keeps such an argument alive.
template <class T>
using Shared = std::shared_ptr<T>;
using Updates = std::vector<ExpertUpdate>;

void run_wave(Cpu& cpu, const ExpertLayer& layer, const Routing& routing, const Wave& wave,
              const Updates& updates, Address x, Address scratch, Address out) {
  const auto work = [&] {
    run_experts(cpu.kernels, cpu.team, layer, routing, wave, updates, at(x), at(scratch), at(out));
  };
  timeline::timed("experts", work, [&] {
    timeline::Cost cost;
    for (const auto& [expert, slabs] : wave) {
      for (const ExpertMatrix& matrix : layer.matrices) {
        cost = cost + timeline::matmul_cost(matrix.format, routing.rows(expert), matrix.rows,
                                            matrix.columns, matrix.activations);
      }
    }
    return cost;
  });
}

CombineArgs combining(const Routing& routing, Address grouped, Address weights, int64_t columns) {
  return {at(grouped),      at(weights),   routing.places.data(),
          routing.tokens(), routing.top_k, columns};
}

void bind_types(nb::module_& module) {
  nb::class_<Routing>(module, "Routing")
      .def(
          "__init__",
          [](Routing* self, int experts, int top_k, bool normalise, int groups, int top_groups,
             float scale, bool root_softplus, bool hashed) {
            new (self) Routing(
                {experts, top_k, normalise, groups, top_groups, scale, root_softplus, hashed});
          },
          nb::arg("experts"), nb::arg("top_k"), nb::arg("normalise"), nb::arg("groups"),
          nb::arg("top_groups"), nb::arg("scale"), nb::arg("root_softplus") = false,
          nb::arg("hashed") = false)
      .def_prop_ro(
          "rule",
          [](const Routing& self) {
            return std::tuple(self.experts, self.top_k, self.normalise, self.groups,
                              self.top_groups, self.scale, self.root_softplus, self.hashed);
          },
          "Its arguments.")
      .def_ro("root_softplus", &Routing::root_softplus)
      .def_ro("hashed", &Routing::hashed)
      .def("assign",
           [](Routing& self, Address chosen, size_t count) {
             assign(self, {reinterpret_cast<const int32_t*>(chosen), count});
           })
      .def_ro("experts", &Routing::experts)
      .def_ro("top_k", &Routing::top_k)
      .def_ro("normalise", &Routing::normalise)
      .def_ro("groups", &Routing::groups)
      .def_ro("top_groups", &Routing::top_groups)
      .def_ro("scale", &Routing::scale)
      .def_ro("chosen", &Routing::chosen)
      .def_ro("starts", &Routing::starts)
      .def_ro("places", &Routing::places)
      .def_ro("sources", &Routing::sources)
      .def(
          "blend_into",
          [](const Routing& self, Address scores) {
            for (int expert = 0; expert < self.experts; ++expert) {
              at(scores)[expert] = blend_score(at(scores)[expert], self, expert);
            }
          },
          "Updates a moving average, for each expert, of how often it is chosen.")
      .def("used", [](const Routing& self) {
        std::vector<int> used;
        for (int expert = 0; expert < self.experts; ++expert) {
          if (self.rows(expert)) used.push_back(expert);
        }
        return used;
      });
  nb::class_<ExpertMatrix>(module, "ExpertMatrix")
      .def("__init__", [](ExpertMatrix* self, int format, int activations, int64_t rows,
                          int64_t columns, int64_t slab_rows) {
        new (self) ExpertMatrix{Format{format}, Activations{activations}, rows, columns, slab_rows};
      });
  nb::class_<ExpertLayer>(module, "ExpertLayer", "A MoE layer's experts, as one store has them.")
      .def("__init__",
           [](ExpertLayer* self, std::vector<ExpertMatrix> matrices, const std::string& function,
              const std::array<float, 3>& constants, std::vector<int> numbers,
              std::vector<Address> biases) {
             new (self) ExpertLayer{matrices, gating_named(function, constants), numbers, biases};
           })
      .def_ro("numbers", &ExpertLayer::numbers);
  nb::class_<ExpertUpdate>(module, "ExpertUpdate")
      .def("__init__", [](ExpertUpdate* self, int64_t first_token, int64_t end_token, bool of_down,
                          int64_t rank, float scale, Address blocks) {
        new (self) ExpertUpdate{first_token, end_token, of_down, rank, scale, at<Address>(blocks)};
      });
  module.def("expert_row_floats", &expert_row_floats);
}

// What a layer calls is recorded with its Routing, so a replay follows the routing of its own step.
void bind_cache(nb::module_& module) {
  nb::class_<ExpertCache>(module, "ExpertCache")
      .def("__init__",
           [](ExpertCache* self, Shared<ItemSource> source,
              const std::vector<std::vector<int64_t>>& sizes,
              const std::vector<std::vector<Address>>& resident, Address scores, Address address,
              int64_t slot_bytes) {
             new (self) ExpertCache(source, sizes, resident, at(scores), address, slot_bytes);
           })
      .def("resize", &ExpertCache::resize, Unlocked())
      .def("top_up", &ExpertCache::top_up, Unlocked())
      .def("fill",
           [](ExpertCache& self, nb::typed<nb::callable, nb::object(int64_t)> on_read) {
             nb::gil_scoped_release unlocked;
             self.fill([&](int64_t size) {
               nb::gil_scoped_acquire gil;
               on_read(size);
             });
           })
      .def(
          "request",
          [](Shared<ExpertCache> self, Shared<ExpertLayer> layer, Shared<Routing> routing,
             const std::vector<int>& skipped) {
            Program::perform([=] { self->request(*layer, *routing, skipped); });
          },
          nb::arg("layer"), nb::arg("routing"), nb::arg("skipped") = nb::tuple(), Unlocked())
      .def("observe",
           [](Shared<ExpertCache> self, Shared<ExpertLayer> layer, Shared<Routing> routing) {
             Program::perform([=] { self->observe(*layer, *routing); });
           })
      .def(
          "prefetch",
          [](Shared<ExpertCache> self, Shared<ExpertLayer> layer, Shared<Routing> likely) {
            Program::perform([=] { self->prefetch(*layer, *likely); });
          },
          Unlocked())
      .def(
          "next_wave",
          [](ExpertCache& self) {
            Program::spoil();
            return self.next_wave();
          },
          Unlocked())
      .def(
          "collect",
          [](Shared<ExpertCache> self, Address table) {
            Program::perform([=] {
              for (const Wave* wave; !(wave = &self->next_wave())->empty();) {
                for (const auto& [expert, slabs] : *wave) at<Address>(table)[expert] = slabs[0];
              }
            });
          },
          "Waits for all that was requested, which must fit, and notes where each expert is.",
          Unlocked())
      .def("missing", &ExpertCache::missing)
      .def("slot", &ExpertCache::slot)
      .def("is_present", &ExpertCache::is_present)
      .def_prop_ro("slots", &ExpertCache::slots)
      .def_prop_ro("is_whole", &ExpertCache::is_whole)
      .def_ro("hits", &ExpertCache::hits)
      .def_ro("prefetched", &ExpertCache::prefetched)
      .def_ro("misses", &ExpertCache::misses)
      .def_ro("loads", &ExpertCache::loads);
}

void bind_factors(nb::class_<Cpu>& cpu) {
  cpu.def(
      "project",
      [](Cpu& self, Address x, int64_t tokens, int64_t columns, Address factor, int64_t rank,
         float scale, Address low, bool fresh) {
        self.perform_once("adapters", [&] {
          project(self.team, at(x), nullptr, tokens, {at(factor), rank, columns}, scale, at(low),
                  fresh);
        });
      },
      Unlocked());
  cpu.def(
      "add_expanded",
      [](Cpu& self, Address low, int64_t tokens, int64_t rank, Address factor, int64_t columns,
         Address out) {
        self.perform_once("adapters", [&] {
          add_expanded(self.team, at(low), tokens, {at(factor), rank, columns}, at(out));
        });
      },
      Unlocked());
  cpu.def(
      "factor_gradient",
      [](Cpu& self, Address low, int64_t tokens, int64_t rank, Address x, int64_t columns,
         Address sums, bool fresh) {
        self.perform_once("adapters", [&] {
          factor_gradient(self.team, at(low), at(x), tokens, {at(sums), rank, columns}, fresh);
        });
      },
      Unlocked());
}

}  // namespace

Gating gating_named(const std::string& function, const std::array<float, 3>& constants) {
  const auto [a, b, c] = constants;
  if (function == "glu") return {Gating::kGlu, {a, b, c}};
  if (function == "clamped_glu") return {Gating::kClampedGlu, {a, b, c}};
  if (function == "softcapped_glu") return {Gating::kSoftcappedGlu, {a, b, c}};
  if (function == "squared_relu") return {Gating::kSquaredRelu, {a, b, c}};
  throw std::invalid_argument("csrc/kernels/epilogue.h lacks the function " + function);
}

void bind_experts(nb::module_& module, nb::class_<Cpu>& cpu) {
  bind_types(module);
  bind_cache(module);
  bind_factors(cpu);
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
      [](Cpu& self, Shared<ExpertLayer> layer, Shared<Routing> routing, Shared<ExpertCache> cache,
         const Updates& updates, Address x, Address scratch, Address out) {
        Program::perform([=, &self] {
          for (const Wave* wave; !(wave = &cache->next_wave())->empty();) {
            run_wave(self, *layer, *routing, *wave, updates, x, scratch, out);
          }
        });
      },
      "Runs the experts that were requested from the cache, as they arrive.", Unlocked());
  cpu.def(
      "run_wave",
      [](Cpu& self, Shared<ExpertLayer> layer, Shared<Routing> routing, const Wave& wave,
         const Updates& updates, Address x, Address scratch, Address out) {
        Program::perform(
            [=, &self] { run_wave(self, *layer, *routing, wave, updates, x, scratch, out); });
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
      "unscale_gradient",
      [](Cpu& self, const Routing& routing, Address logits, Address scales, Address weights,
         Address gradient, Address out) {
        self.perform_once("route", [&] {
          unscale_gradient(self.kernels, routing, at(logits), at(scales), at(weights), at(gradient),
                           at(out));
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
