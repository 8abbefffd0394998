#include "instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fastformer {

// The build defines FASTFORMER_HAS_<name> for each set that it compiled.
// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx2_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
// clang-format on

namespace {

struct Features {
  bool avx2, avx2_vnni, avx512, avx512_vnni;
};

[[maybe_unused]] Features features() {
#if defined(FASTFORMER_TEST_BUILD)  // its kernels use the baseline's instructions alone
  return {true, true, true, true};
#elif defined(__x86_64__)
  // The builtin also checks that the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  // Older versions of Clang compile AVX-VNNI, and their builtin has no name for it.
  unsigned eax, ebx, ecx, edx;
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  return {avx2, avx2 && avx_vnni, avx512, avx512 && __builtin_cpu_supports("avx512vnni")};
#else
  return {};
#endif
}

}  // namespace

std::vector<InstructionSet> usable_instruction_sets() {
  static const auto has = features();  // in a virtual machine, each `cpuid` takes microseconds
  std::vector<InstructionSet> sets;
#ifdef FASTFORMER_HAS_avx512_vnni
  if (has.avx512_vnni) sets.push_back({"avx512_vnni", &avx512_vnni::kKernels});
#endif
#ifdef FASTFORMER_HAS_avx512
  if (has.avx512) sets.push_back({"avx512", &avx512::kKernels});
#endif
#ifdef FASTFORMER_HAS_avx2_vnni
  if (has.avx2_vnni) sets.push_back({"avx2_vnni", &avx2_vnni::kKernels});
#endif
#ifdef FASTFORMER_HAS_avx2
  if (has.avx2) sets.push_back({"avx2", &avx2::kKernels});
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

}  // namespace fastformer
