#include "experts.h"

#include <algorithm>
#include <atomic>
#include <numeric>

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
  const ExpertLayer& layer;
  const Routing& routing;
  const float* x;
  float* out;
  const Wave& wave;

  int64_t tokens(size_t member) const { return routing.rows(wave[member].first); }
};

void run_expert(const Job& job, Team& team, size_t member, float* scratch) {
  const auto& [gate, up, down, gating, numbers, biases] = job.layer;
  const int expert = job.wave[member].first;
  const uintptr_t* slabs = job.wave[member].second.data();
  const int64_t first = job.routing.starts[expert], tokens = job.tokens(member);
  float* const x = scratch;
  float* const gated = x + tokens * padded(gate.columns);
  float* const raised = gated + tokens * padded(gate.rows);
  float* const prepared = raised + tokens * padded(gate.rows);
  const auto multiply = [&](const ExpertMatrix& matrix, int place, const float* in,
                            bool is_prepared, float* out) {
    const uintptr_t bias = job.layer.biases.empty() ? 0 : job.layer.biases[3 * expert + place];
    const bool blocked = tokens >= kBlockedTokens && matrix.activations == Activations::kFloat;
    if (!blocked && !is_prepared)
      job.kernels.prepare(team, {matrix.activations, in, tokens, matrix.columns, prepared});
    MatmulArgs args = {matrix.format, blocked ? in : prepared,
                       tokens,        matrix.columns,
                       slabs,         matrix.slab_rows,
                       matrix.rows,   reinterpret_cast<const float*>(bias),
                       out,           matrix.rows};
    args.activations = matrix.activations;
    (blocked ? job.kernels.linear : job.kernels.matmul)(team, args);
    slabs += matrix.slabs();
  };
  for (int64_t row = 0; row < tokens; ++row) {
    std::copy_n(job.x + job.routing.sources[first + row] * gate.columns, gate.columns,
                x + row * gate.columns);
  }
  multiply(gate, 0, x, false, gated);
  multiply(up, 1, x, up.activations == gate.activations, raised);
  job.kernels.swiglu(team, gating, gated, raised, tokens * gate.rows, gated);
  multiply(down, 2, gated, false, job.out + first * down.rows);
}

}  // namespace

int64_t expert_row_floats(int64_t rows, int64_t columns) {
  return padded(columns) + 2 * padded(rows) + padded(std::max(rows, columns));
}

void run_experts(const Kernels& kernels, Team& team, const ExpertLayer& layer,
                 const Routing& routing, const Wave& wave, const float* x, float* scratch,
                 float* out) {
  const Job job{kernels, layer, routing, x, out, wave};
  std::vector<size_t> busiest(wave.size());
  std::iota(busiest.begin(), busiest.end(), 0);
  std::erase_if(busiest, [&](size_t member) { return job.tokens(member) == 0; });
  if (busiest.empty()) return;
  std::ranges::sort(busiest, [&](size_t a, size_t b) { return job.tokens(a) > job.tokens(b); });
  const int64_t most = job.tokens(busiest[0]);
  if (busiest.size() < kExpertsPerThread * team.size() ||
      most * team.size() > std::ssize(routing.chosen)) {
    for (size_t member : busiest) run_expert(job, team, member, scratch);
    return;
  }
  const int64_t lane_floats = most * expert_row_floats(layer.gate.rows, layer.gate.columns);
  std::atomic<size_t> next = 0;
  team.run(team.size(), [&](int64_t lane) {
    thread_local Team alone(1);
    for (size_t turn; (turn = next++) < busiest.size();) {
      run_expert(job, alone, busiest[turn], scratch + lane * lane_floats);
    }
  });
}

}  // namespace outsize
