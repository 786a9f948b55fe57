// Prints the fingerprints of a whole build of the kernels. The codebooks are its input.
#include <cstdio>

#include "fingerprints.cpp"
#include "kernels/kernels.cpp"
#include "scalar_math.cpp"
#include "team.cpp"

int main() {
  if (std::fread(outsize::codebooks, sizeof outsize::codebooks, 1, stdin) != 1) return 1;
  outsize::Team team(3);
  for (const auto& [name, value] : fingerprints(outsize::OUTSIZE_ISA::kKernels, team)) {
    std::printf("%s %lu\n", name.c_str(), value);
  }
}
