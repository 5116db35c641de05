/* Convolutions in which each channel has a filter of its own. Filters are [size][size][channels]. */
#include "vectors.h"
#include "windows.h"

#define EACH_TAP(at)                              \
  for (long i = at.top; i < at.bottom; i++)       \
    for (long j = at.left; j < at.right; j++)

INLINE void convolve_line(const void *input, const float *filters, const float *bias, void *output,
                          Windows w, long line, long bf16) {
  for (long column = 0; column < w.columns; column++) {
    Window at = window_at(w, line / w.rows, line % w.rows, column);
    for (long c = 0; c < w.in; c += LANES) {
      vec sum = bias ? load(bias, c, 0) : (vec){0};
      EACH_TAP(at)
        sum += load(input, (at.corner + i * w.width + j) * w.in + c, bf16) * load(filters, (i * w.size + j) * w.in + c, 0);
      store(output, (line * w.columns + column) * w.in + c, sum, bf16);
    }
  }
}

void convolve(const void *input, const float *filters, const float *bias, void *output, WINDOWS, long threads) {
  Windows w = THE_WINDOWS;
  PARALLEL for (long line = 0; line < count * rows; line++)
    bf16 ? convolve_line(input, filters, bias, output, w, line, 1)
         : convolve_line(input, filters, bias, output, w, line, 0);
}

INLINE void back_image(const void *input, const float *filters, const void *gradient, float *pixels,
                       float *taps, Windows w, long bf16) {
  for (long row = 0, place = 0; row < w.rows; row++)
    for (long column = 0; column < w.columns; column++, place += w.in) {
      Window at = window_at(w, 0, row, column);
      EACH_TAP(at) for (long c = 0; c < w.in; c += LANES) {
        long pixel = (at.corner + i * w.width + j) * w.in + c, tap = (i * w.size + j) * w.in + c;
        vec slope = load(gradient, place + c, bf16);
        store(pixels, pixel, load(pixels, pixel, 0) + slope * load(filters, tap, 0), 0);
        store(taps, tap, load(taps, tap, 0) + slope * load(input, pixel, bf16), 0);
      }
    }
}

/* Adds each thread's part of the filters' gradient to its row of `sums`. `scratch` holds an image
 * for each thread. */
void back(const void *input, const float *filters, const void *gradient, void *to_input, float *sums,
          float *scratch, WINDOWS, long threads) {
  Windows w = THE_WINDOWS;
  long values = height * width * in;
  PARALLEL for (long part = 0; part < threads; part++)
    for (long image = count * part / threads; image < count * (part + 1) / threads; image++) {
      float *pixels = scratch + part * values, *taps = sums + part * size * size * in;
      const void *x = element(input, image * values, bf16), *g = element(gradient, image * rows * columns * in, bf16);
      memset(pixels, 0, values * sizeof(float));
      bf16 ? back_image(x, filters, g, pixels, taps, w, 1) : back_image(x, filters, g, pixels, taps, w, 0);
      for (long i = 0; i < values; i += LANES) store(to_input, image * values + i, load(pixels, i, 0), bf16);
    }
}
