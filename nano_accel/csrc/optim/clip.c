// The two passes of clipping by norm, each over all the gradients at once.
#include "api/optim.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK = 512,          // values that are summed in float32, or skipped, together
  TASK_SIZE = 1 << 15,  // waking a thread takes as long as about so many values do
};

typedef struct {
  const Span *spans;
  int64_t count;
  int64_t values;
  int64_t tasks;
  double *sums;  // for each task; null when it scales
  float factor;
} Sweep;

INLINE double squares_of(const float *block, int64_t count) {
  vfloat sums[4] = {0};
  for (int64_t j = 0; j < count; j += 4 * LANES) {
    __builtin_prefetch(block + j + 2 * BLOCK);
    UNROLL
    for (int n = 0; n < 4; n++) {
      vfloat value = load_partial(block, j + n * LANES, count - j - n * LANES, false);
      sums[n] += value * value;
    }
  }
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

// Zeros, as in most rows of an embedding's gradient, are not written back.
INLINE void scale(float *block, int64_t count, float factor) {
  vuint bits = {0};
  for (int64_t j = 0; j < count; j += LANES) {
    __builtin_prefetch(block + j + 2 * BLOCK);
    bits |= (vuint)load_partial(block, j, count - j, false);
  }
  if (any_bit(bits) || !(factor > 0)) {
    for (int64_t j = 0; j < count; j += LANES) {
      store_partial(block, j, load_partial(block, j, count - j, false) * factor, count - j, false);
    }
  }
}

// Its part of all the spans, laid end to end.
static void sweep_task(const void *args, int64_t task, int64_t thread) {
  Sweep s = *(const Sweep *)args;
  Range own = split(s.values, task, s.tasks);
  double sum = 0;
  for (int64_t n = 0, start = 0; n < s.count && start < own.end; start += s.spans[n++].count) {
    int64_t end = min(s.spans[n].count, own.end - start);
    for (int64_t j = max(0, own.begin - start); j < end; j += BLOCK) {
      if (s.sums) {
        sum += squares_of(s.spans[n].data + j, min(BLOCK, end - j));
      } else {
        scale(s.spans[n].data + j, min(BLOCK, end - j), s.factor);
      }
    }
  }
  if (s.sums) {
    s.sums[task] = sum;
  }
}

static int64_t sweep(Sweep s, int64_t threads) {
  for (int64_t n = 0; n < s.count; n++) {
    s.values += s.spans[n].count;
  }
  s.tasks = tasks_for(s.values, TASK_SIZE, threads);
  parallel_tasks(sweep_task, &s, s.tasks, s.tasks > 1 ? threads : 1);
  return s.tasks;
}

double KERNEL(sum_of_squares)(const Span *spans, int64_t count, int64_t threads) {
  double sums[MOST_TASKS_PER_THREAD * threads];
  double total = 0;
  int64_t tasks = sweep((Sweep){.spans = spans, .count = count, .sums = sums}, threads);
  for (int64_t task = 0; task < tasks; task++) {
    total += sums[task];
  }
  return total;
}

void KERNEL(scale_spans)(const Span *spans, int64_t count, double factor, int64_t threads) {
  sweep((Sweep){.spans = spans, .count = count, .factor = factor}, threads);
}
