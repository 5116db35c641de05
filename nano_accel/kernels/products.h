/* Small matrix products, a patch at a time that is summed in registers, and their transposes. */
#include "vectors.h"

/* The patch is two vectors wide, and as tall as the registers allow. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define ROWS 12
#else
#define ROWS 6
#endif
#define COLUMNS (2 * LANES)

/* Memory that is wanted next: `runs` runs of `bytes`, `apart` from each other. A product fetches a
 * line of it now and then, so that the wait for memory is hidden behind its multiplications. */
typedef struct { const char *run; long at, bytes, apart, runs; } Ahead;

INLINE void fetch_line(Ahead *next) {
  if (next->runs <= 0) return;
  __builtin_prefetch(next->run + next->at);
  if ((next->at += 64) >= next->bytes) next->at = 0, next->run += next->apart, next->runs--;
}

/* Element (i, k) of `a` is at i * a_row + k * a_step. Row k of each half of `b` is at k * b_step.
 * With `pairs`, each word holds two bf16 values that follow each other in depth. */
typedef struct { const float *a, *b[2]; long a_row, a_step, b_step, depth, pairs; Ahead *ahead; } Factors;

INLINE vec add_pairs(vec sum, const float *a, vec b) {
  bits pair = (bits){0} + *(const uint32_t __attribute__((may_alias)) *)a;
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)pair, (__m512bh)b);
#else
  sum += (vec)(pair << 16) * (vec)((bits)b << 16);
  return sum + (vec)(pair & 0xffff0000) * (vec)((bits)b & 0xffff0000);
#endif
}

/* With 16 registers a patch needs all but one, and GCC spills sums unless each stays in its place. */
INLINE vec add_product(vec sum, float a, vec b) {
#if LANES == 8 && defined(__FMA__)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"((vec){a, a, a, a, a, a, a, a}), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE void add_step(Factors *f, int rows, int wide, vec sums[ROWS][2]) {
  vec b[2];
  UNROLL for (int v = 0; v < wide; v++) b[v] = load(f->b[v], 0, 0), f->b[v] += f->b_step;
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < wide; v++) {
    const float *a = f->a + i * f->a_row;
    vec sum = sums[i][v];
    if (f->pairs) sum = add_pairs(sum, a, b[v]);
    else sum = add_product(sum, *a, b[v]);
    KEEP(sum);
    sums[i][v] = sum;
  }
  f->a += f->a_step;
}

/* out = start + a b. `start` may be null, and its rows are `start_row` apart. */
INLINE void patch(Factors f, int rows, int wide, const float *start, long start_row, void *out,
                  long out_row, long bf16) {
  vec sums[ROWS][2];
  UNROLL for (int i = 0; i < rows; i++) {
    __builtin_prefetch(element(out, i * out_row, bf16), 1);
    __builtin_prefetch(element(out, i * out_row + wide * LANES - 1, bf16), 1);
    UNROLL for (int v = 0; v < wide; v++) sums[i][v] = (vec){0};
  }
  long left = f.depth;
  for (; left >= 4; left -= 4) UNROLL for (int k = 0; k < 4; k++) {
    add_step(&f, rows, wide, sums);
    if (f.ahead && k % 2 == 0) fetch_line(f.ahead);
  }
  for (; left > 0; left--) add_step(&f, rows, wide, sums);
  if (start) UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < wide; v++)
    sums[i][v] += load(start, i * start_row + v * LANES, 0);
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < wide; v++)
    store(out, i * out_row + v * LANES, sums[i][v], bf16);
}

INLINE void strip(Factors f, long rows, int wide, float *out, long width, int adds) {
  for (long row = 0, tall; row < rows; row += tall, f.a += tall * f.a_row, out += tall * width) {
    long left = rows - row;
    const float *start = adds ? out : 0;
    /* Two equal patches keep the multipliers busier than a tall one and a flat one. */
    if (left >= ROWS && left != ROWS + 2 && (ROWS < 8 || left != 16)) patch(f, tall = ROWS, wide, start, width, out, width, 0);
    else if (ROWS > 8 && left >= 8) patch(f, tall = 8, wide, start, width, out, width, 0);
    else if (left >= 4) patch(f, tall = 4, wide, start, width, out, width, 0);
    else patch(f, tall = 2, wide, start, width, out, width, 0);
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

/* Takes lanes in turn from the halves of `a` and `b` that begin at lane `n`. */
#define TWO(n) n, n + LANES, n + 1, n + 1 + LANES
#if LANES == 4
#define TURNS(n) TWO(n)
#elif LANES == 8
#define TURNS(n) TWO(n), TWO(n + 2)
#else
#define TURNS(n) TWO(n), TWO(n + 2), TWO(n + 4), TWO(n + 6)
#endif
#ifdef __clang__
#define ZIP(a, b, n) __builtin_shufflevector(a, b, TURNS(n))
#else
#define ZIP(a, b, n) __builtin_shuffle(a, b, (ints){TURNS(n)})
#endif

/* Of LANES rows of LANES words. */
INLINE void transpose_square(const float *from, long from_row, float *to, long to_row) {
  vec r[LANES], next[LANES];
  UNROLL for (int i = 0; i < LANES; i++) r[i] = load(from, i * from_row, 0);
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = ZIP(r[i], r[i + LANES / 2], 0);
      next[2 * i + 1] = ZIP(r[i], r[i + LANES / 2], LANES / 2);
    }
    UNROLL for (int i = 0; i < LANES; i++) r[i] = next[i];
  }
  UNROLL for (int i = 0; i < LANES; i++) store(to, i * to_row, r[i], 0);
}
