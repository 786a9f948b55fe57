// The Python module.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "compression.h"
#include "dispatch.h"
#include "sampling.h"

namespace outsize {
namespace {

const Kernels& kernels_named(const std::string& name) {
  for (const Isa& isa : supported_isas()) {
    if (isa.name == name) return isa.kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

void bind_weights(nb::module_& module, nb::class_<Cpu>& cpu) {
  cpu.def(
      "pack",
      [](Cpu& self, int source_format, int format, Address source, int64_t rows, int64_t columns,
         Address packed) {
        bool sound;
        self.perform_once("pack", [&] {
          sound = self.kernels.pack(self.team, {Format{source_format}, Format{format}, at(source),
                                                rows, columns, at(packed)});
        });
        return sound;
      },
      Unlocked());
  cpu.def(
      "compress",
      [](Cpu& self, Address plain, int64_t rows, int64_t columns, Address out) {
        int64_t size;
        self.perform_once("compress", [&] {
          size = compress(self.team, at<char>(plain), rows, columns, at<char>(out));
        });
        return size;
      },
      Unlocked());
  module.def("compressed_room", &compressed_room);
  module.def("is_well_formed", [](Address slab, int64_t size, int64_t rows, int64_t columns) {
    return is_well_formed(at<char>(slab), size, rows, columns);
  });
  cpu.def("unpack_row",
          [](Cpu& self, int format, Address slab, int64_t row, int64_t columns, Address out) {
            self.perform_once("embed", [&] {
              FloatMode mode;
              self.kernels.unpack_row(Format{format}, at(slab), row, columns, at(out));
            });
          });
}

void elementwise(Cpu& self, const std::string& function, const std::array<float, 3>& constants,
                 const std::array<int64_t, 2>& shape,
                 const std::vector<std::array<int64_t, 3>>& matrices) {
  const auto matrix = [&](size_t place) {
    const auto [address, row_step, column_step] = matrices.at(place);
    return Strided{at(address), row_step, column_step};
  };
  ElementwiseArgs args = {{}, shape[0], shape[1], matrix(0), matrix(1), matrix(2)};
  std::ranges::copy(constants, args.constants);
  if (matrices.size() > 3)
    args.gradient = matrix(2), args.out = matrix(3), args.y_gradient = matrix(4);
  self.perform(function == "add" || function == "scale" ? "add" : "activation", [=, &self] {
    if (!self.kernels.elementwise(self.team, function.c_str(), args)) {
      throw std::invalid_argument("csrc/kernels/elementwise.h lacks the function " + function);
    }
  });
}

void bind_rowwise(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("MAX_RESIDUAL_STREAMS") = kMostStreams;
  cpu.def(
      "mix_runs",
      [](Cpu& self, Address weights, Address x, int64_t rows, int64_t inputs, int64_t outputs,
         int64_t run, Address out) {
        self.perform("mix", [=, &self] {
          self.kernels.mix_runs(self.team, {at(weights), at(x), rows, inputs, outputs, run},
                                at(out));
        });
      },
      Unlocked());
  cpu.def(
      "sinkhorn",
      [](Cpu& self, Address x, int64_t rows, int size, int rounds, float epsilon, Address out) {
        self.perform("mix", [=, &self] {
          self.kernels.sinkhorn(self.team, at(x), rows, size, rounds, epsilon, at(out));
        });
      },
      Unlocked());
  cpu.def(
      "copy_columns",
      [](Cpu& self, Address destination, int64_t destination_stride, Address source,
         int64_t source_stride, int64_t rows, int64_t columns) {
        self.perform("copy", [=] {
          for (int64_t row = 0; row < rows; ++row) {
            std::copy_n(at(source) + row * source_stride, columns,
                        at(destination) + row * destination_stride);
          }
        });
      },
      Unlocked());
  cpu.def(
      "rms_norm",
      [](Cpu& self, Address x, Address gain, float epsilon, int64_t rows, int64_t columns,
         Address out) {
        self.perform("norm", [=, &self] {
          self.kernels.rms_norm(self.team, at(x), at(gain), epsilon, rows, columns, at(out));
        });
      },
      Unlocked());
  cpu.def("elementwise", &elementwise, Unlocked(),
          "Takes a function's name, its constants, the shape, and each matrix's address and two "
          "steps: x, y and the result, or x, y, the result's gradient and room for theirs.");
  cpu.def(
      "add_scaled",
      [](Cpu& self, Address x, Address y, float factor, int64_t count, Address out) {
        self.perform("add", [=, &self] {
          self.kernels.add_scaled(self.team, at(x), at(y), factor, count, at(out));
        });
      },
      Unlocked());
  cpu.def(
      "log_softmax",
      [](Cpu& self, Address x, int64_t rows, int64_t columns, Address out) {
        self.perform("softmax", [=, &self] {
          self.kernels.log_softmax(self.team, at(x), rows, columns, at(out));
        });
      },
      Unlocked());
}

void bind_sampling(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::class_<SamplingRule>(module, "SamplingRule")
      .def(nb::init<std::vector<std::pair<int32_t, float>>, float, float, float, float, float,
                    int64_t, float, uint64_t>(),
           nb::kw_only(), nb::arg("biases"), nb::arg("repetition_penalty"),
           nb::arg("frequency_penalty"), nb::arg("presence_penalty"), nb::arg("temperature"),
           nb::arg("min_p"), nb::arg("top_k"), nb::arg("top_p"), nb::arg("seed"));
  cpu.def(
      "sample",
      [](Cpu& self, Address logits, size_t count, const SamplingRule& rule, uint64_t choice,
         uint64_t position, const std::vector<int32_t>& history, size_t prompt_length) {
        int32_t token;
        self.perform_once("sample", [&] {
          token = sample(self.kernels, self.team, {at(logits), count}, rule, choice, position,
                         history, prompt_length);
        });
        return token;
      },
      Unlocked());
  module.def(
      "largest",
      [](Address values, size_t size, size_t count) { return largest({at(values), size}, count); },
      Unlocked());
  module.def("rank", [](Address values, size_t size, int32_t token) {
    return rank({at(values), size}, token);
  });
}

}  // namespace

Cpu::Cpu(const std::string& isa, int threads) : kernels(kernels_named(isa)), team(threads) {}

}  // namespace outsize

NB_MODULE(_native, module) {
  using namespace outsize;
  nb::set_leak_warnings(false);  // A model still open at exit is no leak.
  module.attr("PANEL_ROWS") = kPanelRows;
  module.attr("GROUP_COLUMNS") = kGroupColumns;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("SEGMENT_TOKENS") = kSegmentTokens;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("BLOCKED_TOKENS") = kBlockedTokens;
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });
  nb::class_<Cpu> cpu(module, "Cpu");
  cpu.def(nb::init<const std::string&, int>());
  bind_storage(module);
  bind_sources(module);
  bind_tables(module);
  bind_weights(module, cpu);
  bind_matmul(module, cpu);
  bind_attention(module, cpu);
  bind_rowwise(module, cpu);
  bind_sampling(module, cpu);
  bind_recurrence(module, cpu);
  bind_sparse(cpu);
  bind_experts(module, cpu);
  bind_training(module, cpu);
  bind_replay(module, cpu);
  bind_measuring(module, cpu);
}
