// GEMM of float32 matrices in block-scaled 16-bit integers, which many CPUs multiply twice as fast.
//
// Rounding is relative to a line's norm, so a value far below its neighbours loses its digits. That
// matters only where the large values don't reach the result, and then the integer sums are small.
// So a register tile is summed again in float32 if one of its rows or columns has only small sums.
// That is slow, so a few tiles are tried first, and if several fail the whole product is float32.
//
// No sum is split between threads, and tiles have fixed places, so the number of threads does not
// change the result.
#include "api/gemm.h"
#include "arch/threads.h"
#include "gemm/gemm.h"
#include "gemm/int16_packing.h"

enum {
  BLOCK_ROWS = 96,      // of A, which stay in the L2 cache
  BLOCK_COLUMNS = 512,  // of B, which pass through the L1 cache a panel at a time
  BLOCK_PANELS = BLOCK_COLUMNS / NR,
  PACKING_COST = 24,  // of one value, in multiply-accumulates
  FEWEST_PROBES = 4,
  PROBES = 24,
  MOST_FAILED_PROBES = 3,    // with a larger share, a float32 product is faster
  MACS_PER_PROBE = 1 << 26,  // a few hundred times its cost
};

// One thread's.
typedef struct {
  float b[BLOCK_COLUMNS * BLOCK_WORDS];
  float a[BLOCK_ROWS * LINE_STRIDE];
  float b_scales[BLOCK_COLUMNS];
  float a_scales[BLOCK_ROWS];
  float scratch[GEMM_WORKSPACE_FLOATS];
} Workspace;

_Static_assert((int64_t)PACKING_FLOATS <= GEMM_WORKSPACE_FLOATS, "packing takes the scratch");
_Static_assert(sizeof(Workspace) >= GEMM_WORKSPACE_FLOATS * sizeof(float), "float32 takes it too");
_Static_assert((int64_t)NC <= LINE_STRIDE, "the float32 sums take the place of packed A");

// The packed operands of one register tile.
typedef struct {
  const float *a;
  const float *b;
  int64_t words;
} Tile;

typedef struct {
  vuint rows[MR][2];
} Sums;

NOINLINE void sum_tile(const Tile *tile, Sums *to, Prefetch *prefetch) {
  const Word *a = (const Word *)tile->a;
  const vword *b = (const vword *)tile->b;
  Prefetch own = *prefetch;  // a copy stays in registers
  vuint sums[MR][2];
  UNROLL
  for (int i = 0; i < MR; i++) {
    sums[i][0] = sums[i][1] = (vuint){0};
  }
  for (const Word *end = a + tile->words; a < end; a += LANES, b += 2 * LANES) {
    prefetch_next_line(&own);
    UNROLL
    for (int k = 0; k < LANES; k++) {
      vuint columns[2] = {b[2 * k], b[2 * k + 1]};
      UNROLL
      for (int i = 0; i < MR; i++) {
        update_row(sums[i], (vuint){0} + a[i * LINE_STRIDE + k], columns);
      }
    }
  }
  UNROLL
  for (int i = 0; i < MR; i++) {
    to->rows[i][0] = sums[i][0];
    to->rows[i][1] = sums[i][1];
  }
  *prefetch = own;
}

// Some rows and columns of a tile, with a bit for each.
typedef struct {
  uint32_t rows;
  uint32_t columns;
} Lines;

// Those of `doubted` in which no sum is large.
INLINE Lines still_doubted(Lines doubted, const Sums *sums) {
  UNROLL
  for (int i = 0; i < MR; i++) {
    uint32_t large = 0;
    UNROLL
    for (int v = 0; v < 2; v++) {
      vint sum = (vint)sums->rows[i][v];
      large |= sign_bits((sum > SMALLEST_TRUSTED) | (sum < -SMALLEST_TRUSTED)) << v * LANES;
    }
    doubted.columns &= ~large;
    doubted.rows &= ~((uint32_t)(large != 0) << i);
  }
  return doubted;
}

// A sum may also be small because large terms cancel, as in any arithmetic. Its parts show that.
NOINLINE bool has_large_parts(Tile tile, Lines doubted) {
  for (int64_t w = 0; w < tile.words && (doubted.rows | doubted.columns); w += LANES) {
    Sums sums;
    sum_tile(&(Tile){tile.a + w, tile.b + w * NR, LANES}, &sums, &(Prefetch){0});
    doubted = still_doubted(doubted, &sums);
  }
  return !(doubted.rows | doubted.columns);
}

// What the scales say about a tile's rows, or about its columns.
typedef struct {
  uint32_t nonzero;
  bool are_rounded;
} Scaled;

INLINE Scaled scaled(const float *scales, int count) {
  Scaled found = {.are_rounded = true};
  for (int i = 0; i < count; i++) {
    found.nonzero |= (uint32_t)(scales[i] != 0) << i;
    found.are_rounded &= scales[i] == scales[i];
  }
  return found;
}

// False if the tile needs float32.
INLINE bool sum_if_accurate(Tile tile, Scaled rows, Scaled columns, Sums *sums,
                            Prefetch *prefetch) {
  if (!rows.are_rounded || !columns.are_rounded) {
    return false;
  }
  if (!rows.nonzero || !columns.nonzero) {
    *sums = (Sums){0};
    return true;
  }
  sum_tile(&tile, sums, prefetch);
  Lines doubted = still_doubted((Lines){rows.nonzero, columns.nonzero}, sums);
  return !(doubted.rows | doubted.columns) || has_large_parts(tile, doubted);
}

// out = addend + a b, for one block of each dimension.
typedef struct {
  Matrix a;
  Matrix b;
  GemmShape shape;
  const float *addend_rows[BLOCK_ROWS];  // may be null
  float *out_rows[BLOCK_ROWS];
} Block;

INLINE void add_to_output(const Block *block, int64_t row, int64_t column, int64_t count,
                          vfloat values) {
  if (block->addend_rows[row]) {
    values += load_partial(block->addend_rows[row], column, count, false);
  }
  store_partial(block->out_rows[row], column, values, count, false);
}

INLINE void store_tile(const Block *block, const Workspace *w, const Sums *sums, int64_t top,
                       int64_t left, int64_t rows, int64_t columns) {
  vfloat scales[2] = {load_f32(w->b_scales + left), load_f32(w->b_scales + left + LANES)};
  for (int64_t i = 0; i < rows; i++) {
    float scale = w->a_scales[top + i];
    UNROLL
    for (int v = 0; v < 2; v++) {
      vfloat values = CONVERT((vint)sums->rows[i][v], vfloat) * scale * scales[v];
      add_to_output(block, top + i, left + v * LANES, columns - v * LANES, values);
    }
  }
}

// `tiles` has a bit for each tile that is wanted in each of these panels.
NOINLINE void sum_in_float32(const Block *block, Workspace *w, const uint32_t *tiles,
                             Range panels) {
  GemmShape s = block->shape;
  uint32_t any = 0;
  for (int64_t p = panels.begin; p < panels.end; p++) {
    any |= tiles[p];
  }
  Range rows = {__builtin_ctz(any) * MR, min(s.rows, (32 - __builtin_clz(any)) * MR)};
  Range columns = {panels.begin * NR, min(s.columns, panels.end * NR)};
  Gemm gemm = {
      .a = submatrix(block->a, rows.begin, 0),
      .b = submatrix(block->b, 0, columns.begin),
      .partial_sums = row_major(w->a, LINE_STRIDE, false),
      .out = row_major(w->a, LINE_STRIDE, false),
      .shape = {length(rows), s.depth, length(columns)},
  };
  KERNEL(serial_gemm)(&gemm, w->scratch, (Prefetch){0});
  for (int64_t i = rows.begin; i < rows.end; i++) {
    const float *sums = w->a + (i - rows.begin) * LINE_STRIDE;
    for (int64_t j = columns.begin; j < columns.end; j += LANES) {
      if (tiles[j / NR] >> i / MR & 1) {
        add_to_output(block, i, j, columns.end - j, load_f32(sums + j - columns.begin));
      }
    }
  }
}

// Takes neighbouring panels together, which then share the packing of A. Gives the tiles' number.
INLINE int64_t finish_in_float32(const Block *block, Workspace *w, const uint32_t *tiles) {
  int64_t panels = ceil_div(block->shape.columns, NR);
  int64_t count = 0;
  for (int64_t first = 0; first < panels;) {
    int64_t end = first;
    for (; end < min(panels, first + NC / NR) && tiles[end]; end++) {
      count += __builtin_popcount(tiles[end]);
    }
    if (end > first) {
      sum_in_float32(block, w, tiles, (Range){first, end});
    }
    first = max(end, first + 1);
  }
  return count;
}

// B is packed. It prefetches `next_a`, and then `next_b`. Gives the number of float32 tiles.
static int64_t macrokernel(const Block *block, Workspace *w, const Scaled *panels, Prefetch next_a,
                           Prefetch *next_b) {
  GemmShape s = block->shape;
  pack_lines(block->a, s.rows, s.depth, (Packed){w->a, w->a_scales, false}, w->scratch);
  Scaled strips[BLOCK_ROWS / MR];
  for (int64_t i = 0; i < s.rows; i += MR) {
    strips[i / MR] = scaled(w->a_scales + i, MR);
  }
  uint32_t inaccurate[BLOCK_PANELS] = {0};
  for (int64_t j = 0; j < s.columns; j += NR) {
    for (int64_t i = 0; i < s.rows; i += MR) {
      int64_t rows = min(MR, s.rows - i);
      for (int64_t row = i; row < i + rows; row++) {
        __builtin_prefetch(block->out_rows[row] + j + NR - 1, 1);
      }
      Tile tile = {w->a + i * LINE_STRIDE, w->b + j * BLOCK_WORDS, words_for(s.depth)};
      Prefetch *prefetch = next_a.rows > 0 ? &next_a : next_b;
      Sums sums;
      if (!sum_if_accurate(tile, strips[i / MR], panels[j / NR], &sums, prefetch)) {
        inaccurate[j / NR] |= 1u << i / MR;
      } else if (j + NR <= s.columns) {
        store_tile(block, w, &sums, i, j, rows, NR);
      } else {
        store_tile(block, w, &sums, i, j, rows, s.columns - j);
      }
    }
  }
  return finish_in_float32(block, w, inaccurate);
}

// A task is one part of the rows, in one part of the columns.
typedef struct {
  int64_t row_parts;
  int64_t column_parts;
} Grid;

// The one with the least work for a thread, packing included.
static Grid grid_of(GemmShape s, int64_t threads) {
  int64_t fewest = ceil_div(s.columns, BLOCK_COLUMNS);
  Grid best = {1, fewest};
  int64_t least_cost = -1;
  for (int64_t row_parts = 1; row_parts <= threads; row_parts++) {
    Grid grid = {row_parts, round_up(fewest, threads / row_parts)};
    int64_t rows = round_up(ceil_div(s.rows, grid.row_parts), MR);
    int64_t columns = round_up(ceil_div(s.columns, grid.column_parts), NR);
    int64_t rounds = ceil_div(grid.row_parts * grid.column_parts, threads);
    int64_t cost = rounds * (rows * columns + PACKING_COST * (rows + columns));
    if (least_cost < 0 || cost < least_cost) {
      best = grid;
      least_cost = cost;
    }
  }
  return best;
}

typedef struct {
  Matrix a;
  Matrix b;
  const float *bias;
  Matrix out;
  int64_t out_rows;
  GemmShape shape;
  Grid grid;
  Workspace *workspaces;
  int64_t *float32_tiles;
} Int16Gemm;

INLINE Range columns_of(const Int16Gemm *g, int64_t task) {
  return split_aligned(g->shape.columns, NR, task % g->grid.column_parts, g->grid.column_parts);
}

INLINE Range depth_of(const Int16Gemm *g, int64_t index) {
  int64_t blocks = ceil_div(g->shape.depth, BLOCK_DEPTH);
  return split_aligned(g->shape.depth, 32, index % blocks, blocks);
}

INLINE Prefetch prefetch_block(Matrix m, Range rows, Range columns) {
  return prefetch_matrix(submatrix(m, rows.begin, columns.begin), length(rows), length(columns));
}

// Adds the product over one block of the depth to the output.
static int64_t multiply_panels(const Int16Gemm *g, Workspace *w, Range rows, Range depth,
                               Range columns, Range next_depth, Prefetch next_b) {
  Block block = {.b = submatrix(g->b, depth.begin, columns.begin)};
  Packed packed = {w->b, w->b_scales, true};
  pack_lines(transposed(block.b), length(columns), length(depth), packed, w->scratch);
  Scaled panels[BLOCK_PANELS];
  for (int64_t j = 0; j < length(columns); j += NR) {
    panels[j / NR] = scaled(w->b_scales + j, NR);
  }
  const float *bias = g->bias ? g->bias + columns.begin : NULL;
  int64_t float32_tiles = 0;
  for (int64_t top = rows.begin; top < rows.end; top += BLOCK_ROWS) {
    int64_t bottom = min(rows.end, top + BLOCK_ROWS);
    block.a = submatrix(g->a, top, depth.begin);
    block.shape = (GemmShape){bottom - top, length(depth), length(columns)};
    for (int64_t i = 0; i < bottom - top; i++) {
      block.out_rows[i] = (float *)g->out.data + row_offset(g->out, top + i) + columns.begin;
      block.addend_rows[i] = depth.begin ? block.out_rows[i] : bias;
    }
    int64_t next = bottom < rows.end ? bottom : rows.begin;
    Prefetch next_a = prefetch_block(g->a, (Range){next, min(rows.end, next + BLOCK_ROWS)},
                                     bottom < rows.end ? depth : next_depth);
    bool is_near_end = rows.end - top <= 3 * BLOCK_ROWS;
    float32_tiles += macrokernel(&block, w, panels, next_a, is_near_end ? &next_b : &(Prefetch){0});
  }
  return float32_tiles;
}

static void gemm_task(const void *args, int64_t task, int64_t thread) {
  const Int16Gemm *g = args;
  Range rows = split_aligned(g->shape.rows, MR, task / g->grid.column_parts, g->grid.row_parts);
  Range columns = columns_of(g, task);
  if (g->out.row_index) {
    zero_unlisted_rows(g->out, g->shape.rows, g->out_rows, task,
                       g->grid.row_parts * g->grid.column_parts);
  }
  if (length(rows) == 0 || length(columns) == 0) {
    return;
  }
  int64_t blocks = ceil_div(g->shape.depth, BLOCK_DEPTH);
  int64_t float32_tiles = 0;
  for (int64_t k = 0; k < blocks; k++) {
    Range next_depth = depth_of(g, k + 1);
    Prefetch next_b = prefetch_block(g->b, next_depth, columns_of(g, task + (k + 1 == blocks)));
    float32_tiles += multiply_panels(g, g->workspaces + thread, rows, depth_of(g, k), columns,
                                     next_depth, next_b);
  }
  __atomic_fetch_add(g->float32_tiles, float32_tiles, __ATOMIC_RELAXED);
}

typedef struct {
  const Int16Gemm *gemm;
  int64_t first;
  int64_t *failed;
} Probes;

// One of `count` places, by a hash: even steps might all miss a pattern that repeats.
INLINE int64_t place_of(uint32_t draw, int64_t count) {
  for (int round = 0; round < 3; round++) {
    draw = (draw + 1) * 2654435761u;
    draw ^= draw >> 15;
  }
  return (uint64_t)draw * count >> 32;
}

static void probe_task(const void *args, int64_t task, int64_t thread) {
  const Probes *probes = args;
  const Int16Gemm *g = probes->gemm;
  Workspace *w = g->workspaces + thread;
  GemmShape s = g->shape;
  int64_t probe = probes->first + task;
  int64_t top = place_of(3 * probe, ceil_div(s.rows, MR)) * MR;
  int64_t left = place_of(3 * probe + 1, ceil_div(s.columns, NR)) * NR;
  Range depth = depth_of(g, place_of(3 * probe + 2, ceil_div(s.depth, BLOCK_DEPTH)));
  pack_lines(submatrix(g->a, top, depth.begin), min(MR, s.rows - top), length(depth),
             (Packed){w->a, w->a_scales, false}, w->scratch);
  pack_lines(transposed(submatrix(g->b, depth.begin, left)), min(NR, s.columns - left),
             length(depth), (Packed){w->b, w->b_scales, true}, w->scratch);
  Tile tile = {w->a, w->b, words_for(length(depth))};
  Sums sums;
  if (!sum_if_accurate(tile, scaled(w->a_scales, MR), scaled(w->b_scales, NR), &sums,
                       &(Prefetch){0})) {
    __atomic_fetch_add(probes->failed, 1, __ATOMIC_RELAXED);
  }
}

// A small product takes fewer probes, unless one of them fails.
static bool often_needs_float32(const Int16Gemm *g, int64_t threads) {
  int64_t failed = 0;
  int64_t count = min(
      PROBES, FEWEST_PROBES + g->shape.rows * g->shape.depth * g->shape.columns / MACS_PER_PROBE);
  parallel_tasks(probe_task, &(Probes){g, 0, &failed}, count, threads);
  if (failed && count < PROBES) {
    parallel_tasks(probe_task, &(Probes){g, count, &failed}, PROBES - count, threads);
  }
  return failed > MOST_FAILED_PROBES;
}

int64_t KERNEL(int16_gemm_workspace)(int64_t threads) {
  return threads * sizeof(Workspace);
}

double KERNEL(int16_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                          GemmShape shape, void *workspace, int64_t threads) {
  drop_whole_indices(&a, &b, shape, out_rows);
  int64_t float32_tiles = 0;
  Int16Gemm g = {
      .a = a,
      .b = b,
      .bias = bias,
      .out = row_major(out, shape.columns, false),
      .out_rows = out_rows,
      .shape = shape,
      .grid = grid_of(shape, threads),
      .workspaces = workspace,
      .float32_tiles = &float32_tiles,
  };
  if (often_needs_float32(&g, threads)) {
    KERNEL(gemm)(a, b, bias, out, false, out_rows, shape, workspace, threads);
    return 1;
  }
  g.out.row_index = a.row_index;
  parallel_tasks(gemm_task, &g, g.grid.row_parts * g.grid.column_parts, threads);
  int64_t tiles = ceil_div(shape.rows, MR) * ceil_div(shape.columns, NR);
  return (double)float32_tiles / (tiles * ceil_div(shape.depth, BLOCK_DEPTH));
}
