/* Vectors of floats in GCC's and Clang's portable notation, and how to move bf16 through them. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h> /* GCC 12 converts a portable vector of this width in two halves */
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define AS __builtin_convertvector
#define UNROLL _Pragma("GCC unroll 36")
#define PARALLEL _Pragma("omp parallel for schedule(static) num_threads(threads)")

/* Holds a value in its register. Left alone, GCC loads far ahead and runs out of them. */
#if defined(__x86_64__)
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#elif defined(__aarch64__)
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#else
#define KEEP(value)
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double doubles __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE long least(long a, long b) { return a < b ? a : b; }

INLINE long most(long a, long b) { return a > b ? a : b; }

INLINE ints pick(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }

/* By arithmetic: GCC joins two comparisons of floats lane by lane. */
INLINE ints is_nan(vec value) { return (0x7f800000 - ((ints)value & 0x7fffffff)) >> 31; }

/* Each bf16 value in the low half of a word. */
INLINE bits widened(halves narrow) {
#if LANES == 16
  return (bits)_mm512_cvtepu16_epi32((__m256i)narrow);
#else
  return AS(narrow, bits);
#endif
}

INLINE halves rounded(vec value) {
#ifdef __AVX512BF16__
  return (halves)_mm512_cvtneps_pbh(value);
#else
  bits raw = (bits)value, near = (raw + 0x7fff + (raw >> 16 & 1)) >> 16; /* ties to even */
  return AS(pick(is_nan(value), (ints){0} + 0x7fc0, (ints)near), halves);
#endif
}

INLINE void *element(const void *data, long at, long bf16) { return (char *)data + at * (bf16 ? 2 : 4); }

INLINE vec load(const void *data, long at, long bf16) {
  if (!bf16) return *(const vec *)element(data, at, 0);
  return (vec)(widened(*(const halves *)element(data, at, 1)) << 16);
}

INLINE halves load_rounded(const void *data, long at, long bf16) {
  return bf16 ? *(const halves *)element(data, at, 1) : rounded(load(data, at, 0));
}

INLINE void store(void *data, long at, vec value, long bf16) {
  if (bf16) *(halves *)element(data, at, 1) = rounded(value);
  else *(vec *)element(data, at, 0) = value;
}

/* For the end of a row: only `count` values are touched, and the other lanes are 0. */
INLINE vec load_some(const void *data, long at, long count, long bf16) {
  if (count >= LANES) return load(data, at, bf16);
  vec some = {0};
  if (count > 0) memcpy(&some, element(data, at, bf16), count * (bf16 ? 2 : 4));
  return load(&some, 0, bf16);
}

INLINE void store_some(void *data, long at, vec value, long count, long bf16) {
  if (count >= LANES) return store(data, at, value, bf16);
  vec some;
  store(&some, 0, value, bf16);
  if (count > 0) memcpy(element(data, at, bf16), &some, count * (bf16 ? 2 : 4));
}

INLINE vec choose(ints mask, vec yes, vec no) { return (vec)pick(mask, (ints)yes, (ints)no); }

INLINE int any(bits words) {
#if LANES == 16
  return _mm512_test_epi32_mask((__m512i)words, (__m512i)words) != 0;
#else
  uint32_t all = 0;
  UNROLL for (int i = 0; i < LANES; i++) all |= words[i];
  return all != 0;
#endif
}

INLINE vec root(vec x) {
#if LANES == 16
  return _mm512_sqrt_ps(x);
#elif LANES == 8
  return __builtin_ia32_sqrtps256(x);
#else
  UNROLL for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

/* e^x for x <= 0, to one unit in the last place: 2^n times a series in x - n ln 2. */
INLINE vec decay(vec x) {
  vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f; /* rounds to a whole n */
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = (vec){0} + 1.0f / 5040;
  static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; i++) series = series * r + terms[i];
  return choose(x < -87.0f, (vec){0}, series * (vec)(((bits)shifted + 127) << 23));
}
