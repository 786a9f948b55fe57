// What each thread did and when, for --profile. There is one for the process.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace outsize::timeline {

// The work in a span. Padding is arithmetic on the zeros that fill up a tile.
struct Cost {
  double bytes = 0, operations = 0, padding = 0;
  Arithmetic arithmetic = Arithmetic::kFloat;
};

double value_bytes(Format format);
Cost matmul_cost(Format format, int64_t tokens, int64_t rows, int64_t columns,
                 Activations activations = Activations::kFloat);
Cost attention_cost(const AttentionArgs& args);
Cost attention_gradient_cost(const AttentionGradientArgs& args);
Cost operator+(const Cost& a, const Cost& b);

// As it is written to the file. Times are nanoseconds of the monotonic clock.
struct Span {
  int64_t start, end;
  int32_t name, thread;
  float bytes, operations, padding;
  Arithmetic arithmetic;
};

// Writes spans to an open file, in the order that they end, and drops those past `limit`.
void start(int descriptor, int64_t limit);
// Gives the names that the spans' numbers stand for.
std::vector<std::string> stop();

bool is_on();
int64_t now();
// For the calling thread, ending now.
void add(std::string_view name, int64_t start, const Cost& cost);

// Does `work` as one span. `cost` is asked for only while profiling.
template <class Work, class Measure>
void timed(const char* name, const Work& work, const Measure& cost) {
  if (!is_on()) return work();
  const int64_t start = now();
  work();
  add(name, start, cost());
}

}  // namespace outsize::timeline
