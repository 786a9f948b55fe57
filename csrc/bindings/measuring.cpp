// The bindings for profiles, rooflines and self-checks.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "fingerprints.h"

namespace outsize {

void bind_measuring(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.def("start_timeline", &timeline::start);
  module.def("stop_timeline", &timeline::stop);
  module.def("timeline_is_on", &timeline::is_on);
  module.def("add_span", [](std::string_view name, int64_t start, double bytes) {
    timeline::add(name, start, {.bytes = bytes});
  });
  cpu.def(
      "read_memory",
      [](Cpu& self, Address data, int64_t size, int streams, int ahead) {
        const int64_t part = size / self.team.size() / 64 * 64;
        self.team.run(self.team.size(), [&](int64_t item) {
          self.kernels.read_memory(at<char>(data) + item * part, part, streams, ahead);
        });
      },
      Unlocked());
  cpu.def(
      "spin",
      [](Cpu& self, int arithmetic, int64_t rounds) {
        std::atomic<double> operations = 0;
        self.team.run(self.team.size(), [&](int64_t) {
          operations += self.kernels.spin(Arithmetic{arithmetic}, rounds);
        });
        return operations.load();
      },
      Unlocked());
  cpu.def("take_widest", [](Cpu& self) { return self.team.take_widest(); });
  cpu.def(
      "fingerprints", [](Cpu& self) { return fingerprints(self.kernels, self.team); }, Unlocked());
}

}  // namespace outsize
