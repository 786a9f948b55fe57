// The bindings for memory and files.
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <system_error>

#include "bindings/bindings.h"
#include "os.h"
#include "reader.h"

namespace outsize {
namespace {

// Paths are bytes, since file names need not be UTF-8.
std::string text(const nb::bytes& path) { return {path.c_str(), path.size()}; }

}  // namespace

void bind_storage(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  nb::class_<os::Mapping>(module, "Mapping")
      .def(nb::init<size_t>())
      .def_prop_ro("address",
                   [](const os::Mapping& self) { return reinterpret_cast<Address>(self.data()); })
      .def("discard", &os::Mapping::discard, Unlocked())
      .def("interleave", &os::Mapping::interleave);
  nb::class_<os::UncachedFile>(module, "UncachedFile")
      .def("__init__", [](os::UncachedFile* self, const nb::bytes& path,
                          bool try_direct) { new (self) os::UncachedFile(text(path), try_direct); })
      .def_prop_ro("direct", &os::UncachedFile::direct);
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<const os::UncachedFile&, size_t, int>(), nb::keep_alive<1, 2>())
      .def(
          "read",
          [](Reader& self, Address destination, size_t size, int64_t offset) {
            self.read(at<char>(destination), size, offset);
          },
          Unlocked());
  module.def("is_memory_backed",
             [](const nb::bytes& path) { return os::is_memory_backed(text(path)); });
  module.def("trim_heap", &os::trim_heap);
  module.attr("HUGE_PAGE") = os::kHugePage;
}

}  // namespace outsize
