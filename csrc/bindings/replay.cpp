// The bindings for recording calls and replaying them.
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "os.h"

namespace outsize {

void check_signals() {
  // Taking the GIL may have to wait for another thread, so it is done seldom.
  constexpr int64_t kNanoseconds = 100'000'000;
  thread_local int64_t checked = 0;
  const int64_t now = timeline::now();
  if (now - checked < kNanoseconds) return;
  checked = now;
  if (!os::is_main_thread()) return;  // Python handles signals only there.
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_replay(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("MOST_RECORDED_CALLS") = Program::kMostCalls;
  // A Program is made and dropped with the GIL, so it may hold Python's objects.
  module.def("at_each_replay", [](nb::typed<nb::callable, nb::object()> work) {
    Program::perform_whole([work] {
      nb::gil_scoped_acquire gil;
      work();
    });
  });
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("start_recording", &Program::start_recording)
      .def("stop_recording", &Program::stop_recording)
      .def_prop_ro("size", &Program::size)
      .def_prop_ro("whole", &Program::whole);
  cpu.def(
      "replay",
      [](Cpu& self, Program& program, const std::vector<Address>& inputs) {
        self.attention_seconds = 0;
        program.run(inputs);
        return self.attention_seconds;
      },
      "Gives the seconds that attention took.", Unlocked());
}

}  // namespace outsize
