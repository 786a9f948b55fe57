// Compiled once for each instruction set, into the namespace that OUTSIZE_ISA names.
#include "kernels/kernels.h"

#include "kernels/activations.h"
#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "kernels/combine.h"
#include "kernels/convolution.h"
#include "kernels/delta_rule.h"
#include "kernels/elementwise.h"
#include "kernels/indexer.h"
#include "kernels/limits.h"
#include "kernels/linear.h"
#include "kernels/matmul.h"
#include "kernels/matmul_int8.h"
#include "kernels/optimiser.h"
#include "kernels/pack.h"
#include "kernels/pair_rotation.h"
#include "kernels/pooling.h"
#include "kernels/rowwise.h"
#include "kernels/rowwise_backward.h"
#include "kernels/runs.h"
#include "kernels/sparse_gradient.h"

namespace outsize::OUTSIZE_ISA {

static void matmul(Team& team, const MatmulArgs& chain) {
  multiply_blocks(team, chain, [](const MatmulArgs& args, const Block& block, F32* sums) {
    if (args.activations != Activations::kFloat) return multiply_int8_block(args, block, sums);
    with_layout(args.format, [&](auto layout) { multiply_block(layout, args, block, sums); });
  });
}

extern const Kernels kKernels = {
    .prepare = prepare,
    .matmul = matmul,
    .linear = linear,
    .pack = pack,
    .unpack_row = unpack_row,
    .unpack = unpack,
    .attention = attention,
    .convolve = convolve,
    .delta_inputs = delta_inputs,
    .delta_rule = delta_rule,
    .rms_norm = rms_norm,
    .rope = rope,
    .elementwise = elementwise,
    .mix_runs = mix_runs,
    .sinkhorn = sinkhorn,
    .combine = combine,
    .add_scaled = add_scaled,
    .log_softmax = log_softmax,
    .first_largest = first_largest,
    .exponentials = exponentials,
    .linear_input_gradient = linear_input_gradient,
    .linear_weight_gradient = linear_weight_gradient,
    .bias_gradient = bias_gradient,
    .embedding_gradient = embedding_gradient,
    .attention_gradient = attention_gradient,
    .convolve_gradient = convolve_gradient,
    .delta_inputs_gradient = delta_inputs_gradient,
    .delta_rule_gradient = delta_rule_gradient,
    .rms_norm_gradient = rms_norm_gradient,
    .combine_gradient = combine_gradient,
    .loss_gradient = loss_gradient,
    .adamw = adamw,
    .sum_squares = sum_squares,
    .keep_latest = keep_latest,
    .pool = pool,
    .pool_gradient = pool_gradient,
    .rope_pairs = rope_pairs,
    .write_entries = write_entries,
    .choose_entries = choose_entries,
    .attend_to_entries = attend_to_entries,
    .attend_to_window = attend_to_window,
    .sparse_attention_gradient = sparse_attention_gradient,
    .read_memory = read_memory,
    .spin = spin,
};

}  // namespace outsize::OUTSIZE_ISA
