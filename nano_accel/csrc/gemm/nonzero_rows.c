// Finds the rows of a gradient that are not zero, as those of padding and of ignored labels are.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  CHUNK = 128,            // values between two looks at the result
  TASK_SIZE = 1 << 13,    // values, if the rows are zero
  FEWEST_ROWS = 1 << 10,  // for threads to share the first look at each
};

INLINE bool has_any(const float *row, int64_t count, bool only_not_finite) {
  for (int64_t start = 0; start < count; start += CHUNK) {
    vuint found = {0};
    for (int64_t j = start; j < min(count, start + CHUNK); j += LANES) {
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
  int64_t *marks;  // for each row: MATTERS, IS_ZERO or UNKNOWN
  const int64_t *cuts;
  int64_t glancing;  // threads
} Scan;

enum {
  IS_ZERO,
  MATTERS,
  UNKNOWN
};

INLINE const float *row_of(Matrix m, const Scan *s, int64_t i) {
  const int64_t *index = s->grad_output.row_index;
  return element(m.data, (index ? index[i] : i) * m.row_stride, false);
}

static void glance_thread(const void *args, int64_t thread) {
  const Scan *s = args;
  Range own = split(s->shape.rows, thread, s->glancing);
  for (int64_t i = own.begin; i < own.end; i++) {
    __builtin_prefetch(row_of(s->grad_output, s, min(i + 16, own.end - 1)));
    vfloat first = load_partial(row_of(s->grad_output, s, i), 0, s->shape.columns, false);
    s->marks[i] = any_bit((vuint)vabs(first)) ? MATTERS : UNKNOWN;
  }
}

static int64_t row_cost(const void *args, int64_t i) {
  return ((const Scan *)args)->marks[i] == UNKNOWN;
}

static void scan_task(const void *args, int64_t task, int64_t thread) {
  const Scan *s = args;
  for (int64_t i = s->cuts[task]; i < s->cuts[task + 1]; i++) {
    if (s->marks[i] == UNKNOWN) {
      s->marks[i] = has_any(row_of(s->grad_output, s, i), s->shape.columns, false) ||
                    (s->input.data && has_any(row_of(s->input, s, i), s->shape.depth, true));
    }
  }
}

// Most rows that matter show it at once. The others take the time, so those are shared out.
int64_t KERNEL(nonzero_rows)(Matrix grad_output, Matrix input, GemmShape shape, int64_t most,
                             int64_t all_rows, int64_t *index, int64_t threads) {
  int64_t cuts[MOST_TASKS_PER_THREAD * threads + 1];
  Scan s = {grad_output, input, shape, index, cuts, threads};
  if (shape.rows >= FEWEST_ROWS) {
    parallel_threads(glance_thread, &s, threads);
  } else {
    s.glancing = 1;
    glance_thread(&s, 0);
  }
  int64_t unknown = 0;
  for (int64_t i = 0; i < shape.rows; i++) {
    unknown += index[i] == UNKNOWN;
  }
  if (unknown) {
    int64_t tasks = tasks_for(unknown * (shape.depth + shape.columns), TASK_SIZE, threads);
    split_by_cost(row_cost, &s, shape.rows, tasks, cuts);
    tasks > 1 ? parallel_tasks(scan_task, &s, tasks, threads) : scan_task(&s, 0, 0);
  }
  int64_t count = 0;
  for (int64_t i = 0; i < shape.rows; i++) {
    if (index[i] == MATTERS) {
      index[count++] = grad_output.row_index ? grad_output.row_index[i] : i;
    }
  }
  if (count > 0 && count <= most) {
    return count;
  }
  for (int64_t i = 0; i < all_rows; i++) {
    index[i] = i;
  }
  return all_rows;
}
