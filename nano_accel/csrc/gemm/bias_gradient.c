// The gradient of a bias: the sums of a matrix's columns.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK_ROWS = 16,  // that are summed in float32 before the sum goes on in float64
};

typedef struct {
  const void *grad_output;
  int64_t rows;
  int64_t columns;
  bool bf16;
  double *sums;  // [threads][columns]
  int64_t threads;
} BiasGradient;

INLINE void add_rows(const void *matrix, Range rows, int64_t columns, double *sums, bool bf16) {
  for (int64_t top = rows.begin; top < rows.end; top += BLOCK_ROWS) {
    int64_t end = min(rows.end, top + BLOCK_ROWS) * columns;
    for (int64_t j = 0; j < columns; j += LANES) {
      vfloat sum = {0};
      for (int64_t index = top * columns + j; index < end; index += columns) {
        __builtin_prefetch(element(matrix, index + max(BLOCK_ROWS * columns, 4096), bf16));
        sum += load(matrix, index, bf16);
      }
      *(vdouble *)(sums + j) += CONVERT(sum, vdouble);
    }
  }
}

static void sum_thread(const void *args, int64_t thread) {
  const BiasGradient *b = args;
  Range rows = split(b->rows, thread, b->threads);
  double *sums = b->sums + thread * b->columns;
  memset(sums, 0, b->columns * sizeof(double));
  if (b->bf16) {
    add_rows(b->grad_output, rows, b->columns, sums, true);
  } else {
    add_rows(b->grad_output, rows, b->columns, sums, false);
  }
}

int64_t KERNEL(bias_gradient_workspace)(int64_t columns, int64_t threads) {
  return threads * columns * sizeof(double);
}

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, int64_t rows, int64_t columns,
                           bool bf16, void *workspace, int64_t threads) {
  BiasGradient b = {grad_output, rows, columns, bf16, workspace, threads};
  parallel_threads(sum_thread, &b, threads);
  for (int64_t j = 0; j < columns; j += LANES) {
    vdouble total = {0};
    for (int64_t thread = 0; thread < threads; thread++) {
      total += *(vdouble *)(b.sums + thread * columns + j);
    }
    store_f32(grad_bias + j, CONVERT(total, vfloat));
  }
}
