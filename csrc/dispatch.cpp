#include "dispatch.h"

namespace outsize {

#define OUTSIZE_DECLARE(isa)     \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
OUTSIZE_DECLARE(portable)
OUTSIZE_DECLARE(avx2)
OUTSIZE_DECLARE(avx512)
OUTSIZE_DECLARE(avx512_vnni)

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    isas.push_back({"avx512_vnni", &avx512_vnni::kKernels});
  }
  if (has_avx512) isas.push_back({"avx512", &avx512::kKernels});
  if (has_avx2) isas.push_back({"avx2", &avx2::kKernels});
#endif
  isas.push_back({"portable", &portable::kKernels});
  return isas;
}

}  // namespace outsize
