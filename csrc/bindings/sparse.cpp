// The bindings for sparse attention, its indexers and its pooling, forwards and backwards.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/sequences.h"
#include "kernels/sparse_args.h"

namespace outsize {
namespace {

// The fields of an EntryShape, a Selection and a SparseQueries, and of a PoolShape in Python.
using GivenShape = std::tuple<int64_t, int64_t, int64_t, bool, int64_t, int>;
using GivenSelection = std::tuple<Address, int64_t, int64_t>;
using GivenQueries = std::tuple<int64_t, float, Address, Address, Address, Address, bool, bool>;
using GivenPool = std::tuple<int64_t, int64_t, int64_t, bool>;

EntryShape shape_of(const GivenShape& given) {
  const auto [kv_heads, key_dim, value_dim, own_values, ratio, format] = given;
  return {kv_heads, key_dim, value_dim, own_values, ratio, Format{format}};
}

Selection selection_of(const GivenSelection& given) {
  const auto [chosen, columns, span] = given;
  return {at(chosen), columns, span};
}

SparseQueries queries_of(const GivenQueries& given) {
  const auto [heads, scale, queries, sinks, out, softmax, fresh, finishes] = given;
  return {heads, scale, at(queries), at(sinks), at(out), at(softmax), fresh, finishes};
}

PoolArgs pool_of(const GivenPool& given, const Runs& runs, Address x, Address bias) {
  const auto [width, ratio, parts, gated] = given;
  return {{runs, at(x), width * parts * (1 + gated), ratio * parts}, width, ratio, parts, at(bias)};
}

// EntryPages, whose three tables are found anew in each replay.
class RecordedPages {
 public:
  using Given = std::tuple<GivenShape, int64_t, std::array<Address, 4>, int64_t, int64_t, int64_t>;

  RecordedPages(const Cpu& cpu, const Given& given) {
    const auto& [shape, tokens, addresses, stride, from, until] = given;
    pages_ = {shape_of(shape), tokens, {}, {}, {}, at<char>(addresses[3]), stride, from, until};
    for (int i = 0; i < 3; ++i) tables_[i] = cpu.input(addresses[i]);
  }

  EntryPages get() const {
    EntryPages pages = pages_;
    pages.positions = tables_[0].get();
    pages.table_starts = tables_[1].get();
    pages.page_table = tables_[2].get();
    return pages;
  }

  // Of `heads` reading at most so many entries each, with so many products for each.
  timeline::Cost cost(int64_t heads, int64_t most, int64_t products) const {
    const EntryPages pages = get();
    const EntryShape& shape = pages.shape;
    const double row_bytes =
        (shape.key_dim + shape.own_values * shape.value_dim) * timeline::value_bytes(shape.format);
    timeline::Cost cost;
    for (int64_t token = 0; token < pages.tokens; ++token) {
      const int64_t end = std::min<int64_t>(pages.until, pages.positions[token] + 1);
      const int64_t seen = std::clamp<int64_t>((end - pages.from) / shape.ratio, 0, most);
      cost.operations += 2.0 * heads * seen * products;
      if (!token || pages.table_starts[token] != pages.table_starts[token - 1]) {
        cost.bytes += shape.kv_heads * row_bytes * seen;
      }
    }
    return cost;
  }

 private:
  EntryPages pages_;
  Cpu::Input tables_[3];
};

// The scheduler tells the time that grows with a context from the rest.
template <class Work, class Measure>
void attend(Cpu& cpu, const char* name, const Work& work, const Measure& cost) {
  cpu.perform(
      name,
      [=, &cpu] {
        const int64_t start = timeline::now();
        work();
        cpu.attention_seconds += 1e-9 * (timeline::now() - start);
      },
      cost);
}

void bind_pooling(nb::class_<Cpu>& cpu) {
  cpu.def(
      "keep_latest",
      [](Cpu& self, Address x, int64_t columns, int64_t reach, const Sequences::Given& given) {
        self.perform("copy", [=, &self, sequences = Sequences(self, given)] {
          sequences.with_runs([&](const Runs& runs) {
            self.kernels.keep_latest(self.team, {runs, at(x), columns, reach});
          });
        });
      },
      Unlocked());
  cpu.def(
      "pool",
      [](Cpu& self, const GivenPool& shape, Address x, Address bias, const Sequences::Given& given,
         Address out) {
        self.perform("pooling", [=, &self, sequences = Sequences(self, given)] {
          sequences.with_runs([&](const Runs& runs) {
            self.kernels.pool(self.team, pool_of(shape, runs, x, bias), at(out));
          });
        });
      },
      Unlocked());
  cpu.def(
      "pool_gradient",
      [](Cpu& self, const GivenPool& shape, const std::array<Address, 3>& buffers, Address bias,
         const Numbers& bounds, const Numbers& starts, Address to_bias) {
        self.perform_once("pooling gradient", [&] {
          self.kernels.pool_gradient(self.team,
                                     pool_of(shape, whole_runs(bounds, starts), buffers[0], bias),
                                     at(buffers[1]), at(buffers[2]), at(to_bias));
        });
      },
      Unlocked(), "`buffers` are the inputs, the gradient, and room for one more.");
  cpu.def(
      "rope_pairs",
      [](Cpu& self, Address x, Address table, int64_t tokens, int64_t heads, int64_t head_dim,
         int64_t first, int64_t half, float direction, Address out) {
        self.perform("rope", [=, &self] {
          self.kernels.rope_pairs(
              self.team, {at(x), at(table), tokens, heads, head_dim, first, half, direction},
              at(out));
        });
      },
      Unlocked());
}

void bind_entries(nb::class_<Cpu>& cpu) {
  constexpr int64_t kAll = int64_t{1} << 40;
  cpu.def(
      "write_entries",
      [](Cpu& self, Address rows, const RecordedPages::Given& given) {
        self.perform("attention", [=, &self, pages = RecordedPages(self, given)] {
          self.kernels.write_entries(self.team, pages.get(), at(rows));
        });
      },
      Unlocked());
  cpu.def(
      "choose_entries",
      [=](Cpu& self, int64_t heads, int64_t top_k, bool tail, const std::array<Address, 4>& buffers,
          int64_t best_stride, const RecordedPages::Given& given) {
        const RecordedPages pages(self, given);
        attend(
            self, "indexer",
            [=, &self] {
              self.kernels.choose_entries(
                  self.team, {pages.get(), heads, top_k, tail, at(buffers[0]), at(buffers[1]),
                              at(buffers[2]), at(buffers[3]), best_stride});
            },
            [=] { return pages.cost(heads, kAll, pages.get().shape.key_dim); });
      },
      Unlocked(), "`buffers` are the queries, their weights, the choices and their scores.");
  cpu.def(
      "attend_to_entries",
      [=](Cpu& self, const GivenQueries& given_queries, const GivenSelection& given_selection,
          const RecordedPages::Given& given) {
        const SparseQueries queries = queries_of(given_queries);
        const Selection selection = selection_of(given_selection);
        const RecordedPages pages(self, given);
        attend(
            self, "attention",
            [=, &self] {
              self.kernels.attend_to_entries(self.team, queries, pages.get(), selection);
            },
            [=] {
              const EntryShape shape = pages.get().shape;
              const int64_t most = selection.chosen ? selection.columns * selection.span : kAll;
              return pages.cost(queries.heads, most, shape.key_dim + shape.value_dim);
            });
      },
      Unlocked());
  cpu.def(
      "attend_to_window",
      [](Cpu& self, const GivenQueries& given_queries, Address x, int64_t columns, int64_t reach,
         const Sequences::Given& given) {
        const SparseQueries queries = queries_of(given_queries);
        const Sequences sequences(self, given);
        attend(
            self, "attention",
            [=, &self] {
              sequences.with_runs([&](const Runs& runs) {
                self.kernels.attend_to_window(self.team, queries, {runs, at(x), columns, reach});
              });
            },
            [=] {
              timeline::Cost cost;
              sequences.with_runs([&](const Runs& runs) {
                for (int64_t run = 0; run < runs.count; ++run) {
                  const int64_t start = runs.starts[run];
                  const int64_t end = start + runs.bounds[run + 1] - runs.bounds[run];
                  cost.bytes += 4.0 * columns * (end - std::max<int64_t>(0, start + 1 - reach));
                  for (int64_t seen = start + 1; seen <= end; ++seen) {
                    cost.operations += 4.0 * queries.heads * columns * std::min(seen, reach);
                  }
                }
              });
              return cost;
            });
      },
      Unlocked());
  cpu.def(
      "sparse_attention_gradient",
      [](Cpu& self, const GivenShape& shape, const GivenQueries& queries,
         const GivenSelection& selection, int64_t window, const std::array<Address, 4>& buffers,
         const Numbers& bounds, const Numbers& starts, Address to_sinks) {
        self.perform_once("attention gradient", [&] {
          self.kernels.sparse_attention_gradient(
              self.team, {shape_of(shape), whole_runs(bounds, starts), selection_of(selection),
                          window, queries_of(queries), at(buffers[0]), at(buffers[1]),
                          at(buffers[2]), at(buffers[3]), at(to_sinks)});
        });
      },
      Unlocked(), "`buffers` are the rows, the gradient, and those of the queries and the rows.");
}

}  // namespace

void bind_sparse(nb::class_<Cpu>& cpu) {
  bind_pooling(cpu);
  bind_entries(cpu);
}

}  // namespace outsize
