// Direct convolution of any geometry, and its input's gradient, as Dukhan's indirect GEMM: the
// microkernel reads the images where they lie, through a pointer for each pixel and tap. Only the
// weight is packed, a block at a time, by the thread that uses it, unless it is frozen.
#include "api/conv.h"
#include "arch/threads.h"
#include "conv/grid.h"
#include "conv/transpose.h"
#include "conv/window.h"
#include "gemm/microkernel.h"

enum {
  TILE_PIXELS = 6,
  TILE_VECTORS = 2 * MR / TILE_PIXELS,
  PANEL = TILE_VECTORS * LANES,  // channels of the target in a register tile
  BLOCK_DEPTH = 576,             // terms in one running sum, if the filter's size allows
  BLOCK_FLOATS = 72 << 10,       // of packed weight, which stay in the L2 cache
  TASK_PIXELS = 2048,
  FEW_CHANNELS = 16,  // with fewer, a row of the window is read as one run
  FEW_TARGETS = 4,    // channels that would leave most lanes idle
};

typedef struct {
  const float *source;
  float *target;
  int64_t source_channels;  // of one group
  int64_t target_channels;
  const float *weight;
  float *stored;          // if not null, the packed blocks of each part of the columns
  int64_t source_stride;  // of the weight: from a channel of the source to the next
  int64_t target_stride;
  int64_t tap_stride;
  const float *bias;
  ConvShape shape;
  bool backward;
  int64_t slice;  // channels of the source in one block
  Grid grid;
  float *workspace;
  int64_t thread_floats;
} Gather;

// The product of one phase of the target with one packed block of the weight. A window's terms lie
// in `runs` contiguous runs of `run_length`.
typedef struct {
  Sweep y;
  Sweep x;
  Range slice;
  Range columns;
  int64_t runs;
  int64_t run_length;
  bool joins_taps;
  float *packed;  // [panels][taps][slice][PANEL]
  const float *zeros;
  float *discarded;
  float *borders;  // room for a tile's runs that lie partly in the padding
} Block;

INLINE int64_t depth_of(const Block *b) {
  return b->runs * b->run_length;
}

// Transposes `count` floats, of `lanes` filters, into rows of a panel. Each channel's `taps` follow
// each other in the filters.
INLINE void pack_transposed(const float *from, int64_t stride, int64_t count, int64_t taps,
                            int64_t lanes, float *to) {
  int64_t tap_floats = count / taps * PANEL;
  int64_t tap = 0;
  for (int64_t k = 0; k < count; k += LANES) {
    float square[LANES][LANES];
    int64_t rows = min(LANES, count - k);
    if (rows == LANES && lanes == LANES) {
      transpose_lanes(from + k, stride, square[0], LANES);
    } else {
      for (int64_t r = 0; r < rows; r++) {
        for (int64_t lane = 0; lane < LANES; lane++) {
          square[r][lane] = lane < lanes ? from[lane * stride + k + r] : 0;
        }
      }
    }
    for (int64_t r = 0; r < rows; r++) {
      store_f32(to + tap * tap_floats, load_f32(square[r]));
      if (++tap == taps) {
        tap = 0;
        to += PANEL;
      }
    }
  }
}

// Where the sweeps' tap (i, j) is in a filter.
INLINE int64_t tap_offset(const Gather *g, const Block *b, int64_t i, int64_t j) {
  int64_t row = b->y.first_tap + i * b->y.tap_step;
  return (row * g->shape.x.taps + b->x.first_tap + j * b->x.tap_step) * g->tap_stride;
}

INLINE float *packed_column(const Block *b, int64_t column, int64_t depth) {
  return b->packed + column / PANEL * PANEL * depth + column % PANEL;
}

NOINLINE void pack_forward(const Gather *g, const Block *b) {
  int64_t taps = b->y.taps * b->x.taps;
  int64_t channels = length(b->slice);
  int64_t stride = g->target_stride;
  for (int64_t n = 0; n < length(b->columns); n += LANES) {
    const float *from =
        g->weight + (b->columns.begin + n) * stride + b->slice.begin * g->source_stride;
    float *to = packed_column(b, n, taps * channels);
    int64_t lanes = min(LANES, length(b->columns) - n);
    if (g->source_stride != 1) {
      pack_transposed(from, stride, channels * taps, taps, lanes, to);
      continue;
    }
    for (int64_t tap = 0; tap < taps; tap++) {
      pack_transposed(from + tap * g->tap_stride, stride, channels, 1, lanes,
                      to + tap * channels * PANEL);
    }
  }
}

NOINLINE void pack_backward(const Gather *g, const Block *shared) {
  enum {
    AHEAD = 4  // filters between a prefetch and its use
  };
  Block b = *shared;
  int64_t channels = length(b.slice);
  int64_t columns = length(b.columns);
  int64_t depth = depth_of(&b);
  int64_t stride = g->target_stride;
  for (int64_t k = 0; k < channels; k++) {
    const float *filter =
        g->weight + (b.slice.begin + k) * g->source_stride + b.columns.begin * stride;
    for (int64_t n = 0; n < columns * stride; n += LINE_FLOATS) {
      __builtin_prefetch(filter + AHEAD * g->source_stride + n);
    }
    for (int64_t i = 0; i < b.y.taps; i++) {
      for (int64_t j = 0; j < b.x.taps; j++) {
        const float *from = filter + tap_offset(g, &b, i, j);
        int64_t row = ((i * b.x.taps + j) * channels + k) * PANEL;
        for (int64_t n = 0; n < columns; n += LANES) {
          vfloat values = n + LANES <= columns
                              ? load_strided(from + n * stride, stride, LANES)
                              : load_strided(from + n * stride, stride, columns - n);
          store_f32(packed_column(&b, n, depth) + row, values);
        }
      }
    }
  }
}

// The operands of one row of register tiles.
typedef struct {
  const float **runs;  // [runs][TILE_PIXELS]
  float *targets[TILE_PIXELS];
  int64_t run_count;
  int64_t run_length;
  int64_t source_ahead;  // floats from what a tile reads to what it prefetches
  int64_t target_ahead;
  const float *bias;  // may be null
  bool accumulate;
} Tile;

INLINE void add_term(const float *const *pixels, int64_t k, const float *weights, int vectors,
                     vfloat sums[TILE_PIXELS][TILE_VECTORS]) {
  vfloat row[TILE_VECTORS];
  UNROLL
  for (int v = 0; v < vectors; v++) {
    row[v] = load_f32(weights + v * LANES);
  }
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    float value = pixels[i][k];
    UNROLL
    for (int v = 0; v < vectors; v++) {
      vfloat sum = multiply_add(sums[i][v], value, row[v]);
      KEEP_IN_REGISTER(sum);
      sums[i][v] = sum;
    }
  }
}

INLINE void sum_runs(const Tile *t, const float *weights, int vectors, bool prefetches,
                     vfloat sums[TILE_PIXELS][TILE_VECTORS]) {
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[i][v] = (vfloat){0};
    }
  }
  int64_t count = t->run_length;
  for (int64_t run = 0; run < t->run_count; run++) {
    const float *pixels[TILE_PIXELS];
    UNROLL
    for (int i = 0; i < TILE_PIXELS; i++) {
      pixels[i] = t->runs[run * TILE_PIXELS + i];
    }
    int64_t k = 0;
    for (; k + 8 <= count; k += 8) {
      int64_t ahead = k + t->source_ahead;
      OPAQUE(ahead);
      UNROLL
      for (int n = 0; n < 8; n++) {
        add_term(pixels, k + n, weights + n * PANEL, vectors, sums);
        if (prefetches && n < TILE_PIXELS) {
          __builtin_prefetch(pixels[n] + ahead);
        }
      }
      weights += 8 * PANEL;
      OPAQUE(k);
    }
    for (; k < count; k++, weights += PANEL) {
      add_term(pixels, k, weights, vectors, sums);
    }
  }
}

// The last panel, of which only `lanes` channels exist.
INLINE void edge_panel_as(const Tile *t, const float *weights, int vectors, int64_t column,
                          int64_t lanes) {
  vfloat sums[TILE_PIXELS][TILE_VECTORS];
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    UNROLL
    for (int n = 0; n < vectors * LANES; n += LINE_FLOATS) {
      __builtin_prefetch(t->targets[i] + column + t->target_ahead + n, 1);
    }
  }
  sum_runs(t, weights, vectors, true, sums);
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    const float *addend = t->accumulate ? t->targets[i] : t->bias;
    UNROLL
    for (int v = 0; v < vectors; v++) {
      int64_t count = v + 1 < vectors ? LANES : lanes - v * LANES;
      if (addend) {
        sums[i][v] += load_partial(addend, column + v * LANES, count, false);
      }
      store_partial(t->targets[i], column + v * LANES, sums[i][v], count, false);
    }
  }
}

NOINLINE void edge_panel(const Tile *t, const float *weights, int64_t column, int64_t lanes) {
  UNROLL
  for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
    if (vectors == ceil_div(lanes, LANES)) {
      edge_panel_as(t, weights, vectors, column, lanes);
    }
  }
}

INLINE void whole_panel(const Tile *t, const float *weights, int64_t column, bool prefetches) {
  vfloat sums[TILE_PIXELS][TILE_VECTORS];
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    UNROLL
    for (int n = 0; n < PANEL; n += LINE_FLOATS) {
      __builtin_prefetch(t->targets[i] + column + t->target_ahead + n, 1);
    }
  }
  sum_runs(t, weights, TILE_VECTORS, prefetches, sums);
  if (t->accumulate || t->bias) {
    UNROLL
    for (int i = 0; i < TILE_PIXELS; i++) {
      const float *addend = (t->accumulate ? t->targets[i] : t->bias) + column;
      UNROLL
      for (int v = 0; v < TILE_VECTORS; v++) {
        sums[i][v] += load_f32(addend + v * LANES);
      }
    }
  }
  UNROLL
  for (int i = 0; i < TILE_PIXELS; i++) {
    float *to = t->targets[i] + column;
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++) {
      store_f32(to + v * LANES, sums[i][v]);
    }
  }
}

NOINLINE void multiply_tile(const Tile *t, const float *packed, int64_t columns) {
  int64_t depth = t->run_count * t->run_length;
  int64_t n = 0;
  if (columns >= PANEL) {
    whole_panel(t, packed, 0, true);
    n = PANEL;
  }
  for (; n + PANEL <= columns; n += PANEL) {
    whole_panel(t, packed + n * depth, n, false);
  }
  if (n < columns) {
    edge_panel(t, packed + n * depth, n, columns - n);
  }
}

// For a target of a few channels, the lanes go along the depth instead. So each square of the
// packed weight is transposed.
static void transpose_panel(float *packed, int64_t depth) {
  for (int64_t k = 0; k < depth; k += LANES) {
    float square[LANES * LANES];
    transpose_lanes(packed + k * PANEL, PANEL, square, LANES);
    memcpy(packed + k * PANEL, square, FEW_TARGETS * LANES * sizeof(float));
  }
}

INLINE bool is_thin(const Block *b) {
  return length(b->columns) <= FEW_TARGETS && b->run_length % LANES == 0;
}

static void pack_block(const Gather *g, const Block *b) {
  if (!g->backward) {
    pack_forward(g, b);
  } else if (b->runs) {
    pack_backward(g, b);
  }
  if (is_thin(b)) {
    transpose_panel(b->packed, depth_of(b));
  }
}

// Gives [count][columns] vectors, whose lanes are yet to be added up.
INLINE void dot_products(const Tile *t, const float *weights, int first, int count, int columns,
                         float *to) {
  vfloat sums[2 * TILE_PIXELS] = {0};
  for (int64_t run = 0; run < t->run_count; run++) {
    const float **pixels = t->runs + run * TILE_PIXELS + first;
    for (int64_t k = 0; k < t->run_length; k += LANES, weights += LANES * PANEL) {
      UNROLL
      for (int i = 0; i < count; i++) {
        vfloat values = load_f32(pixels[i] + k);
        KEEP_IN_REGISTER(values);
        UNROLL
        for (int n = 0; n < columns; n++) {
          sums[i * columns + n] += values * load_f32(weights + n * LANES);
        }
      }
    }
  }
  UNROLL
  for (int i = 0; i < count * columns; i++) {
    store_f32(to + i * LANES, sums[i]);
  }
}

INLINE void thin_tile_as(const Tile *t, const float *packed, int columns) {
  enum {
    ROOM = TILE_PIXELS * FEW_TARGETS + LANES
  };
  float vectors[ROOM * LANES];
  float totals[ROOM];
  int count = columns > 2 ? TILE_PIXELS / 2 : TILE_PIXELS;
  for (int first = 0; first < TILE_PIXELS; first += count) {
    dot_products(t, packed, first, count, columns, vectors + first * columns * LANES);
  }
  UNROLL
  for (int i = TILE_PIXELS * columns; i % LANES; i++) {
    store_f32(vectors + i * LANES, (vfloat){0});
  }
  for (int i = 0; i < TILE_PIXELS * columns; i += LANES) {
    float square[LANES][LANES];
    transpose_lanes(vectors + i * LANES, LANES, square[0], LANES);
    vfloat total = load_f32(square[0]);
    UNROLL
    for (int lane = 1; lane < LANES; lane++) {
      total += load_f32(square[lane]);
    }
    store_f32(totals + i, total);
  }
  for (int i = 0; i < TILE_PIXELS; i++) {
    const float *addend = t->accumulate ? t->targets[i] : t->bias;
    UNROLL
    for (int n = 0; n < columns; n++) {
      t->targets[i][n] = totals[i * columns + n] + (addend ? addend[n] : 0);
    }
  }
}

NOINLINE void thin_tile(const Tile *t, const float *packed, int64_t columns) {
  UNROLL
  for (int n = 1; n <= FEW_TARGETS; n++) {
    if (n == columns) {
      thin_tile_as(t, packed, n);
    }
  }
}

// The row of a window that begins at pixel `left` of `row`: a copy, if it has padding.
static const float *padded_run(const Block *b, const float *row, int64_t left, float *to) {
  int64_t channels = length(b->slice);
  Range inside = {max(-left, 0), min(b->x.taps, b->x.source_size - left)};
  if (length(inside) == b->x.taps) {
    return row + left * channels;
  }
  if (length(inside) <= 0) {
    return b->zeros;
  }
  memset(to, 0, b->run_length * sizeof(float));
  memcpy(to + inside.begin * channels, row + (left + inside.begin) * channels,
         length(inside) * channels * sizeof(float));
  return to;
}

// Points the tile's pixel `i` at its window, which sticks out to the left or the right.
NOINLINE void point_at_border(const Gather *g, const Block *b, Position p, int i,
                              const float **runs) {
  int64_t channels = g->source_channels * g->shape.groups;
  int64_t left = b->x.origin + p.column * b->x.step;
  int64_t run = 0;
  for (int64_t ty = 0; ty < b->y.taps; ty++) {
    int64_t y = b->y.origin + p.row * b->y.step + ty * b->y.gap;
    bool is_inside = is_within(y, b->y.source_size);
    const float *row =
        g->source + (p.image * b->y.source_size + y) * b->x.source_size * channels + b->slice.begin;
    if (b->joins_taps) {
      float *room = b->borders + (i * b->runs + ty) * b->run_length;
      runs[ty * TILE_PIXELS + i] = is_inside ? padded_run(b, row, left, room) : b->zeros;
      continue;
    }
    for (int64_t tx = 0; tx < b->x.taps; tx++, run++) {
      int64_t x = left + tx * b->x.gap;
      runs[run * TILE_PIXELS + i] =
          is_inside && is_within(x, b->x.source_size) ? row + x * channels : b->zeros;
    }
  }
}

// The sources at which a window can begin, and lie wholly in the image.
INLINE int64_t inner_size(Sweep s) {
  return max(0, s.source_size - (s.taps - 1) * s.gap);
}

NOINLINE void multiply_block(const Gather *g, const Block *b, Range pixels) {
  Sweep y = b->y;
  Sweep x = b->x;
  int64_t channels = g->source_channels * g->shape.groups;
  int64_t target_channels = g->target_channels * g->shape.groups;
  int64_t run_count = b->runs;
  const float *runs[run_count * TILE_PIXELS + 1];
  int64_t offsets[run_count + 1];
  int64_t rows_down[run_count + 1];
  for (int64_t run = 0; run < run_count; run++) {
    int64_t per_row = b->joins_taps ? 1 : x.taps;
    rows_down[run] = run / per_row * y.gap;
    offsets[run] = (rows_down[run] * x.source_size + run % per_row * x.gap) * channels;
  }
  int64_t tiles_ahead = depth_of(b) * length(b->columns) < 4096 ? 3 : 1;
  Tile tile = {.runs = runs,
               .run_count = run_count,
               .run_length = b->run_length,
               .source_ahead = tiles_ahead * TILE_PIXELS * x.step * channels,
               .target_ahead = tiles_ahead * TILE_PIXELS * x.spacing * target_channels,
               .bias = g->bias ? g->bias + b->columns.begin : NULL,
               .accumulate = b->slice.begin > 0};
  const float *source = g->source + b->slice.begin;
  float *target = g->target + b->columns.begin;
  Position p = position_of(pixels.begin, y.count, x.count);
  for (int64_t first = pixels.begin; first < pixels.end; first += TILE_PIXELS) {
    for (int i = 0; i < TILE_PIXELS; i++, advance(&p, y.count, x.count)) {
      if (first + i >= pixels.end) {
        tile.targets[i] = b->discarded;
        for (int64_t run = 0; run < run_count; run++) {
          runs[run * TILE_PIXELS + i] = b->zeros;
        }
        continue;
      }
      int64_t row = p.image * y.target_size + y.first + p.row * y.spacing;
      int64_t pixel = row * x.target_size + x.first + p.column * x.spacing;
      tile.targets[i] = target + pixel * target_channels;
      int64_t top = y.origin + p.row * y.step;
      int64_t left = x.origin + p.column * x.step;
      if (!is_within(left, inner_size(x))) {
        point_at_border(g, b, p, i, runs);
        continue;
      }
      const float *corner =
          source + ((p.image * y.source_size + top) * x.source_size + left) * channels;
      for (int64_t run = 0; run < run_count; run++) {
        runs[run * TILE_PIXELS + i] = corner + offsets[run];
      }
      if (!is_within(top, inner_size(y))) {
        for (int64_t run = 0; run < run_count; run++) {
          if (!is_within(top + rows_down[run], y.source_size)) {
            runs[run * TILE_PIXELS + i] = b->zeros;
          }
        }
      }
    }
    (is_thin(b) ? thin_tile : multiply_tile)(&tile, b->packed, length(b->columns));
  }
}

// The most terms in a block.
INLINE int64_t most_depth(const Gather *g) {
  return taps_of(g->shape) * g->slice;
}

INLINE Extent columns_of(const Gather *g) {
  return (Extent){g->target_channels, PANEL, BLOCK_FLOATS / most_depth(g), 8};
}

INLINE int64_t stored_floats(const Gather *g, int64_t columns) {
  return round_up(columns, PANEL) * taps_of(g->shape) * g->source_channels;
}

// Without a target, it only packs the weight into `stored`.
static void gather_part(const Gather *g, int64_t task, int64_t thread) {
  Block b = {.columns =
                 split_aligned(g->target_channels, PANEL, task % g->grid.columns, g->grid.columns)};
  if (g->target) {
    int64_t widest = largest_part(columns_of(g), g->grid.columns);
    int64_t depth = round_up(most_depth(g), LINE_FLOATS);
    b.packed = g->workspace + thread * g->thread_floats;
    b.discarded = memset(b.packed + widest * depth, 0, (widest + depth) * sizeof(float));
    b.zeros = b.discarded + widest;
    b.borders = b.discarded + widest + depth;
  }
  if (g->stored) {
    b.packed = g->stored + stored_floats(g, b.columns.begin);
  }
  int64_t across = phases_of(g->shape.x, g->backward);
  for (int64_t phase = 0; phase < phases_of(g->shape.y, g->backward) * across; phase++) {
    b.y = sweep_of(g->shape.y, g->backward, phase / across);
    b.x = sweep_of(g->shape.x, g->backward, phase % across);
    b.joins_taps =
        g->shape.groups == 1 && g->source_channels < FEW_CHANNELS && b.x.gap == 1 && b.x.taps > 1;
    b.runs = b.y.taps * (b.joins_taps ? 1 : b.x.taps);
    Range pixels = split_aligned(g->shape.images * b.y.count * b.x.count, TILE_PIXELS,
                                 task / g->grid.columns, g->grid.rows);
    bool multiplies = g->target && length(pixels) > 0;
    // A phase with a few of the taps has room for more channels.
    int64_t slice =
        b.runs ? taps_of(g->shape) / (b.y.taps * b.x.taps) * g->slice : g->source_channels;
    for (int64_t c = 0; c < g->source_channels; c += slice) {
      b.slice = (Range){c, min(c + slice, g->source_channels)};
      b.run_length = length(b.slice) * (b.joins_taps ? b.x.taps : 1);
      if (g->stored ? !g->target : multiplies) {
        pack_block(g, &b);
      }
      if (multiplies) {
        multiply_block(g, &b, pixels);
      }
      if (g->stored) {
        b.packed += round_up(length(b.columns), PANEL) * depth_of(&b);
      }
    }
  }
}

static void gather_task(const void *args, int64_t task, int64_t thread) {
  Gather g = *(const Gather *)args;
  ConvShape s = g.shape;
  int64_t group = task % s.groups;
  if (group) {
    g.source += group * g.source_channels;
    g.target += group * g.target_channels;
    g.weight += group * (s.out_channels / s.groups) * window_size(s);
    g.bias = g.bias ? g.bias + group * g.target_channels : NULL;
  }
  gather_part(&g, task / s.groups, thread);
}

static Gather plan(ConvShape s, bool backward, int64_t threads) {
  Gather g = {.source_channels = (backward ? s.out_channels : s.in_channels) / s.groups,
              .target_channels = (backward ? s.in_channels : s.out_channels) / s.groups,
              .shape = s,
              .backward = backward};
  Extent depth = {g.source_channels, FEW_CHANNELS, BLOCK_DEPTH / taps_of(s), 0};
  g.slice = min(largest_part(depth, fewest_parts(depth)), g.source_channels);
  int64_t pixels = s.images * sweep_of(s.y, backward, 0).count * sweep_of(s.x, backward, 0).count;
  g.grid = grid_for((Extent){pixels, TILE_PIXELS, TASK_PIXELS, 24}, columns_of(&g),
                    ceil_div(threads, s.groups));
  int64_t widest = largest_part(columns_of(&g), g.grid.columns);
  int64_t rows = round_up(most_depth(&g), LINE_FLOATS);
  g.thread_floats = round_up((widest + 1 + TILE_PIXELS) * rows + widest, LINE_FLOATS);
  return g;
}

static void gather(Gather g, bool channels_last, int64_t threads) {
  int64_t in_stride = channels_last ? 1 : taps_of(g.shape);
  g.source_stride = g.backward ? window_size(g.shape) : in_stride;
  g.target_stride = g.backward ? in_stride : window_size(g.shape);
  g.tap_stride = channels_last ? g.shape.in_channels / g.shape.groups : 1;
  parallel_tasks(gather_task, &g, g.grid.rows * g.grid.columns * g.shape.groups, threads);
}

int64_t KERNEL(direct_forward_workspace)(ConvShape shape, int64_t threads) {
  return threads * plan(shape, false, threads).thread_floats * sizeof(float);
}

void KERNEL(direct_forward)(const float *input, const float *weight, bool channels_last,
                            const float *packed, const float *bias, float *output, ConvShape shape,
                            void *workspace, int64_t threads) {
  Gather g = plan(shape, false, threads);
  g.source = input;
  g.target = output;
  g.weight = weight;
  g.stored = (float *)packed;
  g.bias = bias;
  g.workspace = workspace;
  gather(g, channels_last, threads);
}

int64_t KERNEL(direct_backward_input_workspace)(ConvShape shape, int64_t threads) {
  return threads * plan(shape, true, threads).thread_floats * sizeof(float);
}

void KERNEL(direct_backward_input)(const float *grad_output, const float *weight,
                                   bool channels_last, const float *packed, const float *bias,
                                   float *grad_input, ConvShape shape, void *workspace,
                                   int64_t threads) {
  Gather g = plan(shape, true, threads);
  g.source = grad_output;
  g.target = grad_input;
  g.weight = weight;
  g.stored = (float *)packed;
  g.bias = bias;
  g.workspace = workspace;
  gather(g, channels_last, threads);
}

int64_t KERNEL(direct_pack)(const float *weight, bool channels_last, float *packed, ConvShape shape,
                            bool backward, int64_t threads) {
  Gather g = plan(shape, backward, threads);
  if (packed) {
    g.weight = weight;
    g.stored = packed;
    g.grid.rows = 1;
    gather(g, channels_last, threads);
  }
  return stored_floats(&g, g.target_channels);
}
