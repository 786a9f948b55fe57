// The bindings for a linear layer's forward matmuls.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "bindings/bindings.h"
#include "low_rank.h"

namespace outsize {
namespace {

// An element-wise function's name, its first operand, and its constants.
using Ending = std::optional<std::tuple<std::string, Address, std::array<float, 3>>>;
// The format and its activations, the slabs and their rows, the rows in all, the bias, the result,
// its stride, and the epilogue.
using Target =
    std::tuple<int, int, std::vector<Address>, int64_t, int64_t, Address, Address, int64_t, Ending>;

MatmulArgs arguments(Address x, int64_t tokens, int64_t columns, const Target& target) {
  const auto& [format, activations, slabs, slab_rows, rows, bias, out, stride, ending] = target;
  MatmulArgs args = {Format{format}, at(x), tokens,   columns, slabs.data(),
                     slab_rows,      rows,  at(bias), at(out), stride};
  args.activations = Activations{activations};
  if (ending) {
    const auto& [function, operand, constants] = *ending;
    if (function == "add") {
      args.epilogue = {.residual = at(operand), .factor = constants[0]};
    } else {
      args.epilogue = {.gate = at(operand), .gating = gating_named(function, constants)};
    }
  }
  return args;
}

timeline::Cost cost_of(const MatmulArgs& args) {
  return timeline::matmul_cost(args.format, args.tokens, args.rows, args.columns, args.activations);
}

void multiply(Cpu& self, Address x, int64_t tokens, int64_t columns,
              const std::vector<Target>& targets) {
  if (targets.empty() || targets.size() > kMostFusedWeights) throw std::length_error("targets");
  const auto work = [=, &self] {
    MatmulArgs chain[kMostFusedWeights] = {};
    for (size_t i = 0; i < targets.size(); ++i) {
      chain[i] = arguments(x, tokens, columns, targets[i]);
      if (i) chain[i - 1].next = chain + i;
    }
    self.kernels.matmul(self.team, *chain);
  };
  self.perform("matmul", work, [=] {
    timeline::Cost cost;
    for (const Target& target : targets)
      cost = cost + cost_of(arguments(x, tokens, columns, target));
    return cost;
  });
}

using Update = std::tuple<int64_t, int64_t, int64_t, int, Address, Address, float>;

void add_updates(Cpu& self, const std::vector<Update>& given, Address x, int64_t columns,
                 Address out, int64_t rows) {
  std::vector<LowRankUpdate> updates;
  timeline::Cost cost;
  for (const auto& [first, tokens, rank, format, down, up, scale] : given) {
    updates.push_back({first, tokens, rank, Format{format}, down, up, scale});
    cost = cost + timeline::matmul_cost(Format{format}, tokens, rank, columns) +
           timeline::matmul_cost(Format{format}, tokens, rows, rank);
  }
  self.perform(
      "adapters",
      [=, &self] { add_low_rank(self.kernels, self.team, updates, at(x), columns, at(out), rows); },
      [=] { return cost; });
}

}  // namespace

void bind_matmul(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("MOST_FUSED_WEIGHTS") = kMostFusedWeights;
  module.def("set_codebook", [](int format, const nb::bytes& tables) {
    if (format < 0 || format >= kFormats || tables.size() > sizeof(Codebook))
      throw std::length_error("codebook");
    std::memcpy(codebooks + format, tables.data(), tables.size());
  });
  cpu.def(
      "prepare",
      [](Cpu& self, int activations, Address x, int64_t tokens, int64_t columns, Address prepared) {
        const PrepareArgs args = {Activations{activations}, at(x), tokens, columns, at(prepared)};
        self.perform("prepare", [=, &self] { self.kernels.prepare(self.team, args); });
      },
      Unlocked());
  cpu.def("matmul", &multiply, Unlocked());
  cpu.def(
      "linear",
      [](Cpu& self, Address x, int64_t tokens, int64_t columns, const Target& target) {
        const auto args = [=] { return arguments(x, tokens, columns, target); };
        self.perform(
            "matmul", [=, &self] { self.kernels.linear(self.team, args()); },
            [=] { return cost_of(args()); });
      },
      Unlocked());
  cpu.def("add_low_rank", &add_updates, Unlocked());
}

}  // namespace outsize
