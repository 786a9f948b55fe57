// Prints the GFLOP/s of independent fp32 multiply-adds in registers, on argv[1] threads.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__AVX512F__)
#define LANES 16
#else
#define LANES 8
#endif
enum { kChains = 12, kRounds = 400000000 };
typedef float Vector __attribute__((vector_size(4 * LANES)));

int main(int argc, char** argv) {
  const int threads = atoi(argv[1]);
  float check = 0;
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : check)
  {
    Vector sums[kChains], factor = (Vector){0} + 0.25f * argc, term = factor + 1;
    for (int i = 0; i < kChains; ++i) sums[i] = term + (float)i;
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + term;
    }
    for (int i = 0; i < kChains * LANES; ++i) check += sums[i / LANES][i % LANES];
  }
  printf("%f\n", 2e-9 * LANES * kChains * kRounds * threads / (omp_get_wtime() - start));
  return check == 0;
}
