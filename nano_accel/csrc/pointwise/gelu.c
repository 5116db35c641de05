// GELU and its gradient. One exponential gives both the normal density and its integral.
#include "api/pointwise.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  TASK_SIZE = 16384,
};

// Within 1e-7, by formula 7.1.26 of Abramowitz and Stegun's handbook. `gaussian` is exp(-x^2 / 2).
INLINE vfloat normal_cdf(vfloat x, vfloat gaussian) {
  vfloat t = 1 / (1 + 0.3275911f * 0.70710678f * vabs(x));
  vfloat series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
  vfloat tail = (series * t + 0.254829592f) * (t * 0.5f) * gaussian;
  // PyTorch's 1 + erf rounds such a tail to 0, which keeps a dead unit's gradients exactly 0.
  tail = select_float(tail < 0x1p-25f, (vfloat){0}, tail);
  return select_float(x > 0, 1 - tail, tail);
}

typedef struct {
  const void *input;
  const void *grad_output;  // null in the forward pass
  void *result;
  long count;
  bool bf16;
} Gelu;

static void gelu_task(const void *args, long task, long thread) {
  Gelu g = *(const Gelu *)args;
  long end = min(g.count, (task + 1) * TASK_SIZE);
  for (long i = task * TASK_SIZE; i < end; i += LANES) {
    vfloat x = load(g.input, i, g.bf16);
    vfloat gaussian = vexp_nonpositive(-0.5f * x * x);
    vfloat cdf = normal_cdf(x, gaussian);
    vfloat y = g.grad_output ? load(g.grad_output, i, g.bf16) * (cdf + 0.39894228f * x * gaussian)
                             : x * cdf;
    store(g.result, i, y, g.bf16);
  }
}

void KERNEL(gelu)(const void *input, const void *grad_output, void *result, long count, bool bf16,
                  long threads) {
  Gelu g = {input, grad_output, result, count, bf16};
  parallel_tasks(gelu_task, &g, ceil_div(count, TASK_SIZE), threads);
}
