// Prints the fingerprint of a refined instruction set, run on the models, and its tile products.
#include "x86_model.h"
// That comes first.
#include <cstdio>

#include "fingerprints.cpp"
#include "kernels/activations.h"
#include "kernels/pack.h"
#include "kernels/refined.cpp"
#include "team.cpp"

int main() {
  using namespace outsize;
  Kernels base = {};
  base.prepare = OUTSIZE_ISA::prepare;
  base.pack = OUTSIZE_ISA::pack;
  Team team(3);
  const uint64_t fingerprint = quantised_fingerprint(OUTSIZE_ISA::refine(base), team);
  std::printf("quantised %lu\nproducts %ld\n", fingerprint, model::products);
}
