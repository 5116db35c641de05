// The plainest passes over dense tensors, for which a tape need not return to PyTorch.
#include "api/pointwise.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  TASK_SIZE = 16384,
};

typedef enum {
  COPY,
  ADD,
  EQUAL,
  FINITE
} Pass;

typedef struct {
  Pass pass;
  const float *a;
  const float *b;
  float *out;
  int64_t count;
  int64_t tasks;
  bool *fails;
} Spans;

// Gives the lanes that fail a test.
INLINE vint on_lanes(const Spans *s, Pass pass, int64_t i, int64_t lanes) {
  vfloat a = load_partial(s->a, i, lanes, false);
  if (pass == FINITE) {
    return is_not_finite(a);
  }
  if (pass == EQUAL) {
    return a != load_partial(s->b, i, lanes, false);
  }
  if (pass == ADD) {
    a += load_partial(s->b, i, lanes, false);
  }
  store_partial(s->out, i, a, lanes, false);
  return (vint){0};
}

INLINE void sweep(Spans s, Pass pass, int64_t task) {
  Range vectors = split(ceil_div(s.count, LANES), task, s.tasks);
  int64_t i = vectors.begin * LANES, end = min(vectors.end * LANES, s.count);
  vint fails = {0};
  for (; i + LANES <= end; i += LANES) {
    fails |= on_lanes(&s, pass, i, LANES);
  }
  if (i < end) {
    fails |= on_lanes(&s, pass, i, end - i);
  }
  if (any_bit((vuint)fails)) {
    __atomic_store_n(s.fails, true, __ATOMIC_RELAXED);
  }
}

static void span_task(const void *args, int64_t task, int64_t thread) {
  const Spans *s = args;
  s->pass == COPY    ? sweep(*s, COPY, task)
  : s->pass == ADD   ? sweep(*s, ADD, task)
  : s->pass == EQUAL ? sweep(*s, EQUAL, task)
                     : sweep(*s, FINITE, task);
}

static bool holds(Pass pass, const float *a, const float *b, float *out, int64_t count,
                  int64_t threads) {
  bool fails = false;
  Spans s = {pass, a, b, out, count, tasks_for(count, TASK_SIZE, threads), &fails};
  s.tasks > 1 ? parallel_tasks(span_task, &s, s.tasks, threads) : span_task(&s, 0, 0);
  return !fails;
}

void KERNEL(copy_floats)(const float *a, float *out, int64_t count, int64_t threads) {
  holds(COPY, a, 0, out, count, threads);
}

void KERNEL(add_floats)(const float *a, const float *b, float *out, int64_t count,
                        int64_t threads) {
  holds(ADD, a, b, out, count, threads);
}

bool KERNEL(are_equal)(const float *a, const float *b, int64_t count, int64_t threads) {
  return holds(EQUAL, a, b, 0, count, threads);
}

bool KERNEL(are_finite)(const float *a, int64_t count, int64_t threads) {
  return holds(FINITE, a, 0, 0, count, threads);
}
