#include "low_rank.h"

#include <algorithm>
#include <vector>

#include "team.h"

namespace outsize {
namespace {

constexpr int64_t kItemTokens = 4;  // So that the usual batches divide evenly among threads.

struct Job {
  const Kernels& kernels;
  const float* x;
  float* out;
  int64_t columns, rows;
  std::vector<LowRankUpdate> items;
};

// The matrices are too small to divide, so each item is one thread's from start to end.
void run_item(const Job& job, const LowRankUpdate& item) {
  thread_local Team alone(1);
  thread_local std::vector<FloatGroup> prepared;
  thread_local std::vector<float> reduced;
  const auto multiply = [&](const float* x, int64_t columns, uintptr_t matrix, int64_t rows,
                            float* out, Epilogue epilogue) {
    prepared.resize(std::max<size_t>(prepared.size(), item.tokens * (columns / kGroupColumns + 1)));
    job.kernels.prepare(alone, {Activations::kFloat, x, item.tokens, columns, prepared.data()});
    MatmulArgs args = {
        item.format, prepared.data(), item.tokens, columns, &matrix, rows + kPanelRows,
        rows,        nullptr,         out,         rows};
    args.epilogue = epilogue;
    job.kernels.matmul(alone, args);
  };
  reduced.resize(std::max<size_t>(reduced.size(), item.tokens * item.rank));
  float* out = job.out + item.first_token * job.rows;
  multiply(job.x + item.first_token * job.columns, job.columns, item.down, item.rank,
           reduced.data(), {});
  multiply(reduced.data(), item.rank, item.up, job.rows, out,
           {.residual = out, .factor = item.scale});
}

}  // namespace

void add_low_rank(const Kernels& kernels, Team& team, std::span<const LowRankUpdate> updates,
                  const float* x, int64_t columns, float* out, int64_t rows) {
  Job job{kernels, x, out, columns, rows, {}};
  for (LowRankUpdate item : updates) {
    const int64_t end = item.first_token + item.tokens;
    for (; item.first_token < end; item.first_token += kItemTokens) {
      item.tokens = std::min(kItemTokens, end - item.first_token);
      job.items.push_back(item);
    }
  }
  team.run(job.items.size(), [&](int64_t item) { run_item(job, job.items[item]); });
}

}  // namespace outsize
