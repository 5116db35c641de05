// The scales with which float32 values become int16. A line is a row of A or a column of B, as far
// as it lies in one block of the depth, and each line has a scale of its own.
//
// After rounding, a line's L2 norm is at most 46,340, whose square is below 2^31. So by the
// Cauchy-Schwarz inequality no sum of products overflows.
#pragma once

#include "arch/vector_math.h"
#include "conv/transpose.h"
#include "gemm/int16_vector.h"
#include "gemm/matrix.h"

enum {
  BLOCK_DEPTH = 512,
  LARGEST_NORM = 46320,  // rounding adds up to sqrt(BLOCK_DEPTH) / 2
  LARGEST_VALUE = 32767,
  // Rounding moves a sum by about LARGEST_NORM / sqrt(6). This is 110 times as much.
  SMALLEST_TRUSTED = 1 << 21,
};

// Of one line in each lane.
typedef struct {
  vfloat squares;
  vint largest;  // the bits of the largest magnitude
} Extents;

INLINE void include(Extents *e, vfloat values) {
  KEEP_IN_REGISTER(values);  // or GCC fuses the next line only for whole strips
  e->squares += values * values;
  e->largest = max_int(e->largest, (vint)values & 0x7fffffff);
}

// Gives the factors that lead to integers, and stores the scales that lead back. A line of zeros
// has the scale 0. One that is not finite, or whose squares leave float32's range, has a NaN.
INLINE vfloat choose_scales(Extents e, float *scales) {
  vfloat largest = (vfloat)e.largest;
  vfloat norm = vsqrt(e.squares);
  vfloat scale =
      (vfloat)max_int((vint)(norm / (float)LARGEST_NORM), (vint)(largest / (float)LARGEST_VALUE));
  vint is_in_range = (e.largest >= (vint)splat(0x1p-50f)) & (e.largest <= (vint)splat(0x1p50f));
  vfloat otherwise = (vfloat)((e.largest != 0) & (vint)splat(__builtin_nanf("")));
  store_f32(scales, select_float(is_in_range, scale, otherwise));
  return (vfloat)((vint)(1 / scale) & is_in_range);
}

INLINE Extents extents_along(const float *line, int64_t depth) {
  Extents parts[4] = {0};
  int64_t k = 0;
  for (; k + 4 * LANES <= depth; k += 4 * LANES) {
    UNROLL
    for (int v = 0; v < 4; v++) {
      include(parts + v, load_f32(line + k + v * LANES));
    }
  }
  for (; k < depth; k += LANES) {
    include(parts, load_partial(line, k, depth - k, false));
  }
  UNROLL
  for (int v = 1; v < 4; v++) {
    parts[0].squares += parts[v].squares;
    parts[0].largest = max_int(parts[0].largest, parts[v].largest);
  }
  return parts[0];
}

// Of `count` contiguous lines, which are at most LANES.
INLINE Extents extents_of(Matrix m, int64_t count, int64_t depth) {
  float squares[2][LANES * LANES];
  float largest[2][LANES * LANES];
  for (int64_t i = 0; i < LANES; i++) {
    Extents own = {0};
    if (i < count) {
      own = extents_along((const float *)m.data + row_offset(m, i), depth);
    }
    store_f32(squares[0] + i * LANES, own.squares);
    store_f32(largest[0] + i * LANES, (vfloat)own.largest);
  }
  transpose_lanes(squares[0], LANES, squares[1], LANES);
  transpose_lanes(largest[0], LANES, largest[1], LANES);
  Extents all = {0};
  UNROLL
  for (int i = 0; i < LANES; i++) {
    all.squares += load_f32(squares[1] + i * LANES);
    all.largest = max_int(all.largest, (vint)load_f32(largest[1] + i * LANES));
  }
  return all;
}
