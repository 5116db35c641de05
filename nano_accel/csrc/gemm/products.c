// A small product's operands are in the cache already, so packing them would cost more than it
// saves. This multiplies them where they lie, and leaves the large ones to gemm.c.
#include "gemm/products.h"

#include "arch/threads.h"
#include "gemm/gemm.h"

enum {
  TILE_ROWS = 6,
  TILE_VECTORS = LANES == 8 ? 2 : 4,
  PANEL = TILE_VECTORS * LANES,
  DEPTH = 128,  // of a panel of B, which then fits the first cache
  MOST_DEPTH_PARTS = 8,
  MOST_DIRECT = 1 << 16,      // values in B
  MACS_FOR_THREAD = 1 << 18,  // with fewer, waking it takes longer than it saves
  // The passes around a product of smaller matrices have one thread, whose cache holds them.
  VALUES_FOR_THREADS = 1 << 15
};

// For some rows of the output, and one panel of B. That has whole vectors in each row.
typedef struct {
  Matrix a;
  const float *b;
  int64_t b_stride;
  Matrix addend;
  Matrix out;
  GemmShape shape;
} Panel;

// `height` and `vectors` are constants. Rows past the last repeat it, and are not stored.
INLINE void tile(const Panel *p, int64_t top, int height, int vectors) {
  vfloat sums[TILE_ROWS][TILE_VECTORS];
  const float *a[TILE_ROWS];
  UNROLL
  for (int i = 0; i < height; i++) {
    a[i] = (const float *)p->a.data + min(top + i, p->shape.rows - 1) * p->a.row_stride;
    UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[i][v] = (vfloat){0};
    }
  }
  const float *b = p->b;
  int64_t a_step = p->a.column_stride;
  int64_t b_step = p->b_stride;
  for (int64_t k = p->shape.depth, at = 0; k; k--, at += a_step, b += b_step) {
    vfloat row[TILE_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++) {
      row[v] = load_f32(b + v * LANES);
    }
    UNROLL
    for (int i = 0; i < height; i++) {
      UNROLL
      for (int v = 0; v < vectors; v++) {
        vfloat sum = sums[i][v] + a[i][at] * row[v];
        KEEP_IN_REGISTER(sum);
        sums[i][v] = sum;
      }
    }
  }
  const float *addend = p->addend.data;
  float *out = (float *)p->out.data;
  int64_t addend_stride = p->addend.row_stride;
  int64_t out_stride = p->out.row_stride;
  int64_t rows = p->shape.rows - top;
  int64_t last = p->shape.columns - (vectors - 1) * LANES;
  UNROLL
  for (int i = 0; i < height; i++) {
    UNROLL
    for (int v = 0; v < vectors; v++) {
      int64_t count = v + 1 < vectors ? LANES : last;
      if (i < rows && addend) {
        sums[i][v] += load_partial(addend, (top + i) * addend_stride + v * LANES, count, false);
      }
      if (i < rows) {
        store_partial(out, (top + i) * out_stride + v * LANES, sums[i][v], count, false);
      }
    }
  }
}

INLINE void tiles(const Panel *p, int vectors) {
  int64_t top = 0;
  for (; p->shape.rows - top > 4; top += TILE_ROWS) {
    tile(p, top, TILE_ROWS, vectors);
  }
  if (p->shape.rows - top > 2) {
    tile(p, top, 4, vectors);
  } else if (p->shape.rows > top) {
    tile(p, top, 2, vectors);
  }
}

NOINLINE void multiply_panel(const Panel *p) {
  int64_t vectors = ceil_div(p->shape.columns, LANES);
  if (vectors == TILE_VECTORS) {
    tiles(p, TILE_VECTORS);
  } else if (vectors == 1) {
    tiles(p, 1);
  } else if (vectors == 2) {
    tiles(p, 2);
  } else if (TILE_VECTORS > 3) {
    tiles(p, TILE_VECTORS - 1);
  }
}

// Into [depth, padded][PANEL], with zeros up to a whole vector.
static void pack_panel(Matrix b, int64_t depth, int64_t columns, float *to) {
  const float *from = b.data;
  for (int64_t j = 0; j < columns; j += LANES) {
    for (int64_t k = 0; b.column_stride == 1 && k < depth; k++) {
      store_f32(to + k * PANEL + j, load_partial(from, k * b.row_stride + j, columns - j, false));
    }
    for (int64_t k = 0; b.column_stride != 1 && k < depth; k += LANES) {
      const float *corner = from + j * b.column_stride + k;
      if (j + LANES <= columns && k + LANES <= depth) {
        transpose_square(corner, b.column_stride, to + k * PANEL + j, PANEL);
        continue;
      }
      float edge[LANES * LANES];
      for (int64_t i = 0; i < LANES; i++) {
        int64_t count = j + i < columns ? depth - k : 0;
        store_f32(edge + i * LANES, load_partial(corner, i * b.column_stride, count, false));
      }
      transpose_square(edge, LANES, to + k * PANEL + j, PANEL);
    }
  }
}

static void direct_gemm(const Gemm *g, float *workspace) {
  GemmShape s = g->shape;
  for (int64_t j = 0; j < s.columns; j += PANEL) {
    for (int64_t k = 0; k < s.depth; k += DEPTH) {
      Matrix b = submatrix(g->b, k, j);
      Panel p = {.a = submatrix(g->a, 0, k),
                 .b = b.data,
                 .b_stride = b.row_stride,
                 .addend = submatrix(k ? g->out : g->addend, 0, j),
                 .out = submatrix(g->out, 0, j),
                 .shape = {s.rows, min(DEPTH, s.depth - k), min(PANEL, s.columns - j)}};
      // Rows that are far apart would compete for a few cache sets.
      bool is_spread = b.row_stride > PANEL && s.rows > 4 * TILE_ROWS;
      if (b.column_stride != 1 || p.shape.columns % LANES || is_spread) {
        pack_panel(b, p.shape.depth, p.shape.columns, workspace);
        p.b = workspace;
        p.b_stride = PANEL;
      }
      multiply_panel(&p);
    }
  }
}

INLINE Matrix stepped(Matrix m, int64_t elements) {
  m.data = m.data ? element(m.data, elements, false) : NULL;
  return m;
}

INLINE Gemm one_of(const Products *p, int64_t n) {
  Matrix out = stepped(p->out, n * p->steps[3]);
  return (Gemm){.a = stepped(p->a, n * p->steps[0]),
                .b = stepped(p->b, n * p->steps[1]),
                .addend = stepped(p->addend, n * p->steps[2]),
                .partial_sums = out,
                .out = out,
                .shape = p->shape};
}

INLINE bool is_direct(GemmShape s) {
  return s.depth * s.columns <= MOST_DIRECT || s.rows <= 4 * TILE_ROWS;
}

typedef struct {
  const Products *products;
  float *workspace;
  int64_t parts;  // of each product
} Tasks;

// Rows are shared as the pointwise passes around it share them, so that they stay in their cache.
static void product_task(const void *args, int64_t task, int64_t thread) {
  const Tasks *t = args;
  Gemm g = one_of(t->products, task / t->parts);
  GemmShape s = g.shape;
  Range rows = {0, s.rows};
  Range columns = {0, s.columns};
  if (s.rows >= 8 * TILE_ROWS * t->parts || s.columns < PANEL * t->parts) {
    rows = split(s.rows, task % t->parts, t->parts);
  } else {
    columns = split_aligned(s.columns, LANES, task % t->parts, t->parts);
  }
  g.a = submatrix(g.a, rows.begin, 0);
  g.b = submatrix(g.b, 0, columns.begin);
  g.addend = submatrix(g.addend, rows.begin, columns.begin);
  g.out = g.partial_sums = submatrix(g.out, rows.begin, columns.begin);
  g.shape = (GemmShape){length(rows), s.depth, length(columns)};
  float *workspace = t->workspace + thread * GEMM_WORKSPACE_FLOATS;
  is_direct(s) ? direct_gemm(&g, workspace) : KERNEL(serial_gemm)(&g, workspace, (Prefetch){0});
}

// A small output with a deep sum, as a weight's gradient is, goes in parts of the depth. So each
// thread reads the rows that it has written.
INLINE int64_t depth_parts(const Products *p) {
  GemmShape s = p->shape;
  int64_t most = min(MOST_DEPTH_PARTS, KC * NC / (s.rows * s.columns));
  int64_t parts = min(most, s.depth / (2 * DEPTH));
  return p->count == 1 && most == MOST_DEPTH_PARTS ? parts & -2 : 0;
}

typedef struct {
  Gemm whole;
  float *workspace;
  float *outputs;
  int64_t parts;
} DeepTasks;

static void depth_task(const void *args, int64_t part, int64_t thread) {
  const DeepTasks *t = args;
  Gemm g = t->whole;
  Range k = split(g.shape.depth, part, t->parts);
  g.a = submatrix(g.a, 0, k.begin);
  g.b = submatrix(g.b, k.begin, 0);
  g.shape.depth = length(k);
  if (part) {
    g.addend.data = NULL;
    g.out = row_major(t->outputs + part * g.shape.rows * g.shape.columns, g.shape.columns, false);
  }
  direct_gemm(&g, t->workspace + thread * GEMM_WORKSPACE_FLOATS);
}

static void deep_gemm(Gemm g, int64_t parts, float *workspace, int64_t threads) {
  DeepTasks tasks = {g, workspace, workspace + threads * GEMM_WORKSPACE_FLOATS, parts};
  parallel_tasks(depth_task, &tasks, parts, min(threads, parts));
  GemmShape s = g.shape;
  for (int64_t i = 0; i < s.rows; i++) {
    float *out = (float *)g.out.data + i * g.out.row_stride;
    for (int64_t j = 0; j < s.columns; j += LANES) {
      vfloat sum = load_partial(out, j, s.columns - j, false);
      for (int64_t part = 1; part < parts; part++) {
        sum +=
            load_partial(tasks.outputs, (part * s.rows + i) * s.columns + j, s.columns - j, false);
      }
      store_partial(out, j, sum, s.columns - j, false);
    }
  }
}

void KERNEL(products)(const Products *p, float *workspace, int64_t threads) {
  GemmShape s = p->shape;
  int64_t macs = p->count * s.rows * s.depth * round_up(s.columns, LANES);
  int64_t values = p->count * max(s.depth * max(s.rows, s.columns), s.rows * s.columns);
  threads = values < VALUES_FOR_THREADS ? 1 : max(1, min(threads, macs / MACS_FOR_THREAD));
  int64_t parts = s.depth >= 4 * DEPTH && threads <= MOST_DEPTH_PARTS ? depth_parts(p) : 0;
  if (parts) {
    deep_gemm(one_of(p, 0), parts, workspace, threads);
  } else if (threads == 1 && is_direct(s)) {
    for (int64_t n = 0; n < p->count; n++) {
      Gemm g = one_of(p, n);
      direct_gemm(&g, workspace);
    }
  } else if (is_direct(s) || p->count >= threads) {
    Tasks tasks = {p, workspace, is_direct(s) ? ceil_div(threads, p->count) : 1};
    parallel_tasks(product_task, &tasks, p->count * tasks.parts, threads);
  } else {
    for (int64_t n = 0; n < p->count; n++) {
      KERNEL(parallel_gemm)(one_of(p, n), s.rows, workspace, threads);
    }
  }
}

int64_t KERNEL(products_workspace)(int64_t threads) {
  return threads * (GEMM_WORKSPACE_FLOATS + KC * NC) * sizeof(float);
}

const void *KERNEL(products_kernel)(void) {
  return KERNEL(products);
}
