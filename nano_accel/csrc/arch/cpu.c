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

INLINE bool has_all(unsigned bits, unsigned wanted) {
  return (bits & wanted) == wanted;
}

// The kinds of register that the operating system saves.
static unsigned saved_registers(void) {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The compiler's own checks need a runtime library that not every system has.
bool nano_cpu_supports(const char *variant) {
  enum {
    AVX512_VNNI = 1 << 11,  // leaf 7.0, ecx
    AVX_VNNI = 1 << 4,      // leaf 7.1, eax
    AVX512_BF16 = 1 << 5,   // leaf 7.1, eax
    YMM_STATE = 0x06,
    ZMM_STATE = 0xe6,
  };
  Cpuid extended = cpuid(7, 0);
  Cpuid newer = extended.eax >= 1 ? cpuid(7, 1) : (Cpuid){0};
  bool avx2 = has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA) &&
              has_all(extended.ebx, bit_AVX2) && has_all(saved_registers(), YMM_STATE);
  bool avx512 = avx2 && has_all(saved_registers(), ZMM_STATE) &&
                has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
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
