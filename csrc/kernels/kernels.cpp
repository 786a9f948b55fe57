// Compiled once for each instruction set, into the namespace that OUTSIZE_ISA names.
#include "kernels/kernels.h"

#include "kernels/activations.h"
#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/rowwise.h"

namespace outsize::OUTSIZE_ISA {

extern const Kernels kKernels = {
    .prepare = prepare,
    .matmul = matmul,
    .pack = pack,
    .unpack_row = unpack_row,
    .attention = attention,
    .rms_norm = rms_norm,
    .rope = rope,
    .swiglu = swiglu,
    .add_scaled = add_scaled,
    .log_softmax = log_softmax,
    .exponentials = exponentials,
};

}  // namespace outsize::OUTSIZE_ISA
