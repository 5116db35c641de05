/* The innermost loop of a matrix product: a patch of the result, summed in registers. */
#include "vectors.h"

/* The patch is two vectors wide, and as tall as the registers allow. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define ROWS 12
#else
#define ROWS 6
#endif
#define COLUMNS (2 * LANES)

/* Holds a sum in its register. Left alone, GCC loads far ahead and runs out of them. */
#if defined(__x86_64__)
#define KEEP(sum) __asm__ volatile("" : "+v"(sum))
#elif defined(__aarch64__)
#define KEEP(sum) __asm__ volatile("" : "+w"(sum))
#else
#define KEEP(sum)
#endif

/* Element (i, k) of `a` is at i * a_row + k * a_step. Row k of each half of `b` is at k * b_step. */
typedef struct { const float *a, *b[2]; long a_row, a_step, b_step, depth; } Factors;

INLINE void add_step(Factors *f, int rows, int wide, vec sums[ROWS][2]) {
  vec b[2];
  UNROLL for (int v = 0; v < wide; v++) b[v] = load(f->b[v], 0, 0), f->b[v] += f->b_step;
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < wide; v++) {
    vec sum = sums[i][v] + f->a[i * f->a_row] * b[v];
    KEEP(sum);
    sums[i][v] = sum;
  }
  f->a += f->a_step;
}

/* out = start + a b. `start` may be null, and its rows are `start_row` apart. */
INLINE void patch(Factors f, int rows, int wide, const float *start, long start_row, float *out,
                  long out_row) {
  vec sums[ROWS][2];
  UNROLL for (int i = 0; i < rows; i++) {
    __builtin_prefetch(out + i * out_row, 1);
    __builtin_prefetch(out + i * out_row + wide * LANES - 1, 1);
    UNROLL for (int v = 0; v < wide; v++) sums[i][v] = (vec){0};
  }
  long left = f.depth;
  for (; left >= 4; left -= 4) UNROLL for (int k = 0; k < 4; k++) add_step(&f, rows, wide, sums);
  for (; left > 0; left--) add_step(&f, rows, wide, sums);
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < wide; v++) {
    if (start) sums[i][v] += load(start, i * start_row + v * LANES, 0);
    store(out, i * out_row + v * LANES, sums[i][v], 0);
  }
}
