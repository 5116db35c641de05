// A dense batch times a sparse weight (SpMM): a layer's output, and its input's gradient.
#include "csr/compress.h"

// Independent sums for each sample, so that eight FMAs are in flight.
enum {
  CHAINS = 8 / VECTORS
};

// Each thread has one.
typedef struct {
  int64_t first_sample;  // of those in `input`, or -1
  char rest_of_line[LINE_BYTES - sizeof(int64_t)];
  float output[PANEL * TILE];
  float input[];
} Scratch;

INLINE int64_t scratch_bytes(CsrShape shape) {
  return sizeof(Scratch) + widest_block(shape) * TILE * sizeof(float);
}

int64_t KERNEL(spmm_workspace)(CsrShape shape, int64_t threads) {
  return csr_bytes(shape, true) + threads * scratch_bytes(shape);
}

typedef struct {
  CsrShape shape;
  Csr csr;
  Range columns;
  Samples input;
  Samples out;
  const float *bias;
  char *scratch;
  bool *is_finite;
} Spmm;

INLINE Scratch *scratch_of(const Spmm *p, int64_t thread) {
  return (Scratch *)(p->scratch + thread * scratch_bytes(p->shape));
}

INLINE void add_list(const uint16_t *offsets, const float *values, int64_t count, const float *tile,
                     float *output) {
  vfloat sums[CHAINS][VECTORS] = {0};
  for (int64_t entry = 0; entry < count; entry += QUAD) {
    UNROLL
    for (int n = 0; n < QUAD; n++) {
      const float *column = tile + offsets[entry + n];
      vfloat weight = splat(values[entry + n]);
      OPAQUE(column);
      UNROLL
      for (int i = 0; i < VECTORS; i++) {
        sums[n % CHAINS][i] += weight * load_f32(column + i * LANES);
      }
    }
  }
  UNROLL
  for (int i = 0; i < VECTORS; i++) {
    UNROLL
    for (int n = 1; n < CHAINS; n++) {
      sums[0][i] += sums[n][i];
    }
    store_f32(output + i * LANES, sums[0][i] + load_f32(output + i * LANES));
  }
}

// One panel for one tile. Neighbouring tasks share the tile, which a thread then loads once.
static void multiply_panel(const void *args, int64_t task, int64_t thread) {
  const Spmm *p = args;
  Scratch *own = scratch_of(p, thread);
  int64_t panels = ceil_div(p->shape.outputs, PANEL);
  int64_t first_sample = task / panels * TILE;
  int64_t first_row = task % panels * PANEL;
  if (own->first_sample != first_sample) {
    own->first_sample = first_sample;
    if (!load_tile(p->input, first_sample, length(p->columns), own->input)) {
      __atomic_store_n(p->is_finite, false, __ATOMIC_RELAXED);
    }
  }
  const Panel *panel = p->csr.panels + task % panels;
  Samples out = from_column(p->out, first_row);
  int64_t rows = min(PANEL, p->shape.outputs - first_row);
  int64_t entry = panel->entries.begin;
  for (int64_t row = 0; row < rows; row++) {
    vfloat bias = splat(p->bias ? p->bias[first_row + row] : 0);
    UNROLL
    for (int i = 0; i < TILE; i += LANES) {
      store_f32(own->output + row * TILE + i, bias);
    }
  }
  for (int64_t strip = 0; strip < p->csr.strips; strip++) {
    for (int64_t row = 0; row < rows; row++) {
      int64_t count = panel->counts[strip][row];
      if (strip == 0 && row < TILE) {
        prefetch_panel_row(out, first_sample + row);
      }
      add_list(p->csr.offsets + entry, p->csr.values + entry, count, own->input,
               own->output + row * TILE);
      entry += padded(count);
    }
  }
  if (p->columns.begin == 0) {
    store_tile(own->output, out, first_sample, rows, false);
  } else {
    store_tile(own->output, out, first_sample, rows, true);
  }
}

bool KERNEL(spmm)(const float *input, const float *weight, bool transposed, const float *bias,
                  float *out, const int64_t *row_index, CsrShape shape, void *workspace,
                  int64_t threads) {
  bool is_finite = true;
  Samples batch = {input, shape.inputs, row_index, shape.samples};
  Spmm p = {
      .shape = shape,
      .csr = csr_in(workspace, shape),
      .out = {out, shape.outputs, row_index, shape.samples},
      .scratch = (char *)workspace + csr_bytes(shape, true),
      .is_finite = &is_finite,
  };
  int64_t stride = transposed ? shape.outputs : shape.inputs;
  int64_t tasks = ceil_div(shape.samples, TILE) * ceil_div(shape.outputs, PANEL);
  for (int64_t block = 0; block < depth_blocks(shape) && is_finite; block++) {
    p.columns = depth_block(shape, block);
    p.input = from_column(batch, p.columns.begin);
    p.bias = block == 0 ? bias : NULL;
    if (!compress((Source){weight, NULL, transposed, stride, shape.outputs, p.columns}, &p.csr,
                  threads)) {
      return false;
    }
    for (int64_t thread = 0; thread < threads; thread++) {
      scratch_of(&p, thread)->first_sample = -1;
    }
    parallel_tasks(multiply_panel, &p, tasks, threads);
  }
  return is_finite;
}
