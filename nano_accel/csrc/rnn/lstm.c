// The LSTM cell, over all the time steps of one layer. Sequences don't depend on each other, so a
// thread takes a group of them through all the steps, with the weight in its cache and without
// waiting for another thread.
#include "api/rnn.h"
#include "arch/threads.h"
#include "arch/vector_math.h"
#include "gemm/microkernel.h"

enum {
  LARGEST_GROUP = 48,
};

// In PyTorch's order.
enum {
  INPUT,
  FORGET,
  CANDIDATE,
  OUTPUT,
  GATES
};

// Each step multiplies a group's rows, of `depth` values, by the recurrent weight. The workspace
// holds that weight in panels, and then each thread's products and rows.
typedef struct {
  long group;  // even
  long words;  // in the depth
  long columns;
  long row_stride;  // padded, or all the rows would compete for one cache set
  bool bf16;
  float *workspace;
} StepGemm;

static StepGemm plan(LstmShape s, long depth, long columns, float *workspace, long threads) {
  long groups = ceil_div(s.batch, threads * LARGEST_GROUP) * threads;
  long words = depth >> s.bf16;
  return (StepGemm){round_up(ceil_div(s.batch, groups), 2),
                    words,
                    columns,
                    words + LINE_FLOATS,
                    s.bf16,
                    workspace};
}

// Where a thread's part of the workspace begins, in floats.
INLINE long thread_offset(StepGemm g, long thread) {
  return g.words * g.columns + thread * g.group * (g.columns + g.row_stride);
}

typedef struct {
  StepGemm gemm;
  const void *weight;
  long threads;
} Packing;

// From [columns][words] to [columns / PANEL_WIDTH][words][PANEL_WIDTH].
static void pack_thread(const void *args, long thread) {
  Packing p = *(const Packing *)args;
  long words = p.gemm.words;
  Range columns = split_aligned(p.gemm.columns, PANEL_WIDTH, thread, p.threads);
  for (long j = columns.begin; j < columns.end; j += PANEL_WIDTH) {
    const float *from = (const float *)p.weight + j * words;
    float *panel = p.gemm.workspace + j * words;
    for (long w = 0; w < words; w++) {
      for (long c = 0; c < PANEL_WIDTH; c++) {
        memcpy(panel + w * PANEL_WIDTH + c, from + c * words + w, sizeof(float));
      }
    }
  }
}

// Of an odd number of rows it computes one more.
NOINLINE void multiply(const StepGemm *g, const float *rows, long count, float *products,
                       Prefetch next) {
  Operands in = {.a = rows,
                 .a_row_stride = g->row_stride,
                 .a_depth_stride = 1,
                 .b = {g->workspace},
                 .b_stride = PANEL_WIDTH,
                 .depth = g->words,
                 .prefetch = &next};
  if (g->bf16) {
    in.bf16_pairs = true;
    small_gemm(in, PANEL_WIDTH * g->words, round_up(count, 2), g->columns, products, false);
  } else {
    small_gemm(in, PANEL_WIDTH * g->words, round_up(count, 2), g->columns, products, false);
  }
}

INLINE Prefetch prefetch_gates(const void *gates, LstmShape s, long row, long count) {
  long row_size = GATES * s.hidden_size;
  return prefetch_bytes(element(gates, row * row_size, s.bf16),
                        count * row_size * element_size(s.bf16));
}

typedef struct {
  void *gates;
  void *hidden;
  float *cells;
  LstmShape shape;
  StepGemm gemm;
} Forward;

// One step of one sequence. `row` counts through the steps and the batch.
INLINE void cell_forward(Forward f, long row, const float *products, float *next_row) {
  long size = f.shape.hidden_size;
  bool bf16 = f.shape.bf16;
  long before = row * size;
  long after = (row + f.shape.batch) * size;
  for (long c = 0; c < size; c += LANES) {
    vfloat gate[GATES];
    UNROLL
    for (int g = 0; g < GATES; g++) {
      long index = GATES * before + g * size + c;
      vfloat sum = load(f.gates, index, bf16) + load_f32(products + g * size + c);
      gate[g] = g == CANDIDATE ? vtanh(sum) : vsigmoid(sum);
      store(f.gates, index, gate[g], bf16);
    }
    vfloat cell = gate[FORGET] * load_f32(f.cells + before + c) + gate[INPUT] * gate[CANDIDATE];
    vfloat hidden = gate[OUTPUT] * vtanh(cell);
    store_f32(f.cells + after + c, cell);
    store(f.hidden, after + c, hidden, bf16);
    store(next_row, c, hidden, bf16);
  }
}

static void forward_group(const void *args, long task, long thread) {
  Forward f = *(const Forward *)args;
  LstmShape s = f.shape;
  const StepGemm *g = &((const Forward *)args)->gemm;
  long first = task * g->group;
  long count = min(g->group, s.batch - first);
  float *products = g->workspace + thread_offset(*g, thread);
  float *rows = products + g->group * g->columns;
  memset(rows, 0, g->group * g->row_stride * sizeof(float));
  for (long r = 0; r < count; r++) {
    memcpy(rows + r * g->row_stride, element(f.hidden, (first + r) * s.hidden_size, s.bf16),
           s.hidden_size * element_size(s.bf16));
  }
  for (long row = first; row < s.steps * s.batch; row += s.batch) {
    multiply(g, rows, count, products, prefetch_gates(f.gates, s, row, count));
    for (long r = 0; r < count; r++) {
      cell_forward(f, row + r, products + r * g->columns, rows + r * g->row_stride);
    }
  }
}

long KERNEL(lstm_forward_workspace)(LstmShape shape, long threads) {
  StepGemm gemm = plan(shape, shape.hidden_size, GATES * shape.hidden_size, NULL, threads);
  return thread_offset(gemm, threads) * sizeof(float);
}

void KERNEL(lstm_forward)(void *gates, const void *weight, void *hidden, float *cells,
                          LstmShape shape, void *workspace, long threads) {
  StepGemm gemm = plan(shape, shape.hidden_size, GATES * shape.hidden_size, workspace, threads);
  parallel_threads(pack_thread, &(Packing){gemm, weight, threads}, threads);
  Forward f = {gates, hidden, cells, shape, gemm};
  parallel_tasks(forward_group, &f, ceil_div(shape.batch, gemm.group), threads);
}

typedef struct {
  const void *gates;
  const float *cells;
  const void *grad_output;
  void *grad_gates;
  float *grad_hidden;
  float *grad_cell;
  LstmShape shape;
  StepGemm gemm;
} Backward;

// `grad_hidden` and `grad_cell` are what the later step passes back to this one.
INLINE void cell_backward(Backward b, long row, const float *grad_hidden, float *grad_cell,
                          float *next_row) {
  long size = b.shape.hidden_size;
  bool bf16 = b.shape.bf16;
  long step = b.shape.batch * size;
  long before = row * size;
  for (long c = 0; c < size; c += LANES) {
    vfloat gate[GATES];
    UNROLL
    for (int g = 0; g < GATES; g++) {
      gate[g] = load(b.gates, GATES * before + g * size + c, bf16);
    }
    __builtin_prefetch(b.cells + before + c - step);
    __builtin_prefetch(element(b.grad_output, before + c - step, bf16));
    vfloat d_hidden = load_f32(grad_hidden + c) + load(b.grad_output, before + c, bf16);
    vfloat tanh_cell = vtanh(load_f32(b.cells + step + before + c));
    vfloat d_cell = load_f32(grad_cell + c) + d_hidden * gate[OUTPUT] * (1 - tanh_cell * tanh_cell);
    vfloat d_gate[GATES] = {
        [INPUT] = d_cell * gate[CANDIDATE],
        [FORGET] = d_cell * load_f32(b.cells + before + c),
        [CANDIDATE] = d_cell * gate[INPUT],
        [OUTPUT] = d_hidden * tanh_cell,
    };
    store_f32(grad_cell + c, d_cell * gate[FORGET]);
    UNROLL
    for (int g = 0; g < GATES; g++) {
      vfloat d_sum = d_gate[g] * (g == CANDIDATE ? 1 - gate[g] * gate[g] : gate[g] * (1 - gate[g]));
      store(b.grad_gates, GATES * before + g * size + c, d_sum, bf16);
      store(next_row, g * size + c, d_sum, bf16);
    }
  }
}

static void backward_group(const void *args, long task, long thread) {
  Backward b = *(const Backward *)args;
  LstmShape s = b.shape;
  const StepGemm *g = &((const Backward *)args)->gemm;
  long size = s.hidden_size;
  long first = task * g->group;
  long count = min(g->group, s.batch - first);
  float *products = g->workspace + thread_offset(*g, thread);
  float *rows = products + g->group * g->columns;
  memset(rows, 0, g->group * g->row_stride * sizeof(float));
  memcpy(products, b.grad_hidden + first * size, count * size * sizeof(float));
  for (long row = (s.steps - 1) * s.batch + first; row >= 0; row -= s.batch) {
    for (long r = 0; r < count; r++) {
      cell_backward(b, row + r, products + r * size, b.grad_cell + (first + r) * size,
                    rows + r * g->row_stride);
    }
    multiply(g, rows, count, products, prefetch_gates(b.gates, s, row - s.batch, count));
  }
  memcpy(b.grad_hidden + first * size, products, count * size * sizeof(float));
}

long KERNEL(lstm_backward_workspace)(LstmShape shape, long threads) {
  StepGemm gemm = plan(shape, GATES * shape.hidden_size, shape.hidden_size, NULL, threads);
  return thread_offset(gemm, threads) * sizeof(float);
}

void KERNEL(lstm_backward)(const void *gates, const void *weight_transposed, const float *cells,
                           const void *grad_output, void *grad_gates, float *grad_hidden,
                           float *grad_cell, LstmShape shape, void *workspace, long threads) {
  StepGemm gemm = plan(shape, GATES * shape.hidden_size, shape.hidden_size, workspace, threads);
  parallel_threads(pack_thread, &(Packing){gemm, weight_transposed, threads}, threads);
  Backward b = {gates, cells, grad_output, grad_gates, grad_hidden, grad_cell, shape, gemm};
  parallel_tasks(backward_group, &b, ceil_div(shape.batch, gemm.group), threads);
}
