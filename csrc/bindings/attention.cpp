// The bindings for attention, forwards and backwards.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "heads.h"
#include "rope_table.h"

namespace outsize {
namespace {

// The addresses of the sinks and of the relative biases, and the extent of those.
using Biases = std::array<Address, 3>;

QueryBiases biases_at(const Biases& given) {
  return {at(given[0]), at(given[1]), static_cast<int64_t>(given[2])};
}

}  // namespace

void bind_attention(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def("__init__", [](AttentionShape* self, int64_t heads, int64_t kv_heads, int64_t key_dim,
                          int64_t value_dim, int cache_format, int64_t window, float scale) {
        new (self) AttentionShape{heads,  kv_heads, key_dim, value_dim, Format{cache_format},
                                  window, scale};
      });
  cpu.def(
      "attention",
      [](Cpu& self, const AttentionShape& shape, Address sinks, int64_t tokens,
         const std::array<Address, 7>& rows, Address page_table, Address cache, int64_t page_stride,
         int64_t from, int64_t until, Address last_seen, const Biases& biases) {
        const auto positions = self.input(rows[5]), table_starts = self.input(rows[6]);
        const auto args = [=, table = self.input(page_table)] {
          return AttentionArgs{shape,
                               at(rows[0]),
                               at(rows[1]),
                               at(rows[2]),
                               at(sinks),
                               at(rows[3]),
                               at(rows[4]),
                               tokens,
                               positions.get(),
                               table_starts.get(),
                               table.get(),
                               at<char>(cache),
                               page_stride,
                               from,
                               until,
                               last_seen ? at<int32_t>(last_seen) : positions.get(),
                               biases_at(biases)};
        };
        self.perform(
            "attention",
            [=, &self] {
              const int64_t start = timeline::now();
              self.kernels.attention(self.team, args());
              self.attention_seconds += 1e-9 * (timeline::now() - start);
            },
            [=] { return timeline::attention_cost(args()); });
      },
      Unlocked(),
      "`rows` are q, k, v, the result, its softmax, the positions and the table starts.");
  cpu.def(
      "attention_gradient",
      [](Cpu& self, const AttentionShape& shape, const std::array<Address, 9>& buffers,
         const std::vector<int64_t>& bounds, const std::vector<int64_t>& starts, Address sinks,
         Address to_sinks, Address last_seen, const Biases& biases, const Biases& to_biases) {
        const auto [q, k, v, out, softmax, gradient, to_q, to_k, to_v] = buffers;
        const AttentionGradientArgs args = {shape,
                                            at(q),
                                            at(k),
                                            at(v),
                                            at(out),
                                            at(softmax),
                                            at(gradient),
                                            at(to_q),
                                            at(to_k),
                                            at(to_v),
                                            bounds.data(),
                                            starts.data(),
                                            std::ssize(starts),
                                            at(sinks),
                                            at(to_sinks),
                                            at<int32_t>(last_seen),
                                            biases_at(biases),
                                            biases_at(to_biases)};
        self.perform_once(
            "attention gradient", [&] { self.kernels.attention_gradient(self.team, args); },
            timeline::attention_gradient_cost(args));
      },
      Unlocked(),
      "`buffers` are q, k, v, the result, its softmax and gradient, then room for three more.");
  cpu.def(
      "multiply_heads",
      [](Cpu& self, int result, int format, Address slab, int64_t panel_bytes, int64_t first_row,
         int64_t rows, int64_t heads, int64_t head_rows, int64_t columns, int64_t tokens,
         Address narrow, Address wide, bool fresh) {
        self.perform(
            "matmul by head",
            [=, &self] {
              multiply_heads(
                  self.kernels, self.team,
                  {HeadResult{result}, Format{format}, at<char>(slab), panel_bytes, first_row, rows,
                   heads, head_rows, columns, tokens, at(narrow), at(wide), fresh});
            },
            [=] { return timeline::matmul_cost(Format{format}, tokens, rows, columns); });
      },
      Unlocked());
  cpu.def(
      "rope_table",
      [](Cpu& self, Address given, Address grid_table, int64_t tokens,
         const std::vector<float>& frequencies, float amplitude, const std::vector<int>& axes,
         int32_t group, double rate, int32_t period, bool stepped, Address table) {
        // Not on the team: beside a GPU, another thread may be attending with that.
        self.perform("rope", [=, positions = self.input(given), grids = self.input(grid_table)] {
          FloatMode mode;
          for (int64_t token = 0; token < tokens; ++token) {
            const int32_t position = positions.get()[token] / group * group;
            const int32_t* own = grid_table ? grids.get() + grids.get()[token] : nullptr;
            fill_rope_row(coordinates_of(position, own), frequencies, axes,
                          amplitude * growth_at(position, rate, period, stepped),
                          at(table) + token * 2 * frequencies.size());
          }
        });
      },
      Unlocked());
  cpu.def(
      "rope",
      [](Cpu& self, Address x, Address table, int64_t tokens, int64_t heads, int64_t head_dim,
         float direction, Address out) {
        self.perform("rope", [=, &self] {
          self.kernels.rope(self.team, at(x), at(table), tokens, heads, head_dim, direction,
                            at(out));
        });
      },
      Unlocked());
}

}  // namespace outsize
