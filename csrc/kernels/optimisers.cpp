// Compiled once for each instruction set, as kernels.cpp is.
#include "kernels/adamw8bit.h"
#include "kernels/gram_schmidt.h"

namespace outsize::OUTSIZE_ISA {

extern const Kernels kKernels;
extern const OptimiserKernels kOptimiserKernels = {&kKernels, adamw8bit, orthonormalise};

}  // namespace outsize::OUTSIZE_ISA
