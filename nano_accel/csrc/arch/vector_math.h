// Elementary functions of vectors.
#pragma once

#include "arch/vector.h"

INLINE vfloat vabs(vfloat x) {
  return (vfloat)((vint)x & 0x7fffffff);
}

INLINE vfloat vsqrt(vfloat x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX__) && LANES == 8
  return __builtin_ia32_sqrtps256(x);
#else
  UNROLL
  for (int i = 0; i < LANES; i++) {
    x[i] = __builtin_sqrtf(x[i]);
  }
  return x;
#endif
}

// exp(x) for x <= 0, to 1 ulp: 2^n times a Taylor series in x - n ln 2.
INLINE vfloat vexp_nonpositive(vfloat x) {
  static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  vfloat shifted = x * 1.44269504f + 12582912.0f;  // adding 1.5 * 2^23 rounds to an integer
  vfloat n = shifted - 12582912.0f;
  vfloat r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vfloat series = (vfloat){0} + 1.0f / 5040;
  UNROLL
  for (int i = 0; i < 7; i++) {
    series = series * r + terms[i];
  }
  return select_float(x < -87.0f, (vfloat){0}, series * (vfloat)(((vuint)shifted + 127) << 23));
}

INLINE vfloat vsigmoid(vfloat x) {
  vfloat small = vexp_nonpositive(-vabs(x));
  return select_float(x > 0, (vfloat){0} + 1, small) / (1 + small);
}

// Near 0 by its series, since the quotient would lose digits there.
INLINE vfloat vtanh(vfloat x) {
  vfloat small = vexp_nonpositive(-2 * vabs(x));
  vfloat quotient = (1 - small) / (1 + small);
  vfloat s = x * x;
  vfloat series = x + x * s * (((62.0f / 2835 * s - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3);
  return select_float(s < 0.0625f, series, (vfloat)((vuint)quotient | ((vuint)x & 0x80000000)));
}
