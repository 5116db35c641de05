// SIMD vectors in the portable notation of GCC and Clang, with loads and stores that convert bf16.
#pragma once

#include "arch/base.h"

#ifdef __AVX2__
#include <immintrin.h>  // GCC 12 widens a portable vector in halves, or lane by lane
#endif

// The tests set LANES, to run AVX-512's tile shapes on any CPU.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// Pins a vector in its register. Left alone, GCC loads far ahead and runs out of registers.
#if defined(__aarch64__) && LANES == 4
#define KEEP_IN_REGISTER(value) __asm__ volatile("" : "+w"(value))
#elif defined(__x86_64__) && (LANES < 16 || defined(__AVX512F__))
#define KEEP_IN_REGISTER(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value)
#endif

// Hides a pointer's value from the optimizer, so that one register addresses all that follows it.
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

#define CONVERT __builtin_convertvector

typedef float vfloat __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double vdouble __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));
typedef uint16_t vushort __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint8_t vbyte __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE vint select_int(vint mask, vint yes, vint no) {
  return (mask & yes) | (~mask & no);
}

INLINE vfloat select_float(vint mask, vfloat yes, vfloat no) {
  return (vfloat)select_int(mask, (vint)yes, (vint)no);
}

// By integer arithmetic: GCC would combine two float comparisons lane by lane.
INLINE vint is_nan(vfloat value) {
  return (0x7f800000 - ((vint)value & 0x7fffffff)) >> 31;
}

INLINE vint is_not_finite(vfloat value) {
  return (0x7f7fffff - ((vint)value & 0x7fffffff)) >> 31;
}

INLINE bool any_bit(vuint words) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask((__m512i)words, (__m512i)words) != 0;
#else
  uint32_t all = 0;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    all |= words[i];
  }
  return all != 0;
#endif
}

INLINE vuint zero_extend(vushort narrow) {
#ifdef __AVX512F__
  return (vuint)_mm512_cvtepu16_epi32((__m256i)narrow);
#else
  return CONVERT(narrow, vuint);
#endif
}

// Rounds to nearest, with ties to even.
INLINE vushort to_bf16(vfloat value) {
#ifdef __AVX512BF16__
  return (vushort)_mm512_cvtneps_pbh(value);
#else
  vuint bits = (vuint)value;
  vuint nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return CONVERT(select_int(is_nan(value), (vint){0} + 0x7fc0, (vint)nearest), vushort);
#endif
}

INLINE vfloat from_bf16(vushort value) {
  return (vfloat)(zero_extend(value) << 16);
}

INLINE vfloat load_f32(const float *data) {
  return *(const vfloat *)data;
}

INLINE void store_f32(float *data, vfloat value) {
  *(vfloat *)data = value;
}

INLINE vfloat load(const void *data, int64_t index, bool bf16) {
  if (bf16) {
    return from_bf16(*(const vushort *)element(data, index, true));
  }
  return load_f32(element(data, index, false));
}

INLINE vushort load_as_bf16(const void *data, int64_t index, bool bf16) {
  return bf16 ? *(const vushort *)element(data, index, true) : to_bf16(load(data, index, false));
}

INLINE void store(void *data, int64_t index, vfloat value, bool bf16) {
  if (bf16) {
    *(vushort *)element(data, index, true) = to_bf16(value);
  } else {
    store_f32(element(data, index, false), value);
  }
}

// A mask of the first `count` lanes.
INLINE vint first_lanes(int64_t count) {
  vint lanes;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    lanes[i] = i;
  }
  return lanes < (int32_t)min(max(count, 0), LANES);
}

// For the end of a row: only `count` values are read, and the other lanes are 0.
INLINE vfloat load_partial(const void *data, int64_t index, int64_t count, bool bf16) {
  if (__builtin_expect(count >= LANES, 1)) {
    return load(data, index, bf16);
  }
#ifdef __AVX512F__
  __mmask16 lanes = (1u << max(count, 0)) - 1;
  return bf16 ? from_bf16((vushort)_mm256_maskz_loadu_epi16(lanes, element(data, index, true)))
              : (vfloat)_mm512_maskz_loadu_ps(lanes, element(data, index, false));
#elif defined(__AVX2__) && LANES == 8
  if (!bf16) {
    return _mm256_maskload_ps(element(data, index, false), (__m256i)first_lanes(count));
  }
#endif
  vfloat part = {0};
  if (count > 0) {
    memcpy(&part, element(data, index, bf16), count * element_size(bf16));
  }
  return load(&part, 0, bf16);
}

INLINE void store_partial(void *data, int64_t index, vfloat value, int64_t count, bool bf16) {
  if (__builtin_expect(count >= LANES, 1)) {
    store(data, index, value, bf16);
#ifdef __AVX512F__
  } else if (bf16) {
    __m256i narrow = (__m256i)to_bf16(value);
    _mm256_mask_storeu_epi16(element(data, index, true), (1u << max(count, 0)) - 1, narrow);
  } else {
    _mm512_mask_storeu_ps(element(data, index, false), (1u << max(count, 0)) - 1, value);
#else
  } else if (count > 0) {
    vfloat part;
    store(&part, 0, value, bf16);
    memcpy(element(data, index, bf16), &part, count * element_size(bf16));
#endif
  }
}

// Only `count` bytes are read, and the other lanes are 0.
INLINE vint load_bytes(const uint8_t *data, int64_t count) {
  uint8_t part[16] = {0};
  if (__builtin_expect(count < LANES, 0)) {
    data = memcpy(part, data, max(count, 0));
  }
#if defined(__AVX512F__)
  return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)data));
#elif defined(__AVX2__) && LANES == 8
  return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)data));
#else
  return CONVERT(*(const vbyte *)data, vint);
#endif
}

// sums += values, in float64.
INLINE void add_widened(double *sums, vfloat values) {
#if defined(__AVX2__) && LANES == 8
  __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
  __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
  _mm256_storeu_pd(sums, _mm256_loadu_pd(sums) + low);
  _mm256_storeu_pd(sums + 4, _mm256_loadu_pd(sums + 4) + high);
#else
  *(vdouble *)sums += CONVERT(values, vdouble);
#endif
}

INLINE vfloat splat(float value) {
  return value - (vfloat){0};  // a sum would turn -0 into 0
}

// Interleaves the halves of `a` and `b` that begin at lane `n`.
#define ZIP_2(n) n, n + LANES, n + 1, n + 1 + LANES
#if LANES == 4
#define ZIP_LANES(n) ZIP_2(n)
#elif LANES == 8
#define ZIP_LANES(n) ZIP_2(n), ZIP_2(n + 2)
#else
#define ZIP_LANES(n) ZIP_2(n), ZIP_2(n + 2), ZIP_2(n + 4), ZIP_2(n + 6)
#endif
#ifdef __clang__
#define ZIP(a, b, n) __builtin_shufflevector(a, b, ZIP_LANES(n))
#else
#define ZIP(a, b, n) __builtin_shuffle(a, b, (vint){ZIP_LANES(n)})
#endif

// Transposes LANES rows of LANES floats.
INLINE void transpose_square(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
  vfloat rows[LANES];
  vfloat zipped[LANES];
  UNROLL
  for (int i = 0; i < LANES; i++) {
    rows[i] = load_f32(from + i * from_stride);
  }
  UNROLL
  for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLL
    for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
      zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
    }
    UNROLL
    for (int i = 0; i < LANES; i++) {
      rows[i] = zipped[i];
    }
  }
  UNROLL
  for (int i = 0; i < LANES; i++) {
    store_f32(to + i * to_stride, rows[i]);
  }
}

// Every lane gets the sum of all the lanes.
INLINE vfloat reduce_sum(vfloat values) {
  UNROLL
  for (int round = 0; round < __builtin_ctz(LANES); round++) {
    values = ZIP(values, values, 0) + ZIP(values, values, LANES / 2);
  }
  return values;
}

// Every lane gets the largest of all the lanes.
INLINE vfloat reduce_max(vfloat values) {
  UNROLL
  for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vfloat low = ZIP(values, values, 0);
    vfloat high = ZIP(values, values, LANES / 2);
    values = select_float(low > high, low, high);
  }
  return values;
}
