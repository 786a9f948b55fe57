#include "dispatch.h"

#include <algorithm>
#include <chrono>

#include "fingerprints.h"
#include "os.h"
#include "team.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace outsize {

#define OUTSIZE_WHOLE(isa)       \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
#define OUTSIZE_REFINED(isa)      \
  namespace isa {                 \
  Kernels refine(const Kernels&); \
  }
OUTSIZE_WHOLE(portable)
OUTSIZE_WHOLE(neon)
OUTSIZE_WHOLE(avx2)
OUTSIZE_WHOLE(avx512)
OUTSIZE_REFINED(avx_vnni)
OUTSIZE_REFINED(avx512_vnni)
OUTSIZE_REFINED(amx)

namespace {

#if defined(__x86_64__)
// The best of a few matmuls of zeros, with as many tokens as a prompt has.
auto matmul_time(const Kernels& kernels, Team& team) {
  constexpr int64_t kTokens = 128, kRows = 64, kColumns = 1024;
  std::vector<float> zeros(kTokens * kColumns), out(kTokens * kRows);
  const auto slab = reinterpret_cast<uintptr_t>(zeros.data());
  auto best = std::chrono::steady_clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    const auto start = std::chrono::steady_clock::now();
    kernels.matmul(team, {Format::kQ8, zeros.data(), kTokens, kColumns, &slab, kRows, kRows,
                          nullptr, out.data(), kRows});
    best = std::min(best, std::chrono::steady_clock::now() - start);
  }
  return best;
}

// A refinement is left out unless it gives the bits of the best so far. AMX comes before that
// only if it is faster, which hangs on how well its matmuls overlap the folding of their sums.
void add_refined(std::vector<Isa>& isas, const Isa& refined) {
  Team team(1);
  const Kernels& known = isas.front().kernels;
  if (quantised_fingerprint(refined.kernels, team) != quantised_fingerprint(known, team)) return;
  const bool slower =
      refined.name == "amx" && matmul_time(refined.kernels, team) > matmul_time(known, team);
  isas.insert(isas.begin() + slower, refined);
}

void add_x86(std::vector<Isa>& isas) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("f16c"))
    return;
  unsigned eax = 0, edx = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  const bool has_avx_vnni = eax >> 4 & 1, has_amx = (edx >> 24 & 3) == 3;

  isas.insert(isas.begin(), {"avx2", avx2::kKernels});
  if (has_avx_vnni) add_refined(isas, {"avx_vnni", avx_vnni::refine(avx2::kKernels)});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl"))
    return;
  isas.insert(isas.begin(), {"avx512", avx512::kKernels});
  if (!__builtin_cpu_supports("avx512vnni")) return;
  add_refined(isas, {"avx512_vnni", avx512_vnni::refine(avx512::kKernels)});
  if (has_amx && os::allow_amx()) add_refined(isas, {"amx", amx::refine(avx512::kKernels)});
}
#endif

std::vector<Isa> find_isas() {
  std::vector<Isa> isas = {{"portable", portable::kKernels}};
#if defined(__x86_64__)
  add_x86(isas);
#elif defined(__aarch64__)
  if (os::has_neon_dot_product()) isas.insert(isas.begin(), {"neon", neon::kKernels});
#endif
  return isas;
}

}  // namespace

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = find_isas();
  return isas;
}

}  // namespace outsize
