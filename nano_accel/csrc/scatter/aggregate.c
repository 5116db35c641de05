// A sparse matrix in CSR form times a dense one (SpMM), and its gradient for the sparse values
// (SDDMM). A row is summed by one thread in the edges' order, so their number changes nothing.
#include "api/scatter.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK_VECTORS = 8,  // of a row, summed in registers
  BLOCK_COLUMNS = BLOCK_VECTORS * LANES,
  TASKS_PER_THREAD = 4,
  ROW_COST = 2,  // reading a row's base and writing it, in edges
};

typedef struct {
  const float *x;
  const int32_t *source;
  EdgeWeights weights;
  EdgeCsr csr;
  const float *base;
  float *out;
  AggregateShape shape;
  int64_t tasks;
  // A row's last vector may pass the row's end. From `tail_index` on it would pass the end of `x`
  // too, and is read from this padded copy.
  int64_t tail_index;
  float tail[2 * LANES];
} Product;

// Some columns of one head.
typedef struct {
  int64_t head;
  int64_t first;
  int64_t width;
} Block;

// `vectors` is a constant.
INLINE void sum_block(const Product *p, int64_t row, Block block, int vectors) {
  int64_t columns = p->shape.columns;
  int64_t at = row * columns + block.first;
  int64_t last = (vectors - 1) * LANES;
  vfloat sums[BLOCK_VECTORS];
  UNROLL
  for (int v = vectors - 1; v >= 0; v--) {
    int64_t left = v == vectors - 1 ? p->shape.targets * columns - at - last : LANES;
    sums[v] = p->base ? load_partial(p->base, at + v * LANES, left, false) : (vfloat){0};
  }
  const float *weights = p->weights.data + block.head * p->weights.head_stride;
  for (int64_t place = p->csr.starts[row]; place < p->csr.starts[row + 1]; place++) {
    int64_t edge = p->csr.order[place];
    int64_t index = p->source[edge] * columns + block.first;
    float weight = weights[edge * p->weights.edge_stride];
    UNROLL
    for (int v = 0; v < vectors - 1; v++) {
      sums[v] += weight * load_f32(p->x + index + v * LANES);
    }
    int64_t in_tail = index + last - p->tail_index;
    sums[vectors - 1] += weight * load_f32(in_tail < 0 ? p->x + index + last : p->tail + in_tail);
  }
  UNROLL
  for (int v = 0; v < vectors; v++) {
    int64_t count = v == vectors - 1 ? block.width - last : LANES;
    store_partial(p->out, at + v * LANES, sums[v], count, false);
  }
}

static void sum_row(const Product *p, int64_t row, int64_t head_width) {
  for (int64_t head = 0; head < p->shape.heads; head++) {
    for (int64_t column = 0; column < head_width; column += BLOCK_COLUMNS) {
      Block block = {head, head * head_width + column, min(BLOCK_COLUMNS, head_width - column)};
      int64_t vectors = ceil_div(block.width, LANES);
      UNROLL
      for (int constant = 1; constant <= BLOCK_VECTORS; constant++) {
        if (vectors == constant) {
          sum_block(p, row, block, constant);
        }
      }
    }
  }
}

// Cuts the rows into tasks of equal cost, by bisection.
static int64_t first_row(const Product *p, int64_t task) {
  int64_t cost = (p->shape.edges + ROW_COST * p->shape.targets) * task / p->tasks;
  Range rows = {0, p->shape.targets};
  while (rows.begin < rows.end) {
    int64_t middle = (rows.begin + rows.end) / 2;
    if (p->csr.starts[middle] + ROW_COST * middle < cost) {
      rows.begin = middle + 1;
    } else {
      rows.end = middle;
    }
  }
  return rows.begin;
}

static void product_task(const void *args, int64_t task, int64_t thread) {
  const Product *p = args;
  int64_t head_width = p->shape.columns / p->shape.heads;
  int64_t end = first_row(p, task + 1);
  for (int64_t row = first_row(p, task); row < end; row++) {
    sum_row(p, row, head_width);
  }
}

void KERNEL(aggregate)(const float *x, const int32_t *source, EdgeWeights weights, EdgeCsr csr,
                       const float *base, float *out, AggregateShape shape, int64_t threads) {
  static const float one = 1;
  int64_t size = shape.sources * shape.columns;
  Product p = {
      .x = x,
      .source = source,
      .weights = weights.data ? weights : (EdgeWeights){&one},
      .csr = csr,
      .base = base,
      .out = out,
      .shape = shape,
      .tasks = threads * TASKS_PER_THREAD,
      .tail_index = max(size - LANES + 1, 0),
  };
  memcpy(p.tail, x + p.tail_index, (size - p.tail_index) * sizeof(float));
  parallel_tasks(product_task, &p, p.tasks, threads);
}

typedef struct {
  const float *x;
  const int32_t *source;
  const float *y;
  const int32_t *target;
  float *dots;
  AggregateShape shape;
  int64_t tasks;
} Dots;

INLINE float dot(const float *a, const float *b, int64_t count) {
  int64_t whole = count / LANES * LANES;
  vfloat sums = {0};
  for (int64_t c = 0; c < whole; c += LANES) {
    sums += load_f32(a + c) * load_f32(b + c);
  }
  float sum = whole ? reduce_sum(sums)[0] : 0;
  for (int64_t c = whole; c < count; c++) {
    sum += a[c] * b[c];
  }
  return sum;
}

static void dots_task(const void *args, int64_t task, int64_t thread) {
  Dots d = *(const Dots *)args;
  AggregateShape s = d.shape;
  int64_t width = s.columns / s.heads;
  Range own = split(s.edges, task, d.tasks);
  for (int64_t edge = own.begin; edge < own.end; edge++) {
    const float *x = d.x + d.source[edge] * s.columns;
    const float *y = d.y + d.target[edge] * s.columns;
    for (int64_t head = 0; head < s.heads; head++) {
      d.dots[edge * s.heads + head] = dot(x + head * width, y + head * width, width);
    }
  }
}

void KERNEL(edge_dots)(const float *x, const int32_t *source, const float *y, const int32_t *target,
                       float *dots, AggregateShape shape, int64_t threads) {
  Dots d = {x, source, y, target, dots, shape, threads * TASKS_PER_THREAD};
  parallel_tasks(dots_task, &d, d.tasks, threads);
}
