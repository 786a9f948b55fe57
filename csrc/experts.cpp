#include "experts.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "plain_factors.h"
#include "team.h"

namespace outsize {
namespace {

// A thread takes whole experts, which needs no barriers, if there are this many for each.
constexpr size_t kExpertsPerThread = 2;
constexpr int64_t kUpdatedTokens = 16;  // At a time, which bounds the room for their projections.
constexpr const char* kGatings[] = {"glu", "clamped_glu", "softcapped_glu", "squared_relu"};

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
  std::span<const ExpertUpdate> updates;

  int64_t tokens(size_t member) const { return routing.rows(wave[member].first); }
};

// Adds the updates of an expert's `down`, or of its other matrices, to their results. `x` is in
// token order for those, and has the expert's rows for `down`.
void add_updates(const Job& job, Team& team, int expert, bool of_down, const float* x,
                 std::span<float* const> outs) {
  const ExpertMatrix& matrix = of_down ? job.layer.matrices.back() : job.layer.matrices[0];
  const std::span sources(&job.routing.sources[job.routing.starts[expert]],
                          job.routing.rows(expert));
  for (const ExpertUpdate& update : job.updates) {
    const int64_t first = std::ranges::lower_bound(sources, update.first_token) - sources.begin();
    const int64_t end = std::ranges::lower_bound(sources, update.end_token) - sources.begin();
    if (update.of_down != of_down || first == end) continue;
    team.run((end - first + kUpdatedTokens - 1) / kUpdatedTokens, [&](int64_t item) {
      thread_local Team alone(1);
      thread_local std::vector<float> low;
      low.resize(std::max<size_t>(low.size(), kUpdatedTokens * update.rank));
      const int64_t row = first + item * kUpdatedTokens, rows = std::min(kUpdatedTokens, end - row);
      float* factor = reinterpret_cast<float*>(update.blocks[expert]);
      project(alone, of_down ? x + row * matrix.columns : x, of_down ? nullptr : &sources[row],
              rows, {factor, update.rank, matrix.columns}, update.scale, low.data(), true);
      factor += update.rank * matrix.columns;
      for (float* out : outs) {
        add_expanded(alone, low.data(), rows, {factor, update.rank, matrix.rows},
                     out + row * matrix.rows);
        factor += update.rank * matrix.rows;
      }
    });
  }
}

void run_expert(const Job& job, Team& team, size_t member, float* scratch) {
  const auto& [matrices, gating, numbers, biases] = job.layer;
  const int count = matrices.size();
  const ExpertMatrix &gate = matrices[0], &up = matrices[count - 2], &down = matrices[count - 1];
  const int expert = job.wave[member].first;
  const uintptr_t* slabs = job.wave[member].second.data();
  const int64_t first = job.routing.starts[expert], tokens = job.tokens(member);
  const int32_t* sources = &job.routing.sources[first];
  float* const gathered = scratch;
  float* const gated = gathered + tokens * padded(gate.columns);
  float* const prepared = gated + 2 * tokens * padded(gate.rows);
  const auto is_blocked = [&](const ExpertMatrix& matrix) {
    return tokens >= kBlockedTokens && matrix.activations == Activations::kFloat;
  };
  // Gives the input as that matrix reads it.
  const auto arrange = [&](const ExpertMatrix& matrix, const float* x, const int32_t* rows) {
    if (!is_blocked(matrix)) {
      job.kernels.prepare(team, {matrix.activations, x, tokens, matrix.columns, prepared, rows});
      return static_cast<const float*>(prepared);
    }
    for (int64_t row = 0; rows && row < tokens; ++row)
      std::copy_n(x + rows[row] * matrix.columns, matrix.columns, gathered + row * matrix.columns);
    return rows ? gathered : x;
  };
  const auto multiply = [&](const ExpertMatrix& matrix, int place, const float* x, float* out,
                            Epilogue epilogue = {}) {
    const uintptr_t bias = biases.empty() ? 0 : biases[count * expert + place];
    MatmulArgs args = {matrix.format, x,
                       tokens,        matrix.columns,
                       slabs,         matrix.slab_rows,
                       matrix.rows,   reinterpret_cast<const float*>(bias),
                       out,           matrix.rows};
    args.epilogue = epilogue;
    args.activations = matrix.activations;
    (is_blocked(matrix) ? job.kernels.linear : job.kernels.matmul)(team, args);
    slabs += matrix.slabs();
  };
  float* const inner = gated + tokens * padded(gate.rows);
  const float* x = arrange(gate, job.x, sources);
  if (count == 3) multiply(gate, 0, x, gated);  // Otherwise the gating ignores it.
  if (up.activations != gate.activations) x = arrange(up, job.x, sources);
  if (job.updates.empty()) {
    multiply(up, count - 2, x, inner, {.gate = gated, .gating = gating});
  } else {  // An update is added before any epilogue could be applied.
    multiply(up, count - 2, x, inner);
    float* const results[] = {gated, inner};
    add_updates(job, team, expert, false, job.x, std::span(results).last(count - 1));
    const Strided gates = {count == 3 ? gated : inner, up.rows, 1}, ups = {inner, up.rows, 1};
    const auto [a, b, c] = gating.constants;
    job.kernels.elementwise(team, kGatings[gating.function],
                            {{a, b, c}, tokens, up.rows, gates, ups, ups});
  }
  float* const out = job.out + first * down.rows;
  multiply(down, count - 1, arrange(down, inner, nullptr), out);
  add_updates(job, team, expert, true, inner, {&out, 1});
}

}  // namespace

int64_t expert_row_floats(int64_t rows, int64_t columns) {
  return padded(columns) + 2 * padded(rows) + padded(std::max(rows, columns));
}

void run_experts(const Kernels& kernels, Team& team, const ExpertLayer& layer,
                 const Routing& routing, const Wave& wave, std::span<const ExpertUpdate> updates,
                 const float* x, float* scratch, float* out) {
  const Job job{kernels, layer, routing, x, out, wave, updates};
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
  const int64_t lane_floats =
      most * expert_row_floats(layer.matrices[0].rows, layer.matrices[0].columns);
  std::atomic<size_t> next = 0;
  team.run(team.size(), [&](int64_t lane) {
    thread_local Team alone(1);
    for (size_t turn; (turn = next++) < busiest.size();) {
      run_expert(job, alone, busiest[turn], scratch + lane * lane_floats);
    }
  });
}

}  // namespace outsize
