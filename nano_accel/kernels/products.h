/* Small matrix products, a patch at a time that is summed in registers, and their transposes. */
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

INLINE void strip(Factors f, long rows, int wide, float *out, long width, int adds) {
  for (long row = 0, tall; row < rows; row += tall, f.a += tall * f.a_row, out += tall * width) {
    long left = rows - row;
    const float *start = adds ? out : 0;
    /* Two patches of 4 rows keep the multipliers busier than one of 6 and one of 2. */
    if (left >= ROWS && left != ROWS + 2) patch(f, tall = ROWS, wide, start, width, out, width);
    else if (left >= 4) patch(f, tall = 4, wide, start, width, out, width);
    else patch(f, tall = 2, wide, start, width, out, width);
  }
}

/* For an even number of rows. `b` is in panels of 16 columns, `panel` apart. */
INLINE void product(Factors f, long panel, long rows, float *out, long width, int adds) {
  const float *b = f.b[0];
  for (long column = 0; column < width; column += COLUMNS) {
    f.b[0] = b + column / 16 * panel + column % 16;
    f.b[1] = f.b[0] + (LANES == 16 ? panel : LANES);
    LANES < 16 || column + LANES < width ? strip(f, rows, 2, out + column, width, adds)
                                         : strip(f, rows, 1, out + column, width, adds);
  }
}

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

#ifdef __clang__
#define MIX __builtin_shufflevector
#else
#define MIX(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

INLINE void transpose_four(const float *from, long from_row, float *to, long to_row) {
  four r[4];
  UNROLL for (int i = 0; i < 4; i++) r[i] = *(const four *)(from + i * from_row);
  four low01 = MIX(r[0], r[1], 0, 4, 1, 5), high01 = MIX(r[0], r[1], 2, 6, 3, 7);
  four low23 = MIX(r[2], r[3], 0, 4, 1, 5), high23 = MIX(r[2], r[3], 2, 6, 3, 7);
  *(four *)to = MIX(low01, low23, 0, 1, 4, 5);
  *(four *)(to + to_row) = MIX(low01, low23, 2, 3, 6, 7);
  *(four *)(to + 2 * to_row) = MIX(high01, high23, 0, 1, 4, 5);
  *(four *)(to + 3 * to_row) = MIX(high01, high23, 2, 3, 6, 7);
}
