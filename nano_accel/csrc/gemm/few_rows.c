// A product of a few rows with a weight, as in generating text. Reading the weight takes most of
// the time, so it is not packed: each result is a dot product with a row of it, where it lies.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  ROWS = 3,  // a register tile has these by COLUMNS
  COLUMNS = 4,
};

typedef struct {
  const float *x;
  const float *weight;
  const float *bias;
  float *out;
  GemmShape shape;
  int64_t tasks;
} Product;

// `rows` is a constant, and so is `left` in all but the last vector.
INLINE void add_products(const float *x, const float *weight[COLUMNS], int64_t depth, int64_t k,
                         int64_t left, int rows, vfloat sums[ROWS][COLUMNS]) {
  vfloat own[ROWS];
  UNROLL
  for (int i = 0; i < rows; i++) {
    own[i] = load_partial(x, i * depth + k, left, false);
  }
  UNROLL
  for (int j = 0; j < COLUMNS; j++) {
    vfloat other = load_partial(weight[j], k, left, false);
    KEEP_IN_REGISTER(other);
    UNROLL
    for (int i = 0; i < rows; i++) {
      sums[i][j] += own[i] * other;
    }
  }
}

// It prefetches `step` floats of `next` for each vector of the depth.
INLINE void dot_tile(const Product *p, int64_t row, int rows, int64_t column, const float *next,
                     int64_t step) {
  GemmShape s = p->shape;
  const float *x = p->x + row * s.depth;
  const float *weight[COLUMNS];
  UNROLL
  for (int j = 0; j < COLUMNS; j++) {
    weight[j] = p->weight + min(column + j, s.columns - 1) * s.depth;
  }
  vfloat sums[ROWS][COLUMNS] = {0};
  int64_t whole = s.depth / LANES * LANES;
  if (whole < s.depth) {
    add_products(x, weight, s.depth, whole, s.depth - whole, rows, sums);
  }
  for (int64_t k = 0; k < whole; k += LANES, next += step) {
    __builtin_prefetch(next);
    __builtin_prefetch(next + step / 2);
    add_products(x, weight, s.depth, k, LANES, rows, sums);
  }
  UNROLL
  for (int j = 0; j < COLUMNS; j++) {
    UNROLL
    for (int i = 0; i < rows; i++) {
      if (column + j < s.columns) {
        float bias = p->bias ? p->bias[column + j] : 0;
        p->out[(row + i) * s.columns + column + j] = reduce_sum(sums[i][j])[0] + bias;
      }
    }
  }
}

// The tiles of a column share the prefetching of the next column's weights.
static void product_task(const void *args, int64_t task, int64_t thread) {
  const Product *p = args;
  GemmShape s = p->shape;
  Range own = split_aligned(s.columns, COLUMNS, task, p->tasks);
  int64_t step = ceil_div(COLUMNS * LANES, ceil_div(s.rows, ROWS));
  for (int64_t column = own.begin; column < own.end; column += COLUMNS) {
    const float *next = p->weight + (column + COLUMNS) * s.depth;
    for (int64_t row = 0; row < s.rows; row += ROWS, next += s.depth / LANES * step) {
      UNROLL
      for (int rows = 1; rows <= ROWS; rows++) {
        if (rows == min(ROWS, s.rows - row)) {
          dot_tile(p, row, rows, column, next, step);
        }
      }
    }
  }
}

void KERNEL(few_rows_gemm)(const float *x, const float *weight, const float *bias, float *out,
                           GemmShape shape, int64_t threads) {
  int64_t turns = ceil_div(shape.columns, COLUMNS * threads);
  Product p = {x, weight, bias, out, shape, threads * min(turns, MOST_TASKS_PER_THREAD)};
  parallel_tasks(product_task, &p, p.tasks, threads);
}
