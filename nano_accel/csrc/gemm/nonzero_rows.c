// Finds the rows of a gradient that are not zero, as those of padding and of ignored labels are.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  CHUNK = 128,          // values between two looks at the result
  TASK_SIZE = 1 << 16,  // values, if the rows are zero
};

INLINE bool has_any(const float *row, long count, bool only_not_finite) {
  for (long start = 0; start < count; start += CHUNK) {
    vuint found = {0};
    for (long j = start; j < min(count, start + CHUNK); j += LANES) {
      vfloat value = load_partial(row, j, count - j, false);
      found |= only_not_finite ? (vuint)is_not_finite(value) : (vuint)vabs(value);
    }
    if (any_bit(found)) {
      return true;
    }
  }
  return false;
}

typedef struct {
  Matrix grad_output;
  Matrix input;
  GemmShape shape;
  long *matters;
  long tasks;
} Scan;

static void scan_task(const void *args, long task, long thread) {
  Scan s = *(const Scan *)args;
  // Rows of zeros take the time, and they come in runs, so the tasks take turns.
  for (long i = task; i < s.shape.rows; i += s.tasks) {
    const float *grad = element(s.grad_output.data, i * s.grad_output.row_stride, false);
    s.matters[i] = grad[0] != 0 || has_any(grad, s.shape.columns, false);
    if (!s.matters[i] && s.input.data) {
      const float *input = element(s.input.data, i * s.input.row_stride, false);
      s.matters[i] = has_any(input, s.shape.depth, true);
    }
  }
}

long KERNEL(nonzero_rows)(Matrix grad_output, Matrix input, GemmShape shape, long *index,
                          long threads) {
  long tasks = tasks_for(shape.rows * (shape.depth + shape.columns), TASK_SIZE, threads);
  parallel_tasks(scan_task, &(Scan){grad_output, input, shape, index, tasks}, tasks,
                 tasks > 1 ? threads : 1);
  long count = 0;
  for (long i = 0; i < shape.rows; i++) {
    if (index[i]) {
      index[count++] = i;
    }
  }
  return count;
}
