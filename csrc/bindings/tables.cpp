// The bindings for tables that stay on the drive.
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include "bindings/bindings.h"
#include "row_reader.h"

namespace outsize {

void bind_tables(nb::module_& module) {
  using Rows = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  module.attr("ROW_BUFFER_BYTES") = kRowBufferBytes;
  nb::class_<RowRequest>(module, "RowRequest").def("result", [](RowRequest& self) {
    float* values;
    {
      nb::gil_scoped_release unlocked;
      values = self.result();
    }
    return nb::ndarray<nb::numpy, float>(values, {self.rows, self.columns}, nb::find(self));
  });
  nb::class_<RowReader>(module, "RowReader")
      .def(nb::init<int64_t, int>())
      .def(
          "add_stored",
          [](RowReader& self, std::string name, int format, int64_t rows, const SourceIndex& index,
             int matrix) { self.add_stored(std::move(name), Format{format}, rows, index, matrix); },
          nb::keep_alive<1, 5>())
      .def("add_packed",
           [](RowReader& self, std::string name, int format, int64_t rows, int64_t panel_bytes,
              const CheckedFile& file, int64_t offset, int64_t slab_rows, int64_t slab_bytes) {
             self.add_packed(std::move(name), Format{format}, rows, panel_bytes, file, offset,
                             slab_rows, slab_bytes);
           })
      .def("request", [](const RowReader& self, const Cpu& cpu, const Rows& rows) {
        return self.request(cpu.kernels, {rows.data(), rows.size()});
      });
}

}  // namespace outsize
