// The vector operations of the int16 GEMM. A word holds two int16 values.
#pragma once

#include "arch/vector.h"

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t vword __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// In each lane, sum + a.low * b.low + a.high * b.high, modulo 2^32.
INLINE vuint dot_int16_pairs(vuint sum, vuint a, vuint b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  return (vuint)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif LANES == 16 && defined(__AVX512BW__)
  return sum + (vuint)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVXVNNI__)
  return (vuint)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif LANES == 4 && defined(__SSE2__)
  return sum + (vuint)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif LANES == 4 && defined(__aarch64__)
  int32x4_t first = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return sum + (vuint)vpaddq_s32(first, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
  vint low = ((vint)(a << 16) >> 16) * ((vint)(b << 16) >> 16);
  vint high = ((vint)a >> 16) * ((vint)b >> 16);
  return sum + (vuint)low + (vuint)high;
#endif
}

// Adds one word of A times a row of B to a row of a tile.
INLINE void update_row(vuint sums[2], vuint a, const vuint b[2]) {
#if LANES == 8 && defined(__AVX2__) && !defined(__AVXVNNI__)
  // Of 16 registers a tile needs all, and GCC spills sums unless each stays in its place.
  vuint products;
  __asm__ volatile(
      "vpmaddwd %4, %2, %3\n\t"
      "vpmaddwd %5, %2, %2\n\t"
      "vpaddd %3, %0, %0\n\t"
      "vpaddd %2, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "+&x"(a), "=&x"(products)
      : "x"(b[0]), "x"(b[1]));
#else
  UNROLL
  for (int v = 0; v < 2; v++) {
    vuint sum = dot_int16_pairs(sums[v], a, b[v]);
    KEEP_IN_REGISTER(sum);
    sums[v] = sum;
  }
#endif
}

// Rounds to nearest: after this addition a float's last bits are the integer.
INLINE vuint to_int16_pairs(vfloat low, vfloat high, vfloat factor) {
  const float shift = 0x1.8p23f;
  return ((vuint)(low * factor + shift) & 0xffff) | (vuint)(high * factor + shift) << 16;
}

// Rounds 16 floats to 8 words, each of two neighbours.
INLINE void round_neighbours(const float *from, vfloat factor, float *to) {
#if LANES == 8 && defined(__AVX2__)
  __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(load_f32(from) * factor),
                                      _mm256_cvtps_epi32(load_f32(from + LANES) * factor));
  *(vword *)to = (vuint)_mm256_permute4x64_epi64(halves, 0xd8);
#else
  UNROLL
  for (int k = 0; k < 16; k += LANES) {
    *(vushort *)(to + k / 2) = CONVERT((vuint)(load_f32(from + k) * factor + 0x1.8p23f), vushort);
  }
#endif
}

INLINE bool share_a_bit(vuint a, vuint b) {
#if LANES == 8 && defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)a, (__m256i)b);
#else
  return any_bit(a & b);
#endif
}

INLINE vint max_int(vint a, vint b) {
#if LANES == 8 && defined(__AVX2__)
  return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
  return select_int(a > b, a, b);
#endif
}

// A bit for each negative lane.
INLINE uint32_t sign_bits(vint lanes) {
#if LANES == 16 && defined(__AVX512DQ__)
  return _mm512_movepi32_mask((__m512i)lanes);
#elif LANES == 8 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)lanes);
#else
  uint32_t bits = 0;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    bits |= (uint32_t)lanes[i] >> 31 << i;
  }
  return bits;
#endif
}
