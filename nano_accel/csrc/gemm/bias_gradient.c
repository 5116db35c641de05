// The gradient of a bias: the sums of a matrix's columns.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK_ROWS = 16,  // that are summed in float32 before the sum goes on in float64
};

typedef struct {
  const void *grad_output;
  long rows;
  long columns;
  bool bf16;
  double *sums;  // [threads][columns]
  long threads;
} BiasGradient;

INLINE void add_rows(const void *matrix, Range rows, long columns, double *sums, bool bf16) {
  for (long top = rows.begin; top < rows.end; top += BLOCK_ROWS) {
    long end = min(rows.end, top + BLOCK_ROWS) * columns;
    for (long j = 0; j < columns; j += LANES) {
      vfloat sum = {0};
      for (long index = top * columns + j; index < end; index += columns) {
        __builtin_prefetch(element(matrix, index + max(BLOCK_ROWS * columns, 4096), bf16));
        sum += load(matrix, index, bf16);
      }
      *(vdouble *)(sums + j) += CONVERT(sum, vdouble);
    }
  }
}

static void sum_thread(const void *args, long thread) {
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

long KERNEL(bias_gradient_workspace)(long columns, long threads) {
  return threads * columns * sizeof(double);
}

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, long rows, long columns,
                           bool bf16, void *workspace, long threads) {
  BiasGradient b = {grad_output, rows, columns, bf16, workspace, threads};
  parallel_threads(sum_thread, &b, threads);
  for (long j = 0; j < columns; j += LANES) {
    vdouble total = {0};
    for (long thread = 0; thread < threads; thread++) {
      total += *(vdouble *)(b.sums + thread * columns + j);
    }
    store_f32(grad_bias + j, CONVERT(total, vfloat));
  }
}
