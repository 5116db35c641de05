/* Max pooling of NHWC images. It keeps one byte for each winner, where PyTorch keeps eight. */
#include "vectors.h"

/* Converted in two steps: GCC does a single one lane by lane. */
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#define SIZES                                                                               \
  long count, long height, long width, long channels, long rows, long columns, long size, \
      long stride, long padding, long bf16, long threads

INLINE long most(long a, long b) { return a > b ? a : b; }

/* As in PyTorch, the first of equal values wins, and a NaN wins over all before it. */
void pool(const void *input, void *output, uint8_t *winners, SIZES) {
  PARALLEL for (long line = 0; line < count * rows; line++) {
    long image = line / rows, top = line % rows * stride - padding;
    long i0 = most(0, -top), i1 = least(size, height - top);
    for (long column = 0; column < columns; column++) {
      long left = column * stride - padding, at = (line * columns + column) * channels;
      long j0 = most(0, -left), j1 = least(size, width - left);
      for (long c = 0; c < channels; c += LANES) {
        vec best = (vec){0} - __builtin_inff();
        ints winner = (ints){0} + (int)(i0 * size + j0);
        for (long i = i0; i < i1; i++)
          for (long j = j0; j < j1; j++) {
            vec value = load(input, ((image * height + top + i) * width + left + j) * channels + c, bf16);
            ints wins = (value > best) | is_nan(value);
            best = (vec)pick(wins, (ints)value, (ints)best);
            winner = pick(wins, (ints){0} + (int)(i * size + j), winner);
          }
        store(output, at + c, best, bf16);
        *(bytes *)(winners + at + c) = AS(AS(winner, halves), bytes);
      }
    }
  }
}

/* Each input pixel adds up the gradients of the windows that it won, so it is written once. */
void unpool(void *input, const void *output, const uint8_t *winners, SIZES) {
  PARALLEL for (long line = 0; line < count * height; line++) {
    long image = line / height, y = line % height + padding;
    long r0 = most(0, y - size + stride) / stride, r1 = least(rows, y / stride + 1);
    for (long x = padding, c0 = 0, c1 = 0; x < width + padding; x++) {
      while (c0 * stride + size <= x) c0++;
      while (c1 < columns && c1 * stride <= x) c1++;
      for (long c = 0; c < channels; c += LANES) {
        vec sum = {0};
        for (long row = r0; row < r1; row++)
          for (long column = c0; column < c1; column++) {
            long at = ((image * rows + row) * columns + column) * channels + c;
            ints winner = AS(AS(*(const bytes *)(winners + at), halves), ints);
            int own = (y - row * stride) * size + x - column * stride;
            sum += (vec)((winner == own) & (ints)load(output, at, bf16));
          }
        store(input, (line * width + x - padding) * channels + c, sum, bf16);
      }
    }
  }
}
