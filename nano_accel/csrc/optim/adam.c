// A step of Adam or AdamW on float32 tensors.
//
// A block is idle if its gradient, exp_avg and exp_avg_sq are all zero, as in the rows of an
// embedding that no batch has used. The step changes nothing there but for weight decay, so such a
// block is only read. With flags that are kept between steps, it is not even read.
//
// With a mask, a vector whose weights are all pruned is likewise only read.
#include "api/optim.h"
#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  BLOCK = 64,  // values that are skipped together, or sent together
  PREFETCH_DISTANCE = 512,
  MASKED_BLOCK = 512,
  TASKS_PER_THREAD = 12,
  TASK_SIZE = 1 << 15,      // at least, if a thread has several
  FEWEST_VALUES = 1 << 14,  // to share among threads
  FEWEST_BLOCKS = 4,        // in each part of a tensor, or else the tasks take turns to begin
};

int64_t KERNEL(adam_block_size)(void) {
  return BLOCK;
}

typedef struct {
  float l2_penalty;
  float decay_factor;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float eps;
  float step_size;
  float inverse_sqrt_correction2;
  bool skips_idle;
} Coefficients;

INLINE Coefficients coefficients(AdamOptions o, double step) {
  Coefficients c = {
      .l2_penalty = o.decoupled ? 0 : o.weight_decay,
      .decay_factor = o.decoupled ? 1 - o.lr * o.weight_decay : 1,
      .one_minus_beta1 = 1 - o.beta1,
      .beta2 = o.beta2,
      .one_minus_beta2 = 1 - o.beta2,
      .eps = o.eps,
      .step_size = o.lr / (1 - __builtin_pow(o.beta1, step)),
      .inverse_sqrt_correction2 = 1 / __builtin_sqrt(1 - __builtin_pow(o.beta2, step)),
  };
  c.skips_idle = !c.l2_penalty && c.eps > 0 && __builtin_isfinite(c.step_size);
  return c;
}

// The lanes that are not `kept` become 0.
INLINE void update_lanes(StepTensors t, Coefficients c, int64_t index, int64_t count, vint kept) {
  vfloat param = load_partial(t.param, index, count, false);
  vfloat grad = load_partial(t.grad, index, count, false);
  vfloat exp_avg = load_partial(t.exp_avg, index, count, false);
  vfloat exp_avg_sq = load_partial(t.exp_avg_sq, index, count, false);
  if (c.l2_penalty) {
    grad += c.l2_penalty * param;
  }
  param *= c.decay_factor;
  exp_avg_sq *= c.beta2;
  // So that each inlined copy of this code fuses the same products, and rounds alike.
  KEEP_IN_REGISTER(param);
  KEEP_IN_REGISTER(exp_avg_sq);
  exp_avg += c.one_minus_beta1 * (grad - exp_avg);
  exp_avg_sq += c.one_minus_beta2 * grad * grad;
  param -= c.step_size * exp_avg / (vsqrt(exp_avg_sq) * c.inverse_sqrt_correction2 + c.eps);
  store_partial(t.param, index, (vfloat)((vint)param & kept), count, false);
  store_partial(t.exp_avg, index, (vfloat)((vint)exp_avg & kept), count, false);
  store_partial(t.exp_avg_sq, index, (vfloat)((vint)exp_avg_sq & kept), count, false);
}

INLINE void update(StepTensors t, Coefficients c, int64_t index, int64_t count) {
  update_lanes(t, c, index, count, ~(vint){0});
}

INLINE void update_block(StepTensors t, Coefficients c, int64_t start) {
  UNROLL
  for (int i = 0; i < BLOCK; i += LANES) {
    update(t, c, start + i, LANES);
  }
}

INLINE bool is_idle(StepTensors t, int64_t start) {
  vuint all = {0};
  UNROLL
  for (int64_t i = start; i < start + BLOCK; i += LANES) {
    all |= (vuint)load_f32(t.grad + i) | (vuint)load_f32(t.exp_avg + i) |
           (vuint)load_f32(t.exp_avg_sq + i);
  }
  return !any_bit(all);
}

INLINE void prefetch_block(const float *block) {
  UNROLL
  for (int i = 0; i < BLOCK; i += LINE_FLOATS) {
    __builtin_prefetch(block + i);
  }
}

// This and `step_block` give whether the parameter has changed.
INLINE bool decay_block(StepTensors t, Coefficients c, int64_t start) {
  if (c.decay_factor == 1) {
    return false;
  }
  for (int64_t i = start; i < start + BLOCK; i += LANES) {
    store_f32(t.param + i, load_f32(t.param + i) * c.decay_factor);
  }
  return true;
}

INLINE bool step_block(StepTensors t, Coefficients c, int64_t start) {
  if (start + BLOCK > t.count) {
    for (int64_t i = start; i < t.count; i += LANES) {
      update(t, c, i, t.count - i);
    }
    return true;
  }
  prefetch_block(t.grad + start + PREFETCH_DISTANCE);
  prefetch_block(t.exp_avg + start + PREFETCH_DISTANCE);
  prefetch_block(t.exp_avg_sq + start + PREFETCH_DISTANCE);
  int64_t nearer = start + PREFETCH_DISTANCE / 2;
  if (nearer < t.count && t.exp_avg_sq[nearer]) {
    prefetch_block(t.param + nearer);
  }
  if (c.skips_idle && is_idle(t, start)) {
    return decay_block(t, c, start);
  }
  update_block(t, c, start);
  return true;
}

INLINE void step_flagged_block(StepTensors t, Coefficients c, int64_t start) {
  int64_t later = start + 2 * PREFETCH_DISTANCE;
  if (later < t.count && !t.idle_flags[later / BLOCK]) {
    prefetch_block(t.grad + later);
    prefetch_block(t.param + later);
    prefetch_block(t.exp_avg + later);
    prefetch_block(t.exp_avg_sq + later);
  }
  uint8_t *idle = t.idle_flags + start / BLOCK;
  *idle = c.skips_idle && (*idle || is_idle(t, start));
  if (*idle) {
    decay_block(t, c, start);
  } else {
    update_block(t, c, start);
  }
}

INLINE void update_kept(StepTensors t, Coefficients c, int64_t index, int64_t count) {
  update_lanes(t, c, index, count, load_bytes(t.mask + index, count) > 0);
}

// It first lists the vectors that need a step, since a branch on each would be mispredicted. One
// whose pruned values are not zero is among them.
INLINE void step_masked_block(StepTensors t, Coefficients c, int64_t start) {
  int listed[MASKED_BLOCK / LANES];
  int64_t count = 0;
  for (int line = 0; line < MASKED_BLOCK; line += LINE_FLOATS) {
    int64_t ahead = start + line + PREFETCH_DISTANCE;
    __builtin_prefetch(t.grad + ahead);
    __builtin_prefetch(t.param + ahead);
    __builtin_prefetch(t.exp_avg + ahead);
    __builtin_prefetch(t.exp_avg_sq + ahead);
    UNROLL
    for (int part = 0; part < LINE_FLOATS; part += LANES) {
      int64_t i = start + line + part;
      vuint all = (vuint)load_bytes(t.mask + i, LANES) | (vuint)load_f32(t.param + i) |
                  (vuint)load_f32(t.exp_avg + i) | (vuint)load_f32(t.exp_avg_sq + i);
      listed[count] = line + part;
#if LANES == 8 && defined(__AVX2__)
      count += !_mm256_testz_si256((__m256i)all, (__m256i)all);
#else
      count += any_bit(all);
#endif
    }
  }
  for (int64_t n = 0; n < count; n++) {
    update_kept(t, c, start + listed[n], LANES);
  }
}

NOINLINE void step_masked(StepTensors t, Coefficients c, Range own) {
  int64_t start = own.begin;
  for (; start + MASKED_BLOCK <= own.end; start += MASKED_BLOCK) {
    step_masked_block(t, c, start);
  }
  for (; start < own.end; start += LANES) {
    update_kept(t, c, start, own.end - start);
  }
}

typedef struct {
  const StepTensors *tensors;
  int64_t count;
  AdamOptions options;
  int64_t parts;  // of each tensor
} Step;

// The blocks that are left over go to the tasks from `*next` on, so that small tensors even out.
INLINE Range dealt_part(int64_t count, int64_t task, int64_t parts, int64_t *next) {
  int64_t each = ceil_div(count, BLOCK) / parts;
  int64_t over = ceil_div(count, BLOCK) % parts;
  int64_t place = (task + parts - *next) % parts;
  int64_t first = place * each + min(place, over);
  *next = (*next + over) % parts;
  return (Range){min(count, first * BLOCK), min(count, (first + each + (place < over)) * BLOCK)};
}

static void step_task(const void *args, int64_t task, int64_t thread) {
  const Step *step = args;
  int64_t dealt = 0;
  for (int64_t n = 0; n < step->count; n++) {
    StepTensors t = step->tensors[n];
    bool is_small = t.count < FEWEST_BLOCKS * BLOCK * step->parts;
    Range own = is_small ? dealt_part(t.count, task, step->parts, &dealt)
                         : split_aligned(t.count, BLOCK, task, step->parts);
    if (length(own) == 0) {
      continue;
    }
    Coefficients c = coefficients(step->options, *t.step);
    if (t.mask) {
      step_masked(t, c, own);
      continue;
    }
    for (int64_t start = own.begin; start < own.end; start += BLOCK) {
      if (t.idle_flags && start + BLOCK <= t.count) {
        step_flagged_block(t, c, start);
      } else {
        step_block(t, c, start);
      }
    }
  }
}

void KERNEL(adam_step)(const StepTensors *tensors, int64_t count, AdamOptions options,
                       int64_t threads) {
  int64_t values = 0;
  for (int64_t n = 0; n < count; n++) {
    *tensors[n].step += 1;
    values += tensors[n].count;
  }
  int64_t turns = max(1, min(TASKS_PER_THREAD, values / TASK_SIZE / threads));
  int64_t tasks = values < FEWEST_VALUES ? 1 : turns * threads;
  parallel_tasks(step_task, &(Step){tensors, count, options, tasks}, tasks,
                 tasks > 1 ? threads : 1);
}

// A message holds blocks of new values, and then their indices. An unused one's tensor is -1.
typedef struct {
  float *blocks;
  BlockIndex *indices;
  int64_t capacity;
} Message;

INLINE Message message_in(const void *buffer, int64_t bytes) {
  int64_t capacity = bytes / (BLOCK * sizeof(float) + sizeof(BlockIndex));
  float *blocks = (float *)buffer;
  return (Message){blocks, (BlockIndex *)(blocks + capacity * BLOCK), capacity};
}

typedef struct {
  Step step;
  int64_t rank;
  int64_t world_size;
  BlockIndex *progress;
  Message message;
} ShardedStep;

static void step_shard_thread(const void *args, int64_t thread) {
  ShardedStep s = *(const ShardedStep *)args;
  int64_t threads = s.step.parts;
  Range unused = split(s.message.capacity, thread, threads);
  BlockIndex next = s.progress[thread];
  for (; next.tensor < s.step.count; next = (BlockIndex){next.tensor + 1, 0}) {
    StepTensors t = s.step.tensors[next.tensor];
    Coefficients c = coefficients(s.step.options, *t.step);
    Range own = split_aligned(t.count, BLOCK, s.rank * threads + thread, s.world_size * threads);
    int64_t start = max(own.begin, (int64_t)next.block * BLOCK);
    for (; start < own.end && length(unused) > 0; start += BLOCK) {
      if (!step_block(t, c, start)) {
        continue;
      }
      float *block = s.message.blocks + unused.begin * BLOCK;
      UNROLL
      for (int64_t i = 0; i < BLOCK; i += LANES) {
        store_f32(block + i, load_partial(t.param, start + i, t.count - start - i, false));
      }
      s.message.indices[unused.begin] = (BlockIndex){next.tensor, start / BLOCK};
      unused.begin++;
    }
    next.block = start / BLOCK;
    if (start < own.end) {
      break;
    }
  }
  memset(s.message.indices + unused.begin, -1, length(unused) * sizeof(BlockIndex));
  s.progress[thread] = next;
}

void KERNEL(adam_step_shard)(const StepTensors *tensors, int64_t count, AdamOptions options,
                             int64_t rank, int64_t world_size, BlockIndex *progress, void *message,
                             int64_t message_bytes, int64_t threads) {
  ShardedStep s = {{tensors, count, options, threads},
                   rank,
                   world_size,
                   progress,
                   message_in(message, message_bytes)};
  parallel_threads(step_shard_thread, &s, threads);
}

typedef struct {
  const StepTensors *tensors;
  Message message;
  int64_t threads;
} Receive;

static void receive_thread(const void *args, int64_t thread) {
  Receive r = *(const Receive *)args;
  Range own = split(r.message.capacity, thread, r.threads);
  for (int64_t n = own.begin; n < own.end; n++) {
    BlockIndex index = r.message.indices[n];
    BlockIndex later = r.message.indices[min(n + 8, r.message.capacity - 1)];
    if (index.tensor < 0) {
      continue;
    }
    if (later.tensor >= 0) {
      float *block = r.tensors[later.tensor].param + (int64_t)later.block * BLOCK;
      UNROLL
      for (int i = 0; i < BLOCK; i += LINE_FLOATS) {
        __builtin_prefetch(block + i, 1);
      }
    }
    StepTensors t = r.tensors[index.tensor];
    int64_t start = (int64_t)index.block * BLOCK;
    UNROLL
    for (int64_t i = 0; i < BLOCK; i += LANES) {
      store_partial(t.param, start + i, load_f32(r.message.blocks + n * BLOCK + i),
                    t.count - start - i, false);
    }
  }
}

void KERNEL(adam_receive_shard)(const StepTensors *tensors, const void *message,
                                int64_t message_bytes, int64_t threads) {
  parallel_threads(receive_thread, &(Receive){tensors, message_in(message, message_bytes), threads},
                   threads);
}
