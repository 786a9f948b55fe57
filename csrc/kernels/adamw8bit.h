// AdamW with block-wise 8-bit moments (Dettmers et al., 2022), in one pass over memory.
//
// A block is part of one row, so a rare token's row of an embedding has scales of its own. The
// second moment is stored as its root, in a float with four bits of exponent and four of fraction.
// The first is stored as its ratio to that root. Adam bounds that ratio, so its linear codes bound
// the error of every update, however far apart the moments in a block are.
//
// Rounding is stochastic, since a step changes a second moment by far less than its last bit.
#pragma once

#include "kernels/loops.h"
#include "kernels/noise.h"
#include "kernels/optimiser_kernels.h"

namespace outsize::OUTSIZE_ISA {

// A root's codes are the floats from 1 to this, times its scale. A smaller root is raised to the
// lowest code, which can only shorten its step.
constexpr float kLargestRoot = 0x1.fp15f;
constexpr int kDroppedBits = 19, kRootBias = (127 << 4) + 128;  // So that the codes are signed.
constexpr float kLargestRatio = 127;
constexpr float kLeastScale = 0x1p-63f;  // The square of anything less is flushed to zero.

// The moments of the same columns of a panel's 16 rows.
class MomentBlock {
 public:
  static constexpr int64_t kScaleBytes = 2 * kLanes * sizeof(float);

  MomentBlock(char* at, int64_t columns)
      : scales_(reinterpret_cast<float*>(at)),
        roots_(at + kScaleBytes),
        ratios_(roots_ + columns * kLanes),
        count_(columns * kLanes) {}

  OUTSIZE_INLINE void update(const AdamRule rule, float* weights, const float* gradients,
                             Noise noise) const {
    alignas(64) float firsts[kMomentBlock * kLanes], roots[kMomentBlock * kLanes];
    const F32 root_scale = load(scales_), ratio_scale = load(scales_ + kLanes);
    F32 largest = zero();
    for (int64_t i = 0; i < count_; i += kLanes) {
      const F32 gradient = load(gradients + i) * splat(rule.clip);
      F32 root = decode_root(load_int8(roots_ + i)) * root_scale;
      F32 first = to_float(load_int8(ratios_ + i)) * ratio_scale * root;
      first = fma(gradient - first, splat(rule.first_rate), first);
      const F32 decayed = root * root * splat(rule.second_decay);
      root = sqrt(fma(gradient * splat(rule.second_rate), gradient, decayed));
      const F32 spread = fma(root, splat(rule.second_correction), splat(rule.epsilon));
      const F32 kept = load(weights + i) * splat(rule.weight_decay);
      store(weights + i, fma(first / spread, splat(-rule.step), kept));
      store(firsts + i, first);
      store(roots + i, root);
      largest = max(largest, root);
    }
    const F32 scale = next_scale(root_scale * sqrt(splat(rule.second_decay)), largest);
    encode_ratios(firsts, encode_roots(roots, scale, firsts, noise), noise);
  }

 private:
  static OUTSIZE_INLINE F32 decode_root(I32 code) {
    return from_bits((code + splat_int(kRootBias)) << kDroppedBits);
  }

  // The least that holds `largest`, of the `decayed` one times a power of two. So decay alone
  // rounds nothing, and a root is not rounded afresh whenever the block's largest moves.
  static OUTSIZE_INLINE F32 next_scale(F32 decayed, F32 largest) {
    const F32 least = max(largest * splat(1 / kLargestRoot), splat(kLeastScale));
    const I32 exponent = bits_of(least) & splat_int(0x7f800000);
    const F32 near = from_bits(exponent | (bits_of(decayed) & splat_int(0x7fffff)));
    return if_less(near, least, near + near, near);
  }

  // Also turns `firsts` into ratios, and gives the largest of those.
  OUTSIZE_INLINE F32 encode_roots(const float* roots, F32 scale, float* firsts,
                                  Noise& noise) const {
    const F32 inverse = splat(1) / scale;
    F32 largest = zero();
    store(scales_, scale);
    for (int64_t i = 0; i < count_; i += kLanes) {
      const I32 bits = bits_of(clamp(load(roots + i) * inverse, 1, kLargestRoot));
      const I32 dither = noise.next() << (kDroppedBits - 16);
      const I32 code = ((bits + dither) >> kDroppedBits) + splat_int(-kRootBias);
      store_int8(reinterpret_cast<int8_t*>(roots_ + i), code);
      const F32 ratio = load(firsts + i) / (decode_root(code) * scale);
      store(firsts + i, ratio);
      largest = max(largest, abs(ratio));
    }
    return largest;
  }

  OUTSIZE_INLINE void encode_ratios(const float* ratios, F32 largest, Noise& noise) const {
    const F32 scale = max(largest * splat(1 / kLargestRatio), splat(kLeastScale));
    const F32 inverse = splat(1) / scale;
    store(scales_ + kLanes, scale);
    for (int64_t i = 0; i < count_; i += kLanes) {
      const F32 dithered = fma(load(ratios + i), inverse, noise.centred());
      store_int8(reinterpret_cast<int8_t*>(ratios_ + i),
                 round_to_int(clamp(dithered, -kLargestRatio, kLargestRatio)));
    }
  }

  float* const scales_;
  char *const roots_, *const ratios_;
  const int64_t count_;
};

// A row is cut into as few blocks as it can be, of lengths that differ by one at most.
inline void adamw8bit(Team& team, const AdamRule& rule, const Adam8Args& args) {
  if (args.columns == 0) return;
  const int64_t across = ceil_div(args.columns, kMomentBlock);
  parallel_rows(team, args.panels * across, args.columns / across * kLanes, [&](int64_t block) {
    const auto start = [&](int64_t block) { return block * args.columns / across; };
    const int64_t first = start(block) * kLanes;
    char* moments = args.moments + 2 * first + block * MomentBlock::kScaleBytes;
    MomentBlock(moments, start(block + 1) - start(block))
        .update(rule, args.weights + first, args.gradients + first, Noise(args.seed, block));
  });
}

}  // namespace outsize::OUTSIZE_ISA
