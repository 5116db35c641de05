// A float32 GEMM that skips the zeros of A, such as a ReLU leaves.
//
// Each block of A is compressed once, to CSR form. A panel of B is packed for the L1 cache, and
// each row of A adds up the rows of it that its nonzeros name. No sum is split between threads, so
// their number does not change the result.
#include "api/gemm.h"
#include "arch/threads.h"
#include "arch/vector.h"
#include "gemm/matrix.h"

enum {
  PANEL_VECTORS = 8,  // enough sums to keep the multipliers busy
  PANEL_COLUMNS = PANEL_VECTORS * LANES,
  PANEL_DEPTH = 6144 / PANEL_COLUMNS,  // a panel is 24 KB
  BLOCK_ROWS = 512,                    // rows of A that share one packing of a panel
  SAMPLES = 500,
};

typedef struct {
  float value;
  uint32_t offset;  // of its row in a panel
} Nonzero;

// Row i's nonzeros end at `row_ends[i]`, where the next row's begin.
typedef struct {
  Nonzero *nonzeros;
  int32_t *row_ends;
} Csr;

INLINE bool is_nonzero(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits << 1 != 0;
}

int64_t KERNEL(percent_nonzero)(const float *values, int64_t count) {
  int64_t found = 0;
  for (uint32_t n = 0; n < SAMPLES; n++) {
    found += is_nonzero(values[(uint64_t)(n * 2654435761u) * count >> 32]);
  }
  return found * 100 / SAMPLES;
}

// Into rows that are `stride` apart. It writes whole squares of vectors.
static void pack(Matrix m, int64_t rows, int64_t columns, float *to, int64_t stride) {
  if (m.column_stride == 1) {
    for (int64_t i = 0; i < rows; i++) {
      for (int64_t j = 0; j < columns; j += LANES) {
        store_f32(to + i * stride + j,
                  load_partial(m.data, i * m.row_stride + j, columns - j, false));
      }
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += LANES) {
    for (int64_t i = 0; i < rows; i += LANES) {
      float edge[LANES * LANES];
      const float *square = element(m.data, j * m.column_stride + i, false);
      bool is_whole = i + LANES <= rows && j + LANES <= columns;
      for (int64_t c = 0; c < LANES && !is_whole; c++) {
        int64_t count = j + c < columns ? rows - i : 0;
        store_f32(edge + c * LANES, load_partial(square, c * m.column_stride, count, false));
      }
      transpose_square(is_whole ? square : edge, is_whole ? m.column_stride : LANES,
                       to + i * stride + j, stride);
    }
  }
}

static void compress(Matrix a, int64_t rows, int64_t depth, Csr to) {
  enum {
    ROWS = 16
  };
  float values[ROWS * PANEL_DEPTH];
  int64_t count = 0;
  for (int64_t top = 0; top < rows; top += ROWS) {
    int64_t height = min(ROWS, rows - top);
    pack(submatrix(a, top, 0), height, depth, values, PANEL_DEPTH);
    for (int64_t i = 0; i < height; i++) {
      // Without a branch: a zero is written too, and then overwritten.
      for (int64_t k = 0; k < depth; k++) {
        float value = values[i * PANEL_DEPTH + k];
        to.nonzeros[count] = (Nonzero){value, k * PANEL_COLUMNS};
        count += is_nonzero(value);
      }
      to.row_ends[top + i] = count;
    }
  }
}

static bool is_finite(const float *panel, int64_t depth) {
  vuint found = {0};
  for (int64_t row = 0; row < depth * PANEL_COLUMNS; row += PANEL_COLUMNS) {
    UNROLL
    for (int v = 0; v < PANEL_COLUMNS; v += LANES) {
      found |= (vuint)(load_f32(panel + row + v) * 0.0f);
    }
  }
  return !any_bit(found << 1);
}

// out = addend + a panel.
NOINLINE void multiply_panel(Csr a, int64_t rows, const float *panel, const float *addend,
                             int64_t addend_stride, float *out, int64_t out_stride, Prefetch next) {
  const Nonzero *nonzero = a.nonzeros;
  for (int64_t i = 0; i < rows; i++, addend += addend_stride, out += out_stride) {
    vfloat sums[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
      sums[v] = (vfloat){0};
    }
    UNROLL
    for (int j = 0; j < PANEL_COLUMNS; j += LINE_FLOATS) {
      __builtin_prefetch(addend + j);
      __builtin_prefetch(out + 2 * out_stride + j, 1);
    }
    UNROLL
    for (int n = 0; n < 4; n++) {
      prefetch_next_line(&next);
    }
    for (const Nonzero *end = a.nonzeros + a.row_ends[i]; nonzero < end; nonzero++) {
      const float *row = panel + nonzero->offset;
      OPAQUE(row);
      UNROLL
      for (int v = 0; v < PANEL_VECTORS; v++) {
        sums[v] += nonzero->value * load_f32(row + v * LANES);
      }
    }
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
      store_f32(out + v * LANES, sums[v] + load_f32(addend + v * LANES));
    }
  }
}

typedef struct {
  Matrix a;
  Matrix b;
  const float *bias;
  float *out;
  GemmShape shape;
  int64_t row_blocks;
  int64_t depth_blocks;
  int64_t panels;
  float *partial_sums;  // [threads][BLOCK_ROWS][PANEL_COLUMNS]
  Csr blocks;
  bool *b_is_finite;
  int64_t threads;
} SparseGemm;

INLINE Csr block_at(const SparseGemm *g, Range rows, int64_t k) {
  return (Csr){g->blocks.nonzeros + rows.begin * g->shape.depth + k * length(rows),
               g->blocks.row_ends + k / PANEL_DEPTH * g->shape.rows + rows.begin};
}

static void compress_thread(const void *args, int64_t thread) {
  const SparseGemm *g = args;
  Range own = split(g->row_blocks * g->depth_blocks, thread, g->threads);
  for (int64_t block = own.begin; block < own.end; block++) {
    Range rows = split(g->shape.rows, block / g->depth_blocks, g->row_blocks);
    int64_t k = block % g->depth_blocks * PANEL_DEPTH;
    compress(submatrix(g->a, rows.begin, k), length(rows), min(PANEL_DEPTH, g->shape.depth - k),
             block_at(g, rows, k));
  }
}

static void multiply_task(const void *args, int64_t task, int64_t thread) {
  const SparseGemm *g = args;
  GemmShape s = g->shape;
  Range rows = split(s.rows, task / g->panels, g->row_blocks);
  int64_t j = task % g->panels * PANEL_COLUMNS;
  int64_t width = min(PANEL_COLUMNS, s.columns - j);
  bool is_edge = width < PANEL_COLUMNS;
  _Alignas(LINE_BYTES) float panel[PANEL_DEPTH * PANEL_COLUMNS];
  _Alignas(LINE_BYTES) float bias[PANEL_COLUMNS];
  float *sums = g->partial_sums + thread * BLOCK_ROWS * PANEL_COLUMNS;
  float *out = g->out + rows.begin * s.columns + j;
  if (is_edge) {
    memset(panel, 0, sizeof panel);
  }
  for (int64_t v = 0; v < PANEL_COLUMNS; v += LANES) {
    store_f32(bias + v, g->bias ? load_partial(g->bias, j + v, width - v, false) : (vfloat){0});
  }
  for (int64_t k = 0; k < s.depth; k += PANEL_DEPTH) {
    int64_t depth = min(PANEL_DEPTH, s.depth - k);
    bool ends_sum = k + depth == s.depth;
    bool to_out = ends_sum && !is_edge;
    pack(submatrix(g->b, k, j), depth, width, panel, PANEL_COLUMNS);
    if (!is_finite(panel, depth)) {
      __atomic_store_n(g->b_is_finite, false, __ATOMIC_RELAXED);
    }
    int64_t next_k = ends_sum ? 0 : k + depth;
    int64_t next_j = ends_sum ? j + PANEL_COLUMNS : j;
    Prefetch next =
        prefetch_matrix(submatrix(g->b, next_k, next_j), min(PANEL_DEPTH, s.depth - next_k),
                        min(PANEL_COLUMNS, s.columns - next_j));
    multiply_panel(block_at(g, rows, k), length(rows), panel, k ? sums : bias,
                   k ? PANEL_COLUMNS : 0, to_out ? out : sums, to_out ? s.columns : PANEL_COLUMNS,
                   next);
  }
  for (int64_t i = 0; is_edge && i < length(rows); i++) {
    memcpy(out + i * s.columns, sums + i * PANEL_COLUMNS, width * sizeof(float));
  }
}

int64_t KERNEL(sparse_gemm_workspace)(GemmShape shape, int64_t threads) {
  int64_t partial_sums = threads * BLOCK_ROWS * PANEL_COLUMNS * sizeof(float);
  int64_t nonzeros = shape.rows * shape.depth * sizeof(Nonzero);
  int64_t row_ends = shape.rows * ceil_div(shape.depth, PANEL_DEPTH) * sizeof(int32_t);
  return partial_sums + nonzeros + row_ends;
}

bool KERNEL(sparse_gemm)(Matrix a, Matrix b, const float *bias, float *out, GemmShape shape,
                         void *workspace, int64_t threads) {
  bool b_is_finite = true;
  float *partial_sums = workspace;
  Nonzero *nonzeros = (Nonzero *)(partial_sums + threads * BLOCK_ROWS * PANEL_COLUMNS);
  SparseGemm g = {
      .a = a,
      .b = b,
      .bias = bias,
      .out = out,
      .shape = shape,
      .row_blocks = ceil_div(shape.rows, BLOCK_ROWS),
      .depth_blocks = ceil_div(shape.depth, PANEL_DEPTH),
      .panels = ceil_div(shape.columns, PANEL_COLUMNS),
      .partial_sums = partial_sums,
      .blocks = {nonzeros, (int32_t *)(nonzeros + shape.rows * shape.depth)},
      .b_is_finite = &b_is_finite,
      .threads = threads,
  };
  parallel_threads(compress_thread, &g, threads);
  parallel_tasks(multiply_task, &g, g.row_blocks * g.panels, threads);
  return b_is_finite;
}
