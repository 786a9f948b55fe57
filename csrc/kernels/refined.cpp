// Compiled for each instruction set that only multiplies bytes faster than the one that it extends.
#include "kernels/kernels.h"
#include "kernels/limits.h"
#include "kernels/matmul.h"

#if defined(OUTSIZE_AMX)
#include "kernels/matmul_amx.h"
#endif

namespace outsize::OUTSIZE_ISA {
namespace {

const Kernels* extended;

// The weights of a chain are all quantised, or none is.
void matmul(Team& team, const MatmulArgs& chain) {
  if (!is_quantised(chain.format)) return extended->matmul(team, chain);
  multiply_blocks(team, chain, [](const MatmulArgs& args, const Block& block, F32* sums) {
    with_layout(args.format, [&]<class Layout>() {
      if constexpr (Layout::kQuantised) {
#if defined(OUTSIZE_AMX)
        multiply_on_tiles<Layout>(args, block, sums);
#else
        multiply_block<Layout>(args, block, sums);
#endif
      }
    });
  });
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
