// A step of SGD or of RMSprop on float32 tensors, with or without momentum.
#include "api/optim.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  TASK_SIZE = 1 << 15,  // waking a thread takes as long as about so many values do
};

typedef struct {
  const StepTensors *tensors;
  int64_t count;
  int64_t tasks;
  SgdOptions sgd;
  RmspropOptions rmsprop;
} Step;

// Every task has a part of each tensor, which begins at a whole vector.
INLINE Range part_of(StepTensors t, int64_t task, int64_t tasks) {
  return split_aligned(t.count, LANES, task, tasks);
}

INLINE vfloat decayed_gradient(StepTensors t, int64_t i, int64_t count, vfloat param, float decay) {
  vfloat grad = load_partial(t.grad, i, count, false);
  if (decay) {
    grad += decay * param;
  }
  return grad;
}

// It rounds the product first, as PyTorch's two operators do.
INLINE vfloat scaled_state(const float *state, int64_t i, int64_t count, float factor) {
  vfloat scaled = load_partial(state, i, count, false) * factor;
  KEEP_IN_REGISTER(scaled);
  return scaled;
}

// It gives the weights' new values. `count` is how many there are from `i` on.
typedef vfloat Update(const Step *step, StepTensors t, int64_t i, int64_t count, vfloat param);

// `update` is a constant.
INLINE void walk(Update *update, Step step, int64_t task) {
  for (int64_t n = 0; n < step.count; n++) {
    StepTensors t = step.tensors[n];
    Range own = part_of(t, task, step.tasks);
    for (int64_t i = own.begin; i < own.end; i += LANES) {
      vfloat param = load_partial(t.param, i, own.end - i, false);
      store_partial(t.param, i, update(&step, t, i, own.end - i, param), own.end - i, false);
    }
  }
}

INLINE vfloat sgd(const Step *step, StepTensors t, int64_t i, int64_t count, vfloat param) {
  SgdOptions o = step->sgd;
  float lr = o.lr, momentum = o.momentum, share = 1 - o.dampening;
  vfloat direction = decayed_gradient(t, i, count, param, o.weight_decay);
  if (t.exp_avg) {
    vfloat velocity = scaled_state(t.exp_avg, i, count, momentum) + share * direction;
    store_partial(t.exp_avg, i, velocity, count, false);
    if (o.nesterov) {
      direction += momentum * velocity;
    } else {
      direction = velocity;
    }
  }
  return param - lr * direction;
}

INLINE vfloat rmsprop(const Step *step, StepTensors t, int64_t i, int64_t count, vfloat param) {
  RmspropOptions o = step->rmsprop;
  float lr = o.lr, momentum = o.momentum, alpha = o.alpha, share = 1 - o.alpha, eps = o.eps;
  vfloat grad = decayed_gradient(t, i, count, param, o.weight_decay);
  vfloat square = scaled_state(t.exp_avg_sq, i, count, alpha) + share * grad * grad;
  store_partial(t.exp_avg_sq, i, square, count, false);
  vfloat direction = grad / (vsqrt(square) + eps);
  if (t.exp_avg) {
    direction += scaled_state(t.exp_avg, i, count, momentum);
    store_partial(t.exp_avg, i, direction, count, false);
  }
  return param - lr * direction;
}

static void sgd_task(const void *args, int64_t task, int64_t thread) {
  walk(sgd, *(const Step *)args, task);
}

static void rmsprop_task(const void *args, int64_t task, int64_t thread) {
  walk(rmsprop, *(const Step *)args, task);
}

static void run(TaskBody *body, Step step, int64_t threads) {
  int64_t values = 0;
  for (int64_t n = 0; n < step.count; n++) {
    values += step.tensors[n].count;
  }
  step.tasks = tasks_for(values, TASK_SIZE, threads);
  parallel_tasks(body, &step, step.tasks, step.tasks > 1 ? threads : 1);
}

void KERNEL(sgd_step)(const StepTensors *tensors, int64_t count, SgdOptions options,
                      int64_t threads) {
  run(sgd_task, (Step){tensors, count, .sgd = options}, threads);
}

void KERNEL(rmsprop_step)(const StepTensors *tensors, int64_t count, RmspropOptions options,
                          int64_t threads) {
  for (int64_t n = 0; n < count; n++) {
    *tensors[n].step += 1;
  }
  run(rmsprop_task, (Step){tensors, count, .rmsprop = options}, threads);
}
