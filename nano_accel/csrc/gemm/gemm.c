// Goto-style GEMM in float32 or bf16: pack a block of B for the L2 cache, and stream the rows of A
// past it, from where they lie if they can be. Operands are rounded as they are packed, so a
// float32 weight needs no bf16 copy.
//
// Each block of the depth is summed by one thread, and the blocks are added in order. So the number
// of threads does not change the result.
#include "gemm/gemm.h"

#include "api/gemm.h"
#include "arch/threads.h"
#include "gemm/microkernel.h"
#include "pointwise/program.h"

enum {
  TILE_ROWS = 6,
  TILE_VECTORS = 2 * MR / TILE_ROWS,
  PANEL = TILE_VECTORS * LANES,
  PREFETCH_ROWS = 256,   // the last rows of A, during which the next block of B is prefetched
  PACKING_COST = 8,      // of a value, in multiply-accumulates
  SMALL_PART = 64 * 64,  // of the output: a thread with less spends much of its time on packing
};

// How packing converts. Each has code of its own.
typedef struct {
  bool from_bf16;
  bool to_pairs;
} Conversion;

#define WITH_CONVERSION(pack, matrix, pairs, ...)            \
  do {                                                       \
    if (!(pairs) && (matrix).bf16) {                         \
      pack(matrix, (Conversion){true, false}, __VA_ARGS__);  \
    } else if (!(pairs)) {                                   \
      pack(matrix, (Conversion){false, false}, __VA_ARGS__); \
    } else if ((matrix).bf16) {                              \
      pack(matrix, (Conversion){true, true}, __VA_ARGS__);   \
    } else {                                                 \
      pack(matrix, (Conversion){false, true}, __VA_ARGS__);  \
    }                                                        \
  } while (0)

INLINE int64_t words_in(int64_t depth, bool pairs) {
  return (depth + pairs) >> pairs;
}

// Packs contiguous rows into [padded_rows][PACKED_ROW], filled up with zeros.
INLINE void pack_rows(Matrix m, Conversion c, int64_t rows, int64_t padded_rows, int64_t depth,
                      float *to) {
  for (int64_t i = 0; i < rows; i++, to += PACKED_ROW) {
    int64_t row = row_offset(m, i);
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
      __builtin_prefetch(element(m.data, row + 2 * m.row_stride + k, c.from_bf16));
      if (c.to_pairs) {
        *(vushort *)element(to, k, true) = load_as_bf16(m.data, row + k, c.from_bf16);
      } else {
        store_f32(to + k, load(m.data, row + k, c.from_bf16));
      }
    }
    if (k < depth) {
      store(to, k, load_partial(m.data, row + k, depth - k, c.from_bf16), c.to_pairs);
    }
  }
  memset(to, 0, (padded_rows - rows) * PACKED_ROW * sizeof(float));
}

// From contiguous columns: the words at depth `k` of the rows from `i`, of which `count` exist.
INLINE vfloat load_column(Matrix m, Conversion c, int64_t i, int64_t count, int64_t k,
                          int64_t depth) {
  int64_t first = column_offset(m, k) + i;
  __builtin_prefetch(element(m.data, first + 8 * m.column_stride, c.from_bf16));
  if (!c.to_pairs) {
    return load_partial(m.data, first, count, c.from_bf16);
  }
  int64_t second = column_offset(m, min(k + 1, depth - 1)) + i;
  __builtin_prefetch(element(m.data, second + 8 * m.column_stride, c.from_bf16));
  if (count >= LANES && k + 1 < depth) {
    vuint low = zero_extend(load_as_bf16(m.data, first, c.from_bf16));
    return (vfloat)(low | zero_extend(load_as_bf16(m.data, second, c.from_bf16)) << 16);
  }
  vfloat high = load_partial(m.data, second, k + 1 < depth ? count : 0, c.from_bf16);
  vfloat low = load_partial(m.data, first, count, c.from_bf16);
  return (vfloat)(zero_extend(to_bf16(low)) | zero_extend(to_bf16(high)) << 16);
}

// Packs B, which is given transposed, into [columns / PANEL][KC][PANEL].
INLINE void pack_b(Matrix b, Conversion c, int64_t columns, int64_t depth, float *to,
                   float *buffer) {
  int64_t words = words_in(depth, c.to_pairs);
  for (int64_t w = 0; b.column_stride != 1 && w < words; w++) {
    for (int64_t j = 0; j < columns; j += PANEL) {
      UNROLL
      for (int v = 0; v < PANEL; v += LANES) {
        vfloat column = load_column(b, c, j + v, columns - j - v, w << c.to_pairs, depth);
        store_f32(to + j * KC + w * PANEL + v, column);
      }
    }
  }
  for (int64_t j = 0; b.column_stride == 1 && j < columns; j += LANES) {
    pack_rows(submatrix(b, j, 0), c, min(LANES, columns - j), LANES, depth, buffer);
    for (int64_t w = 0; w < words; w += LANES) {
      transpose_square(buffer + w, PACKED_ROW, to + (j - j % PANEL) * KC + w * PANEL + j % PANEL,
                       PANEL);
    }
  }
}

// Packs A into [MC][PACKED_ROW] if its rows are contiguous, and else into [KC][MC].
INLINE void pack_a(Matrix a, Conversion c, int64_t rows, int64_t depth, float *to) {
  if (a.column_stride == 1) {
    pack_rows(a, c, rows, rows, depth, to);
    return;
  }
  for (int64_t k = 0; k < depth; k += 1 + c.to_pairs, to += MC) {
    UNROLL
    for (int i = 0; i < MC; i += LANES) {
      store_f32(to + i, load_column(a, c, i, rows - i, k, depth));
    }
  }
}

// Whether its rows are whole words already.
INLINE bool is_read_in_place(Matrix a, int64_t depth, bool pairs) {
  bool is_even = (depth | a.row_stride | (intptr_t)a.data / 2) % 2 == 0;
  return a.column_stride == 1 && (a.bf16 ? is_even : !pairs);
}

// A row of register tiles. Past the last row of A, it repeats that and stores nothing.
typedef struct {
  const float *a[TILE_ROWS];
  const float *addend[TILE_ROWS];  // null if there is none
  void *out[TILE_ROWS];
  int64_t rows;
  int64_t words;
  bool a_is_row_major;
  bool bf16_pairs;
  bool out_bf16;
} Tiles;

INLINE void add_word(const float *const *a, int64_t at, const float *b, int vectors, bool pairs,
                     vfloat sums[TILE_ROWS][TILE_VECTORS]) {
  vfloat row[TILE_VECTORS];
  UNROLL
  for (int v = 0; v < vectors; v++) {
    row[v] = load_f32(b + v * LANES);
  }
  UNROLL
  for (int i = 0; i < TILE_ROWS; i++) {
    float value = a[i][at];
    uint32_t pair = *(const uint32_t __attribute__((may_alias)) *)(a[i] + at);
    UNROLL
    for (int v = 0; v < vectors; v++) {
      vfloat sum = pairs ? dot_bf16_pairs(sums[i][v], pair, row[v])
                         : multiply_add(sums[i][v], value, row[v]);
      KEEP_IN_REGISTER(sum);
      sums[i][v] = sum;
    }
  }
}

// The last three are constants.
INLINE void tile_as(const Tiles *t, const float *b, int64_t left, int64_t columns, Prefetch *shared,
                    int vectors, bool pairs, int a_step) {
  Prefetch prefetch = *shared;  // a copy stays in registers
  vfloat sums[TILE_ROWS][TILE_VECTORS];
  const float *a[TILE_ROWS];
  bool out_bf16 = pairs && t->out_bf16;
  UNROLL
  for (int i = 0; i < TILE_ROWS; i++) {
    a[i] = a_step == 1 ? t->a[i] : t->a[0] + i;
    UNROLL
    for (int v = 0; v < vectors; v++) {
      __builtin_prefetch(element(t->out[i], left + v * LANES, out_bf16), 1);
      sums[i][v] = (vfloat){0};
    }
  }
  int64_t at = 0;
  for (int64_t rounds = t->words / 4; rounds; rounds--, at += 4 * a_step, b += 4 * PANEL) {
    UNROLL
    for (int k = 0; k < 4; k++) {
      add_word(a, at + k * a_step, b + k * PANEL, vectors, pairs, sums);
      if (k % 2 == 0) {
        prefetch_next_line(&prefetch);
      }
    }
    OPAQUE(at);
  }
  for (int64_t k = t->words % 4; k; k--, at += a_step, b += PANEL) {
    add_word(a, at, b, vectors, pairs, sums);
  }
  *shared = prefetch;
  UNROLL
  for (int i = 0; i < TILE_ROWS; i++) {
    const float *addend = t->addend[i];
    void *out = t->out[i];
    bool exists = i < t->rows;
    UNROLL
    for (int v = 0; v < vectors && exists; v++) {
      int64_t count = v + 1 < vectors ? LANES : columns - v * LANES;
      vfloat sum = sums[i][v];
      if (addend) {
        sum += load_partial(addend, left + v * LANES, count, false);
      }
      store_partial(out, left + v * LANES, sum, count, out_bf16);
    }
  }
}

INLINE void tile_of(const Tiles *t, const float *b, int64_t left, int64_t columns,
                    Prefetch *prefetch, int vectors) {
  if (t->bf16_pairs && t->a_is_row_major) {
    tile_as(t, b, left, columns, prefetch, vectors, true, 1);
  } else if (t->bf16_pairs) {
    tile_as(t, b, left, columns, prefetch, vectors, true, MC);
  } else if (t->a_is_row_major) {
    tile_as(t, b, left, columns, prefetch, vectors, false, 1);
  } else {
    tile_as(t, b, left, columns, prefetch, vectors, false, MC);
  }
}

// Of so many columns from `left` on, which are at most a panel's.
NOINLINE void multiply_tile(const Tiles *t, const float *b, int64_t left, int64_t columns,
                            Prefetch *prefetch) {
  int64_t vectors = ceil_div(columns, LANES);
  if (vectors == TILE_VECTORS) {
    tile_of(t, b, left, columns, prefetch, TILE_VECTORS);
  } else if (vectors == 1) {
    tile_of(t, b, left, columns, prefetch, 1);
  } else if (TILE_VECTORS > 2 && vectors == 2) {
    tile_of(t, b, left, columns, prefetch, 2);
  } else if (TILE_VECTORS > 2) {
    tile_of(t, b, left, columns, prefetch, TILE_VECTORS - 1);
  }
}

// out = addend + a b, for one packed block of B.
typedef struct {
  Matrix a;
  const float *packed_b;
  Matrix addend;
  Matrix out;
  GemmShape shape;
  bool bf16_pairs;
  OnComplete on_complete;
} Block;

// For one tile, and into the second cache.
INLINE void prefetch_touched(const OnComplete *done, const Tiles *t, int64_t left) {
  for (int64_t n = 0; n < done->touched; n++) {
    UNROLL
    for (int i = 0; i < TILE_ROWS; i++) {
      const float *row = (const float *)((const char *)t->out[i] + done->distances[n]) + left;
      UNROLL
      for (int j = 0; j < PANEL; j += LINE_FLOATS) {
        __builtin_prefetch(row + j, 0, 2);
      }
    }
  }
}

INLINE void *row_of(Matrix m, int64_t row) {
  return m.data ? element(m.data, row_offset(m, row) + column_offset(m, 0), m.bf16) : NULL;
}

// Multiplies the MC rows of A with this index. It prefetches `next_a`, and then `next_b`.
static void macrokernel(const Block *shared, int64_t index, int64_t thread, float *packed_a,
                        Prefetch next_a, Prefetch *next_b) {
  Block block = *shared;
  GemmShape s = block.shape;
  int64_t top = index * MC;
  int64_t bottom = min(s.rows, top + MC);
  Matrix a = submatrix(block.a, top, 0);
  Tiles tiles = {.words = words_in(s.depth, block.bf16_pairs),
                 .a_is_row_major = a.column_stride == 1,
                 .bf16_pairs = block.bf16_pairs,
                 .out_bf16 = block.out.bf16};
  if (!is_read_in_place(a, s.depth, block.bf16_pairs)) {
    WITH_CONVERSION(pack_a, a, block.bf16_pairs, bottom - top, s.depth, packed_a);
    a = (Matrix){packed_a, tiles.a_is_row_major ? PACKED_ROW : 1};
  }
  for (int64_t first = top; first < bottom; first += TILE_ROWS) {
    tiles.rows = min(TILE_ROWS, bottom - first);
    for (int i = 0; i < TILE_ROWS; i++) {
      int64_t row = min(first + i, bottom - 1);
      tiles.a[i] = row_of(a, row - top);
      tiles.addend[i] = row_of(block.addend, row);
      tiles.out[i] = row_of(block.out, row);
    }
    for (int64_t j = 0; j < s.columns; j += PANEL) {
      Prefetch *prefetch = next_a.rows || s.rows - first > PREFETCH_ROWS ? &next_a : next_b;
      prefetch_touched(&block.on_complete, &tiles, j);
      multiply_tile(&tiles, block.packed_b + j * KC, j, min(PANEL, s.columns - j), prefetch);
    }
  }
  OnComplete done = block.on_complete;
  if (done.body) {
    Range rows = {done.first_row + top, done.first_row + bottom};
    done.body(done.args, rows, (Range){done.first_column, done.first_column + s.columns}, thread);
  }
}

static void multiply_block(const Block *block, TaskQueue *queue, int64_t thread, float *packed_a,
                           Prefetch next_b) {
  GemmShape s = block->shape;
  queue_fill(queue, 0, ceil_div(s.rows, MC));
  for (int64_t index = queue_pop(queue); index >= 0; index = queue_pop(queue)) {
    int64_t below = (index + 1) * MC;
    Prefetch next_a =
        prefetch_matrix(submatrix(block->a, below, 0), min(MC, s.rows - below), s.depth);
    macrokernel(block, index, thread, packed_a, next_a, &next_b);
  }
}

INLINE int64_t depth_blocks_of(GemmShape s, bool bf16_pairs) {
  return ceil_div(s.depth, KC << bf16_pairs);
}

INLINE Range depth_block(GemmShape s, int64_t index, int64_t blocks) {
  return split_aligned(s.depth, 32, index, blocks);
}

// As much of B from this corner on as there is, up to a block of the given size.
INLINE Prefetch prefetch_b(const Gemm *g, int64_t k, int64_t j, int64_t depth, int64_t columns) {
  GemmShape s = g->shape;
  depth = min(depth, s.depth - k);
  columns = min(columns, s.columns - j);
  return prefetch_matrix(submatrix(g->b, k, j), depth, columns);
}

// The last block is left in `last`, and its rows in `queue`, from which other threads may steal.
static void blocked_gemm(Gemm g, int64_t thread, float *workspace, Prefetch next, Block *last,
                         TaskQueue *queue) {
  GemmShape s = g.shape;
  // Narrower blocks leave the cache room for the next one, but A is read or packed more often.
  bool is_narrow = is_read_in_place(g.a, s.depth, g.bf16_pairs) || s.columns <= NC;
  int64_t column_blocks = ceil_div(s.columns, NC >> is_narrow);
  int64_t depth_blocks = depth_blocks_of(s, g.bf16_pairs);
  float *packed_a = workspace + KC * NC;
  for (int64_t jb = 0; jb < column_blocks; jb++) {
    Range j = split_aligned(s.columns, PANEL, jb, column_blocks);
    for (int64_t kb = 0; kb < depth_blocks; kb++) {
      Range k = depth_block(s, kb, depth_blocks);
      bool ends_sum = kb + 1 == depth_blocks;
      Block block = {
          .a = submatrix(g.a, 0, k.begin),
          .packed_b = workspace,
          .addend = submatrix(kb ? g.partial_sums : g.addend, 0, j.begin),
          .out = submatrix(ends_sum ? g.out : g.partial_sums, 0, j.begin),
          .shape = {.rows = s.rows, .depth = length(k), .columns = length(j)},
          .bf16_pairs = g.bf16_pairs,
      };
      Matrix b = transposed(submatrix(g.b, k.begin, j.begin));
      WITH_CONVERSION(pack_b, b, g.bf16_pairs, length(j), length(k), workspace, packed_a);
      if (ends_sum) {
        block.on_complete = g.on_complete;
        block.on_complete.first_column += j.begin;
      }
      if (ends_sum && jb + 1 == column_blocks) {
        *last = block;
        multiply_block(last, queue, thread, packed_a, next);
        return;
      }
      Prefetch next_b = ends_sum ? prefetch_b(&g, 0, j.end, length(k), length(j))
                                 : prefetch_b(&g, k.end, j.begin, length(k), length(j));
      multiply_block(&block, &(TaskQueue){0}, thread, packed_a, next_b);
    }
  }
}

void KERNEL(serial_gemm)(const Gemm *gemm, float *workspace, Prefetch next) {
  Block last;
  blocked_gemm(*gemm, 0, workspace, next, &last, &(TaskQueue){0});
}

// Each part packs its columns of B once, and its rows of A once for each block.
GemmGrid KERNEL(gemm_grid)(GemmShape s, int64_t threads) {
  GemmGrid best = {0};
  for (int64_t n = 1; n <= min(threads, ceil_div(s.columns, NR)); n++) {
    int64_t rows = round_up(ceil_div(s.rows, threads / n), MR);
    int64_t columns = round_up(ceil_div(s.columns, n), NR);
    int64_t cost = rows * columns + PACKING_COST * (columns + ceil_div(columns, NC) * rows);
    if (n == 1 || cost < best.cost) {
      best = (GemmGrid){threads / n, n, cost};
    }
  }
  return best;
}

// One part of the grid.
static Gemm part_of(Gemm g, GemmGrid grid, int64_t part) {
  Range rows = split_aligned(g.shape.rows, MR, part / grid.columns, grid.rows);
  Range columns = split_aligned(g.shape.columns, NR, part % grid.columns, grid.columns);
  g.a = submatrix(g.a, rows.begin, 0);
  g.b = submatrix(g.b, 0, columns.begin);
  g.addend = submatrix(g.addend, rows.begin, columns.begin);
  g.partial_sums = submatrix(g.partial_sums, rows.begin, columns.begin);
  g.out = submatrix(g.out, rows.begin, columns.begin);
  g.shape.rows = length(rows);
  g.shape.columns = length(columns);
  g.on_complete.first_row = rows.begin;
  g.on_complete.first_column = columns.begin;
  return g;
}

typedef struct {
  Gemm whole;
  GemmGrid grid;
  Block *last_blocks;
  TaskQueue *queues;
  float *workspace;
  int64_t threads;
  int64_t out_rows;
} ParallelGemm;

static void gemm_thread(const void *args, int64_t thread) {
  const ParallelGemm *p = args;
  float *workspace = p->workspace + thread * GEMM_WORKSPACE_FLOATS;
  if (p->whole.out.row_index) {
    zero_unlisted_rows(p->whole.out, p->whole.shape.rows, p->out_rows, thread, p->threads);
  }
  Gemm g = part_of(p->whole, p->grid, thread);
  if (g.shape.rows > 0) {
    blocked_gemm(g, thread, workspace, (Prefetch){0}, p->last_blocks + thread, p->queues + thread);
  }
  int64_t visited = 0;
  Task stolen;
  while (next_task(p->queues, thread, p->threads, &visited, &stolen)) {
    macrokernel(p->last_blocks + stolen.owner, stolen.index, thread, workspace + KC * NC,
                (Prefetch){0}, &(Prefetch){0});
  }
}

// Many rows are split as the layers around this one split them, so that they stay in their core's
// cache.
static void split_output(Gemm whole, int64_t out_rows, float *workspace, int64_t threads) {
  GemmShape s = whole.shape;
  bool is_tall = s.rows >= 2 * s.columns && s.rows >= 8 * MC * threads;
  GemmGrid grid = is_tall ? (GemmGrid){threads, 1} : KERNEL(gemm_grid)(s, threads);
  Block last_blocks[threads];
  TaskQueue queues[threads];
  for (int64_t thread = 0; thread < threads; thread++) {
    queue_fill(queues + thread, 0, 0);
  }
  ParallelGemm p = {whole, grid, last_blocks, queues, workspace, threads, out_rows};
  parallel_threads(gemm_thread, &p, threads);
}

// A small output with a deep sum, as a narrow layer's weight gradient: each block of the depth has
// an output of its own. Gives their size, which is at most that of the threads' packed blocks of B,
// or else 0.
static int64_t split_depth_floats(GemmShape s, int64_t threads) {
  int64_t blocks = depth_blocks_of(s, false);
  int64_t size = s.rows * s.columns;
  bool pays = threads > 1 && blocks > 1 && size <= threads * SMALL_PART;
  return pays && blocks * size <= threads * KC * NC ? blocks * size : 0;
}

typedef struct {
  Gemm whole;
  GemmGrid grid;  // of each block
  int64_t blocks;
  float *workspace;
  float *outputs;
  int64_t threads;
} DeepGemm;

static void depth_task(const void *args, int64_t task, int64_t thread) {
  const DeepGemm *d = args;
  Gemm g = d->whole;
  int64_t parts = d->grid.rows * d->grid.columns;
  int64_t block = task / parts;
  Range k = depth_block(g.shape, block, d->blocks);
  g.a = submatrix(g.a, 0, k.begin);
  g.b = submatrix(g.b, k.begin, 0);
  g.addend = block ? (Matrix){0} : g.addend;
  g.out.data = d->outputs + block * g.shape.rows * g.shape.columns;
  g.shape.depth = length(k);
  g = part_of(g, d->grid, task % parts);
  if (g.shape.rows > 0) {
    KERNEL(serial_gemm)(&g, d->workspace + thread * GEMM_WORKSPACE_FLOATS, (Prefetch){0});
  }
}

static void add_blocks_thread(const void *args, int64_t thread) {
  const DeepGemm *d = args;
  int64_t size = d->whole.shape.rows * d->whole.shape.columns;
  Range own = split_aligned(size, LANES, thread, d->threads);
  for (int64_t i = own.begin; i < own.end; i += LANES) {
    vfloat sum = load_partial(d->outputs, i, size - i, false);
    for (int64_t block = 1; block < d->blocks; block++) {
      sum += load_partial(d->outputs, block * size + i, size - i, false);
    }
    store_partial((void *)d->whole.out.data, i, sum, size - i, false);
  }
}

static void split_depth(Gemm whole, float *workspace, int64_t threads) {
  int64_t blocks = depth_blocks_of(whole.shape, false);
  DeepGemm d = {whole,  {0}, blocks, workspace, workspace + threads * GEMM_WORKSPACE_FLOATS,
                threads};
  int64_t least = 0;
  for (int64_t turns = ceil_div(blocks, threads), n = 0; n < MOST_TASKS_PER_THREAD; n++, turns++) {
    GemmGrid grid = KERNEL(gemm_grid)(whole.shape, turns * threads / blocks);
    if (n == 0 || turns * grid.cost < least) {
      d.grid = grid;
      least = turns * grid.cost;
    }
  }
  parallel_tasks(depth_task, &d, blocks * d.grid.rows * d.grid.columns, threads);
  parallel_threads(add_blocks_thread, &d, threads);
}

INLINE bool needs_partial_sums(GemmShape shape, bool out_bf16) {
  return out_bf16 && shape.depth > 2 * KC;
}

int64_t KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, int64_t threads) {
  int64_t partial_sums = needs_partial_sums(shape, out_bf16) ? shape.rows * shape.columns : 0;
  int64_t sums = max(partial_sums, split_depth_floats(shape, threads));
  return (threads * GEMM_WORKSPACE_FLOATS + sums) * sizeof(float);
}

static Gemm whole_gemm(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16,
                       GemmShape shape, bool bf16_pairs, void *workspace, int64_t threads) {
  void *partial_sums = out;
  if (needs_partial_sums(shape, out_bf16)) {
    partial_sums = (float *)workspace + threads * GEMM_WORKSPACE_FLOATS;
  }
  Gemm whole = {
      .a = a,
      .b = b,
      .addend = broadcast_row(bias),
      .partial_sums = row_major(partial_sums, shape.columns, false),
      .out = row_major(out, shape.columns, out_bf16),
      .shape = shape,
      .bf16_pairs = bf16_pairs,
  };
  whole.out.row_index = a.row_index;
  whole.partial_sums.row_index = partial_sums == out ? a.row_index : NULL;
  return whole;
}

void KERNEL(parallel_gemm)(Gemm g, int64_t out_rows, float *workspace, int64_t threads) {
  bool is_bare = !(g.bf16_pairs || g.a.row_index || g.on_complete.body);
  if (is_bare && g.out.row_stride == g.shape.columns && split_depth_floats(g.shape, threads)) {
    split_depth(g, workspace, threads);
  } else {
    split_output(g, out_rows, workspace, threads);
  }
}

void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, int64_t out_rows,
                  GemmShape shape, void *workspace, int64_t threads) {
  drop_whole_indices(&a, &b, shape, out_rows);
  Gemm g = whole_gemm(a, b, bias, out, out_bf16, shape, a.bf16 || out_bf16, workspace, threads);
  KERNEL(parallel_gemm)(g, out_rows, workspace, threads);
}

int64_t KERNEL(bf16_gemm_workspace)(GemmShape shape, int64_t threads) {
  return KERNEL(gemm_workspace)(false, shape, threads);
}

void KERNEL(bf16_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                       GemmShape shape, void *workspace, int64_t threads) {
  drop_whole_indices(&a, &b, shape, out_rows);
  Gemm g = whole_gemm(a, b, bias, out, false, shape, true, workspace, threads);
  KERNEL(parallel_gemm)(g, out_rows, workspace, threads);
}

typedef struct {
  ProgramCall call;
  const int64_t *row_index;
  int64_t listed;
  int64_t out_rows;
  float *scratch;
} ProgramEpilogue;

// With the rows before each that are not listed, which the program zeroes.
static void run_epilogue(const void *args, Range rows, Range columns, int64_t thread) {
  const ProgramEpilogue *e = args;
  if (e->row_index) {
    rows.begin = rows.begin ? e->row_index[rows.begin - 1] + 1 : 0;
    rows.end = rows.end < e->listed ? e->row_index[rows.end - 1] + 1 : e->out_rows;
  }
  float *scratch = e->scratch + thread * KERNEL(program_block_floats)(e->call.space);
  KERNEL(program_block)(&e->call, rows, columns, scratch);
}

static OnComplete with_epilogue(const ProgramEpilogue *e, const float *out, int64_t columns) {
  OnComplete done = {run_epilogue, e};
  for (int64_t n = 0; n < e->call.space->operands && done.touched < MOST_TOUCHED; n++) {
    Operand o = e->call.operands[n];
    int64_t distance = (intptr_t)e->call.addresses[n] - (intptr_t)out;
    if (distance && o.item_bytes == sizeof(float) && o.column_stride == 1 &&
        o.strides[3] == columns) {
      done.distances[done.touched++] = distance;
    }
  }
  return done;
}

int64_t KERNEL(fused_gemm_workspace)(GemmShape shape, ProgramCall epilogue, int64_t threads) {
  int64_t floats = KERNEL(program_block_floats)(epilogue.space);
  return KERNEL(gemm_workspace)(false, shape, threads) + threads * floats * sizeof(float);
}

void KERNEL(fused_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                        GemmShape shape, bool in_bf16, ProgramCall epilogue, void *workspace,
                        int64_t threads) {
  float *scratch = (float *)workspace + threads * GEMM_WORKSPACE_FLOATS;
  ProgramEpilogue e = {epilogue, a.row_index, shape.rows, out_rows, scratch};
  Gemm g = whole_gemm(a, b, bias, out, false, shape, in_bf16, workspace, threads);
  g.on_complete = with_epilogue(&e, out, shape.columns);
  KERNEL(parallel_gemm)(g, out_rows, workspace, threads);
}
