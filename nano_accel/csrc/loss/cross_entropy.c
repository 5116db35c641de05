// Cross-entropy with its softmax. It keeps two numbers a row, and not the log-probabilities.
#include "api/loss.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  BLOCK = 512,  // values that are summed in float32 before the sum goes on in float64
};

typedef struct {
  CrossEntropy problem;
  float *losses;
  float *normalizers;
} Forward;

INLINE vfloat logits_at(const float *row, int64_t j, int64_t classes) {
  if (j + LANES <= classes) {
    return load_f32(row + j);
  }
  vfloat part = load_partial(row, j, classes - j, false);
  return select_float(first_lanes(classes - j), part, splat(-__builtin_inff()));
}

INLINE float row_maximum(const float *row, int64_t classes) {
  vfloat largest[4];
  UNROLL
  for (int n = 0; n < 4; n++) {
    largest[n] = splat(-__builtin_inff());
  }
  for (int64_t j = 0; j < classes; j += 4 * LANES) {
    UNROLL
    for (int n = 0; n < 4; n++) {
      vfloat value = logits_at(row, j + n * LANES, classes);
      largest[n] = select_float(value > largest[n], value, largest[n]);
    }
  }
  UNROLL
  for (int n = 1; n < 4; n++) {
    largest[0] = select_float(largest[n] > largest[0], largest[n], largest[0]);
  }
  return reduce_max(largest[0])[0];
}

static void forward_row(const void *args, int64_t i, int64_t thread) {
  Forward f = *(const Forward *)args;
  CrossEntropy p = f.problem;
  const float *row = p.logits + i * p.row_stride;
  bool is_ignored = p.labels[i] == p.ignore_index;
  f.losses[i] = f.normalizers[2 * i] = f.normalizers[2 * i + 1] = 0;
  if (is_ignored && p.skips_ignored) {
    return;
  }
  float maximum = row_maximum(row, p.classes);
  double exponentials = 0;
  double logits = 0;
  for (int64_t start = 0; start < p.classes; start += BLOCK) {
    vfloat of_exponentials = {0};
    vfloat of_logits = {0};
    for (int64_t j = start; j < min(p.classes, start + BLOCK); j += LANES) {
      vfloat shifted = logits_at(row, j, p.classes) - maximum;
      of_exponentials += vexp_nonpositive(shifted);
      if (p.smoothing) {
        of_logits += (vfloat)((vint)shifted & first_lanes(p.classes - j));
      }
    }
    exponentials += reduce_sum(of_exponentials)[0];
    logits += reduce_sum(of_logits)[0];
  }
  double log_sum = __builtin_log(exponentials);
  f.normalizers[2 * i] = maximum;
  f.normalizers[2 * i + 1] = log_sum;
  if (!is_ignored) {
    double own = log_sum - (row[p.labels[i]] - maximum);
    f.losses[i] = own * (1 - p.smoothing) + (log_sum - logits / p.classes) * p.smoothing;
  }
}

static int64_t row_cost(const void *args, int64_t i) {
  const CrossEntropy *p = args;
  return p->labels[i] == p->ignore_index && p->skips_ignored ? 1 : 16;
}

// `args` starts with the problem.
static void each_row(TaskBody *body, const void *args, int64_t threads) {
  const CrossEntropy *p = args;
  if (p->classes < BLOCK) {  // weighing such rows would take as long as they do
    parallel_tasks(body, args, p->rows, threads);
  } else {
    parallel_uneven_tasks(body, row_cost, args, p->rows, threads);
  }
}

void KERNEL(cross_entropy_forward)(CrossEntropy problem, float *losses, float *normalizers,
                                   int64_t threads) {
  each_row(forward_row, &(Forward){problem, losses, normalizers}, threads);
}

typedef struct {
  CrossEntropy problem;
  const float *normalizers;
  const float *grad_losses;
  int64_t grad_stride;
  float *grad_logits;
} Backward;

static void backward_row(const void *args, int64_t i, int64_t thread) {
  Backward b = *(const Backward *)args;
  CrossEntropy p = b.problem;
  const float *row = p.logits + i * p.row_stride;
  float *out = b.grad_logits + i * p.classes;
  float maximum = b.normalizers[2 * i];
  float log_sum = b.normalizers[2 * i + 1];
  bool is_ignored = p.labels[i] == p.ignore_index;
  if (is_ignored && log_sum == log_sum) {
    memset(out, 0, p.classes * sizeof(float));
    return;
  }
  float grad = is_ignored ? 0 : b.grad_losses[i * b.grad_stride];
  float uniform = p.smoothing / p.classes;
  for (int64_t j = 0; j < p.classes; j += LANES) {
    vfloat probability = vexp_nonpositive(logits_at(row, j, p.classes) - maximum - log_sum);
    store_partial(out, j, (probability - uniform) * grad, p.classes - j, false);
  }
  if (!is_ignored) {
    out[p.labels[i]] -= (float)(1 - p.smoothing) * grad;
  }
}

void KERNEL(cross_entropy_backward)(CrossEntropy problem, const float *normalizers,
                                    const float *grad_losses, int64_t grad_stride,
                                    float *grad_logits, int64_t threads) {
  Backward b = {problem, normalizers, grad_losses, grad_stride, grad_logits};
  each_row(backward_row, &b, threads);
}
