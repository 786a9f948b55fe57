#include "timeline.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>

#include "os.h"

namespace outsize::timeline {
namespace {

constexpr size_t kSpansInAWrite = 4096;

std::atomic<bool> on = false;
std::mutex mutex;
int file;
int64_t room;
std::vector<Span> spans;
std::vector<std::string> names;

void flush() {
  // A full disk ends the timeline, and not the work.
  if (!os::append(file, spans.data(), spans.size() * sizeof(Span))) room = 0;
  spans.clear();
}

double round_up(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit * unit; }

Arithmetic arithmetic_of(Format format, Activations activations) {
  if (activations == Activations::kFloat) return Arithmetic::kFloat;
  const bool nibbles = format == Format::kQ4 || format == Format::kQ4Z;
  return nibbles ? Arithmetic::kNibbles : Arithmetic::kBytes;
}

// The positions that a query sees, and the slots of their pages.
void add_query(const AttentionShape& shape, int64_t begin, int64_t end, int products, Cost& cost) {
  if (begin >= end) return;
  const double slots = round_up(end, kPageTokens) - begin / kPageTokens * kPageTokens;
  const double each = products * shape.heads * (shape.key_dim + shape.value_dim);
  cost.operations += each * (end - begin);
  cost.padding += each * (slots - (end - begin));
}

int64_t first_seen(const AttentionShape& shape, int64_t end) {
  return shape.window ? std::max<int64_t>(0, end - shape.window) : 0;
}

}  // namespace

double value_bytes(Format format) {
#define OUTSIZE_CASE(name, code, bits, ...) \
  case Format::name: return bits / 8.0;
  switch (format) { OUTSIZE_FORMATS(OUTSIZE_CASE) }
  return 0;
}

Cost matmul_cost(Format format, int64_t tokens, int64_t rows, int64_t columns,
                 Activations activations) {
  const double values = round_up(rows, kPanelRows) * round_up(columns, kGroupColumns);
  const double operations = 2.0 * tokens * rows * columns;
  return {tokens ? values * value_bytes(format) : 0, operations, 2 * tokens * values - operations,
          arithmetic_of(format, activations)};
}

Cost attention_cost(const AttentionArgs& args) {
  const AttentionShape& shape = args.shape;
  const double position_bytes =
      shape.kv_heads * (shape.key_dim + shape.value_dim) * value_bytes(shape.cache_format);
  Cost cost;
  for (int64_t token = 0; token < args.tokens; ++token) {
    const int64_t begin = std::max(args.from, first_seen(shape, args.positions[token] + 1));
    const int64_t end = std::min<int64_t>(args.until, args.last_seen[token] + 1);
    add_query(shape, begin, end, 2, cost);
    const bool last =
        token + 1 == args.tokens || args.table_starts[token + 1] != args.table_starts[token];
    if (last && begin < end) cost.bytes += position_bytes * (end - begin);
  }
  return cost;
}

Cost attention_gradient_cost(const AttentionGradientArgs& args) {
  Cost cost;
  for (int64_t segment = 0; segment < args.segments; ++segment) {
    for (int64_t row = args.bounds[segment]; row < args.bounds[segment + 1]; ++row) {
      const int64_t end = args.starts[segment] + row - args.bounds[segment] + 1;
      add_query(args.shape, first_seen(args.shape, end), end, 5, cost);
    }
  }
  return cost;
}

Cost operator+(const Cost& a, const Cost& b) {
  return {a.bytes + b.bytes, a.operations + b.operations, a.padding + b.padding, b.arithmetic};
}

void start(int descriptor, int64_t limit) {
  std::lock_guard lock(mutex);
  file = descriptor;
  room = limit;
  on = true;
}

std::vector<std::string> stop() {
  std::lock_guard lock(mutex);
  flush();
  on = false;
  room = 0;
  return std::move(names);
}

bool is_on() { return on.load(std::memory_order_relaxed); }

int64_t now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

void add(std::string_view name, int64_t start, const Cost& cost) {
  thread_local const int thread = os::thread_id();
  const int64_t end = now();
  std::lock_guard lock(mutex);
  if (room == 0) return;
  const int32_t number = std::ranges::find(names, name) - names.begin();
  if (number == std::ssize(names)) names.emplace_back(name);
  spans.push_back({start, end, number, thread, static_cast<float>(cost.bytes),
                   static_cast<float>(cost.operations), static_cast<float>(cost.padding),
                   cost.arithmetic});
  on = --room > 0;
  if (spans.size() == kSpansInAWrite) flush();
}

}  // namespace outsize::timeline
