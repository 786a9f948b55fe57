#include "experts.h"

#include <algorithm>
#include <atomic>

#include "team.h"

namespace outsize {
namespace {

// A thread takes whole experts, which needs no barriers, if there are this many for each.
constexpr size_t kExpertsPerThread = 2;

int64_t padded(int64_t floats) {
  return (floats + kGroupColumns - 1) / kGroupColumns * kGroupColumns;
}

struct Job {
  const Kernels& kernels;
  const ExpertShape& shape;
  const Routing& routing;
  const float* x;
  float *scratch, *out;
  std::vector<std::pair<int, uintptr_t>> experts;  // The busiest first.
  mutable std::atomic<size_t> next = 0;

  int64_t tokens(int expert) const { return routing.starts[expert + 1] - routing.starts[expert]; }
};

void run_expert(const Job& job, Team& team, int expert, uintptr_t address, float* scratch) {
  const auto& [gate, up, down] = job.shape;
  const int64_t first = job.routing.starts[expert], tokens = job.tokens(expert);
  float* const x = scratch;
  float* const gated = x + tokens * padded(gate.columns);
  float* const raised = gated + tokens * padded(gate.rows);
  float* const prepared = raised + tokens * padded(gate.rows);
  const auto multiply = [&](const ExpertMatrix& matrix, const float* in, bool is_prepared,
                            float* out) {
    thread_local std::vector<uintptr_t> slabs;
    slabs.clear();
    for (int64_t slab = 0; slab * matrix.slab_rows < matrix.rows; ++slab) {
      slabs.push_back(address + matrix.offset + slab * matrix.slab_bytes);
    }
    const bool blocked = tokens >= kBlockedTokens && matrix.format < Format::kQ8;
    if (!blocked && !is_prepared)
      job.kernels.prepare(team, {matrix.format, in, tokens, matrix.columns, prepared});
    (blocked ? job.kernels.linear : job.kernels.matmul)(
        team, {matrix.format, blocked ? in : prepared, tokens, matrix.columns, slabs.data(),
               matrix.slab_rows, matrix.rows, nullptr, out, matrix.rows});
  };
  for (int64_t row = 0; row < tokens; ++row) {
    std::copy_n(job.x + job.routing.sources[first + row] * gate.columns, gate.columns,
                x + row * gate.columns);
  }
  multiply(gate, x, false, gated);
  multiply(up, x, up.format == gate.format, raised);
  job.kernels.swiglu(team, gated, raised, tokens * gate.rows, gated);
  multiply(down, gated, false, job.out + first * down.rows);
}

}  // namespace

int64_t ExpertShape::row_floats() const {
  return padded(gate.columns) + 2 * padded(gate.rows) + padded(std::max(gate.rows, gate.columns));
}

void run_experts(const Kernels& kernels, Team& team, const ExpertShape& shape,
                 const Routing& routing, std::span<const std::pair<int, uintptr_t>> wave,
                 const float* x, float* scratch, float* out) {
  Job job{kernels, shape, routing, x, scratch, out, {wave.begin(), wave.end()}};
  if (wave.empty()) return;
  std::ranges::sort(job.experts,
                    [&](auto a, auto b) { return job.tokens(a.first) > job.tokens(b.first); });
  const int64_t most = job.tokens(job.experts[0].first);
  if (wave.size() < kExpertsPerThread * team.size() ||
      most * team.size() > std::ssize(routing.chosen)) {
    for (auto [expert, address] : job.experts) run_expert(job, team, expert, address, scratch);
    return;
  }
  team.run(
      team.size(),
      [](const void* context, int64_t lane) {
        thread_local Team alone(1);
        const Job& job = *static_cast<const Job*>(context);
        float* scratch =
            job.scratch + lane * job.tokens(job.experts[0].first) * job.shape.row_floats();
        for (size_t turn; (turn = job.next++) < job.experts.size();) {
          run_expert(job, alone, job.experts[turn].first, job.experts[turn].second, scratch);
        }
      },
      &job);
}

}  // namespace outsize
