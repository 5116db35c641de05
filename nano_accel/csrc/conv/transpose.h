// Reading a weight across its layout, which costs a convolution on small images as much as a tenth
// of its time.
#pragma once

#include "arch/vector.h"

INLINE vfloat load_strided(const float *from, int64_t stride, int64_t lanes) {
  if (stride == 1) {
    return load_partial(from, 0, lanes, false);
  }
  vfloat values = {0};
  UNROLL
  for (int lane = 0; lane < LANES; lane++) {
    values[lane] = lane < lanes ? from[lane * stride] : 0;
  }
  return values;
}

#if LANES == 8 && defined(__AVX__)
#include <immintrin.h>

// As `transpose_square`. The loads cross the vectors' halves, so that no shuffle has to.
INLINE void transpose_lanes(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
  UNROLL
  for (int half = 0; half < 8; half += 4) {
    __m256 rows[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride + half));
      rows[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * from_stride + half), 1);
    }
    __m256 front[2] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    __m256 back[2] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    store_f32(to + half * to_stride, _mm256_shuffle_ps(front[0], front[1], 0x44));
    store_f32(to + (half + 1) * to_stride, _mm256_shuffle_ps(front[0], front[1], 0xee));
    store_f32(to + (half + 2) * to_stride, _mm256_shuffle_ps(back[0], back[1], 0x44));
    store_f32(to + (half + 3) * to_stride, _mm256_shuffle_ps(back[0], back[1], 0xee));
  }
}
#else
INLINE void transpose_lanes(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
  transpose_square(from, from_stride, to, to_stride);
}
#endif
