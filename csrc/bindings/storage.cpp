// The bindings for memory, files, the I/O threads and the prefetch ring.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <system_error>

#include "bindings/bindings.h"
#include "reader.h"
#include "slab_ring.h"
#include "xxh3.h"

namespace outsize {
namespace {

// Paths are bytes, since file names need not be UTF-8.
std::string text(const nb::bytes& path) { return {path.c_str(), path.size()}; }

// An offset, a checksum, and the shape if it is compressed: the Extent of memory/drive.py.
using Stored = std::tuple<int64_t, uint64_t, std::optional<std::pair<int64_t, int64_t>>>;

std::vector<Extent> extents(const std::vector<int64_t>& sizes, const std::vector<Stored>& stored) {
  if (sizes.size() != stored.size()) throw std::length_error("each extent needs a size");
  std::vector<Extent> all(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [offset, checksum, shape] = stored[i];
    all[i] = {offset, sizes[i], checksum, shape ? shape->first : 0, shape ? shape->second : 0};
  }
  return all;
}

// A concurrent.futures.Future. Its user may or may not hold the GIL.
class PythonTransfer final : public Transfer {
 public:
  explicit PythonTransfer(nb::object future) : future_(std::move(future)) {}
  ~PythonTransfer() override {
    nb::gil_scoped_acquire gil;
    future_.reset();
  }

  bool done() override { return call("done"); }
  void wait() override { call("result"); }
  void abandon() override {
    if (!call("cancel")) call("exception");
  }

 private:
  bool call(const char* method) {
    nb::gil_scoped_acquire gil;
    return future_.attr(method)().is(Py_True);
  }

  nb::object future_;
};

// Items that a Python function starts to read: fetch(item, address) gives a Future.
class PythonSource final : public ItemSource {
 public:
  explicit PythonSource(nb::callable fetch) : fetch_(std::move(fetch)) {}

  std::shared_ptr<Transfer> fetch(int item, uintptr_t address) override {
    nb::gil_scoped_acquire gil;
    return std::make_shared<PythonTransfer>(fetch_(item, address));
  }

 private:
  nb::callable fetch_;
};

// Any hashable object with a `size`.
struct PythonItem {
  explicit PythonItem(nb::object given)
      : object(given), hash(nb::hash(given)), size(nb::cast<int64_t>(given.attr("size"))) {}

  bool operator==(const PythonItem& other) const {
    return object.is(other.object) || (hash == other.hash && object.equal(other.object));
  }

  nb::object object;
  size_t hash;
  int64_t size, place = kAnywhere;
};

// The base of the Ring in memory/ring.py. Its `_trace` and `_fetch` stay attributes in Python,
// where the garbage collector can see that they lead back to the ring's owner.
class PythonRing final : public Ring<PythonItem> {
 public:
  using Ring::Ring;

 private:
  std::optional<PythonItem> next_in_trace() override {
    const nb::object item = nb::steal(PyIter_Next(nb::find(this).attr("_trace").ptr()));
    if (PyErr_Occurred()) throw nb::python_error();
    return item.is_valid() ? std::optional(PythonItem(item)) : std::nullopt;
  }

  std::shared_ptr<Transfer> fetch(const PythonItem& item, uintptr_t address) override {
    return std::make_shared<PythonTransfer>(nb::find(this).attr("_fetch")(item.object, address));
  }
};

// Not with nanobind's guards: at exit, Python may end this thread by unwinding its stack.
void call_and_release(PyObject* work) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallNoArgs(work);
  if (!result) PyErr_WriteUnraisable(work);
  Py_XDECREF(result);
  Py_DECREF(work);
  PyGILState_Release(state);
}

void translate_errors(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  } catch (const Damaged& error) {
    const nb::object type = nb::module_::import_("outsize.errors").attr("DamagedError");
    PyErr_SetObject(type.ptr(), nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
  }
}

void bind_memory(nb::module_& module) {
  nb::class_<os::Mapping>(module, "Mapping")
      .def(nb::init<size_t>())
      .def_prop_ro("address",
                   [](const os::Mapping& self) { return reinterpret_cast<Address>(self.data()); })
      .def("discard", &os::Mapping::discard, Unlocked())
      .def("interleave", &os::Mapping::interleave);
  module.def("is_memory_backed",
             [](const nb::bytes& path) { return os::is_memory_backed(text(path)); });
  module.def("trim_heap", &os::trim_heap);
  module.attr("HUGE_PAGE") = os::kHugePage;
}

void bind_files(nb::module_& module) {
  module.attr("SLABS_IN_FLIGHT") = kSlabsInFlight;
  module.def(
      "xxh3_64", [](Address data, size_t size) { return xxh3_64(at<char>(data), size); },
      Unlocked());
  nb::class_<IoQueue>(module, "IoQueue")
      .def(nb::init<int>())
      .def("submit",
           [](IoQueue& self, nb::typed<nb::callable, nb::object()> work) {
             self.submit([held = work.ptr()] { call_and_release(held); });
             work.release();  // The job cannot have begun, since it needs the GIL.
           })
      .def("join", &IoQueue::join, Unlocked())
      .def_static("join_all", &IoQueue::join_all, Unlocked());
  nb::class_<Reader>(module, "Reader")
      .def("__init__",
           [](Reader* self, const nb::bytes& path, size_t request_bytes, int depth, bool direct) {
             new (self) Reader(text(path), request_bytes, depth, direct);
           })
      .def(
          "read",
          [](Reader& self, Address destination, size_t size, int64_t offset) {
            self.read(at<char>(destination), size, offset);
          },
          Unlocked());
  nb::class_<CheckedFile>(module, "CheckedFile")
      .def("__init__", [](CheckedFile* self, const nb::bytes& path, size_t request_bytes,
                          int depth) { new (self) CheckedFile(text(path), request_bytes, depth); })
      .def(
          "read_all",
          [](CheckedFile& self, Address destination, const std::vector<int64_t>& sizes,
             const std::vector<Stored>& stored, const std::string& name) {
            Program::spoil();
            self.read(at<char>(destination), extents(sizes, stored), name);
          },
          Unlocked())
      .def("close", &CheckedFile::close, Unlocked());
  nb::class_<ItemSource>(module, "ItemSource");
  nb::class_<PythonSource, ItemSource>(module, "PythonSource")
      .def(nb::init<nb::typed<nb::callable, nb::object(int, Address)>>());
  nb::class_<FileSource, ItemSource>(module, "FileSource")
      .def(nb::init<>())
      .def("add", [](FileSource& self, const CheckedFile& file, const std::vector<int64_t>& sizes,
                     const std::vector<Stored>& stored,
                     const std::string& name) { self.add(file, extents(sizes, stored), name); });
}

void bind_rings(nb::module_& module) {
  nb::class_<PythonRing>(module, "Ring")
      .def(nb::init<Address, int64_t>())
      .def("restart", [](PythonRing& self) { self.restart(); })
      .def("drain", [](PythonRing& self) { self.drain(); })
      .def(
          "take",
          [](PythonRing& self, nb::object item) {
            Program::spoil();
            return self.take(PythonItem(item));
          },
          "Waits for an item, and passes over any before it. Its address is good until `release`.")
      .def(
          "release",
          [](PythonRing& self, nb::object item, nb::object write) {
            self.release(PythonItem(item),
                         write.is_none() ? nullptr : std::make_shared<PythonTransfer>(write));
          },
          nb::arg("item"), nb::arg("write").none() = nb::none(),
          "The item's room stays its own until the Future `write` is done.")
      .def_prop_ro("upcoming", [](PythonRing& self) {
        const PythonItem* item = self.upcoming();
        return item ? item->object : nb::none();
      });
  nb::class_<SlabRing>(module, "SlabRing")
      .def(nb::init<Address, int64_t>())
      .def("cycle", &SlabRing::cycle, Unlocked())
      .def(
          "take",
          [](std::shared_ptr<SlabRing> self, size_t slab) {
            Program::perform([=] { self->take(slab); });
            return self->address(slab);
          },
          Unlocked())
      .def(
          "release",
          [](std::shared_ptr<SlabRing> self, size_t slab) {
            Program::perform([=] { self->release(slab); });
          },
          Unlocked())
      .def(
          "drain", [](SlabRing& self) { self.drain(); }, Unlocked())
      .def_ro("streamed_bytes", &SlabRing::streamed_bytes);
}

}  // namespace

void bind_storage(nb::module_& module) {
  nb::register_exception_translator(translate_errors);
  bind_memory(module);
  bind_files(module);
  bind_rings(module);
}

}  // namespace outsize
