/* One thread's matrix product, in float32 or in bf16. Each factor is dense along its rows or its
 * columns, and is rounded as it is copied, so a float32 weight needs no bf16 copy of its own.
 *
 * A block of `b` is copied into panels that stay in the second cache, and `a` passes it a few rows
 * at a time. Depth is counted in words: one float, or a pair of bf16 values.
 */
#include "products.h"
#include "tasks.h"

#define DEPTH (LANES == 16 ? 512 : 256) /* of a block of `b`: these CPUs have the larger caches */
#define WIDTH 256
#define BAND 48 /* rows of `a` that are copied at once: whole cache lines, and whole patches */
#define LAST 256 /* rows of `a` during which the next block of `b` is fetched */
#define LINE (DEPTH + 16)
#define SCRATCH (DEPTH * WIDTH + BAND * LINE) /* floats for each thread */

typedef struct { void *data; long row, step, bf16; } Matrix;

INLINE Matrix from(Matrix m, long row, long column) {
  if (m.data) m.data = element(m.data, row * m.row + column * m.step, m.bf16);
  return m;
}

INLINE Matrix turned(Matrix m) { return (Matrix){m.data, m.step, m.row, m.bf16}; }

INLINE Ahead lines_of(Matrix m, long rows, long columns) {
  long size = m.bf16 ? 2 : 4;
  if (rows <= 0 || columns <= 0) return (Ahead){0};
  return m.step == 1 ? (Ahead){m.data, 0, columns * size, m.row * size, rows}
                     : (Ahead){m.data, 0, rows * size, m.step * size, columns};
}

/* Where part `part` of `parts` begins, in whole units. */
INLINE long cut(long size, long unit, long part, long parts) {
  return least(size, (size + unit - 1) / unit * part / parts * unit);
}

/* Makes a version of `function` for each way to get from a factor's type to the product's. */
#define FOR_TYPES(function, m, pairs, ...)                    \
  (!pairs   ? function(m, 0, 0, __VA_ARGS__)                  \
   : m.bf16 ? function(m, 1, 1, __VA_ARGS__) : function(m, 0, 1, __VA_ARGS__))

/* Dense rows, into [lines][LINE], filled up with zeros. */
INLINE void copy_lines(Matrix m, long bf16, long pairs, long rows, long lines, long depth, float *to) {
  for (long i = 0; i < rows; i++, to += LINE) {
    long k = 0, at = i * m.row;
    for (; k + LANES <= depth; k += LANES) {
      __builtin_prefetch(element(m.data, at + 2 * m.row + k, bf16));
      if (pairs) *(halves *)element(to, k, 1) = load_rounded(m.data, at + k, bf16);
      else store(to, k, load(m.data, at + k, 0), 0);
    }
    if (k < depth) store(to, k, load_some(m.data, at + k, depth - k, bf16), pairs);
  }
  memset(to, 0, (lines - rows) * LINE * sizeof(float));
}

/* From dense columns: the words at depth `k` of the rows from `i`, of which `count` exist. */
INLINE vec across(Matrix m, long bf16, long pairs, long i, long count, long k, long depth) {
  long at = k * m.step + i;
  __builtin_prefetch(element(m.data, at + 8 * m.step, bf16));
  if (!pairs) return load_some(m.data, at, count, 0);
  __builtin_prefetch(element(m.data, at + 9 * m.step, bf16));
  if (count >= LANES && k + 1 < depth)
    return (vec)(widened(load_rounded(m.data, at, bf16)) | widened(load_rounded(m.data, at + m.step, bf16)) << 16);
  vec next = load_some(m.data, at + m.step, k + 1 < depth ? count : 0, bf16);
  return (vec)(widened(rounded(load_some(m.data, at, count, bf16))) | widened(rounded(next)) << 16);
}

/* `b`, given turned, into [width / COLUMNS][DEPTH][COLUMNS]. */
INLINE void copy_panels(Matrix b, long bf16, long pairs, long width, long depth, float *to, float *lines) {
  long words = (depth + pairs) >> pairs;
  if (b.step != 1) {
    for (long w = 0; w < words; w++)
      for (long j = 0; j < width; j += COLUMNS) UNROLL for (int v = 0; v < COLUMNS; v += LANES)
        store(to, j * DEPTH + w * COLUMNS + v, across(b, bf16, pairs, j + v, width - j - v, w << pairs, depth), 0);
    return;
  }
  for (long j = 0; j < width; j += COLUMNS) for (long v = 0; v < COLUMNS; v += LANES) {
    copy_lines(from(b, j + v, 0), bf16, pairs, most(0, least(LANES, width - j - v)), LANES, depth, lines);
    for (long w = 0; w < words; w += LANES)
      transpose_square(lines + w, LINE, to + j * DEPTH + w * COLUMNS + v, COLUMNS);
  }
}

/* Into [BAND][LINE] if its rows are dense, else into [BAND / ROWS][LINE][ROWS]. */
INLINE void copy_band(Matrix a, long bf16, long pairs, long rows, long depth, float *to) {
  if (a.step == 1) return copy_lines(a, bf16, pairs, rows, (rows + ROWS - 1) / ROWS * ROWS, depth, to);
  for (long k = 0; k < depth; k += 1 + pairs, to += ROWS) {
    float words[BAND];
    UNROLL for (int i = 0; i < BAND; i += LANES) store(words, i, across(a, bf16, pairs, i, rows - i, k, depth), 0);
    UNROLL for (int i = 0; i < BAND; i += ROWS) memcpy(to + i * LINE, words + i, ROWS * sizeof(float));
  }
}

static __attribute__((noinline)) void one_patch(const float *a, long dense, const float *b, long words,
                                                long pairs, const Matrix *start, const Matrix *out, Ahead *ahead) {
  Ahead next = *ahead; /* a copy stays in registers */
#define PATCH(a_row, a_step, pairs, bf16)                                                     \
  patch((Factors){a, {b, b + LANES}, a_row, a_step, COLUMNS, words, pairs, &next}, ROWS, 2, start->data, \
        start->row, out->data, out->row, bf16)
#define EITHER(pairs, bf16) (dense ? PATCH(LINE, 1, pairs, bf16) : PATCH(1, ROWS, pairs, bf16))
  !pairs ? EITHER(0, 0) : out->bf16 ? EITHER(1, 1) : EITHER(1, 0);
  *ahead = next;
}

/* out = start + a b, where `b` is in panels. */
typedef struct { Matrix a, start, out; const float *b; long rows, depth, width, pairs; } Block;

/* One band of it. `next` is fetched meanwhile, and then `later`. */
static void multiply_band(const Block *own, long n, float *band, Ahead next, Ahead *later) {
  Block t = *own;
  long top = n * BAND, words = (t.depth + t.pairs) >> t.pairs, dense = t.a.step == 1;
  FOR_TYPES(copy_band, from(t.a, top, 0), t.pairs, least(BAND, t.rows - top), t.depth, band);
  for (long i = top; i < least(t.rows, top + BAND); i += ROWS, band += ROWS * LINE)
    for (long j = 0; j < t.width; j += COLUMNS) {
      Matrix first = from(t.start, i, j), place = from(t.out, i, j);
      Ahead *ahead = next.runs || t.rows - i > LAST ? &next : later;
      if (i + ROWS <= t.rows && j + COLUMNS <= t.width) {
        one_patch(band, dense, t.b + j * DEPTH, words, t.pairs, &first, &place, ahead);
        continue;
      }
      float edge[ROWS * COLUMNS];
      one_patch(band, dense, t.b + j * DEPTH, words, t.pairs, &(Matrix){0}, &(Matrix){edge, COLUMNS}, ahead);
      for (long r = 0; r < least(ROWS, t.rows - i); r++)
        for (long c = 0; c < COLUMNS; c += LANES) {
          vec sum = load(edge, r * COLUMNS + c, 0);
          if (first.data) sum += load_some(first.data, r * first.row + c, t.width - j - c, 0);
          store_some(place.data, r * place.row + c, sum, t.width - j - c, place.bf16);
        }
    }
}

/* out = start + a b. A sum deeper than DEPTH words is built up in `sums`, which is float32 and may
 * be `out`. `start` may have no data. `later` is what the caller will read next.
 * Given a `queue`, the last block is left in `shown`, and helpers may take bands of it. */
static void multiply_alone(Matrix a, Matrix b, long rows, long depth, long width, long pairs, Matrix start,
                           Matrix sums, Matrix out, float *scratch, Ahead later, Queue *queue, Block *shown) {
  long blocks = (width + WIDTH - 1) / WIDTH, slices = (depth - 1) / (DEPTH << pairs) + 1;
  float *band = scratch + DEPTH * WIDTH;
  for (long n = 0; n < blocks; n++) {
    long j = cut(width, COLUMNS, n, blocks), wide = cut(width, COLUMNS, n + 1, blocks) - j;
    for (long slice = 0; slice < slices; slice++) {
      long k = cut(depth, 32, slice, slices), deep = cut(depth, 32, slice + 1, slices) - k;
      long deeper = slice + 1 < slices, is_last = !deeper && n + 1 == blocks;
      FOR_TYPES(copy_panels, turned(from(b, k, j)), pairs, wide, deep, scratch, band);
      Block block = {from(a, 0, k), from(slice ? sums : start, 0, j), from(deeper ? sums : out, 0, j),
                     scratch, rows, deep, wide, pairs};
      Ahead then = is_last  ? later
                   : deeper ? lines_of(from(b, k + deep, j), least(deep, depth - k - deep), wide)
                            : lines_of(from(b, 0, j + wide), deep, least(wide, width - j - wide));
      Queue own, *bands = is_last && queue ? *shown = block, queue : &own;
      offer(bands, 0, (rows + BAND - 1) / BAND);
      for (long i; (i = take(bands, 1)) >= 0;) {
        long next = (i + 1) * BAND;
        multiply_band(&block, i, band, lines_of(from(block.a, next, 0), least(BAND, rows - next), deep), &then);
      }
    }
  }
}
