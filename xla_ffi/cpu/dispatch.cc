#include "cpu/dispatch.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(DEEPNORM_HAS_AVX2)
#include <cpuid.h>
#endif

namespace deepnorm::cpu {
namespace {

// Best first.
std::vector<const Kernels*> Runnable() {
  std::vector<const Kernels*> runnable;
#if defined(DEEPNORM_HAS_AVX2)
  // Clang's __builtin_cpu_supports does not know F16C.
  unsigned eax, ebx, ecx, edx;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C)) {
    runnable.push_back(&avx2::kKernels);
  }
#endif
#if defined(DEEPNORM_HAS_AVX512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    const bool bf16 = __builtin_cpu_supports("avx512bf16");
    // Older processors slow down for 512-bit work.
    const bool is_quick = bf16 || __builtin_cpu_supports("avx512vbmi2");
    runnable.insert(is_quick ? runnable.begin() : runnable.end(), &avx512::kKernels);
    if (bf16) runnable.insert(runnable.begin(), &avx512_bf16::kKernels);
  }
#endif
  runnable.push_back(&baseline::kKernels);
  return runnable;
}

const Kernels& Select() {
  const char* variable = std::getenv("JAX_DEEPNORM_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string choices;
  for (const Kernels* kernels : Runnable()) {
    if (wanted.empty() || wanted == kernels->instruction_set) return *kernels;
    choices += (choices.empty() ? "" : " or ") + std::string(kernels->instruction_set);
  }
  throw std::invalid_argument("JAX_DEEPNORM_CPU_ISA must be " + choices +
                              " on this processor, got '" + wanted + "'");
}

}  // namespace

const Kernels& SelectedKernels() {
  static const Kernels& kernels = Select();
  return kernels;
}

}  // namespace deepnorm::cpu
