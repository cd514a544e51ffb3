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

#if defined(DEEPNORM_HAS_AVX2)
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool HasAll(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

// The kinds of register that the operating system saves when it switches threads.
unsigned SavedRegisters() {
  unsigned low = 0, high = 0;
  if (Cpuid(1).ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

// Best first. It asks the processor itself, since __builtin_cpu_supports needs a runtime library
// that not every compiler starts.
std::vector<const Kernels*> Runnable() {
  std::vector<const Kernels*> runnable;
#if defined(DEEPNORM_HAS_AVX2)
  constexpr unsigned kAvxRegisters = 0x06;
  const Cpuid newer(7);
  if (HasAll(SavedRegisters(), kAvxRegisters) && HasAll(Cpuid(1).ecx, bit_FMA | bit_F16C) &&
      (newer.ebx & bit_AVX2)) {
    runnable.push_back(&avx2::kKernels);
  }
#endif
#if defined(DEEPNORM_HAS_AVX512)
  constexpr unsigned kAvx512Registers = 0xe6;
  if (HasAll(SavedRegisters(), kAvx512Registers) &&
      HasAll(newer.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    const bool bf16 = newer.eax >= 1 && (Cpuid(7, 1).eax & bit_AVX512BF16);
    // Older processors slow down for 512-bit work.
    const bool is_quick = bf16 || (newer.ecx & bit_AVX512VBMI2);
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
