// The bindings that only training needs.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "bindings/bindings.h"
#include "optimisers.h"

namespace outsize {
namespace {

timeline::Cost in_floats(timeline::Cost cost) {
  cost.arithmetic = Arithmetic::kFloat;
  return cost;
}

void bind_gradients(nb::class_<Cpu>& cpu) {
  cpu.def(
      "linear_input_gradient",
      [](Cpu& self, int format, Address slab, int64_t rows, int64_t columns, int64_t tokens,
         Address gradient, int64_t gradient_stride, Address out, bool fresh) {
        self.perform_once(
            "input gradient",
            [&] {
              self.kernels.linear_input_gradient(
                  self.team, {Format{format}, at(slab), rows, columns, tokens, at(gradient),
                              gradient_stride, at(out), fresh});
            },
            in_floats(timeline::matmul_cost(Format{format}, tokens, rows, columns)));
      },
      Unlocked());
  cpu.def(
      "linear_weight_gradient",
      [](Cpu& self, Address slab, int64_t rows, int64_t columns, int64_t tokens, Address gradient,
         int64_t gradient_stride, Address x, bool fresh) {
        self.perform_once(
            "weight gradient",
            [&] {
              self.kernels.linear_weight_gradient(
                  self.team, {Format::kF32, at(slab), rows, columns, tokens, at(gradient),
                              gradient_stride, at(x), fresh});
            },
            timeline::matmul_cost(Format::kF32, tokens, rows, columns));
      },
      Unlocked());
  cpu.def(
      "bias_gradient",
      [](Cpu& self, Address gradient, int64_t rows, int64_t columns, Address sums) {
        self.perform_once("add", [&] {
          self.kernels.bias_gradient(self.team, at(gradient), rows, columns, at(sums));
        });
      },
      Unlocked());
  cpu.def(
      "embedding_gradient",
      [](Cpu& self, Address gradient, const std::vector<int32_t>& tokens,
         const std::vector<int32_t>& rows, int64_t columns, Address slab) {
        self.perform_once("embed", [&] {
          self.kernels.embedding_gradient(self.team, at(gradient), tokens.data(), rows.data(),
                                          rows.size(), columns, at(slab));
        });
      },
      Unlocked());
  cpu.def(
      "rms_norm_gradient",
      [](Cpu& self, Address x, Address gain, float epsilon, int64_t rows, int64_t columns,
         Address gradient, Address inverses, Address x_gradient, Address gain_gradient) {
        self.perform_once("norm", [&] {
          self.kernels.rms_norm_gradient(
              self.team, {at(x), at(gain), epsilon, rows, columns, at(gradient), at(inverses),
                          at(x_gradient), at(gain_gradient)});
        });
      },
      Unlocked());
  cpu.def(
      "loss_gradient",
      [](Cpu& self, Address logprobs, const std::vector<int32_t>& labels,
         const std::vector<float>& weights, int64_t columns) {
        self.perform_once("softmax", [&] {
          self.kernels.loss_gradient(self.team, at(logprobs), labels.data(), weights.data(),
                                     labels.size(), columns);
        });
      },
      Unlocked());
}

void bind_optimiser(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::class_<AdamRule>(module, "AdamRule")
      .def(nb::init<float, float, float, float, float, float, float, float>(), nb::kw_only(),
           nb::arg("clip"), nb::arg("first_rate"), nb::arg("second_rate"), nb::arg("second_decay"),
           nb::arg("second_correction"), nb::arg("epsilon"), nb::arg("weight_decay"),
           nb::arg("step"));
  cpu.def(
      "adamw",
      [](Cpu& self, AdamRule rule, float centre, Address weights, Address gradients, Address first,
         Address second, int64_t count) {
        rule.centre = centre;
        self.perform_once("update",
                          [&] {
                            self.kernels.adamw(self.team, rule, at(weights), at(gradients),
                                               at(first), at(second), count);
                          },
                          {.bytes = 28.0 * count});
      },
      Unlocked());
  cpu.def(
      "sum_squares",
      [](Cpu& self, Address x, int64_t count) {
        double sum;
        self.perform_once("gradient norm",
                          [&] { sum = self.kernels.sum_squares(self.team, at(x), count); },
                          {.bytes = 4.0 * count});
        return sum;
      },
      Unlocked());
}

void bind_less_state(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.def("moment_bytes", &moment_bytes);
  cpu.def(
      "adamw8bit",
      [](Cpu& self, const AdamRule& rule, uint32_t seed, Address weights, Address gradients,
         Address moments, int64_t panels, int64_t columns) {
        const Adam8Args args = {at(weights), at(gradients), at<char>(moments),
                                panels,      columns,       seed};
        self.perform_once("update",
                          [&] { optimiser_kernels(self.kernels).adamw8bit(self.team, rule, args); },
                          {.bytes = 16.0 * panels * kPanelRows * columns});
      },
      Unlocked());
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<int64_t, int64_t, int64_t>(), nb::arg("rows"), nb::arg("columns"),
           nb::arg("rank"))
      .def_prop_ro("moment_bytes", &Projection::moment_bytes)
      .def_prop_ro("projector_bytes", &Projection::projector_bytes);
  cpu.def(
      "galore",
      [](Cpu& self, const AdamRule& rule, const Projection& shape, int64_t number,
         int64_t update_steps, Address weights, Address gradient, Address moments,
         Address projector, Address workspace) {
        const GaloreArgs args = {shape,
                                 number,
                                 update_steps,
                                 at(weights),
                                 at(gradient),
                                 at<char>(moments),
                                 at<char>(projector),
                                 at(workspace)};
        bool refreshed;
        self.perform_once(
            "update", [&] { refreshed = galore(self.kernels, self.team, rule, args); },
            timeline::matmul_cost(Format::kF32, 2 * shape.rank, shape.rows, shape.columns));
        return refreshed;
      },
      Unlocked(), "Gives whether the projector has changed.");
}

void bind_moves(nb::class_<Cpu>& cpu) {
  cpu.def(
      "copy",
      [](Cpu& self, Address destination, Address source, int64_t size) {
        self.perform(
            "copy",
            [=, &self] {
              constexpr int64_t kPiece = 256 << 10;
              const auto piece = [=](int64_t item) {
                const int64_t start = item * kPiece, count = std::min(kPiece, size - start);
                source ? std::memcpy(at<char>(destination) + start, at<char>(source) + start, count)
                       : std::memset(at<char>(destination) + start, 0, count);
              };
              self.team.run((size + kPiece - 1) / kPiece, piece);
            },
            [=] { return timeline::Cost{.bytes = 2.0 * size}; });
      },
      Unlocked(), "A `source` of 0 gives zeros.");
  cpu.def(
      "copy_rows",
      [](Cpu& self, Address destination, const std::vector<int64_t>& to, Address source,
         const std::vector<int64_t>& from, int64_t columns) {
        self.perform_once("copy", [&] {
          for (size_t i = 0; i < to.size(); ++i) {
            std::copy_n(at(source) + from.at(i) * columns, columns,
                        at(destination) + to[i] * columns);
          }
        });
      },
      Unlocked());
  cpu.def(
      "unpack",
      [](Cpu& self, int format, Address slab, int64_t first_row, int64_t rows, int64_t columns,
         Address out) {
        self.perform_once("unpack", [&] {
          self.kernels.unpack(self.team, Format{format}, at(slab), first_row / kPanelRows, rows,
                              columns, at(out));
        });
      },
      Unlocked());
}

}  // namespace

void bind_training(nb::module_& module, nb::class_<Cpu>& cpu) {
  bind_gradients(cpu);
  bind_optimiser(module, cpu);
  bind_less_state(module, cpu);
  bind_moves(cpu);
}

}  // namespace outsize
