// A product of two dense batches, only where a mask is true (SDDMM): a sparse weight's gradient.
#include "csr/compress.h"

enum {
  MOST_SUMS = 1 << 22,  // in all the groups together, unless one alone needs more
  TILE_COST = 2,        // of loading the input's tile, in panels
};

typedef float quad __attribute__((vector_size(4 * QUAD), aligned(4), may_alias));

// A thread takes one chunk of the panels, for one group of the tiles. Each group has its own sums.
typedef struct {
  int64_t groups;
  int64_t chunks;
} Partition;

// The one that leaves the busiest thread with the least work.
static Partition partition(CsrShape shape, int64_t threads) {
  int64_t tiles = ceil_div(shape.samples, TILE);
  int64_t panels = ceil_div(shape.outputs, PANEL);
  int64_t most_groups = min(min(threads, tiles), max(1, MOST_SUMS / csr_capacity(shape)));
  Partition best = {1, 1};
  int64_t least = INT64_MAX;
  for (int64_t groups = 1; groups <= most_groups; groups++) {
    int64_t chunks = min(panels, threads / groups);
    int64_t work = ceil_div(tiles, groups) * (ceil_div(panels, chunks) + TILE_COST);
    if (work < least) {
      least = work;
      best = (Partition){groups, chunks};
    }
  }
  return best;
}

INLINE int64_t tiles_floats(CsrShape shape) {
  return (PANEL + widest_block(shape)) * TILE;
}

int64_t KERNEL(sddmm_workspace)(CsrShape shape, int64_t threads) {
  Partition parts = partition(shape, threads);
  int64_t floats = parts.groups * (csr_capacity(shape) + parts.chunks * tiles_floats(shape));
  return csr_bytes(shape, false) + floats * sizeof(float);
}

typedef struct {
  CsrShape shape;
  Partition parts;
  Csr csr;
  Range columns;
  Samples grad_output;
  Samples input;
  float *grad_weight;
  float *sums;
  float *tiles;
} Sddmm;

// The sum of each vector's lanes.
INLINE quad reduce_four(const vfloat v[QUAD]) {
#if LANES == 8 && defined(__AVX2__)
  __m256 front = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
  __m256 back = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
  __m256 all = _mm256_shuffle_ps(front, back, 0x44) + _mm256_shuffle_ps(front, back, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  vfloat even = ZIP(v[0], v[2], 0) + ZIP(v[0], v[2], LANES / 2);
  vfloat odd = ZIP(v[1], v[3], 0) + ZIP(v[1], v[3], LANES / 2);
  vfloat all = ZIP(even, odd, 0) + ZIP(even, odd, LANES / 2);
  quad total = {0};
  UNROLL
  for (int i = 0; i < LANES; i += QUAD) {
    total += (quad){all[i], all[i + 1], all[i + 2], all[i + 3]};
  }
  return total;
#endif
}

// The last quad's products. They are added up while the next quad's are in flight.
typedef struct {
  vfloat dots[QUAD];
  float *sums;
} Pending;

INLINE void settle(const Pending *pending) {
  *(quad *)pending->sums += reduce_four(pending->dots);
}

INLINE void add_list(const uint16_t *offsets, int64_t count, const float *tile,
                     const float *gradient, float *sums, Pending *pending) {
  vfloat grads[VECTORS];
  UNROLL
  for (int i = 0; i < VECTORS; i++) {
    grads[i] = load_f32(gradient + i * LANES);
  }
  for (int64_t entry = 0; entry < count; entry += QUAD) {
    Pending next = {.sums = sums + entry};
    const float *columns[QUAD];
    UNROLL
    for (int n = 0; n < QUAD; n++) {
      columns[n] = tile + offsets[entry + n];
      OPAQUE(columns[n]);
    }
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
      UNROLL
      for (int n = 0; n < QUAD; n++) {
        vfloat dot = grads[i] * load_f32(columns[n] + i * LANES);
        if (i > 0) {
          dot += next.dots[n];
        }
        KEEP_IN_REGISTER(dot);
        next.dots[n] = dot;
      }
    }
    settle(pending);
    *pending = next;
  }
}

static void sum_thread(const void *args, int64_t thread) {
  const Sddmm *p = args;
  if (thread >= p->parts.groups * p->parts.chunks) {
    return;
  }
  int64_t group = thread / p->parts.chunks;
  Range samples = split_aligned(p->shape.samples, TILE, group, p->parts.groups);
  Range panels =
      split(ceil_div(p->shape.outputs, PANEL), thread % p->parts.chunks, p->parts.chunks);
  float *sums = p->sums + group * p->csr.capacity;
  float *gradients = p->tiles + thread * tiles_floats(p->shape);
  float *inputs = gradients + PANEL * TILE;
  for (int64_t first = samples.begin; first < samples.end; first += TILE) {
    load_tile(p->input, first, length(p->columns), inputs);
    for (int64_t n = panels.begin; n < panels.end; n++) {
      const Panel *panel = p->csr.panels + n;
      int64_t rows = min(PANEL, p->shape.outputs - n * PANEL);
      int64_t entry = panel->entries.begin;
      if (first == samples.begin) {
        memset(sums + entry, 0, length(panel->entries) * sizeof(float));
      }
      load_tile(from_column(p->grad_output, n * PANEL), first, rows, gradients);
      bool is_last = n + 1 == panels.end;
      Samples next = from_column(p->grad_output, (is_last ? panels.begin : n + 1) * PANEL);
      float discarded[QUAD] = {0};
      Pending pending = {.sums = discarded};
      for (int64_t strip = 0; strip < p->csr.strips; strip++) {
        for (int64_t row = 0; row < rows; row++) {
          int64_t count = panel->counts[strip][row];
          if (strip == 0 && row < TILE) {
            prefetch_panel_row(next, first + is_last * TILE + row);
          }
          add_list(p->csr.offsets + entry, count, inputs, gradients + row * TILE, sums + entry,
                   &pending);
          entry += padded(count);
        }
      }
      settle(&pending);
    }
  }
}

// Adds up the groups in a fixed order, and writes a panel of the dense gradient.
static void expand_panel(const void *args, int64_t task, int64_t thread) {
  const Sddmm *p = args;
  const Panel *panel = p->csr.panels + task;
  float *sums = p->sums;
  for (int64_t group = 1; group < p->parts.groups; group++) {
    const float *others = sums + group * p->csr.capacity;
    for (int64_t i = panel->entries.begin; i < panel->entries.end; i += QUAD) {
      *(quad *)(sums + i) += *(const quad *)(others + i);
    }
  }
  int64_t entry = panel->entries.begin;
  int64_t rows = min(PANEL, p->shape.outputs - task * PANEL);
  float *out = p->grad_weight + task * PANEL * p->shape.inputs + p->columns.begin;
  for (int64_t row = 0; row < rows; row++) {
    memset(out + row * p->shape.inputs, 0, length(p->columns) * sizeof(float));
  }
  for (int64_t strip = 0; strip < p->csr.strips; strip++) {
    for (int64_t row = 0; row < rows; row++) {
      int64_t count = panel->counts[strip][row];
      for (int64_t i = entry; i < entry + count; i++) {
        out[row * p->shape.inputs + p->csr.offsets[i] / TILE] = sums[i];
      }
      entry += padded(count);
    }
  }
}

bool KERNEL(sddmm)(const float *grad_output, const float *input, const uint8_t *mask,
                   float *grad_weight, const int64_t *row_index, CsrShape shape, void *workspace,
                   int64_t threads) {
  Samples batch = {input, shape.inputs, row_index, shape.samples};
  Sddmm p = {
      .shape = shape,
      .parts = partition(shape, threads),
      .csr = csr_in(workspace, shape),
      .grad_output = {grad_output, shape.outputs, row_index, shape.samples},
      .grad_weight = grad_weight,
      .sums = (float *)((char *)workspace + csr_bytes(shape, false)),
  };
  p.tiles = p.sums + p.parts.groups * p.csr.capacity;
  for (int64_t block = 0; block < depth_blocks(shape); block++) {
    p.columns = depth_block(shape, block);
    p.input = from_column(batch, p.columns.begin);
    if (!compress((Source){NULL, mask, false, shape.inputs, shape.outputs, p.columns}, &p.csr,
                  threads)) {
      return false;
    }
    parallel_threads(sum_thread, &p, threads);
    parallel_tasks(expand_panel, &p, ceil_div(shape.outputs, PANEL), threads);
  }
  return true;
}
