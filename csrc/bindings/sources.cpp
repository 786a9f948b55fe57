// The bindings for checkpoints that are used where they lie.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "program.h"
#include "reader.h"
#include "source_reader.h"

namespace outsize {
namespace {

// What formats/interleaving.py makes of a Format and of a RowField.
using Layout = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, uint32_t, uint32_t,
                          std::vector<uint8_t>>;
using Fields =
    std::vector<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int, uint32_t>>;
using Slab = std::tuple<int32_t, int32_t, int32_t, int32_t>;
using Stamp = std::tuple<uint64_t, int64_t, int64_t, int64_t>;

template <class T, class Tuple>
T made_from(const Tuple& members) {
  return std::apply([](const auto&... each) { return T{each...}; }, members);
}

std::vector<RowField> fields_of(const Fields& given) {
  std::vector<RowField> fields;
  fields.reserve(given.size());
  for (const auto& [start, row_stride, group_stride, size, rows, groups, widening, flips] : given) {
    fields.push_back(
        {start, row_stride, group_stride, size, rows, groups, Widening(widening), flips});
  }
  return fields;
}

std::vector<SourceSlab> slabs_of(const std::vector<Slab>& given) {
  std::vector<SourceSlab> slabs;
  slabs.reserve(given.size());
  for (const Slab& slab : given) slabs.push_back(made_from<SourceSlab>(slab));
  return slabs;
}

// Of rows in memory, so the fields start at addresses. False if they hold what is not a number.
bool interleave(const Layout& given, const Fields& fields, int64_t groups, int nibble_run,
                int64_t rows, Address out) {
  const auto layout = made_from<BlockLayout>(given);
  const Interleaver interleaver(layout, fields_of(fields), groups, nibble_run);
  Interleaver::Rows starts = {};
  for (int64_t first = 0; first < rows; first += Interleaver::kRows) {
    const int64_t count = std::min(Interleaver::kRows, rows - first);
    for (size_t field = 0; field < fields.size(); ++field) {
      for (int64_t row = 0; row < count; ++row) {
        starts[field][row] = at<char>(interleaver.fields()[field].row_start(first + row));
      }
    }
    interleaver.interleave(starts, count, at<char>(out) + interleaver.matrix_bytes(first));
  }
  return interleaver.is_sound(at<char>(out), rows);
}

void bind_index(nb::module_& module) {
  nb::class_<SourceIndex>(module, "SourceIndex")
      .def(nb::init<>())
      .def("add_file",
           [](SourceIndex& self, const nb::bytes& path, const Stamp& stamp, uint64_t drive) {
             return self.add_file(
                 {{path.c_str(), path.size()}, made_from<os::FileStamp>(stamp), drive});
           })
      .def("add_layout",
           [](SourceIndex& self, const Layout& layout) {
             return self.add_layout(made_from<BlockLayout>(layout));
           })
      .def("add_order", &SourceIndex::add_order)
      .def("add_matrix",
           [](SourceIndex& self, int layout, std::vector<int> files, const Fields& fields,
              int64_t groups, int nibble_run, int64_t first, int order) {
             return self.add_matrix(layout, std::move(files), fields_of(fields), groups, nibble_run,
                                    first, order);
           })
      .def("add_converted", &SourceIndex::add_converted)
      .def("check_files",
           [](const SourceIndex& self, int matrix) {
             if (std::string fault = self.change(matrix); !fault.empty()) throw Damaged(fault);
           })
      .def(
          "check",
          [](SourceIndex& self, const Slab& slab, Address data, const std::string& name) {
            const std::string fault = self.check(made_from<SourceSlab>(slab), at<char>(data), name);
            if (!fault.empty()) throw Damaged(fault);
          },
          Unlocked())
      .def("checksum", [](const SourceIndex& self, const Slab& slab) {
        return self.checksum(made_from<SourceSlab>(slab));
      });
}

}  // namespace

void bind_sources(nb::module_& module) {
  module.attr("BOUNCE_BYTES") = kBounceBytes;
  module.def("interleave", &interleave, Unlocked());
  bind_index(module);
  nb::class_<SourceReader>(module, "SourceReader")
      .def(nb::init<std::shared_ptr<SourceIndex>, int64_t, int>())
      .def(
          "read",
          [](SourceReader& self, Address destination, const std::vector<Slab>& slabs,
             const std::string& name) {
            Program::spoil();
            self.read(at<char>(destination), slabs_of(slabs), name);
          },
          Unlocked())
      .def("close", &SourceReader::close, Unlocked());
  nb::class_<SourceItems, ItemSource>(module, "SourceItems")
      .def(nb::init<std::shared_ptr<SourceReader>, std::shared_ptr<ItemSource>>())
      .def("add", [](SourceItems& self, const std::vector<Slab>& slabs, const std::string& name) {
        self.add(slabs_of(slabs), name);
      });
}

}  // namespace outsize
