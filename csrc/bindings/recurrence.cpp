// The bindings for recurrent layers, forwards and backwards.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/sequences.h"

namespace outsize {
namespace {

// The fields of a DeltaShape, and of a ConvolutionShape.
using Sizes = std::tuple<int64_t, int64_t, int64_t, int64_t, int, float, float, float>;
using Taps = std::tuple<int64_t, int64_t, int64_t, int64_t, bool>;

DeltaShape shape_of(const Sizes& sizes) {
  const auto [key_heads, heads, key_dim, value_dim, rule, lower_bound, least, most] = sizes;
  return {key_heads, heads, key_dim, value_dim, static_cast<Rule>(rule), lower_bound, least, most};
}

// `given` are x, the taps, the bias, each token's taps and the result.
ConvolutionArgs convolution_of(const Taps& taps, const Runs& runs,
                               const std::array<Address, 5>& given) {
  const auto [columns, width, dilation, heads, silu] = taps;
  return {{columns, width, dilation, heads, silu},
          runs,
          at(given[0]),
          at(given[1]),
          at(given[2]),
          at(given[3]),
          at(given[4])};
}

DeltaInputArgs inputs_of(const Sizes& sizes, int64_t tokens, const std::array<Address, 5>& given) {
  return {shape_of(sizes), tokens,       at(given[0]), at(given[1]),
          at(given[2]),    at(given[3]), at(given[4])};
}

void bind_forward(nb::class_<Cpu>& cpu) {
  cpu.def(
      "convolve",
      [](Cpu& self, const Taps& taps, const Sequences::Given& given,
         const std::array<Address, 5>& buffers) {
        self.perform("recurrence", [=, &self, sequences = Sequences(self, given)] {
          sequences.with_runs([&](const Runs& runs) {
            self.kernels.convolve(self.team, convolution_of(taps, runs, buffers));
          });
        });
      },
      Unlocked());
  cpu.def(
      "delta_inputs",
      [](Cpu& self, const Sizes& sizes, int64_t tokens, const std::array<Address, 5>& given,
         Address out) {
        self.perform("recurrence", [=, &self] {
          self.kernels.delta_inputs(self.team, inputs_of(sizes, tokens, given), at(out));
        });
      },
      Unlocked());
  cpu.def(
      "delta_rule",
      [](Cpu& self, const Sizes& sizes, Address records, Address skips,
         const Sequences::Given& given, Address out) {
        self.perform("recurrence", [=, &self, sequences = Sequences(self, given)] {
          sequences.with_runs([&](const Runs& runs) {
            self.kernels.delta_rule(self.team, {shape_of(sizes), runs, at(records), at(skips)},
                                    at(out));
          });
        });
      },
      Unlocked());
}

void bind_backward(nb::class_<Cpu>& cpu) {
  cpu.def(
      "convolve_gradient",
      [](Cpu& self, const Taps& taps, const Numbers& bounds, const Numbers& starts,
         const std::array<Address, 5>& buffers, const std::array<Address, 4>& slopes) {
        const ConvolutionArgs args = convolution_of(taps, whole_runs(bounds, starts), buffers);
        self.perform_once("recurrence gradient", [&] {
          self.kernels.convolve_gradient(
              self.team, args, {at(slopes[0]), at(slopes[1]), at(slopes[2]), at(slopes[3])});
        });
      },
      Unlocked());
  cpu.def(
      "delta_inputs_gradient",
      [](Cpu& self, const Sizes& sizes, int64_t tokens, const std::array<Address, 5>& given,
         Address gradient, const std::array<Address, 4>& to) {
        const DeltaInputSlopes outs = {at(to[0]), at(to[1]), at(to[2]), at(to[3])};
        self.perform_once("recurrence gradient", [&] {
          self.kernels.delta_inputs_gradient(self.team, inputs_of(sizes, tokens, given),
                                             at(gradient), outs);
        });
      },
      Unlocked());
  cpu.def(
      "delta_rule_gradient",
      [](Cpu& self, const Sizes& sizes, Address records, Address skips, const Numbers& bounds,
         const Numbers& starts, Address gradient, Address out, Address to_skips) {
        const DeltaArgs args = {shape_of(sizes), whole_runs(bounds, starts), at(records),
                                at(skips)};
        self.perform_once("recurrence gradient", [&] {
          self.kernels.delta_rule_gradient(self.team, args, at(gradient), at(out), at(to_skips));
        });
      },
      Unlocked());
}

}  // namespace

void bind_recurrence(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("STATE_LAG") = kStateLag;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("MAX_DELTA_DIM") = kMaxDeltaDim;
  module.attr("MAX_STATE_ROWS") = kMaxStateRows;
  bind_forward(cpu);
  bind_backward(cpu);
}

}  // namespace outsize
