/* A float32 matrix product with a bias. Each factor is dense along its rows or its columns.
 *
 * A block of `b` is copied into panels that stay in the second cache, and `a` passes it a few rows
 * at a time. No sum is split between threads, so their number does not change the result.
 */
#include "products.h"

#define DEPTH 256 /* of a block of `b` */
#define WIDTH 256
#define BAND 48   /* rows of `a` that are copied at once: whole cache lines, and whole patches */
#define LINE (DEPTH + 16)

typedef struct { const float *data; long row, step; } Matrix;

/* Into [width / COLUMNS][depth][COLUMNS], filled up with zeros. */
static void copy_panels(Matrix b, long depth, long width, float *to) {
  long whole = width / COLUMNS * COLUMNS, deep = b.step == 1 ? depth : depth / 4 * 4;
  if (b.step == 1) {
    for (long k = 0; k < depth; k++)
      for (long j = 0; j < whole; j += COLUMNS) {
        __builtin_prefetch(b.data + (k + 4) * b.row + j);
        memcpy(to + j * depth + k * COLUMNS, b.data + k * b.row + j, COLUMNS * sizeof(float));
      }
  } else {
    for (long j = 0; j < whole; j += 4)
      for (long k = 0; k < deep; k += 4) {
        __builtin_prefetch(b.data + (j + 4 + k / 4 % 4) * b.step + k);
        float *panel = to + j / COLUMNS * COLUMNS * depth;
        transpose_four(b.data + j * b.step + k, b.step, panel + k * COLUMNS + j % COLUMNS, COLUMNS);
      }
  }
  for (long j = 0; j < width; j += COLUMNS)
    for (long k = j < whole ? deep : 0; k < depth; k++)
      for (long c = 0; c < COLUMNS; c++)
        to[j * depth + k * COLUMNS + c] = j + c < width ? b.data[k * b.row + (j + c) * b.step] : 0;
}

/* Into [BAND][LINE] if its rows are dense, else into [BAND / ROWS][DEPTH][ROWS]. */
static void copy_band(Matrix a, long rows, long depth, float *to) {
  if (rows % ROWS) memset(to, 0, BAND * LINE * sizeof(float));
  if (a.step == 1) {
    for (long i = 0; i < rows; i++) memcpy(to + i * LINE, a.data + i * a.row, depth * sizeof(float));
    return;
  }
  long whole = rows / ROWS * ROWS;
  for (long k = 0; k < depth; k++) {
    const float *from = a.data + k * a.step;
    for (long i = 0; i <= BAND; i += 16) __builtin_prefetch(from + 8 * a.step + i);
    for (long i = 0; i < whole; i += ROWS) memcpy(to + i * LINE + k * ROWS, from + i, ROWS * sizeof(float));
    for (long i = whole; i < rows; i++) to[whole * LINE + k * ROWS + i - whole] = from[i];
  }
}

static __attribute__((noinline)) void full_patch(const float *a, int dense, const float *b, long depth,
                                                 Matrix start, float *out, long out_row) {
  Factors by_rows = {a, {b, b + LANES}, LINE, 1, COLUMNS, depth};
  Factors by_columns = {a, {b, b + LANES}, 1, ROWS, COLUMNS, depth};
  dense ? patch(by_rows, ROWS, 2, start.data, start.row, out, out_row)
        : patch(by_columns, ROWS, 2, start.data, start.row, out, out_row);
}

/* out = start + a b, where `b` is in panels. */
static void block(Matrix a, const float *b, long rows, long depth, long width, Matrix start,
                  float *out, long out_row, float *band) {
  for (long i = 0; i < rows; i += ROWS) {
    Matrix next = {a.data + i * a.row, a.row, a.step};
    if (i % BAND == 0) copy_band(next, least(BAND, rows - i), depth, band);
    const float *own = band + i % BAND * LINE;
    for (long j = 0; j < width; j += COLUMNS) {
      Matrix first = {start.data ? start.data + i * start.row + j : 0, start.row, 1};
      float *place = out + i * out_row + j, edge[ROWS * COLUMNS];
      if (i + ROWS <= rows && j + COLUMNS <= width) {
        full_patch(own, a.step == 1, b + j * depth, depth, first, place, out_row);
        continue;
      }
      full_patch(own, a.step == 1, b + j * depth, depth, (Matrix){0}, edge, COLUMNS);
      for (long r = 0; r < least(ROWS, rows - i); r++)
        for (long c = 0; c < least(COLUMNS, width - j); c++)
          place[r * out_row + c] = edge[r * COLUMNS + c] + (first.data ? first.data[r * first.row + c] : 0);
    }
  }
}

/* Where part `part` of `parts` begins, in whole units. */
INLINE long cut(long size, long unit, long part, long parts) {
  return least(size, (size + unit - 1) / unit * part / parts * unit);
}

/* `scratch` has DEPTH * WIDTH + BAND * LINE floats for each thread. */
void multiply(const float *a, long a_row, long a_step, const float *b, long b_row, long b_step,
              const float *bias, float *out, long rows, long depth, long width, float *scratch,
              long threads) {
  /* Each thread copies its columns of `b` once, and its rows of `a` once for each block. */
  long across = 1, best = -1;
  for (long n = 1; n <= threads; n++) {
    long copies = width / n + (width / n + WIDTH - 1) / WIDTH * rows * n / threads;
    if (threads % n == 0 && n * COLUMNS <= width && (best < 0 || copies < best)) across = n, best = copies;
  }
  PARALLEL for (long part = 0; part < threads; part++) {
    float *panels = scratch + part * (DEPTH * WIDTH + BAND * LINE);
    long top = cut(rows, ROWS, part / across, threads / across);
    long bottom = cut(rows, ROWS, part / across + 1, threads / across);
    long left = cut(width, COLUMNS, part % across, across);
    long right = cut(width, COLUMNS, part % across + 1, across);
    long blocks = (right - left + WIDTH - 1) / WIDTH, slices = (depth + DEPTH - 1) / DEPTH;
    for (long n = 0; n < blocks && top < bottom; n++) {
      long j = left + cut(right - left, COLUMNS, n, blocks);
      long wide = left + cut(right - left, COLUMNS, n + 1, blocks) - j;
      float *place = out + top * width + j;
      for (long slice = 0; slice < slices; slice++) {
        long k = cut(depth, 16, slice, slices), deep = cut(depth, 16, slice + 1, slices) - k;
        Matrix start = k ? (Matrix){place, width, 1} : (Matrix){bias ? bias + j : 0, 0, 1};
        copy_panels((Matrix){b + k * b_row + j * b_step, b_row, b_step}, deep, wide, panels);
        block((Matrix){a + top * a_row + k * a_step, a_row, a_step}, panels, bottom - top, deep,
              wide, start, place, width, panels + DEPTH * WIDTH);
      }
    }
  }
}
