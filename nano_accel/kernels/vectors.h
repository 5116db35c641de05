/* Vectors of floats in GCC's and Clang's portable notation, and how to move bf16 through them. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define AS __builtin_convertvector
#define UNROLL _Pragma("GCC unroll 16")
#define PARALLEL _Pragma("omp parallel for schedule(static) num_threads(threads)")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE long least(long a, long b) { return a < b ? a : b; }

INLINE ints pick(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }

/* By arithmetic: GCC joins two comparisons of floats lane by lane. */
INLINE ints is_nan(vec value) { return (0x7f800000 - ((ints)value & 0x7fffffff)) >> 31; }

INLINE vec load(const void *data, long at, long bf16) {
  if (!bf16) return *(const vec *)((const float *)data + at);
  return (vec)(AS(*(const halves *)((const uint16_t *)data + at), bits) << 16);
}

INLINE void store(void *data, long at, vec value, long bf16) {
  if (!bf16) {
    *(vec *)((float *)data + at) = value;
    return;
  }
  bits raw = (bits)value, rounded = (raw + 0x7fff + (raw >> 16 & 1)) >> 16; /* ties to even */
  ints safe = pick(is_nan(value), (ints){0} + 0x7fc0, (ints)rounded);
  *(halves *)((uint16_t *)data + at) = AS(safe, halves);
}

INLINE vec choose(ints mask, vec yes, vec no) { return (vec)pick(mask, (ints)yes, (ints)no); }

/* e^x for x <= 0, to one unit in the last place: 2^n times a series in x - n ln 2. */
INLINE vec decay(vec x) {
  vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f; /* rounds to a whole n */
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = (vec){0} + 1.0f / 5040;
  static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; i++) series = series * r + terms[i];
  return choose(x < -87.0f, (vec){0}, series * (vec)(((bits)shifted + 127) << 23));
}
