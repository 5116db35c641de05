// Scales and rounds a block of float32 values to int16. A line is a row of A or a column of B, as
// far as it lies in one block of the depth, and each line has a scale of its own.
//
// After rounding, a line's L2 norm is at most 46,340, whose square is below 2^31. So by the
// Cauchy-Schwarz inequality no sum of products overflows.
#pragma once

#include "arch/vector_math.h"
#include "conv/transpose.h"
#include "gemm/int16_vector.h"
#include "gemm/matrix.h"
#include "gemm/microkernel.h"

enum {
  BLOCK_DEPTH = 512,
  BLOCK_WORDS = BLOCK_DEPTH / 2,
  LINE_STRIDE = BLOCK_WORDS + LINE_FLOATS,  // padded, or the rows would compete for one cache set
  STRIP_LINES = 48,                         // whole cache lines, and whole vectors
  PACKING_FLOATS = STRIP_LINES * BLOCK_DEPTH,
  LARGEST_NORM = 46320,  // rounding adds up to sqrt(BLOCK_DEPTH) / 2
  LARGEST_VALUE = 32767,
};

// A word pairs two values that are LANES apart in depth, which takes no shuffle. So the depth is
// filled up with zeros to whole pairs of vectors.
INLINE long words_for(long depth) {
  return round_up(depth, 2 * LANES) / 2;
}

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

// Packed A is [rows][LINE_STRIDE], and packed B is [columns / NR][BLOCK_WORDS][NR].
typedef struct {
  float *words;
  float *scales;
  bool is_b;
} Packed;

INLINE float *first_word(Packed p, long line) {
  return p.words + (p.is_b ? line / NR * NR * BLOCK_WORDS + line % NR : line * LINE_STRIDE);
}

INLINE Extents extents_along(const float *line, long depth) {
  Extents parts[4] = {0};
  long k = 0;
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
INLINE Extents extents_of(Matrix m, long count, long depth) {
  float squares[2][LANES * LANES];
  float largest[2][LANES * LANES];
  for (long i = 0; i < LANES; i++) {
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

// It prefetches `next` meanwhile.
INLINE void round_line(const float *line, const float *next, long depth, vfloat factor, float *to) {
  long k = 0;
  for (; k + 2 * LANES <= depth; k += 2 * LANES, to += LANES) {
    __builtin_prefetch(next + k);
    *(vword *)to = to_int16_pairs(load_f32(line + k), load_f32(line + k + LANES), factor);
  }
  if (k < depth) {
    vfloat high = load_partial(line, k + LANES, depth - k - LANES, false);
    *(vword *)to = to_int16_pairs(load_partial(line, k, depth - k, false), high, factor);
  }
}

// Lines that are contiguous in depth.
NOINLINE void pack_along(Matrix m, long lines, long padded_lines, long depth, Packed to,
                         float *buffer) {
  long words = words_for(depth);
  for (long first = 0; first < padded_lines; first += LANES) {
    vfloat factors =
        choose_scales(extents_of(submatrix(m, first, 0), lines - first, depth), to.scales + first);
    float *rows = to.is_b ? buffer : first_word(to, first);
    for (long i = 0; i < LANES; i++) {
      if (first + i >= lines) {
        memset(rows + i * LINE_STRIDE, 0, words * sizeof(Word));
        continue;
      }
      const float *line = (const float *)m.data + row_offset(m, first + i);
      const float *next = (const float *)m.data + row_offset(m, min(first + i + LANES, lines - 1));
      round_line(line, next, depth, splat(factors[i]), rows + i * LINE_STRIDE);
    }
    for (long w = 0; w < words && to.is_b; w += LANES) {
      transpose_lanes(rows + w, LINE_STRIDE, first_word(to, first) + w * NR, NR);
    }
  }
}

// Copies a strip into [depth][STRIP_LINES]. Where it lies, its rows compete for a few cache sets.
INLINE void copy_strip(Matrix m, long count, long depth, float *to, Extents *extents) {
  enum {
    VECTORS = STRIP_LINES / LANES,
    AHEAD = 12,
  };
  Extents own[VECTORS] = {0};
  for (long k = 0; k < depth; k++, to += STRIP_LINES) {
    const float *from = (const float *)m.data + column_offset(m, k);
    const float *next = (const float *)m.data + column_offset(m, min(k + AHEAD, depth - 1));
    UNROLL
    for (int i = 0; i <= STRIP_LINES; i += LINE_FLOATS) {
      __builtin_prefetch(next + min(i, STRIP_LINES - 1));
    }
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      vfloat values = load_partial(from, v * LANES, count - v * LANES, false);
      include(own + v, values);
      store_f32(to + v * LANES, values);
    }
  }
  memset(to, 0, (2 * words_for(depth) - depth) * STRIP_LINES * sizeof(float));
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    extents[v] = own[v];
  }
}

// Lines that lie side by side.
NOINLINE void pack_across(Matrix m, long lines, long padded_lines, long depth, Packed to,
                          float *buffer) {
  for (long first = 0; first < padded_lines; first += STRIP_LINES) {
    Extents extents[STRIP_LINES / LANES];
    vfloat factors[STRIP_LINES / LANES];
    long count = min(STRIP_LINES, padded_lines - first);
    if (first + STRIP_LINES <= lines) {
      copy_strip(submatrix(m, first, 0), STRIP_LINES, depth, buffer, extents);
    } else {
      copy_strip(submatrix(m, first, 0), lines - first, depth, buffer, extents);
    }
    for (long i = 0; i < count; i += LANES) {
      factors[i / LANES] = choose_scales(extents[i / LANES], to.scales + first + i);
    }
    for (long w = 0; w < words_for(depth); w += LANES) {
      for (long i = 0; i < count; i += LANES) {
        float square[LANES * NR];
        float *words = to.is_b ? first_word(to, first + i) + w * NR : square;
        const float *low = buffer + 2 * w * STRIP_LINES + i;
        vfloat factor = factors[i / LANES];
        UNROLL
        for (int k = 0; k < LANES; k++, low += STRIP_LINES) {
          *(vword *)(words + k * NR) =
              to_int16_pairs(load_f32(low), load_f32(low + LANES * STRIP_LINES), factor);
        }
        if (!to.is_b) {
          transpose_lanes(square, NR, first_word(to, first + i) + w, LINE_STRIDE);
        }
      }
    }
  }
}

// The lines are the rows of `m`. They are filled up with zeros to whole register tiles.
INLINE void pack_lines(Matrix m, long lines, long depth, Packed to, float *buffer) {
  long padded_lines = round_up(lines, to.is_b ? NR : MR);
  if (m.column_stride == 1 && !m.column_index) {
    pack_along(m, lines, padded_lines, depth, to, buffer);
  } else {
    pack_across(m, lines, padded_lines, depth, to, buffer);
  }
}
