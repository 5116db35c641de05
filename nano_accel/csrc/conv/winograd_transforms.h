// The transforms of Winograd's F(4x4, 3x3), as in Lavin and Gray's Y = A' [(G g G') * (B' d B)] A.
//
// The interpolation points are 0, +-P, +-Q and infinity, which round less than 1 and 2 do. The 36
// values of a transformed tile are in 36 planes.
#pragma once

#include "arch/vector.h"

#define P 0.625f
#define Q 1.5f

// One over the product of a point's distances to the others.
#define AT_0 (1 / (P * P * Q * Q))
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))

// The bound on a result's rounding error, squared, as a share of its terms' sum of squares.
#define NOISE 0x1p-38f

// The sides of the squares, which also tell the transforms apart.
enum {
  FILTER_SIDE = 3,
  OUTPUT_SIDE = 4,
  INPUT_SIDE = 6,
  PLANES = 36,
};

// B' d
INLINE void transform_input(const vfloat *d, int64_t step, vfloat *r) {
  vfloat even_p = d[4 * step] - Q * Q * d[2 * step];
  vfloat odd_p = d[3 * step] - Q * Q * d[step];
  vfloat even_q = d[4 * step] - P * P * d[2 * step];
  vfloat odd_q = d[3 * step] - P * P * d[step];
  r[0] = even_p - P * P * (d[2 * step] - Q * Q * d[0]);
  r[1] = even_p + P * odd_p;
  r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q;
  r[4] = even_q - Q * odd_q;
  r[5] = d[5 * step] - Q * Q * d[3 * step] - P * P * odd_p;
}

// A y
INLINE void transform_output(const vfloat *y, int64_t step, vfloat *r) {
  vfloat even_p = y[0] + P * P * y[2 * step];
  vfloat odd_p = y[step] + P * P * y[3 * step];
  vfloat even_q = y[0] + Q * Q * y[2 * step];
  vfloat odd_q = y[step] + Q * Q * y[3 * step];
  r[0] = y[0];
  r[1] = even_p + P * odd_p;
  r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q;
  r[4] = even_q - Q * odd_q;
  r[5] = y[3 * step];
}

// G g
INLINE void transform_filter(const vfloat *g, int64_t step, vfloat *r) {
  vfloat even_p = AT_P * (g[0] + P * P * g[2 * step]);
  vfloat even_q = AT_Q * (g[0] + Q * Q * g[2 * step]);
  r[0] = AT_0 * g[0];
  r[1] = even_p + AT_P * P * g[step];
  r[2] = even_p - AT_P * P * g[step];
  r[3] = even_q + AT_Q * Q * g[step];
  r[4] = even_q - AT_Q * Q * g[step];
  r[5] = g[2 * step];
}

// A' m
INLINE void inverse_to_output(const vfloat *m, int64_t step, vfloat *y) {
  vfloat even_p = m[step] + m[2 * step];
  vfloat odd_p = m[step] - m[2 * step];
  vfloat even_q = m[3 * step] + m[4 * step];
  vfloat odd_q = m[3 * step] - m[4 * step];
  y[0] = m[0] + even_p + even_q;
  y[1] = P * odd_p + Q * odd_q;
  y[2] = P * P * even_p + Q * Q * even_q;
  y[3] = m[5 * step] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

// G' m
INLINE void inverse_to_filter(const vfloat *m, int64_t step, vfloat *g) {
  vfloat even_p = AT_P * (m[step] + m[2 * step]);
  vfloat even_q = AT_Q * (m[3 * step] + m[4 * step]);
  g[0] = AT_0 * m[0] + even_p + even_q;
  g[1] = AT_P * P * (m[step] - m[2 * step]) + AT_Q * Q * (m[3 * step] - m[4 * step]);
  g[2] = m[5 * step] + P * P * even_p + Q * Q * even_q;
}

INLINE void transform_1d(int side, const vfloat *from, int64_t step, vfloat *to) {
  if (side == INPUT_SIDE) {
    transform_input(from, step, to);
  } else if (side == OUTPUT_SIDE) {
    transform_output(from, step, to);
  } else {
    transform_filter(from, step, to);
  }
}

INLINE void inverse_1d(int side, const vfloat *from, int64_t step, vfloat *to) {
  if (side == OUTPUT_SIDE) {
    inverse_to_output(from, step, to);
  } else {
    inverse_to_filter(from, step, to);
  }
}

// From a square of pixels to the planes: along its rows, and then along its columns.
INLINE void transform_2d(int side, void *const *pixels, int64_t channels, float *planes,
                         int64_t plane_stride, bool bf16) {
  for (int64_t c = 0; c < channels; c += LANES) {
    vfloat line[6];
    vfloat halfway[PLANES];
    UNROLL
    for (int i = 0; i < side; i++) {
      UNROLL
      for (int j = 0; j < side; j++) {
        line[j] = load(pixels[i * side + j], c, bf16);
      }
      transform_1d(side, line, 1, halfway + 6 * i);
    }
    float *to = planes + c;
    UNROLL
    for (int j = 0; j < 6; j++) {
      transform_1d(side, halfway + j, 6, line);
      UNROLL
      for (int i = 0; i < 6; i++) {
        store_f32(to, line[i]);
        to += plane_stride;
        OPAQUE(to);  // or GCC keeps 36 offsets on the stack
      }
    }
  }
}

// From the planes to a square, for one vector of channels. Gives the square of the bound on the
// results' rounding. The last planes hold nothing unless the square has its last row, or column.
INLINE vfloat inverse_2d(int side, const float *from, int64_t plane_stride, bool has_last_row,
                         bool has_last_column, vfloat *results) {
  vfloat line[6];
  vfloat halfway[6 * OUTPUT_SIDE];
  vfloat energy = {0};
  // The largest factor of the planes at +-Q, beside the others', which are near 1.
  const float at_q = side == OUTPUT_SIDE ? Q * Q * Q : AT_Q * Q * Q;
  UNROLL
  for (int j = 0; j < 6; j++) {
    UNROLL
    for (int i = 0; i < 6; i++) {
      line[i] = load_f32(from);
      from += plane_stride;
      OPAQUE(from);
    }
    vfloat column = (line[3] * line[3] + line[4] * line[4]) * (at_q * at_q);
    UNROLL
    for (int i = 0; i < 3; i++) {
      column += line[i] * line[i];
    }
    if (has_last_row) {
      column += line[5] * line[5];
    }
    if (j < 5 || has_last_column) {
      energy += column * (j == 3 || j == 4 ? at_q * at_q : 1);
    }
    inverse_1d(side, line, 1, halfway + side * j);
  }
  UNROLL
  for (int i = 0; i < side; i++) {
    inverse_1d(side, halfway + i, side, results + i * side);
  }
  return energy * NOISE;
}
