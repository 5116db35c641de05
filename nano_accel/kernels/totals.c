/* The sums of a matrix's columns, which are the gradient of a bias. LANES divides its width. */
#include "vectors.h"

#define BLOCK 16 /* rows that are summed in float32 before the sum goes on in float64 */

INLINE void add_rows(const void *matrix, long first, long last, long width, double *sums, long bf16) {
  for (; first < last; first += BLOCK)
    for (long c = 0; c < width; c += LANES) {
      vec sum = {0};
      for (long at = first * width + c; at < least(last, first + BLOCK) * width; at += width) {
        __builtin_prefetch(element(matrix, at + most(BLOCK * width, 4096), bf16));
        sum += load(matrix, at, bf16);
      }
      *(doubles *)(sums + c) += AS(sum, doubles);
    }
}

/* `sums` has a row for each thread. */
void add_up(const void *matrix, long rows, long width, long bf16, float *totals, double *sums, long threads) {
  PARALLEL for (long part = 0; part < threads; part++) {
    long first = rows * part / threads, last = rows * (part + 1) / threads;
    double *own = memset(sums + part * width, 0, width * sizeof(double));
    bf16 ? add_rows(matrix, first, last, width, own, 1) : add_rows(matrix, first, last, width, own, 0);
  }
  for (long c = 0; c < width; c += LANES) {
    doubles total = {0};
    for (long part = 0; part < threads; part++) total += *(doubles *)(sums + part * width + c);
    store(totals, c, AS(total, vec), 0);
  }
}
