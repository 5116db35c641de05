/* Max pooling of NHWC images. It keeps one byte for each winner, where PyTorch keeps eight. */
#include "vectors.h"

/* Converted in two steps: GCC does a single one lane by lane. */
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

typedef struct { long height, width, channels, rows, columns; } Sizes;

#define WINDOW long size, long stride, long padding, long bf16

/* As in PyTorch, the first of equal values wins, and a NaN wins over all before it. */
INLINE void pool_line(const void *input, void *output, uint8_t *winners, long line, Sizes s, WINDOW) {
  long image = line / s.rows, top = line % s.rows * stride - padding;
  long i0 = padding ? most(0, -top) : 0, i1 = padding ? least(size, s.height - top) : size;
  for (long column = 0; column < s.columns; column++) {
    long left = column * stride - padding, at = (line * s.columns + column) * s.channels;
    long j0 = padding ? most(0, -left) : 0, j1 = padding ? least(size, s.width - left) : size;
    long corner = ((image * s.height + top) * s.width + left) * s.channels;
    for (long c = 0; c < s.channels; c += LANES) {
      vec best = (vec){0} - __builtin_inff();
      ints winner = (ints){0} + (int)(i0 * size + j0);
      _Pragma("GCC unroll 2") for (long i = i0; i < i1; i++)
        _Pragma("GCC unroll 2") for (long j = j0; j < j1; j++) {
          vec value = load(input, corner + (i * s.width + j) * s.channels + c, bf16);
          __builtin_prefetch(element(input, corner + ((i + stride) * s.width + j) * s.channels + c, bf16));
          ints wins = (value > best) | is_nan(value);
          best = choose(wins, value, best);
          winner = pick(wins, (ints){0} + (int)(i * size + j), winner);
        }
      store(output, at + c, best, bf16);
      *(bytes *)(winners + at + c) = AS(AS(winner, halves), bytes);
    }
  }
}

/* Each input pixel adds up the gradients of the windows that it won, so it is written once. */
INLINE void unpool_line(void *input, const void *output, const uint8_t *winners, long line, Sizes s,
                        WINDOW) {
  long image = line / s.height, y = line % s.height + padding;
  long r0 = most(0, y - size + stride) / stride, r1 = least(s.rows, y / stride + 1);
  for (long x = padding, c0 = 0, c1 = 0; x < s.width + padding; x++) {
    while (c0 * stride + size <= x) c0++;
    while (c1 < s.columns && c1 * stride <= x) c1++;
    int apart = size <= stride; /* then a pixel is in one window at most */
    for (long c = 0; c < s.channels; c += LANES) {
      vec sum = {0};
      for (long row = r0; row < r1; row++) {
        for (long column = c0; column < c1; column++) {
          long at = ((image * s.rows + row) * s.columns + column) * s.channels + c;
          ints winner = (ints)widened(AS(*(const bytes *)(winners + at), halves));
          int own = (y - row * stride) * size + x - column * stride;
          sum += (vec)((winner == own) & (ints)load(output, at, bf16));
          if (apart) break;
        }
        if (apart) break;
      }
      store(input, (line * s.width + x - padding) * s.channels + c, sum, bf16);
    }
  }
}

/* The usual window, 2 by 2, gets code of its own. */
#define OVER_LINES(name, lines)                                                                   \
  void name(void *input, void *output, uint8_t *winners, long count, long height, long width,     \
            long channels, long rows, long columns, WINDOW, long threads) {                       \
    Sizes s = {height, width, channels, rows, columns};                                           \
    PARALLEL for (long line = 0; line < count * lines; line++)                                    \
      if (size != 2 || stride != 2 || padding)                                                    \
        name##_line(input, output, winners, line, s, size, stride, padding, bf16);                \
      else if (bf16) name##_line(input, output, winners, line, s, 2, 2, 0, 1);                    \
      else name##_line(input, output, winners, line, s, 2, 2, 0, 0);                              \
  }

OVER_LINES(pool, rows)
OVER_LINES(unpool, height)
