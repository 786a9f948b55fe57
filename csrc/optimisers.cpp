#include "optimisers.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "team.h"

namespace outsize {

#define OUTSIZE_BUILD(isa)                         \
  namespace isa {                                  \
  extern const OptimiserKernels kOptimiserKernels; \
  }
OUTSIZE_BUILD(portable)
OUTSIZE_BUILD(neon)
OUTSIZE_BUILD(avx2)
OUTSIZE_BUILD(avx512)

namespace {

constexpr const OptimiserKernels* kBuilds[] = {
    &portable::kOptimiserKernels,
#if defined(__x86_64__)
    &avx2::kOptimiserKernels,
    &avx512::kOptimiserKernels,
#elif defined(__aarch64__)
    &neon::kOptimiserKernels,
#endif
};

constexpr int kIterations = 4;
constexpr int64_t kHeaderBytes = 64;

int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// GaLore (Zhao et al., 2024) on one slab. Its projector is a header, which has the number of the
// update that found it, and then `rank` orthonormal rows as long as the slab's shorter side.
class Galore {
 public:
  Galore(const Kernels& kernels, Team& team, const GaloreArgs& args)
      : kernels_(kernels),
        own_(optimiser_kernels(kernels)),
        team_(team),
        args_(args),
        shape_(args.shape),
        is_wide_(shape_.rows < shape_.columns),
        count_(parts(shape_.rows, kPanelRows) * kPanelRows * parts(shape_.columns, kGroupColumns) *
               kGroupColumns),
        found_at_(*reinterpret_cast<int64_t*>(args.projector)),
        basis_(reinterpret_cast<float*>(args.projector + kHeaderBytes)),
        projected_(args.workspace) {}

  // An expert that had no tokens has no gradient to find a projector from, so it waits for one.
  bool is_due() const {
    if (found_at_ && args_.number - found_at_ < args_.update_steps) return false;
    return kernels_.sum_squares(team_, args_.gradient, count_) > 0;
  }

  // Subspace iteration towards the leading singular vectors. Starting from the last ones keeps
  // their signs, which the first moments rely on. At first they are zeros, which become random.
  void refresh() {
    own_.orthonormalise(basis_, shape_.rank, shape_.shorter());
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      multiply(basis_, is_wide_, projected_);
      multiply(projected_, !is_wide_, basis_);
      own_.orthonormalise(basis_, shape_.rank, shape_.shorter());
    }
    found_at_ = args_.number;
  }

  void update(const AdamRule& rule) {
    multiply(basis_, is_wide_, projected_);
    const int64_t vectors = shape_.vectors();
    std::fill(projected_ + shape_.rank * shape_.longer(), projected_ + vectors * kPanelRows, 0);

    // With a decay of 0, the step takes the gradient's place. Its norm is made that of a step in
    // all directions, so that a learning rate means what it does to AdamW.
    AdamRule inner = rule;
    inner.weight_decay = 0;
    inner.step *= std::sqrt(static_cast<float>(shape_.shorter()) / shape_.rank);
    const auto seed = static_cast<uint32_t>(args_.number);
    own_.adamw8bit(team_, inner, {projected_, projected_, args_.moments, 1, vectors, seed});

    // Summed apart from the weights, or each of its terms would be rounded to their last bit.
    float* step = args_.gradient;
    kernels_.linear_weight_gradient(
        team_, {Format::kF32, step, shape_.rows, shape_.columns, shape_.rank,
                is_wide_ ? basis_ : projected_, shape_.rows, is_wide_ ? projected_ : basis_, true});
    kernels_.add_scaled(team_, step, args_.weights, rule.weight_decay, count_, args_.weights);
  }

 private:
  // `rank` rows times the gradient, summed over its rows or else over its columns.
  void multiply(const float* x, bool over_rows, float* out) const {
    const auto [rows, columns, rank] = shape_;
    if (over_rows) {
      return kernels_.linear_input_gradient(
          team_, {Format::kF32, args_.gradient, rows, columns, rank, x, rows, out, true});
    }
    const auto slab = reinterpret_cast<uintptr_t>(args_.gradient);
    kernels_.linear(team_, {Format::kF32, x, rank, columns, &slab, rows + kPanelRows, rows, nullptr,
                            out, rows});
  }

  const Kernels& kernels_;
  const OptimiserKernels& own_;
  Team& team_;
  const GaloreArgs& args_;
  const Projection shape_;
  const bool is_wide_;
  const int64_t count_;  // The slab's floats.
  int64_t& found_at_;
  float *const basis_, *const projected_;
};

}  // namespace

const OptimiserKernels& optimiser_kernels(const Kernels& kernels) {
  for (const OptimiserKernels* build : kBuilds) {
    if (build->base->adamw == kernels.adamw) return *build;  // A refinement has its base's.
  }
  throw std::logic_error("the optimisers are not built for this instruction set");
}

int64_t moment_bytes(int64_t panels, int64_t columns) {
  return panels * kPanelRows * 2 * (columns + parts(columns, kMomentBlock) * sizeof(float));
}

int64_t Projection::vectors() const { return parts(rank * longer(), kPanelRows); }

int64_t Projection::moment_bytes() const { return outsize::moment_bytes(1, vectors()); }

int64_t Projection::projector_bytes() const {
  return kHeaderBytes + rank * shorter() * sizeof(float);
}

bool galore(const Kernels& kernels, Team& team, const AdamRule& rule, const GaloreArgs& args) {
  if (args.shape.rank < 1 || 2 * args.shape.rank > args.shape.shorter()) {
    throw std::length_error("rank");
  }
  Galore slab(kernels, team, args);
  const bool due = slab.is_due();
  if (due) slab.refresh();
  slab.update(rule);
  return due;
}

}  // namespace outsize
