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
  return _mm256_sqrt_ps(x);
#else
  UNROLL
  for (int i = 0; i < LANES; i++) {
    x[i] = __builtin_sqrtf(x[i]);
  }
  return x;
#endif
}

// exp(x) for x <= 0, or up to 80, to 1 ulp: 2^n times a Taylor series in x - n ln 2.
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

INLINE vfloat vexp(vfloat x) {
  // Halved twice, so that the whole range is reached and it overflows where it should.
  vint is_extreme = vabs(x) > 80;
  vfloat reduced = select_float(is_extreme, select_float(x > 320, splat(320), x) * 0.25f, x);
  vfloat result = vexp_nonpositive(reduced);
  return select_float(is_extreme, (result * result) * (result * result), result);
}

// x is 2^n m, with m between sqrt(1/2) and sqrt(2), and log m is a series in (m - 1) / (m + 1).
INLINE vfloat vlog(vfloat x) {
  vint is_tiny = x < 0x1p-126f;
  vuint bits = (vuint)select_float(is_tiny, x * 0x1p23f, x);
  vint n = (vint)(bits - 0x3f3504f3) >> 23;
  vfloat f = (vfloat)(bits - ((vuint)n << 23)) - 1;
  vfloat s = f / (f + 2);
  vfloat z = s * s;
  vfloat rest = z * (((2.0f / 9 * z + 2.0f / 7) * z + 2.0f / 5) * z + 2.0f / 3);
  vfloat exponent = CONVERT(n - (is_tiny & 23), vfloat);
  vfloat result = exponent * 0.693359375f + (f - s * (f - rest) - exponent * 2.12194440e-4f);
  result = select_float(is_not_finite(x), x, result);
  result = select_float(x == 0, splat(-__builtin_inff()), result);
  return select_float(x < 0, splat(__builtin_nanf("")), result);
}

// The last factor corrects for the rounding of 1 + x.
INLINE vfloat vlog1p(vfloat x) {
  vfloat sum = 1 + x;
  vfloat correction = select_float(is_not_finite(x), splat(1), x / (sum - 1));
  return select_float(sum == 1, x, vlog(sum) * correction);
}

// Near 0 by its series, since the difference would lose digits there.
INLINE vfloat vexpm1(vfloat x) {
  static const float terms[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
  vfloat series = splat(1.0f / 40320);
  UNROLL
  for (int i = 0; i < 7; i++) {
    series = series * x + terms[i];
  }
  return select_float(vabs(x) < 0.5f, x * series, vexp(x) - 1);
}

// sin(x + quarters pi / 2). x is n pi / 2 + r, which float64 finds well enough up to 2^20.
INLINE vfloat vsine(vfloat x, int quarters) {
  if (any_bit((vuint)(vabs(x) > 0x1p20f))) {
    for (int i = 0; i < LANES; i++) {
      x[i] = quarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    }
    return x;
  }
  vfloat shifted = x * 0.636619772f + 12582912.0f;
  vdouble n = CONVERT(shifted - 12582912.0f, vdouble);
  vfloat r = CONVERT(CONVERT(x, vdouble) - n * 1.57079632679489662, vfloat);
  vfloat s = r * r;
  vfloat sine = r + r * s * (((s * (1.0f / 362880) - 1.0f / 5040) * s + 1.0f / 120) * s - 1.0f / 6);
  vfloat rest = ((s * (-1.0f / 3628800) + 1.0f / 40320) * s - 1.0f / 720) * s + 1.0f / 24;
  vuint quadrant = (vuint)shifted + quarters;
  vfloat size = select_float((quadrant & 1) != 0, (rest * s - 0.5f) * s + 1, sine);
  return (vfloat)((vuint)size ^ (quadrant & 2) << 30);
}

INLINE vfloat vsigmoid(vfloat x) {
  vfloat small = vexp_nonpositive(-vabs(x));
  return select_float(x > 0, (vfloat){0} + 1, small) / (1 + small);
}

INLINE vfloat vsilu_derivative(vfloat x) {
  vfloat sigmoid = vsigmoid(x);
  return sigmoid * (1 + x * (1 - sigmoid));
}

// A bound that is NaN is no bound.
INLINE vfloat vclamp(vfloat x, vfloat low, vfloat high) {
  return select_float(x < low, low, select_float(x > high, high, x));
}

// These two give `grad` where `x` lies so, and otherwise 0.
INLINE vfloat vabove(vfloat x, vfloat low, vfloat grad) {
  return select_float(x <= low, (vfloat){0}, grad);
}

INLINE vfloat vbetween(vfloat x, vfloat low, vfloat high, vfloat grad) {
  return (vfloat)((vint)grad & ~(is_nan(x) | (x <= low) | (x >= high)));
}

INLINE vfloat vhardswish(vfloat x) {
  return x * (vclamp(x, splat(-3), splat(3)) + 3) / 6;
}

INLINE vfloat vhardswish_backward(vfloat x, vfloat grad) {
  return vabove(x, splat(-3), select_float(x >= 3, splat(1), x * (1.0f / 3) + 0.5f) * grad);
}

// Near 0 by its series, since the quotient would lose digits there.
INLINE vfloat vtanh(vfloat x) {
  vfloat small = vexp_nonpositive(-2 * vabs(x));
  vfloat quotient = 1 - 2 * small / (1 + small);  // near 1 it rounds once, as 1 - y^2 needs
  vfloat s = x * x;
  vfloat series = x + x * s * (((62.0f / 2835 * s - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3);
  return select_float(s < 0.0625f, series, (vfloat)((vuint)quotient | ((vuint)x & 0x80000000)));
}

// Within 1e-7, by formula 7.1.26 of Abramowitz and Stegun's handbook. `gaussian` is exp(-x^2).
INLINE vfloat verfc_of_abs(vfloat x, vfloat gaussian) {
  vfloat t = 1 / (1 + 0.3275911f * vabs(x));
  vfloat series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
  return (series * t + 0.254829592f) * t * gaussian;
}

// Near 0 by its series, since the difference would lose digits there.
INLINE vfloat verf(vfloat x) {
  static const float terms[] = {-1.0f / 75600, 1.0f / 9360, -1.0f / 1320, 1.0f / 216,
                                -1.0f / 42,    1.0f / 10,   -1.0f / 3,    1};
  vfloat s = x * x;
  vfloat series = splat(1.0f / 685440);
  UNROLL
  for (int i = 0; i < 8; i++) {
    series = series * s + terms[i];
  }
  vfloat far = 1 - verfc_of_abs(x, vexp_nonpositive(-s));
  far = (vfloat)((vuint)far | ((vuint)x & 0x80000000));
  return select_float(s < 0.81f, 1.12837917f * x * series, far);
}

// `gaussian` is exp(-x^2 / 2).
INLINE vfloat normal_cdf(vfloat x, vfloat gaussian) {
  vfloat tail = 0.5f * verfc_of_abs(0.70710678f * x, gaussian);
  // PyTorch's 1 + erf rounds such a tail to 0, which keeps a dead unit's gradients exactly 0.
  tail = select_float(tail < 0x1p-25f, (vfloat){0}, tail);
  return select_float(x > 0, 1 - tail, tail);
}

INLINE vfloat vgelu(vfloat x) {
  return x * normal_cdf(x, vexp_nonpositive(-0.5f * x * x));
}

// One exponential gives both the normal density and its integral.
INLINE vfloat vgelu_derivative(vfloat x) {
  vfloat gaussian = vexp_nonpositive(-0.5f * x * x);
  return normal_cdf(x, gaussian) + 0.39894228f * x * gaussian;
}
