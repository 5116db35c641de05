#include "rnn/recurrence.h"

#include "arch/threads.h"
#include "gemm/microkernel.h"

enum {
  LARGEST_GROUP = 48,
};

// Each step multiplies a group's factors, of `depth` values, by the recurrent weight. The workspace
// holds that weight in panels, and then each thread's sequences.
typedef struct {
  const Recurrence *recurrence;
  int64_t groups;
  int64_t group_rows;  // even
  int64_t depth;
  int64_t words;  // in the depth
  int64_t columns;
  int64_t carried_stride;
  int64_t factor_stride;  // padded, or all the factors would compete for one cache set
  bool bf16;
  float *workspace;
  int64_t threads;
} Plan;

static Plan plan(RnnShape s, int64_t gates, bool is_backward, int64_t threads) {
  Plan p = {.carried_stride = padded_size(s), .bf16 = s.bf16, .threads = min(threads, s.batch)};
  p.groups = round_up(ceil_div(s.batch, LARGEST_GROUP), p.threads);
  p.group_rows = round_up(ceil_div(s.batch, p.groups), 2);
  p.depth = s.hidden_size * (is_backward ? gates : 1);
  p.words = (p.depth + s.bf16) >> s.bf16;
  p.columns = padded_size(s) * (is_backward ? 1 : gates);
  p.factor_stride = round_up(p.words, LINE_FLOATS) + LINE_FLOATS;
  return p;
}

// Where a thread's part of the workspace begins, in floats.
INLINE int64_t thread_offset(const Plan *p, int64_t thread) {
  int64_t sequence = p->columns + p->carried_stride + p->factor_stride;
  return p->words * p->columns + thread * p->group_rows * sequence;
}

// Into [words][PANEL_WIDTH]. Value (k, c) is at k * depth_stride + c * column_stride.
INLINE void pack_panel(const void *from, int64_t depth_stride, int64_t column_stride, int64_t depth,
                       int64_t width, bool bf16, float *panel) {
  for (int64_t k = 0; k < depth; k++) {
    int64_t first = bf16 ? k / 2 * 2 * PANEL_WIDTH + k % 2 : k * PANEL_WIDTH;
    for (int64_t c = 0; c < width; c++) {
      memcpy(element(panel, first + (c << bf16), bf16),
             element(from, k * depth_stride + c * column_stride, bf16), element_size(bf16));
    }
  }
}

// Forward multiplies by the weight's transpose, and backward by the weight.
static void pack_thread(const void *args, int64_t thread) {
  const Plan *p = args;
  const Recurrence *r = p->recurrence;
  int64_t size = r->shape.hidden_size;
  int64_t depth_stride = r->is_backward ? size : 1;
  int64_t column_stride = r->is_backward ? 1 : size;
  Range columns = split_aligned(p->columns, PANEL_WIDTH, thread, p->threads);
  for (int64_t j = columns.begin; j < columns.end; j += PANEL_WIDTH) {
    int64_t gate = j / padded_size(r->shape);
    int64_t unit = j % padded_size(r->shape);
    int64_t width = min(PANEL_WIDTH, size - unit);
    const void *from =
        element(r->operands.weight_hh, (gate * size + unit) * column_stride, p->bf16);
    float *panel = p->workspace + j * p->words;
    if (width < PANEL_WIDTH) {
      memset(panel, 0, p->words * PANEL_WIDTH * sizeof(float));
    }
    if (p->bf16) {
      memset(panel + (p->words - 1) * PANEL_WIDTH, 0, PANEL_WIDTH * sizeof(float));
      pack_panel(from, depth_stride, column_stride, p->depth, width, true, panel);
    } else {
      pack_panel(from, depth_stride, column_stride, p->depth, width, false, panel);
    }
  }
}

// The sequences `first`, `first + stride` and so on.
typedef struct {
  int64_t first;
  int64_t stride;
  int64_t count;
  float *products;
  float *carried;
  float *factors;
} Group;

// Packed sequences are dealt in turn, so that each group has long and short ones.
static Group group_of(const Plan *p, int64_t task, int64_t thread) {
  RnnShape s = p->recurrence->shape;
  Range own = split(s.batch, task, p->groups);
  Group g = {own.begin, 1, length(own)};
  if (s.first_rows) {
    g = (Group){task, p->groups, ceil_div(s.batch - task, p->groups)};
  }
  g.products = p->workspace + thread_offset(p, thread);
  g.carried = g.products + p->group_rows * p->columns;
  g.factors = g.carried + p->group_rows * p->carried_stride;
  return g;
}

INLINE Sequence sequence_of(const Plan *p, Group g, int64_t i) {
  return (Sequence){g.products + i * p->columns, g.carried + i * p->carried_stride,
                    g.factors + i * p->factor_stride};
}

// The group's first row at a step, and how many of its sequences have that step.
typedef struct {
  int64_t row;
  int64_t count;
} Step;

INLINE Step step_of(RnnShape s, Group g, int64_t step) {
  if (step < 0 || step >= s.steps) {
    return (Step){0, 0};
  }
  if (!s.first_rows) {
    return (Step){step * s.batch + g.first, g.count};
  }
  int64_t running = s.first_rows[step + 1] - s.first_rows[step];
  return (Step){s.first_rows[step] + g.first, ceil_div(max(running - g.first, 0), g.stride)};
}

// Of an odd number of rows it computes one more.
NOINLINE void multiply(const Plan *p, const Group *g, int64_t count, Prefetch next) {
  Operands in = {.a = g->factors,
                 .a_row_stride = p->factor_stride,
                 .a_depth_stride = 1,
                 .b = {p->workspace},
                 .b_stride = PANEL_WIDTH,
                 .depth = p->words,
                 .prefetch = &next};
  if (p->bf16) {
    in.bf16_pairs = true;
    small_gemm(in, PANEL_WIDTH * p->words, round_up(count, 2), p->columns, g->products, false);
  } else {
    small_gemm(in, PANEL_WIDTH * p->words, round_up(count, 2), p->columns, g->products, false);
  }
}

INLINE Prefetch prefetch_gates(const Recurrence *r, Group g, Step step) {
  int64_t bytes = r->gates * r->shape.hidden_size * sizeof(float);
  return prefetch_rows((char *)r->tape.gates + step.row * bytes, step.count, bytes,
                       g.stride * bytes);
}

INLINE vfloat load_state(const float *state, int64_t index, int64_t count) {
  return state ? load_partial(state, index, count, false) : (vfloat){0};
}

INLINE void store_state(float *state, int64_t index, vfloat value, int64_t count) {
  if (state) {
    store_partial(state, index, value, count, false);
  }
}

INLINE int64_t state_index(RnnShape s, int64_t sequence, bool is_last) {
  return ((is_last ? s.direction * s.batch : 0) + sequence) * s.hidden_size;
}

static void begin_sequence(const Recurrence *r, int64_t sequence, Sequence s) {
  int64_t size = r->shape.hidden_size;
  for (int64_t c = 0; c < size; c += LANES) {
    int64_t index = state_index(r->shape, sequence, r->is_backward) + c;
    vfloat hidden = load_state(r->from.hidden, index, size - c);
    vfloat cell = load_state(r->from.cell, index, size - c);
    if (r->is_backward) {
      store_f32(s.products + c, hidden);
      store_f32(s.carried + c, cell);
    } else {
      store_partial(s.factor, c, hidden, size - c, r->shape.bf16);
      store_f32(s.carried + c, r->carries_hidden ? hidden : cell);
    }
  }
}

static void end_sequence(const Recurrence *r, int64_t sequence, Sequence s) {
  int64_t size = r->shape.hidden_size;
  for (int64_t c = 0; c < size; c += LANES) {
    int64_t index = state_index(r->shape, sequence, !r->is_backward) + c;
    vfloat carried = load_f32(s.carried + c);
    vfloat hidden;
    if (!r->is_backward) {
      hidden = load_partial(s.factor, c, size - c, r->shape.bf16);
    } else if (r->carries_hidden) {
      hidden = load_f32(s.products + c) + carried;
    } else {
      hidden = load_f32(s.products + c);
    }
    store_state(r->to.hidden, index, hidden, size - c);
    store_state(r->to.cell, index, carried, size - c);
  }
}

static void run_group(const void *args, int64_t task, int64_t thread) {
  const Plan *p = args;
  const Recurrence *r = p->recurrence;
  RnnShape shape = r->shape;
  Group g = group_of(p, task, thread);
  memset(g.factors, 0, p->group_rows * p->factor_stride * sizeof(float));
  int64_t advance = shape.direction == r->is_backward ? 1 : -1;
  int64_t begun = 0;
  for (int64_t t = advance > 0 ? 0 : shape.steps - 1; t >= 0 && t < shape.steps; t += advance) {
    Step step = step_of(shape, g, t);
    Step next = step_of(shape, g, t + advance);
    for (; begun < step.count; begun++) {
      begin_sequence(r, g.first + begun * g.stride, sequence_of(p, g, begun));
    }
    if (!r->is_backward) {
      multiply(p, &g, step.count, prefetch_gates(r, g, step));
    }
    for (int64_t i = 0; i < step.count; i++) {
      r->cell(r, step.row + i * g.stride, sequence_of(p, g, i));
    }
    if (r->is_backward) {
      multiply(p, &g, step.count, prefetch_gates(r, g, next));
    }
    for (int64_t i = next.count; i < step.count; i++) {
      end_sequence(r, g.first + i * g.stride, sequence_of(p, g, i));
    }
  }
}

int64_t KERNEL(recurrence_workspace)(RnnShape shape, int64_t gates, bool is_backward,
                                     int64_t threads) {
  Plan p = plan(shape, gates, is_backward, threads);
  return thread_offset(&p, p.threads) * sizeof(float);
}

void KERNEL(recurrence)(const Recurrence *r, void *workspace, int64_t threads) {
  Plan p = plan(r->shape, r->gates, r->is_backward, threads);
  p.recurrence = r;
  p.workspace = workspace;
  parallel_threads(pack_thread, &p, p.threads);
  parallel_tasks(run_group, &p, p.groups, p.threads);
}
