#include "fingerprints.h"

#include <numeric>
#include <vector>

#include "kernels/sparse_args.h"
#include "team.h"

namespace outsize {
namespace {

using Floats = std::vector<float>;

// Between -1 and 1, with a few that are far larger.
Floats noise(size_t count, uint32_t state) {
  Floats values(count);
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<int32_t>(state) * (state >> 8 & 63 ? 0x1p-31f : 0x1p-27f);
  }
  return values;
}

template <class... Buffers>
uint64_t digest(const Buffers&... buffers) {
  uint64_t state = 0;
  for (const Floats* buffer : {&buffers...}) {
    for (float value : *buffer)
      state = (state ^ __builtin_bit_cast(uint32_t, value)) * 0x100000001b3 + 1;
  }
  return state;
}

// Ragged in every direction, and with more groups than any chunk.
struct Layer {
  static constexpr int64_t kRows = 85, kColumns = 1061, kRoom = 96 * 1280;

  Layer(const Kernels& given_kernels, Team& given_team, Format given_format)
      : kernels(given_kernels), team(given_team), format(given_format) {
    if (format == Format::kF32 || format == Format::kQ8 || format == Format::kQ4Z) {
      kernels.pack(team, {Format::kF32, format, noise(kRows * kColumns, 1).data(), kRows, kColumns,
                          slab.data()});
      return;
    }
    // Bytes like these are ordinary numbers and scales in the other formats.
    auto* bytes = reinterpret_cast<uint8_t*>(slab.data());
    for (int64_t i = 0; i < 4 * kRoom; ++i)
      bytes[i] = (format == Format::kMXFP4 ? 0x74 : 0x34) + i * i % 11;
  }

  Floats times(int64_t tokens, Activations activations, bool blocked = false) const {
    const Floats x = noise(tokens * kColumns, 2), bias = noise(kRows, 3);
    Floats prepared(tokens * (kColumns + kGroupColumns)), out(tokens * kRows);
    const auto address = reinterpret_cast<uintptr_t>(slab.data());
    kernels.prepare(team, {activations, x.data(), tokens, kColumns, prepared.data()});
    MatmulArgs args = {format,     blocked ? x.data() : prepared.data(),
                       tokens,     kColumns,
                       &address,   96,
                       kRows,      bias.data(),
                       out.data(), kRows};
    args.activations = activations;
    (blocked ? kernels.linear : kernels.matmul)(team, args);
    return out;
  }

  uint64_t gradients(int64_t tokens) {
    Floats x = noise(tokens * kColumns, 4), to_x(x.size()), to_slab(kRoom);
    const Floats slopes = noise(tokens * kRows, 5);
    kernels.linear_input_gradient(team, {format, slab.data(), kRows, kColumns, tokens,
                                         slopes.data(), kRows, to_x.data(), true});
    kernels.linear_weight_gradient(team, {Format::kF32, to_slab.data(), kRows, kColumns, tokens,
                                          slopes.data(), kRows, x.data(), true});
    return digest(to_x, to_slab);
  }

  const Kernels& kernels;
  Team& team;
  const Format format;
  Floats slab = Floats(kRoom);
};

uint64_t attention(const Kernels& kernels, Team& team, Format cache_format) {
  constexpr int64_t kTokens = 270, kHeads = 4, kDim = 24, kPageBytes = 8192;
  const AttentionShape shape = {kHeads, 2, kDim, kDim, cache_format, 0, 0.05f};
  const Floats q = noise(kTokens * kHeads * kDim, 6), k = noise(q.size() / 2, 7),
               v = noise(k.size(), 8);
  Floats out(q.size()), softmax(2 * kTokens * kHeads), to_q(q.size()), to_k(k.size()),
      to_v(k.size());
  std::vector<int32_t> positions(kTokens), table_starts(kTokens);
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<char> cache((kTokens / kPageTokens + 1) * kPageBytes);
  kernels.attention(
      team, {shape, q.data(), k.data(), v.data(), nullptr, out.data(), softmax.data(), kTokens,
             positions.data(), table_starts.data(), nullptr, cache.data(), kPageBytes, 0, 512});
  const int64_t bounds[] = {0, kTokens}, start = 0;
  kernels.attention_gradient(
      team, {shape, q.data(), k.data(), v.data(), out.data(), softmax.data(), q.data(), to_q.data(),
             to_k.data(), to_v.data(), bounds, &start, 1, nullptr, nullptr});
  return digest(out, softmax, to_q, to_k, to_v);
}

uint64_t rowwise(const Kernels& kernels, Team& team) {
  constexpr int64_t kRows = 3, kColumns = 74, kCount = kRows * kColumns;
  const Floats x = noise(kCount, 9), y = noise(kCount, 10);
  Floats normed(kCount), turned(kCount), gated(kCount), logs(kCount), weights = x, first(kCount),
                                                                      second(kCount);
  kernels.rms_norm(team, x.data(), y.data(), 1e-5f, kRows, kColumns, normed.data());
  kernels.rope(team, x.data(), y.data(), kRows, 1, kColumns, 1, turned.data());
  const auto flat = [](const Floats& each) {
    return Strided{const_cast<float*>(each.data()), 0, 1};
  };
  kernels.elementwise(team, "swiglu", {{1.7f, 7, 0}, 1, kCount, flat(x), flat(y), flat(gated)});
  kernels.log_softmax(team, x.data(), kRows, kColumns, logs.data());
  kernels.adamw(team, {1, 0.1f, 0.01f, 0.99f, 10, 1e-8f, 0.99f, 0.01f}, weights.data(), y.data(),
                first.data(), second.data(), kCount);
  return digest(normed, turned, gated, logs, weights, first, second);
}

uint64_t recurrence_by(Rule rule, const Kernels& kernels, Team& team) {
  constexpr int64_t kTokens = 9, kColumns = 2 * 20 + 2 * 70, kRecords = kTokens * 2 * 132;
  const DeltaShape shape = {1, 2, 20, 70, rule};
  const int64_t bounds[] = {0, 5, kTokens}, starts[] = {0, 5};
  const Runs runs = {bounds, starts, 2, nullptr, nullptr, nullptr, 0, 0};
  const Floats x = noise(kTokens * kColumns, 11), y = noise(kRecords, 12);
  Floats qkv(x.size()), records(kRecords), out(x.size()), to_records(kRecords), to_x(x.size()),
      to_taps(4 * kColumns), to_skips(2 * kTokens);
  ConvolutionArgs convolution = {
      {kColumns, 4, 1, 0, true}, runs, x.data(), y.data(), x.data(), nullptr, qkv.data()};
  kernels.convolve(team, convolution);
  kernels.delta_inputs(team, {shape, kTokens, qkv.data(), x.data(), y.data(), x.data(), y.data()},
                       records.data());
  const DeltaArgs scan = {shape, runs, records.data(), x.data()};
  kernels.delta_rule(team, scan, out.data());
  kernels.delta_rule_gradient(team, scan, y.data(), to_records.data(), to_skips.data());
  convolution.out = to_x.data();
  kernels.convolve_gradient(team, convolution, {y.data(), nullptr, to_taps.data(), nullptr});
  return digest(out, to_records, to_x, to_taps, to_skips);
}

uint64_t recurrence(const Kernels& kernels, Team& team) {
  return recurrence_by(Rule::kGatedDelta, kernels, team) ^
         recurrence_by(Rule::kKimi, kernels, team) ^ recurrence_by(Rule::kMamba2, kernels, team);
}

uint64_t in_int8(const Kernels& kernels, Team& team, Format format) {
  const Layer layer(kernels, team, format);
  const auto activations = is_rotated(format) ? Activations::kRotatedInt8 : Activations::kInt8;
  return digest(layer.times(1, activations), layer.times(19, activations));
}

// Pools entries, chooses among them, and attends to those and to a window.
uint64_t sparse(const Kernels& kernels, Team& team, Format format) {
  constexpr int64_t kTokens = 160, kHeads = 7, kDim = 24, kTopK = 66, kPageBytes = 1024;
  const Floats q = noise(kTokens * kHeads * kDim, 9), x = noise(kTokens * 4 * kDim, 10);
  Floats rows(kTokens * kDim), to_rows(rows.size()), to_x(x.size()), chosen(kTokens * kTopK),
      best(chosen.size()), out(q.size()), to_q(q.size()), softmax(2 * kTokens * kHeads);
  std::vector<int32_t> numbers(kTokens), table_starts(kTokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<char> cache(kTokens / kPageTokens * kPageBytes);
  const int64_t bounds[] = {0, kTokens}, start = 0;
  const Runs runs = {bounds, &start, 1, nullptr, nullptr, nullptr, 0, 0};
  const PoolArgs pooling = {{runs, x.data(), 4 * kDim, 4}, kDim, 2, 2, q.data()};
  const EntryShape shape = {1, kDim, kDim, 0, 2, format};
  const EntryPages pages = {shape,          kTokens,      numbers.data(), table_starts.data(),
                            numbers.data(), cache.data(), kPageBytes,     0,
                            kTokens};
  kernels.pool(team, pooling, rows.data());
  kernels.write_entries(team, pages, rows.data());
  kernels.choose_entries(
      team, {pages, kHeads, kTopK, false, q.data(), x.data(), chosen.data(), best.data(), kTopK});
  SparseQueries queries = {kHeads,     0.3f,           q.data(), x.data(),
                           out.data(), softmax.data(), true,     false};
  const Selection selection = {chosen.data(), kTopK, 1};
  kernels.attend_to_window(team, queries, {runs, x.data(), kDim, 5});
  queries.fresh = false, queries.finishes = true;
  kernels.attend_to_entries(team, queries, pages, selection);
  kernels.sparse_attention_gradient(team, {shape, runs, selection, 0, queries, rows.data(),
                                           q.data(), to_q.data(), to_rows.data(), nullptr});
  kernels.pool_gradient(team, pooling, to_rows.data(), to_x.data(), nullptr);
  kernels.rope_pairs(team, {to_rows.data(), x.data(), kTokens, 1, kDim, 4, 9, 1}, rows.data());
  return digest(chosen, out, to_q, to_x, rows);
}

}  // namespace

uint64_t quantised_fingerprint(const Kernels& kernels, Team& team) {
  uint64_t sum = 0;
  for (Format format : {Format::kQ8, Format::kQ4Z, Format::kQ4_K, Format::kQ6_K})
    sum += in_int8(kernels, team, format);
  return sum;
}

std::map<std::string, uint64_t> fingerprints(const Kernels& kernels, Team& team) {
  std::map<std::string, uint64_t> found = {{"quantised", quantised_fingerprint(kernels, team)},
                                           {"rowwise", rowwise(kernels, team)},
                                           {"recurrence", recurrence(kernels, team)}};
  for (Format format : {Format::kF32, Format::kF16, Format::kBF16, Format::kFP8, Format::kMXFP4,
                        Format::kQ5_1, Format::kQ8_0, Format::kQ5_K, Format::kQ6_K}) {
    const Layer layer(kernels, team, format);
    constexpr Activations kFloat = Activations::kFloat;
    found["floats"] +=
        digest(layer.times(1, kFloat), layer.times(9, kFloat), layer.times(9, kFloat, true));
  }
#define OUTSIZE_ADD(name, ...) found["formats"] += in_int8(kernels, team, Format::name);
  OUTSIZE_INTEGER_FORMATS(OUTSIZE_ADD)
  for (Format format : {Format::kF32, Format::kQ8}) {
    found["gradients"] += Layer(kernels, team, format).gradients(7);
    found["attention"] += attention(kernels, team, format) + sparse(kernels, team, format);
  }
  found["attention"] += attention(kernels, team, Format::kF16);
  return found;
}

}  // namespace outsize
