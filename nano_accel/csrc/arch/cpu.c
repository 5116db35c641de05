// Which variants this CPU can run. It asks the CPU itself: under an emulator or Valgrind,
// /proc/cpuinfo describes another one.
#include "api/arch.h"
#include "arch/base.h"

#ifdef __x86_64__
#include <cpuid.h>

typedef struct {
  unsigned eax;
  unsigned ebx;
  unsigned ecx;
  unsigned edx;
} Cpuid;

// All zeros for a leaf that the CPU lacks.
static Cpuid cpuid(unsigned leaf, unsigned subleaf) {
  Cpuid r = {0};
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

// The compiler's own checks include the operating system's support for the registers, but older
// compilers lack the newer extensions.
bool nano_cpu_supports(const char *variant) {
  enum {
    AVX512_VNNI = 1 << 11,  // leaf 7.0, ecx
    AVX_VNNI = 1 << 4,      // leaf 7.1, eax
    AVX512_BF16 = 1 << 5,   // leaf 7.1, eax
  };
  __builtin_cpu_init();
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  Cpuid extended = cpuid(7, 0);
  Cpuid newer = extended.eax >= 1 ? cpuid(7, 1) : (Cpuid){0};
  bool avx512_vnni = avx512 && (extended.ecx & AVX512_VNNI);
  const struct {
    const char *name;
    bool is_supported;
  } variants[] = {
      {"baseline", true},
      {"avx2", avx2},
      {"avx_vnni", avx2 && (newer.eax & AVX_VNNI)},
      {"avx512", avx512},
      {"avx512_vnni", avx512_vnni},
      {"avx512_bf16", avx512_vnni && (newer.eax & AVX512_BF16)},
  };
  for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) {
    if (strcmp(variant, variants[i].name) == 0) {
      return variants[i].is_supported;
    }
  }
  return false;
}

#else

// Elsewhere the one variant is the compiler's default. Every 64-bit ARM core has NEON.
bool nano_cpu_supports(const char *variant) {
  return strcmp(variant, "neon") == 0 || strcmp(variant, "baseline") == 0;
}

#endif
