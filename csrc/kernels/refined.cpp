// Compiled for each instruction set that only multiplies bytes faster than the one that it extends.
#include "kernels/kernels.h"
#include "kernels/limits.h"
#include "kernels/matmul_int8.h"

#if defined(OUTSIZE_AMX)
#include "kernels/matmul_amx.h"
#endif

namespace outsize::OUTSIZE_ISA {
namespace {

const Kernels* extended;

void matmul(Team& team, const MatmulArgs& chain) {
  if (chain.activations == Activations::kFloat) return extended->matmul(team, chain);
#if defined(OUTSIZE_AMX)
  multiply_blocks(team, chain, multiply_on_tiles);
#else
  multiply_blocks(team, chain, multiply_int8_block);
#endif
}

}  // namespace

Kernels refine(const Kernels& base) {
  extended = &base;
  Kernels kernels = base;
  kernels.matmul = matmul;
#if defined(OUTSIZE_AMX)
  kernels.spin = spin_on_tiles;
#else
  kernels.spin = spin;
#endif
  return kernels;
}

}  // namespace outsize::OUTSIZE_ISA
