// GELU and its gradient.
#include "api/pointwise.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  TASK_SIZE = 16384,
};

typedef struct {
  const void *input;
  const void *grad_output;  // null in the forward pass
  void *result;
  int64_t count;
  bool bf16;
} Gelu;

static void gelu_task(const void *args, int64_t task, int64_t thread) {
  Gelu g = *(const Gelu *)args;
  int64_t end = min(g.count, (task + 1) * TASK_SIZE);
  for (int64_t i = task * TASK_SIZE; i < end; i += LANES) {
    vfloat x = load(g.input, i, g.bf16);
    if (g.grad_output) {
      store(g.result, i, load(g.grad_output, i, g.bf16) * vgelu_derivative(x), g.bf16);
    } else {
      store(g.result, i, vgelu(x), g.bf16);
    }
  }
}

void KERNEL(gelu)(const void *input, const void *grad_output, void *result, int64_t count,
                  bool bf16, int64_t threads) {
  Gelu g = {input, grad_output, result, count, bf16};
  parallel_tasks(gelu_task, &g, ceil_div(count, TASK_SIZE), threads);
}
