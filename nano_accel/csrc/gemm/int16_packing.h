// Scales and rounds blocks of a large product's factors to int16, in the order of its microkernel.
#pragma once

#include "gemm/int16_scales.h"
#include "gemm/microkernel.h"

enum {
  BLOCK_WORDS = BLOCK_DEPTH / 2,
  LINE_STRIDE = BLOCK_WORDS + LINE_FLOATS,  // padded, or the rows would compete for one cache set
  STRIP_LINES = 48,                         // whole cache lines, and whole vectors
  PACKING_FLOATS = STRIP_LINES * BLOCK_DEPTH,
};

// A word pairs two values that are LANES apart in depth, which takes no shuffle. So the depth is
// filled up with zeros to whole pairs of vectors.
INLINE int64_t words_for(int64_t depth) {
  return round_up(depth, 2 * LANES) / 2;
}

// Packed A is [rows][LINE_STRIDE], and packed B is [columns / NR][BLOCK_WORDS][NR].
typedef struct {
  float *words;
  float *scales;
  bool is_b;
} Packed;

INLINE float *first_word(Packed p, int64_t line) {
  return p.words + (p.is_b ? line / NR * NR * BLOCK_WORDS + line % NR : line * LINE_STRIDE);
}

// It prefetches `next` meanwhile.
INLINE void round_line(const float *line, const float *next, int64_t depth, vfloat factor,
                       float *to) {
  int64_t k = 0;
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
NOINLINE void pack_along(Matrix m, int64_t lines, int64_t padded_lines, int64_t depth, Packed to,
                         float *buffer) {
  int64_t words = words_for(depth);
  for (int64_t first = 0; first < padded_lines; first += LANES) {
    vfloat factors =
        choose_scales(extents_of(submatrix(m, first, 0), lines - first, depth), to.scales + first);
    float *rows = to.is_b ? buffer : first_word(to, first);
    for (int64_t i = 0; i < LANES; i++) {
      if (first + i >= lines) {
        memset(rows + i * LINE_STRIDE, 0, words * sizeof(Word));
        continue;
      }
      const float *line = (const float *)m.data + row_offset(m, first + i);
      const float *next = (const float *)m.data + row_offset(m, min(first + i + LANES, lines - 1));
      round_line(line, next, depth, splat(factors[i]), rows + i * LINE_STRIDE);
    }
    for (int64_t w = 0; w < words && to.is_b; w += LANES) {
      transpose_lanes(rows + w, LINE_STRIDE, first_word(to, first) + w * NR, NR);
    }
  }
}

// Copies a strip into [depth][STRIP_LINES]. Where it lies, its rows compete for a few cache sets.
INLINE void copy_strip(Matrix m, int64_t count, int64_t depth, float *to, Extents *extents) {
  enum {
    VECTORS = STRIP_LINES / LANES,
    AHEAD = 12,
  };
  Extents own[VECTORS] = {0};
  for (int64_t k = 0; k < depth; k++, to += STRIP_LINES) {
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
NOINLINE void pack_across(Matrix m, int64_t lines, int64_t padded_lines, int64_t depth, Packed to,
                          float *buffer) {
  for (int64_t first = 0; first < padded_lines; first += STRIP_LINES) {
    Extents extents[STRIP_LINES / LANES];
    vfloat factors[STRIP_LINES / LANES];
    int64_t count = min(STRIP_LINES, padded_lines - first);
    if (first + STRIP_LINES <= lines) {
      copy_strip(submatrix(m, first, 0), STRIP_LINES, depth, buffer, extents);
    } else {
      copy_strip(submatrix(m, first, 0), lines - first, depth, buffer, extents);
    }
    for (int64_t i = 0; i < count; i += LANES) {
      factors[i / LANES] = choose_scales(extents[i / LANES], to.scales + first + i);
    }
    for (int64_t w = 0; w < words_for(depth); w += LANES) {
      for (int64_t i = 0; i < count; i += LANES) {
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
INLINE void pack_lines(Matrix m, int64_t lines, int64_t depth, Packed to, float *buffer) {
  int64_t padded_lines = round_up(lines, to.is_b ? NR : MR);
  if (m.column_stride == 1 && !m.column_index) {
    pack_along(m, lines, padded_lines, depth, to, buffer);
  } else {
    pack_across(m, lines, padded_lines, depth, to, buffer);
  }
}
