/* The steps of one LSTM layer. Sequences don't depend on each other, so a thread takes a few of them
 * through all the steps, with the weights in its cache and without waiting for another thread.
 *
 * `gates` is [steps][count][4][width], in PyTorch's order: input, forget, candidate, output.
 * `cells` is [steps + 1][count][width] in float32, from the first state on. LANES divides `width`.
 * `weights` is in panels of 16 columns, and in bf16 each word holds a pair: see products.h.
 */
#include "products.h"
#include "tasks.h"

#define GAP 16 /* after each row of the left factor, or all would compete for one cache set */

/* A thread takes `group` sequences at once, which is even, and has `room` floats of `scratch`. */
#define SIZES long steps, long count, long width, long bf16, long group, float *scratch, long room, long threads

INLINE vec absolute(vec x) { return (vec)((ints)x & 0x7fffffff); }

INLINE vec sigmoid(vec x) {
  vec small = decay(-absolute(x));
  return choose(x > 0, (vec){0} + 1, small) / (1 + small);
}

/* Near 0 by its series, since the quotient would lose digits there. */
INLINE vec tangent(vec x) {
  vec small = decay(-2 * absolute(x)), far = (1 - small) / (1 + small), s = x * x;
  vec near = x + x * s * (((62.0f / 2835 * s - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3);
  return choose(s < 0.0625f, near, (vec)((bits)far | ((bits)x & 0x80000000)));
}

/* Of an odd number of rows it computes one more. */
static __attribute__((noinline)) void multiply(const float *left, const float *weights, long rows, long depth,
                                               long width, long bf16, float *sums, Ahead next) {
  long words = depth >> bf16, even = rows + rows % 2;
  if (bf16) product((Factors){left, {weights}, words + GAP, 1, 16, words, 1, &next}, 16 * words, even, sums, width, 0);
  else product((Factors){left, {weights}, words + GAP, 1, 16, words, 0, &next}, 16 * words, even, sums, width, 0);
}

INLINE Ahead gates_from(const void *gates, long row, long rows, long width, long bf16) {
  return (Ahead){element(gates, row * 4 * width, bf16), 0, rows * 4 * width * (bf16 ? 2 : 4), 0, 1};
}

/* `gates` comes with the inputs' part of each sum, and leaves with the gates' values.
 * `states` is like `cells`, but in the type of `gates`. */
void run(void *gates, const float *weights, void *states, float *cells, SIZES) {
  long line = (width >> bf16) + GAP, each = count * width;
  EACH_TASK(task, (count + group - 1) / group) {
    long first = task * group, rows = least(group, count - first);
    float *sums = scratch + part * room, *left = sums + group * 4 * width;
    memset(left, 0, group * line * sizeof(float));
    for (long r = 0; r < rows; r++)
      memcpy(left + r * line, element(states, (first + r) * width, bf16), width * (bf16 ? 2 : 4));
    for (long row = first; row < steps * count; row += count) {
      multiply(left, weights, rows, width, 4 * width, bf16, sums, gates_from(gates, row, rows, width, bf16));
      for (long r = 0; r < rows; r++)
        for (long c = 0, at = (row + r) * width; c < width; c += LANES) {
          vec gate[4];
          UNROLL for (int g = 0; g < 4; g++) {
            vec sum = load(gates, 4 * at + g * width + c, bf16) + load(sums, (4 * r + g) * width + c, 0);
            store(gates, 4 * at + g * width + c, gate[g] = g == 2 ? tangent(sum) : sigmoid(sum), bf16);
          }
          vec cell = gate[1] * load(cells, at + c, 0) + gate[0] * gate[2], state = gate[3] * tangent(cell);
          store(cells, each + at + c, cell, 0);
          store(states, each + at + c, state, bf16), store(left + r * line, c, state, bf16);
        }
    }
  }
}

/* From the `gradient` of each step's state to the `slopes` of the gates' sums. `weights` is turned.
 * `to_state` and `to_cell` are float32. They come with the gradients of the last state and cell,
 * and leave with those of the first. */
void run_back(const void *gates, const float *weights, const float *cells, const void *gradient, void *slopes,
              float *to_state, float *to_cell, SIZES) {
  long line = (4 * width >> bf16) + GAP, each = count * width;
  EACH_TASK(task, (count + group - 1) / group) {
    long first = task * group, rows = least(group, count - first);
    float *sums = scratch + part * room, *left = sums + group * width, *carried = to_cell + first * width;
    memset(left, 0, group * line * sizeof(float));
    memcpy(sums, to_state + first * width, rows * width * sizeof(float));
    for (long row = (steps - 1) * count + first; row >= 0; row -= count) {
      for (long r = 0; r < rows; r++)
        for (long c = 0, at = (row + r) * width; c < width; c += LANES) {
          vec gate[4];
          UNROLL for (int g = 0; g < 4; g++) gate[g] = load(gates, 4 * at + g * width + c, bf16);
          __builtin_prefetch(cells + at + c - each), __builtin_prefetch(element(gradient, at + c - each, bf16));
          vec state = load(sums, r * width + c, 0) + load(gradient, at + c, bf16);
          vec shown = tangent(load(cells, each + at + c, 0));
          vec cell = load(carried, r * width + c, 0) + state * gate[3] * (1 - shown * shown);
          vec by[4] = {cell * gate[2], cell * load(cells, at + c, 0), cell * gate[0], state * shown};
          store(carried, r * width + c, cell * gate[1], 0);
          UNROLL for (int g = 0; g < 4; g++) {
            vec slope = by[g] * (g == 2 ? 1 - gate[g] * gate[g] : gate[g] * (1 - gate[g]));
            store(slopes, 4 * at + g * width + c, slope, bf16), store(left + r * line, g * width + c, slope, bf16);
          }
        }
      multiply(left, weights, rows, 4 * width, width, bf16, sums, gates_from(gates, row - count, rows, width, bf16));
    }
    memcpy(to_state + first * width, sums, rows * width * sizeof(float));
  }
}
