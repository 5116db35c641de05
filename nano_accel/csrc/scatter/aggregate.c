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
  long tasks;
  // A row's last vector may pass the row's end. From `tail_index` on it would pass the end of `x`
  // too, and is read from this padded copy.
  long tail_index;
  float tail[2 * LANES];
} Product;

// Some columns of one head.
typedef struct {
  long head;
  long first;
  long width;
} Block;

// `vectors` is a constant.
INLINE void sum_block(const Product *p, long row, Block block, int vectors) {
  long columns = p->shape.columns;
  long at = row * columns + block.first;
  long last = (vectors - 1) * LANES;
  vfloat sums[BLOCK_VECTORS];
  UNROLL
  for (int v = vectors - 1; v >= 0; v--) {
    long left = v == vectors - 1 ? p->shape.targets * columns - at - last : LANES;
    sums[v] = p->base ? load_partial(p->base, at + v * LANES, left, false) : (vfloat){0};
  }
  const float *weights = p->weights.data + block.head * p->weights.head_stride;
  for (long place = p->csr.starts[row]; place < p->csr.starts[row + 1]; place++) {
    long edge = p->csr.order[place];
    long index = p->source[edge] * columns + block.first;
    float weight = weights[edge * p->weights.edge_stride];
    UNROLL
    for (int v = 0; v < vectors - 1; v++) {
      sums[v] += weight * load_f32(p->x + index + v * LANES);
    }
    long in_tail = index + last - p->tail_index;
    sums[vectors - 1] += weight * load_f32(in_tail < 0 ? p->x + index + last : p->tail + in_tail);
  }
  UNROLL
  for (int v = 0; v < vectors; v++) {
    long count = v == vectors - 1 ? block.width - last : LANES;
    store_partial(p->out, at + v * LANES, sums[v], count, false);
  }
}

static void sum_row(const Product *p, long row, long head_width) {
  for (long head = 0; head < p->shape.heads; head++) {
    for (long column = 0; column < head_width; column += BLOCK_COLUMNS) {
      Block block = {head, head * head_width + column, min(BLOCK_COLUMNS, head_width - column)};
      long vectors = ceil_div(block.width, LANES);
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
static long first_row(const Product *p, long task) {
  long cost = (p->shape.edges + ROW_COST * p->shape.targets) * task / p->tasks;
  Range rows = {0, p->shape.targets};
  while (rows.begin < rows.end) {
    long middle = (rows.begin + rows.end) / 2;
    if (p->csr.starts[middle] + ROW_COST * middle < cost) {
      rows.begin = middle + 1;
    } else {
      rows.end = middle;
    }
  }
  return rows.begin;
}

static void product_task(const void *args, long task, long thread) {
  const Product *p = args;
  long head_width = p->shape.columns / p->shape.heads;
  long end = first_row(p, task + 1);
  for (long row = first_row(p, task); row < end; row++) {
    sum_row(p, row, head_width);
  }
}

void KERNEL(aggregate)(const float *x, const int32_t *source, EdgeWeights weights, EdgeCsr csr,
                       const float *base, float *out, AggregateShape shape, long threads) {
  static const float one = 1;
  long size = shape.sources * shape.columns;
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
  long tasks;
} Dots;

INLINE float dot(const float *a, const float *b, long count) {
  long whole = count / LANES * LANES;
  vfloat sums = {0};
  for (long c = 0; c < whole; c += LANES) {
    sums += load_f32(a + c) * load_f32(b + c);
  }
  float sum = whole ? reduce_sum(sums)[0] : 0;
  for (long c = whole; c < count; c++) {
    sum += a[c] * b[c];
  }
  return sum;
}

static void dots_task(const void *args, long task, long thread) {
  Dots d = *(const Dots *)args;
  AggregateShape s = d.shape;
  long width = s.columns / s.heads;
  Range own = split(s.edges, task, d.tasks);
  for (long edge = own.begin; edge < own.end; edge++) {
    const float *x = d.x + d.source[edge] * s.columns;
    const float *y = d.y + d.target[edge] * s.columns;
    for (long head = 0; head < s.heads; head++) {
      d.dots[edge * s.heads + head] = dot(x + head * width, y + head * width, width);
    }
  }
}

void KERNEL(edge_dots)(const float *x, const int32_t *source, const float *y, const int32_t *target,
                       float *dots, AggregateShape shape, long threads) {
  Dots d = {x, source, y, target, dots, shape, threads * TASKS_PER_THREAD};
  parallel_tasks(dots_task, &d, d.tasks, threads);
}
