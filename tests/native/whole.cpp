// Prints the fingerprints of a whole build of the kernels.
#include <cstdio>

#include "fingerprints.cpp"
#include "kernels/kernels.cpp"
#include "scalar_math.cpp"
#include "team.cpp"

int main() {
  outsize::Team team(3);
  for (const auto& [name, value] : fingerprints(outsize::OUTSIZE_ISA::kKernels, team)) {
    std::printf("%s %lu\n", name.c_str(), value);
  }
}
