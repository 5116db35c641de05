/* A matrix product with a bias. No sum is split between threads, so their number does not change
 * the result. */
#include "panels.h"

/* `bias` and `sums` are float32. */
void multiply(void *a, long a_row, long a_step, long a_bf16, void *b, long b_row, long b_step,
              long b_bf16, float *bias, float *sums, void *out, long out_bf16, long rows, long depth,
              long width, float *scratch, long threads) {
  /* Each thread copies its columns of `b` once, and its rows of `a` once for each block. Many rows
   * are cut as the layers around this one cut them, so that they stay in their core's cache. */
  long pairs = a_bf16 || out_bf16, across = 1, best = -1;
  for (long n = 1; n <= (rows < 2 * width || rows < 8 * BAND * threads ? threads : 1); n++) {
    long copies = width / n + (width / n + WIDTH - 1) / WIDTH * rows * n / threads;
    if (threads % n == 0 && n * COLUMNS <= width && (best < 0 || copies < best)) across = n, best = copies;
  }
  Queue queues[threads];
  Block last[threads];
  for (long part = 0; part < threads; part++) offer(queues + part, 0, 0);
  PARALLEL for (long part = 0; part < threads; part++) {
    long top = cut(rows, ROWS, part / across, threads / across);
    long bottom = cut(rows, ROWS, part / across + 1, threads / across);
    long left = cut(width, COLUMNS, part % across, across);
    long right = cut(width, COLUMNS, part % across + 1, across);
    float *own = scratch + part * SCRATCH;
    if (top < bottom)
      multiply_alone(from((Matrix){a, a_row, a_step, a_bf16}, top, 0),
                     from((Matrix){b, b_row, b_step, b_bf16}, 0, left), bottom - top, depth, right - left,
                     pairs, from((Matrix){bias, 0, 1}, 0, left), from((Matrix){sums, width, 1}, top, left),
                     from((Matrix){out, width, 1, out_bf16}, top, left), own, (Ahead){0}, queues + part, last + part);
    EACH_LEFT(band, owner, 1) multiply_band(last + owner, band, own + DEPTH * WIDTH, (Ahead){0}, &(Ahead){0});
  }
}
