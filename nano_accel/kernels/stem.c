/* Convolutions of images with a few channels, as a network's first is. Each thread copies an image
 * into a frame of zeros, so that a tap is one offset. Filters are [size][size][in][out]. */
#include "vectors.h"
#include "windows.h"

#define RUN 8  /* pixels of a line that are computed together; a frame is wider by their windows */
#define TAPS 9 /* whose gradients are summed together; the offsets are filled up to whole groups */

#define FRAMES const long *offsets, float *frames, long line, long room, long threads
#define EACH_IMAGE                                                                          \
  Windows w = THE_WINDOWS;                                                                  \
  long taps = size * size * in, step = stride * in;                                         \
  PARALLEL for (long part = 0; part < threads; part++)                                      \
    for (long image = count * part / threads; image < count * (part + 1) / threads; image++)

static const float *framed(const void *input, Windows w, long image, float *frame, long line) {
  for (long y = 0, values = w.width * w.in; y < w.height; y++)
    for (long x = 0; x < values; x += LANES)
      store(frame, (y + w.padding) * line + w.padding * w.in + x,
            load_some(input, (image * w.height + y) * values + x, values - x, w.bf16), 0);
  return frame;
}

void convolve(const void *input, const float *filters, const float *bias, void *output, WINDOWS, FRAMES) {
  EACH_IMAGE {
    const float *frame = framed(input, w, image, frames + part * room, line);
    for (long row = 0; row < rows; row++)
      for (long column = 0; column < columns; column += RUN)
        for (long c = 0; c < out; c += LANES) {
          const float *corner = frame + row * stride * line + column * step;
          vec sums[RUN], shift = bias ? load(bias, c, 0) : (vec){0};
          UNROLL for (int i = 0; i < RUN; i++) sums[i] = shift;
          for (long t = 0; t < taps; t++)
            UNROLL for (int i = 0; i < RUN; i++) sums[i] += corner[offsets[t] + i * step] * load(filters, t * out + c, 0);
          UNROLL for (int i = 0; i < RUN; i++)
            if (column + i < columns) store(output, ((image * rows + row) * columns + column + i) * out + c, sums[i], bf16);
        }
  }
}

/* Adds each thread's part of the filters' gradient to its own in `sums`. */
void correlate(const void *input, const void *gradient, float *sums, WINDOWS, FRAMES) {
  EACH_IMAGE {
    const float *frame = framed(input, w, image, frames + part * room, line);
    for (long c = 0; c < out; c += LANES)
      for (long t = 0; t < taps; t += TAPS) {
        vec own[TAPS] = {0};
        for (long row = 0, at = image * rows * columns * out + c; row < rows; row++)
          for (long column = 0; column < columns; column++, at += out) {
            vec slope = load(gradient, at, bf16);
            UNROLL for (int i = 0; i < TAPS; i++) own[i] += frame[row * stride * line + column * step + offsets[t + i]] * slope;
          }
        UNROLL for (int i = 0; i < TAPS; i++)
          if (t + i < taps) *(vec *)(sums + (part * taps + t + i) * out + c) += own[i];
      }
  }
}
