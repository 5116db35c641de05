// `small_gemm` in block-scaled int16, for one block of the depth. Its callers round the factors
// themselves, so that one rounding serves many products. A word holds two neighbours in depth.
//
// As in the large product, a register tile runs in float32 if one of its rows or columns has only
// small sums. A line that can't be scaled is rounded to zeros, and so is among those.
#pragma once

#include "gemm/int16_scales.h"
#include "gemm/microkernel.h"

enum {
  MOST_FAILURES = 3,  // of tiles one after another. The rest of the product is not tried in int16
  RUN = 8,            // words of a row that lie together
};

// A is [depth / RUN][rows][RUN] in words, or [depth][rows] if it is transposed, so that a register
// tile's are at fixed offsets. B is [columns / PANEL_WIDTH][depth][PANEL_WIDTH]. The strides are
// those of the first two dimensions.
typedef struct {
  float *scales;
  float *words;
  int64_t line_stride;
  int64_t depth_stride;
} Rounded;

INLINE int64_t rounded_floats(int64_t lines, int64_t depth) {
  return round_up(lines, PANEL_WIDTH) * (1 + ceil_div(depth, 2));
}

// The next three lay a factor out in `room`. Here A has contiguous rows, and 16 divides the depth.
INLINE Rounded rows_in(float *room, int64_t rows) {
  return (Rounded){room, room + round_up(rows, PANEL_WIDTH), RUN, rows * RUN};
}

// A is transposed, and 16 divides its rows.
INLINE Rounded transposed_rows_in(float *room, int64_t rows) {
  return (Rounded){room, room + rows, 1, rows};
}

// B, whose columns 16 divides.
INLINE Rounded panels_in(float *room, int64_t columns, int64_t depth) {
  return (Rounded){room, room + columns, PANEL_WIDTH * ceil_div(depth, 2), PANEL_WIDTH};
}

INLINE Rounded from_row(Rounded a, int64_t row) {
  a.scales += row;
  a.words += row * a.line_stride;
  return a;
}

INLINE Rounded from_column_on(Rounded b, int64_t column) {
  b.scales += column;
  b.words += column / PANEL_WIDTH * b.line_stride + column % PANEL_WIDTH;
  return b;
}

NOINLINE void round_rows(const float *from, int64_t stride, int64_t rows, int64_t depth,
                         Rounded to) {
  for (int64_t first = 0; first < rows; first += LANES) {
    Matrix lines = row_major(from + first * stride, stride, false);
    vfloat factors = choose_scales(extents_of(lines, rows - first, depth), to.scales + first);
    for (int64_t i = first; i < min(rows, first + LANES); i++) {
      float *words = to.words + i * to.line_stride;
      vfloat factor = splat(factors[i - first]);
      for (int64_t k = 0; k < depth; k += 2 * RUN, words += to.depth_stride) {
        if (__builtin_expect(factor[0] == 0, 0)) {
          memset(words, 0, RUN * sizeof(Word));
        } else {
          round_neighbours(from + i * stride + k, factor, words);
        }
      }
    }
  }
}

// PANEL_WIDTH lines that lie side by side.
NOINLINE void round_panel(const float *from, int64_t stride, int64_t depth, Rounded to) {
  enum {
    VECTORS = PANEL_WIDTH / LANES
  };
  Extents extents[2][VECTORS] = {0};
  for (int64_t k = 0; k < depth; k += 2) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      include(extents[0] + v, load_f32(from + k * stride + v * LANES));
      if (k + 1 < depth) {
        include(extents[1] + v, load_f32(from + (k + 1) * stride + v * LANES));
      }
    }
  }
  vfloat factors[VECTORS];
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    Extents both = {extents[0][v].squares + extents[1][v].squares,
                    max_int(extents[0][v].largest, extents[1][v].largest)};
    factors[v] = choose_scales(both, to.scales + v * LANES);
  }
  for (int64_t k = 0; k < depth; k += 2, from += 2 * stride, to.words += to.depth_stride) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      vfloat high = k + 1 < depth ? load_f32(from + stride + v * LANES) : (vfloat){0};
      vuint pairs = to_int16_pairs(load_f32(from + v * LANES), high, factors[v]);
      *(vword *)(to.words + v * LANES) = pairs & (vuint)(factors[v] != 0);
    }
  }
}

INLINE void round_transposed_rows(const float *from, int64_t stride, int64_t rows, int64_t depth,
                                  Rounded to) {
  for (int64_t i = 0; i < rows; i += PANEL_WIDTH) {
    round_panel(from + i, stride, depth, from_row(to, i));
  }
}

INLINE void round_columns(const float *from, int64_t stride, int64_t panel_stride, int64_t columns,
                          int64_t depth, Rounded to) {
  for (int64_t j = 0; j < columns; j += PANEL_WIDTH, from += panel_stride) {
    round_panel(from, stride, depth, from_column_on(to, j));
  }
}

// As the arguments of `small_gemm`, with the factors in both forms.
typedef struct {
  Operands floats;
  int64_t panel_stride;
  Rounded a;
  Rounded b;
  int64_t rows;
  int64_t columns;
  float *out;
  bool accumulate;
  // If there is `noise`, which is shaped like `out`, each result adds its rounding error's variance
  // to it, times the square of `gain`.
  float *noise;
  float gain;
} SmallProduct;

INLINE void add_word(vuint sums[MR][2], int rows, const Word *a, int64_t line_stride,
                     const float *b, int64_t second) {
  vuint columns[2] = {*(const vword *)b, *(const vword *)(b + second)};
  UNROLL
  for (int i = 0; i < rows; i++) {
    update_row(sums[i], (vuint){0} + a[i * line_stride], columns);
  }
}

// `rows` and `is_transposed` are constants.
INLINE void sum_words(Rounded a, bool is_transposed, const float *b, int64_t second, int64_t words,
                      int rows, Prefetch *prefetch, vuint to[MR][2]) {
  vuint sums[MR][2];
  UNROLL
  for (int i = 0; i < rows; i++) {
    sums[i][0] = sums[i][1] = (vuint){0};
  }
  const Word *word = (const Word *)a.words;
  for (; words >= RUN; words -= RUN, b += RUN * PANEL_WIDTH) {
    prefetch_next_line(prefetch);
    prefetch_next_line(prefetch);
    UNROLL
    for (int k = 0; k < RUN; k++) {
      add_word(sums, rows, is_transposed ? word : word + k, is_transposed ? 1 : RUN,
               b + k * PANEL_WIDTH, second);
      if (is_transposed || k == RUN - 1) {
        word += a.depth_stride;
        OPAQUE(word);
      }
    }
  }
  for (; is_transposed && words > 0; words--, word += a.depth_stride, b += PANEL_WIDTH) {
    add_word(sums, rows, word, 1, b, second);
  }
  UNROLL
  for (int i = 0; i < rows; i++) {
    to[i][0] = sums[i][0];
    to[i][1] = sums[i][1];
  }
}

// The bits that show a large sum, once SMALLEST_TRUSTED has been added to it.
#define LARGE_BITS ((vuint){0} - 2 * SMALLEST_TRUSTED)

INLINE bool all_lines_are_large(vuint sums[MR][2], int rows) {
  vuint columns[2] = {0};
  UNROLL
  for (int i = 0; i < rows; i++) {
    vuint shifted[2] = {sums[i][0] + SMALLEST_TRUSTED, sums[i][1] + SMALLEST_TRUSTED};
    if (!share_a_bit(shifted[0] | shifted[1], LARGE_BITS)) {
      return false;
    }
    columns[0] |= shifted[0];
    columns[1] |= shifted[1];
  }
  return !sign_bits(((columns[0] & LARGE_BITS) == 0) | ((columns[1] & LARGE_BITS) == 0));
}

// Some rows and columns of a tile, with a bit for each.
typedef struct {
  uint32_t rows;
  uint32_t columns;
} Doubts;

// Those in which no sum is large.
INLINE Doubts doubts_left(Doubts doubts, vuint sums[MR][2], int64_t rows) {
  for (int64_t i = 0; i < rows; i++) {
    uint32_t large = 0;
    UNROLL
    for (int v = 0; v < 2; v++) {
      large |= sign_bits(((sums[i][v] + SMALLEST_TRUSTED) & LARGE_BITS) != 0) << v * LANES;
    }
    doubts.columns &= ~large;
    doubts.rows &= ~((uint32_t)(large != 0) << i);
  }
  return doubts;
}

// For a tile in which some line has only small sums. That does no harm if the line is all zeros,
// or meets only zeros, or if large terms cancel in it, which the parts of its sums show.
NOINLINE bool is_accurate(vuint sums[MR][2], Rounded a, Rounded b, int64_t second, int64_t words,
                          int64_t rows, int64_t vectors) {
  Doubts doubts = {0};
  bool is_rounded = true;
  for (int64_t i = 0; i < rows; i++) {
    doubts.rows |= (uint32_t)(a.scales[i] != 0) << i;
    is_rounded &= a.scales[i] == a.scales[i];
  }
  for (int64_t v = 0; v < vectors; v++) {
    vfloat scales = load_f32(b.scales + v * LANES);
    doubts.columns |= sign_bits((vint)scales != 0) << v * LANES;
    is_rounded &= !sign_bits(is_nan(scales));
  }
  if (!is_rounded || !doubts.rows || !doubts.columns) {
    return is_rounded;
  }
  doubts = doubts_left(doubts, sums, rows);
  bool is_transposed = a.line_stride == 1;
  for (int64_t first = 0; first < words && (doubts.rows | doubts.columns); first += RUN) {
    const Word *run =
        (const Word *)a.words + (is_transposed ? first : first / RUN) * a.depth_stride;
    vuint parts[MR][2];
    for (int64_t i = 0; i < rows; i++) {
      vuint own[MR][2];
      own[0][0] = own[0][1] = (vuint){0};
      for (int64_t k = 0; k < min(RUN, words - first); k++) {
        const Word *word = run + i * a.line_stride + k * (is_transposed ? a.depth_stride : 1);
        add_word(own, 1, word, 0, b.words + (first + k) * PANEL_WIDTH, second);
      }
      memcpy(parts[i], own[0], sizeof own[0]);
    }
    doubts = doubts_left(doubts, parts, rows);
  }
  return !(doubts.rows | doubts.columns);
}

INLINE int64_t vectors_at(const SmallProduct *p, int64_t left) {
  return LANES < PANEL_WIDTH || left + LANES < p->columns ? 2 : 1;
}

// False if the tile needs float32. A lone last vector is summed twice.
INLINE bool int16_tile(const SmallProduct *p, bool is_transposed, int64_t top, int64_t left,
                       int rows, Prefetch *prefetch) {
  Rounded a = from_row(p->a, top);
  Rounded b = from_column_on(p->b, left);
  int64_t vectors = vectors_at(p, left);
  int64_t second = LANES < PANEL_WIDTH ? LANES : (vectors - 1) * b.line_stride;
  vuint sums[MR][2];
  int64_t words =
      is_transposed ? ceil_div(p->floats.depth, 2) : round_up(p->floats.depth, 2 * RUN) / 2;
  sum_words(a, is_transposed, b.words, second, words, rows, prefetch, sums);
  if (__builtin_expect(!all_lines_are_large(sums, rows), 0) &&
      !is_accurate(sums, a, b, second, words, rows, vectors)) {
    return false;
  }
  int64_t stride = p->columns;
  float *out = p->out + top * stride + left;
  bool accumulate = p->accumulate;
  vfloat scales[2] = {load_f32(b.scales), load_f32(b.scales + (vectors - 1) * LANES)};
  UNROLL
  for (int i = 0; i < rows; i++, out += stride) {
    float scale = a.scales[i];
    UNROLL
    for (int v = 0; v < 2; v++) {
      if (v < vectors) {
        vfloat values = CONVERT((vint)sums[i][v], vfloat) * scale * scales[v];
        if (accumulate) {
          values += load_f32(out + v * LANES);
        }
        store_f32(out + v * LANES, values);
      }
    }
  }
  if (p->noise) {
    float *noise = p->noise + top * stride + left;
    for (int64_t v = 0; v < vectors; v++) {
      vfloat unit = scales[v] * (p->gain * LARGEST_NORM * 0.41f);  // over the root of 6
      UNROLL
      for (int i = 0; i < rows; i++) {
        vfloat deviation = unit * a.scales[i];
        *(vfloat *)(noise + i * stride + v * LANES) += deviation * deviation;
      }
    }
  }
  return true;
}

NOINLINE void float32_tiles(const SmallProduct *p, int64_t top, int64_t left, int64_t rows) {
  Operands in = p->floats;
  in.prefetch = NULL;
  in.bf16_pairs = false;
  in.a += top * in.a_row_stride;
  in.b[0] += left / PANEL_WIDTH * p->panel_stride + left % PANEL_WIDTH;
  in.b[1] = in.b[0] + (LANES == PANEL_WIDTH ? p->panel_stride : LANES);
  float *out = p->out + top * p->columns + left;
  if (vectors_at(p, left) == 2) {
    tile_column(in, rows, 2, out, p->columns, p->accumulate);
  } else {
    tile_column(in, rows, 1, out, p->columns, p->accumulate);
  }
}

INLINE bool int16_tiles(const SmallProduct *p, bool is_transposed, Prefetch *prefetch) {
  int64_t failures = 0;
  for (int64_t left = 0; left < p->columns; left += NR) {
    int64_t top = 0;
    while (top < p->rows && failures < MOST_FAILURES) {
      int64_t rows = p->rows - top;
      int64_t height = rows >= MR && rows != MR + 2 ? MR : rows >= 4 ? 4 : 2;
      bool is_done = height == MR  ? int16_tile(p, is_transposed, top, left, MR, prefetch)
                     : height == 4 ? int16_tile(p, is_transposed, top, left, 4, prefetch)
                                   : int16_tile(p, is_transposed, top, left, 2, prefetch);
      failures = is_done ? 0 : failures + 1;
      if (!is_done) {
        float32_tiles(p, top, left, height);
      }
      top += height;
    }
    if (top < p->rows) {
      float32_tiles(p, top, left, p->rows - top);
    }
  }
  return failures < MOST_FAILURES;
}

// False if it has ended in float32, as products of similar factors are likely to.
NOINLINE bool small_int16_gemm(const SmallProduct *p) {
  Prefetch own = p->floats.prefetch ? *p->floats.prefetch : (Prefetch){0};  // stays in registers
  bool is_int16 = p->a.line_stride == 1 ? int16_tiles(p, true, &own) : int16_tiles(p, false, &own);
  if (p->floats.prefetch) {
    *p->floats.prefetch = own;
  }
  return is_int16;
}
