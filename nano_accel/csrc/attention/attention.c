// Attention in float32, int16 or bf16, with masks, biases, dropout and grouped heads. A task takes
// blocks of queries through every stage while their keys are in cache. It skips the keys that are
// masked for a whole block, the queries that are not live, and in the backward pass those whose
// gradient is zero.
#include "api/attention.h"

#include "arch/threads.h"
#include "attention/products.h"
#include "attention/scores.h"

enum {
  LARGEST_BLOCK = 48,
  SMALLEST_BLOCK = 6,
  TASKS_PER_THREAD = 4,
  LOADING_COST = 8,  // of a task's keys and values, in queries
};

// Those of all the heads that share one key head.
INLINE int64_t blocks_of(AttentionShape s) {
  return s.heads / s.key_heads * ceil_div(s.queries, s.block);
}

// The tasks that share one key head's blocks.
INLINE int64_t parts_of(AttentionShape s, int64_t threads) {
  int64_t wanted = threads == 1 ? 1 : ceil_div(TASKS_PER_THREAD * threads, s.batch * s.key_heads);
  return min(wanted, blocks_of(s));
}

int64_t KERNEL(attention_block)(AttentionShape s, int64_t threads) {
  s.block = LARGEST_BLOCK;
  while (s.block > SMALLEST_BLOCK &&
         s.batch * s.key_heads * blocks_of(s) < TASKS_PER_THREAD * threads) {
    s.block /= 2;
  }
  return s.block;
}

int64_t KERNEL(attention_probabilities_size)(AttentionShape s) {
  return s.batch * s.heads * round_up(s.queries, 2) * padded(s.keys);
}

void KERNEL(attention_needed_keys)(Scores scores, AttentionShape s, uint8_t *needed) {
  vint flags[ceil_div(s.keys, LANES)];
  bool is_by_head = scores.bias.head_stride || scores.addend.head_stride || scores.mask.head_stride;
  for (int64_t owner = 0; owner < s.batch * s.key_heads; owner++, needed += s.keys) {
    int64_t group = s.heads / s.key_heads;
    const uint8_t *live = scores.live ? scores.live + owner * group * s.queries : NULL;
    if (owner % s.key_heads && !is_by_head &&
        (!live || memcmp(live, live - group * s.queries, group * s.queries) == 0)) {
      memcpy(needed, needed - s.keys, s.keys);
      continue;
    }
    memset(flags, 0, sizeof flags);
    for (int64_t i = 0; i < group * s.queries; i++) {
      if (live && !live[i]) {
        continue;
      }
      int64_t head = owner % s.key_heads * group + i / s.queries;
      Row row = row_of(&scores, s, owner / s.key_heads, head, i % s.queries);
      vint any = {0};
      for (int64_t j = 0; j < s.keys; j += LANES) {
        vint matters = can_matter(&scores, row, j, s.keys);
        flags[j / LANES] |= matters;
        any |= matters;
      }
      if (!any_bit((vuint)any)) {
        memset(flags, 255, sizeof flags);
      }
    }
    for (int64_t j = 0; j < s.keys; j++) {
      needed[j] = flags[j / LANES][j % LANES] != 0;
    }
  }
}

static Block block_at(const Scores *scores, AttentionShape s, int64_t owner, int64_t index) {
  int64_t per_head = ceil_div(s.queries, s.block);
  int64_t first = index % per_head * s.block;
  Block b = {.batch = owner / s.key_heads,
             .head = owner % s.key_heads * (s.heads / s.key_heads) + index / per_head,
             .queries = {first, min(s.queries, first + s.block)},
             .keys = {s.keys, 0}};
  b.live = b.queries;
  if (scores->live) {
    const uint8_t *live = scores->live + (b.batch * s.heads + b.head) * s.queries;
    while (length(b.live) && !live[b.live.end - 1]) {
      b.live.end--;
    }
    while (length(b.live) > 2 && !live[b.live.begin] && !live[b.live.begin + 1]) {
      b.live.begin += 2;
    }
  }
  for (int64_t i = b.live.end - 1; i >= b.live.begin; i--) {
    b.keys = with_keys_of(b.keys, scores, row_of(scores, s, b.batch, b.head, i), s.keys);
  }
  b.keys = (Range){b.keys.begin / PANEL_WIDTH * PANEL_WIDTH, padded(b.keys.end)};
  return b;
}

// What the rows that were copied hold.
typedef struct {
  vuint not_finite;
  vuint nonzero;
} Found;

// Into `to_rows` rows of the padded width, filled up with zeros.
static void load_rows(HeadTensor t, int64_t batch, int64_t head, Range rows, AttentionShape s,
                      float scale, float *to, int64_t to_rows, Found *found) {
  int64_t width = padded(s.head_dim);
  Found own = *found;
  for (int64_t i = rows.begin; i < rows.end; i++, to += width) {
    int64_t start = row_start(t, batch, head, i);
    for (int64_t c = 0; c < width; c += LANES) {
      __builtin_prefetch(element(t.data, start + 8 * t.row_stride + c, s.bf16));
      vfloat values = load_partial(t.data, start + c, s.head_dim - c, s.bf16);
      own.not_finite |= (vuint)is_not_finite(values);
      own.nonzero |= (vuint)vabs(values);
      store_f32(to + c, values * scale);
    }
  }
  memset(to, 0, (to_rows - length(rows)) * width * sizeof(float));
  *found = own;
}

// `from` holds the rows of `given`. The others among `rows` become zeros.
static void store_rows(const float *from, Range given, Range rows, float scale, HeadTensor t,
                       int64_t batch, int64_t head, AttentionShape s) {
  for (int64_t i = rows.begin; i < rows.end; i++) {
    int64_t start = row_start(t, batch, head, i);
    bool is_given = i >= given.begin && i < given.end;
    const float *row = is_given ? from + (i - given.begin) * padded(s.head_dim) : NULL;
    for (int64_t c = 0; c < s.head_dim; c += LANES) {
      __builtin_prefetch(element(t.data, start + 8 * t.row_stride + c, s.bf16), 1);
      vfloat values = {0};
      if (row) {
        values = load_f32(row + c) * scale;
      }
      store_partial((void *)t.data, start + c, values, s.head_dim - c, s.bf16);
    }
  }
}

// Turns a block's products into probabilities, a stage at a time so that their latencies overlap.
// If there is `weights`, which may be `products`, it gets them after dropout.
static void softmax(const Scores *scores, Block b, AttentionShape s, float *products,
                    float *probabilities, float *weights) {
  int64_t count = length(b.keys);
  vfloat factors[LARGEST_BLOCK];
  for (int64_t i = 0; i < length(b.live); i++) {
    Row row = row_of(scores, s, b.batch, b.head, b.live.begin + i);
    factors[i] = complete_row(scores, row, products + i * count, b.keys, s.keys);
  }
  for (int64_t i = 0; i < length(b.live); i++) {
    factors[i] = exponentiate_row(products + i * count, count, factors[i], scores->safe);
  }
  for (int64_t i = 0; i < length(b.live); i++) {
    Row row = row_of(scores, s, b.batch, b.head, b.live.begin + i);
    for (int64_t j = 0; j < count; j += LANES) {
      vfloat probability = load_f32(products + i * count + j) * factors[i];
      if (probabilities) {
        store_f32(probabilities + i * count + j, probability);
      }
      if (weights) {
        store_f32(weights + i * count + j,
                  dropped(scores, row, probability, b.keys.begin + j, s.keys));
      }
    }
  }
}

INLINE float *saved_for(Block b, AttentionShape s, const float *probabilities) {
  int64_t row = (b.batch * s.heads + b.head) * round_up(s.queries, 2) + b.queries.begin;
  return probabilities ? (float *)probabilities + row * padded(s.keys) : NULL;
}

typedef struct {
  AttentionTensors tensors;
  AttentionTensors grads;
  float *grad_bias;
  Scores scores;
  const float *probabilities;
  AttentionShape shape;
  int64_t parts;
  float *workspace;
  float *partial_sums;  // [tasks][2][keys][width], if there are several parts
  bool *is_finite;
} Attention;

// The floats in the three shapes of buffer that a thread has.
typedef struct {
  int64_t of_keys;
  int64_t of_queries;
  int64_t of_scores;
} Sizes;

INLINE Sizes sizes_of(AttentionShape s) {
  int64_t width = padded(s.head_dim);
  return (Sizes){padded(s.keys) * width, s.block * width, s.block * padded(s.keys)};
}

INLINE int64_t thread_floats(AttentionShape s, bool backward) {
  Sizes z = sizes_of(s);
  int64_t rounded = (backward ? 3 : 2) * rounded_keys_floats(s) + room_floats(s);
  return rounded + (backward ? 5 * z.of_keys + 3 * z.of_queries + 3 * z.of_scores
                             : 2 * z.of_keys + z.of_queries + z.of_scores);
}

INLINE void load_keys(HeadTensor t, int64_t owner, AttentionShape s, float *to, Found *found) {
  load_rows(t, owner / s.key_heads, owner % s.key_heads, (Range){0, s.keys}, s, 1, to,
            padded(s.keys), found);
}

INLINE void report(const Attention *a, Found found) {
  if (any_bit(found.not_finite)) {
    __atomic_store_n(a->is_finite, false, __ATOMIC_RELAXED);
  }
}

// In products of a query and a key. Padded keys are taken to begin where the live queries end.
static int64_t task_cost(const void *args, int64_t task) {
  const Attention *a = args;
  AttentionShape s = a->shape;
  int64_t per_head = ceil_div(s.queries, s.block);
  int64_t cost = LOADING_COST * s.keys;
  for (int64_t index = task % a->parts; index < blocks_of(s); index += a->parts) {
    int64_t head = task / a->parts * (s.heads / s.key_heads) + index / per_head;
    int64_t first = index % per_head * s.block;
    int64_t end = min(s.queries, first + s.block);
    const uint8_t *live = a->scores.live ? a->scores.live + head * s.queries : NULL;
    const uint8_t *padding = live ? memchr(live + first, 0, s.queries - first) : NULL;
    int64_t used = padding ? padding - live : s.queries;
    int64_t keys = a->scores.causal ? end : s.queries == s.keys ? used : s.keys;
    cost += (min(end, used) - first) * padded(keys);
  }
  return cost;
}

static void forward_task(const void *args, int64_t task, int64_t thread) {
  const Attention *a = args;
  AttentionShape s = a->shape;
  Sizes z = sizes_of(s);
  int64_t owner = task / a->parts;
  float *room = a->workspace + thread * thread_floats(s, false);
  Keys key_panels = keys_at(room + room_floats(s), s);
  Keys values = keys_at(key_panels.values + z.of_keys, s);
  float *rows = values.values + z.of_keys;
  float *weights = rows + z.of_queries;
  Found found = {0};
  load_keys(a->tensors.key, owner, s, values.values, &found);
  transpose_to_panels(values.values, s, key_panels);
  load_keys(a->tensors.value, owner, s, values.values, &found);
  round_by_depth_block(values, s);
  for (int64_t index = task % a->parts; index < blocks_of(s); index += a->parts) {
    Block b = block_at(&a->scores, s, owner, index);
    if (length(b.live)) {
      load_rows(a->tensors.query, b.batch, b.head, b.live, s, a->scores.scale, rows, even_rows(b),
                &found);
      times_transposed(rows, key_panels, b, s, weights, room);
      softmax(&a->scores, b, s, weights, saved_for(b, s, a->probabilities), weights);
      weighted_sums(weights, values, b, s, rows, room);
    }
    store_rows(rows, b.live, b.queries, 1, a->tensors.output, b.batch, b.head, s);
  }
  report(a, found);
}

int64_t KERNEL(attention_forward_workspace)(AttentionShape shape, int64_t threads) {
  return threads * thread_floats(shape, false) * sizeof(float);
}

bool KERNEL(attention_forward)(AttentionTensors tensors, Scores scores, float *probabilities,
                               AttentionShape shape, void *workspace, int64_t threads) {
  bool is_finite = true;
  Attention a = {.tensors = tensors,
                 .scores = scores,
                 .probabilities = probabilities,
                 .shape = shape,
                 .parts = parts_of(shape, threads),
                 .workspace = workspace,
                 .is_finite = &is_finite};
  parallel_uneven_tasks(forward_task, task_cost, &a, shape.batch * shape.key_heads * a.parts,
                        threads);
  return is_finite;
}

INLINE float *grad_bias_of(const Attention *a, Block b, int64_t query) {
  AttentionShape s = a->shape;
  return a->grad_bias + ((b.batch * s.heads + b.head) * s.queries + query) * s.keys;
}

// `grad` comes as that of the weights, and leaves as that of the scores. `weights` is filled in.
static void softmax_backward(const Attention *a, Block b, const float *probabilities, float *grad,
                             float *weights) {
  AttentionShape s = a->shape;
  const Scores *scores = &a->scores;
  int64_t count = length(b.keys);
  vfloat means[LARGEST_BLOCK];
  for (int64_t i = 0; i < length(b.live); i++) {
    Row row = row_of(scores, s, b.batch, b.head, b.live.begin + i);
    vfloat sum = {0};
    for (int64_t j = 0, index = i * count; j < count; j += LANES, index += LANES) {
      __builtin_prefetch(probabilities + index + 4 * count);
      vfloat weight =
          dropped(scores, row, load_f32(probabilities + index), b.keys.begin + j, s.keys);
      vfloat product = weight * load_f32(grad + index);
      store_f32(weights + index, weight);
      store_f32(grad + index, product);
      sum += product;
    }
    means[i] = reduce_sum(sum);
  }
  for (int64_t i = 0; i < length(b.live); i++) {
    Row row = row_of(scores, s, b.batch, b.head, b.live.begin + i);
    row.mask = scores->fills_score || a->grad_bias ? row.mask : NULL;
    for (int64_t j = b.keys.begin, index = i * count; j < b.keys.end; j += LANES, index += LANES) {
      vfloat of_score = load_f32(grad + index) - load_f32(probabilities + index) * means[i];
      vint filled = is_filled(scores, row, j, s.keys);
      vfloat of_bias = (vfloat)((vint)of_score & ~filled);
      store_f32(grad + index,
                select_float((vint){0} - (int)scores->fills_score, of_bias, of_score));
      if (a->grad_bias) {
        store_partial(grad_bias_of(a, b, b.live.begin + i), j, of_bias, s.keys - j, false);
      }
    }
  }
}

static void store_key_gradients(const Attention *a, int64_t owner, Range keys, const float *sums) {
  AttentionShape s = a->shape;
  int64_t batch = owner / s.key_heads;
  int64_t head = owner % s.key_heads;
  Range all = {0, s.keys};
  store_rows(sums, all, keys, 1, a->grads.key, batch, head, s);
  store_rows(sums + sizes_of(s).of_keys, all, keys, 1, a->grads.value, batch, head, s);
}

static void backward_task(const void *args, int64_t task, int64_t thread) {
  const Attention *a = args;
  AttentionShape s = a->shape;
  Sizes z = sizes_of(s);
  int64_t owner = task / a->parts;
  float *room = a->workspace + thread * thread_floats(s, true);
  Keys keys = keys_at(room + room_floats(s), s);
  Keys key_panels = keys_at(keys.values + z.of_keys, s);
  Keys value_panels = keys_at(key_panels.values + z.of_keys, s);
  float *own_sums = value_panels.values + z.of_keys;
  float *queries = own_sums + 2 * z.of_keys;
  float *grad_output = queries + z.of_queries;
  float *grad_query = grad_output + z.of_queries;
  float *recomputed = grad_query + z.of_queries;
  float *weights = recomputed + z.of_scores;
  float *grad = weights + z.of_scores;
  float *sums = a->parts > 1 ? a->partial_sums + task * 2 * z.of_keys : own_sums;
  Found found = {0};
  memset(sums, 0, 2 * z.of_keys * sizeof(float));
  load_keys(a->tensors.value, owner, s, keys.values, &found);
  transpose_to_panels(keys.values, s, value_panels);
  load_keys(a->tensors.key, owner, s, keys.values, &found);
  round_by_depth_block(keys, s);
  if (!a->probabilities) {
    transpose_to_panels(keys.values, s, key_panels);
  }
  for (int64_t index = task % a->parts; index < blocks_of(s); index += a->parts) {
    Block b = block_at(&a->scores, s, owner, index);
    if (a->grad_bias) {
      memset(grad_bias_of(a, b, b.queries.begin), 0, length(b.queries) * s.keys * sizeof(float));
    }
    found.nonzero = (vuint){0};
    load_rows(a->grads.output, b.batch, b.head, b.live, s, 1, grad_output, even_rows(b), &found);
    if (any_bit(found.nonzero)) {
      float *probabilities = saved_for(b, s, a->probabilities);
      load_rows(a->tensors.query, b.batch, b.head, b.live, s, a->scores.scale, queries,
                even_rows(b), &found);
      if (!probabilities) {
        probabilities = recomputed;
        times_transposed(queries, key_panels, b, s, recomputed, room);
        softmax(&a->scores, b, s, recomputed, recomputed, NULL);
      }
      times_transposed(grad_output, value_panels, b, s, grad, room);
      softmax_backward(a, b, probabilities, grad, weights);
      add_to_keys(weights, grad_output, b, s, sums + z.of_keys, room);
      add_to_keys(grad, queries, b, s, sums, room);
      weighted_sums(grad, keys, b, s, grad_query, room);
    } else {
      b.live.end = b.live.begin;
    }
    store_rows(grad_query, b.live, b.queries, a->scores.scale, a->grads.query, b.batch, b.head, s);
  }
  if (a->parts == 1) {
    store_key_gradients(a, owner, (Range){0, s.keys}, sums);
  }
  report(a, found);
}

// Adds up some keys' partial sums.
static void total_task(const void *args, int64_t task, int64_t thread) {
  const Attention *a = args;
  int64_t width = padded(a->shape.head_dim);
  int64_t size = sizes_of(a->shape).of_keys;
  int64_t owner = task / a->parts;
  Range keys = split(a->shape.keys, task % a->parts, a->parts);
  float *sums = a->partial_sums + owner * a->parts * 2 * size;
  for (int64_t n = 2; n < 2 * a->parts; n++) {
    for (int64_t j = keys.begin * width; j < keys.end * width; j += LANES) {
      *(vfloat *)(sums + n % 2 * size + j) += load_f32(sums + n * size + j);
    }
  }
  store_key_gradients(a, owner, keys, sums);
}

int64_t KERNEL(attention_backward_workspace)(AttentionShape s, int64_t threads) {
  int64_t parts = parts_of(s, threads);
  int64_t partial_sums = parts > 1 ? s.batch * s.key_heads * parts * 2 * sizes_of(s).of_keys : 0;
  return (threads * thread_floats(s, true) + partial_sums) * sizeof(float);
}

bool KERNEL(attention_backward)(AttentionTensors tensors, AttentionTensors grads, float *grad_bias,
                                Scores scores, const float *probabilities, AttentionShape shape,
                                void *workspace, int64_t threads) {
  bool is_finite = true;
  Attention a = {.tensors = tensors,
                 .grads = grads,
                 .grad_bias = grad_bias,
                 .scores = scores,
                 .probabilities = probabilities,
                 .shape = shape,
                 .parts = parts_of(shape, threads),
                 .workspace = workspace,
                 .partial_sums = (float *)workspace + threads * thread_floats(shape, true),
                 .is_finite = &is_finite};
  int64_t tasks = shape.batch * shape.key_heads * a.parts;
  parallel_uneven_tasks(backward_task, task_cost, &a, tasks, threads);
  if (a.parts > 1) {
    parallel_tasks(total_task, &a, tasks, threads);
  }
  return is_finite;
}
