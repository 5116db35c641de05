// Goto-style GEMM in float32 or bf16: pack a block of B for the L2 cache, and stream blocks of A
// past it. Operands are rounded as they are packed, so a float32 weight needs no bf16 copy.
//
// No sum is split between threads, so their number does not change the result.
#include "gemm/gemm.h"

#include "api/gemm.h"
#include "arch/threads.h"
#include "gemm/microkernel.h"

enum {
  PREFETCH_ROWS = 256,  // the last rows of A, during which the next block of B is prefetched
};

// How packing converts. Each has code of its own.
typedef struct {
  bool from_bf16;
  bool to_pairs;
} Conversion;

#define WITH_CONVERSION(pack, matrix, pairs, ...)            \
  do {                                                       \
    if (!(pairs)) {                                          \
      pack(matrix, (Conversion){false, false}, __VA_ARGS__); \
    } else if ((matrix).bf16) {                              \
      pack(matrix, (Conversion){true, true}, __VA_ARGS__);   \
    } else {                                                 \
      pack(matrix, (Conversion){false, true}, __VA_ARGS__);  \
    }                                                        \
  } while (0)

INLINE long words_in(long depth, bool pairs) {
  return (depth + pairs) >> pairs;
}

// Packs contiguous rows into [padded_rows][PACKED_ROW], filled up with zeros.
INLINE void pack_rows(Matrix m, Conversion c, long rows, long padded_rows, long depth, float *to) {
  for (long i = 0; i < rows; i++, to += PACKED_ROW) {
    long row = row_offset(m, i);
    long k = 0;
    for (; k + LANES <= depth; k += LANES) {
      __builtin_prefetch(element(m.data, row + 2 * m.row_stride + k, c.from_bf16));
      if (c.to_pairs) {
        *(vushort *)element(to, k, true) = load_as_bf16(m.data, row + k, c.from_bf16);
      } else {
        store_f32(to + k, load(m.data, row + k, false));
      }
    }
    if (k < depth) {
      store(to, k, load_partial(m.data, row + k, depth - k, c.from_bf16), c.to_pairs);
    }
  }
  memset(to, 0, (padded_rows - rows) * PACKED_ROW * sizeof(float));
}

// From contiguous columns: the words at depth `k` of the rows from `i`, of which `count` exist.
INLINE vfloat load_column(Matrix m, Conversion c, long i, long count, long k, long depth) {
  long first = column_offset(m, k) + i;
  __builtin_prefetch(element(m.data, first + 8 * m.column_stride, c.from_bf16));
  if (!c.to_pairs) {
    return load_partial(m.data, first, count, false);
  }
  long second = column_offset(m, min(k + 1, depth - 1)) + i;
  __builtin_prefetch(element(m.data, second + 8 * m.column_stride, c.from_bf16));
  if (count >= LANES && k + 1 < depth) {
    vuint low = zero_extend(load_as_bf16(m.data, first, c.from_bf16));
    return (vfloat)(low | zero_extend(load_as_bf16(m.data, second, c.from_bf16)) << 16);
  }
  vfloat high = load_partial(m.data, second, k + 1 < depth ? count : 0, c.from_bf16);
  vfloat low = load_partial(m.data, first, count, c.from_bf16);
  return (vfloat)(zero_extend(to_bf16(low)) | zero_extend(to_bf16(high)) << 16);
}

// Packs B, which is given transposed, into [columns / NR][KC][NR].
INLINE void pack_b(Matrix b, Conversion c, long columns, long depth, float *to, float *buffer) {
  long words = words_in(depth, c.to_pairs);
  if (b.column_stride != 1) {
    for (long w = 0; w < words; w++) {
      for (long j = 0; j < columns; j += NR) {
        UNROLL
        for (int v = 0; v < NR; v += LANES) {
          vfloat column = load_column(b, c, j + v, columns - j - v, w << c.to_pairs, depth);
          store_f32(to + j * KC + w * NR + v, column);
        }
      }
    }
    return;
  }
  for (long j = 0; j < columns; j += NR) {
    for (long v = 0; v < NR; v += LANES) {
      long count = max(0, min(LANES, columns - j - v));
      pack_rows(submatrix(b, j + v, 0), c, count, LANES, depth, buffer);
      for (long w = 0; w < words; w += LANES) {
        transpose_square(buffer + w, PACKED_ROW, to + j * KC + w * NR + v, NR);
      }
    }
  }
}

// Packs A into [MC][PACKED_ROW] if its rows are contiguous, else into [MC / MR][PACKED_ROW][MR].
INLINE void pack_a(Matrix a, Conversion c, long rows, long depth, float *to) {
  if (a.column_stride == 1) {
    pack_rows(a, c, rows, round_up(rows, MR), depth, to);
    return;
  }
  for (long k = 0; k < depth; k += 1 + c.to_pairs, to += MR) {
    float words[MC];
    UNROLL
    for (int i = 0; i < MC; i += LANES) {
      store_f32(words + i, load_column(a, c, i, rows - i, k, depth));
    }
    UNROLL
    for (int i = 0; i < MC; i += MR) {
      memcpy(to + i * PACKED_ROW, words + i, MR * sizeof(float));
    }
  }
}

// The packed operands of one register tile.
typedef struct {
  const float *a;
  const float *b;
  long words;
  bool a_is_row_major;
  bool bf16_pairs;
} Tile;

INLINE void tile_as(const Tile *t, const Matrix *addend, const Matrix *out, Prefetch *prefetch,
                    bool pairs, bool out_bf16) {
  Epilogue to = {addend->data, addend->row_stride, (void *)out->data, out->row_stride, out_bf16};
  Operands in = {.a = t->a,
                 .b = {t->b, t->b + LANES},
                 .b_stride = NR,
                 .depth = t->words,
                 .bf16_pairs = pairs,
                 .prefetch = prefetch};
  if (t->a_is_row_major) {
    in.a_row_stride = PACKED_ROW;
    in.a_depth_stride = 1;
    microkernel(in, MR, 2, to);
  } else {
    in.a_row_stride = 1;
    in.a_depth_stride = MR;
    microkernel(in, MR, 2, to);
  }
}

NOINLINE void full_tile(const Tile *t, const Matrix *addend, const Matrix *out,
                        Prefetch *prefetch) {
  Prefetch own = *prefetch;  // a copy stays in registers
  if (!t->bf16_pairs) {
    tile_as(t, addend, out, &own, false, false);
  } else if (out->bf16) {
    tile_as(t, addend, out, &own, true, true);
  } else {
    tile_as(t, addend, out, &own, true, false);
  }
  *prefetch = own;
}

// Only `rows` x `columns` of this tile exist, or its rows have gaps between them.
INLINE void edge_tile(const Tile *t, Matrix addend, Matrix out, long rows, long columns,
                      Prefetch *prefetch) {
  float sums[MR * NR];
  Matrix buffer = row_major(sums, NR, false);
  full_tile(t, &(Matrix){0}, &buffer, prefetch);
  for (long i = 0; i < rows; i++) {
    for (long j = 0; j < NR; j += LANES) {
      vfloat sum = load_f32(sums + i * NR + j);
      if (addend.data) {
        sum += load_partial(addend.data, row_offset(addend, i) + j, columns - j, false);
      }
      store_partial((void *)out.data, row_offset(out, i) + j, sum, columns - j, out.bf16);
    }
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
} Block;

// Multiplies the MC rows of A with this index. It prefetches `next_a`, and then `next_b`.
static void macrokernel(const Block *shared, long index, float *packed_a, Prefetch next_a,
                        Prefetch *next_b) {
  Block block = *shared;
  GemmShape s = block.shape;
  long top = index * MC;
  long bottom = min(s.rows, top + MC);
  Matrix a = submatrix(block.a, top, 0);
  WITH_CONVERSION(pack_a, a, block.bf16_pairs, bottom - top, s.depth, packed_a);
  Tile tile = {.a = packed_a,
               .words = words_in(s.depth, block.bf16_pairs),
               .a_is_row_major = a.column_stride == 1,
               .bf16_pairs = block.bf16_pairs};
  for (long i = top; i < bottom; i += MR, tile.a += MR * PACKED_ROW) {
    Matrix addend_rows = submatrix(block.addend, i, 0);
    Matrix out_rows = submatrix(block.out, i, 0);
    bool is_whole = i + MR <= s.rows && row_offset(out_rows, MR - 1) - row_offset(out_rows, 0) ==
                                            (MR - 1) * out_rows.row_stride;
    if (is_whole) {
      addend_rows = without_index(addend_rows);
      out_rows = without_index(out_rows);
    }
    for (long j = 0; j < s.columns; j += NR) {
      Matrix addend = submatrix(addend_rows, 0, j);
      Matrix out = submatrix(out_rows, 0, j);
      Prefetch *prefetch = next_a.rows || s.rows - i > PREFETCH_ROWS ? &next_a : next_b;
      tile.b = block.packed_b + j * KC;
      if (is_whole && j + NR <= s.columns) {
        full_tile(&tile, &addend, &out, prefetch);
      } else {
        edge_tile(&tile, addend, out, min(MR, s.rows - i), s.columns - j, prefetch);
      }
    }
  }
}

static void multiply_block(const Block *block, TaskQueue *queue, float *packed_a, Prefetch next_b) {
  GemmShape s = block->shape;
  queue_fill(queue, 0, ceil_div(s.rows, MC));
  for (long index = queue_pop(queue); index >= 0; index = queue_pop(queue)) {
    long below = (index + 1) * MC;
    Prefetch next_a =
        prefetch_matrix(submatrix(block->a, below, 0), min(MC, s.rows - below), s.depth);
    macrokernel(block, index, packed_a, next_a, &next_b);
  }
}

// The last block is left in `last`, and its rows in `queue`, from which other threads may steal.
static void blocked_gemm(Gemm g, float *workspace, Prefetch next, Block *last, TaskQueue *queue) {
  GemmShape s = g.shape;
  long column_blocks = ceil_div(s.columns, NC);
  long depth_blocks = ceil_div(s.depth, KC << g.bf16_pairs);
  float *packed_b = workspace;
  float *packed_a = workspace + KC * NC;
  for (long jb = 0; jb < column_blocks; jb++) {
    Range j = split_aligned(s.columns, NR, jb, column_blocks);
    for (long kb = 0; kb < depth_blocks; kb++) {
      Range k = split_aligned(s.depth, 32, kb, depth_blocks);
      bool ends_sum = kb + 1 == depth_blocks;
      Matrix b = transposed(submatrix(g.b, k.begin, j.begin));
      WITH_CONVERSION(pack_b, b, g.bf16_pairs, length(j), length(k), packed_b, packed_a);
      Block block = {
          .a = submatrix(g.a, 0, k.begin),
          .packed_b = packed_b,
          .addend = submatrix(kb ? g.partial_sums : g.addend, 0, j.begin),
          .out = submatrix(ends_sum ? g.out : g.partial_sums, 0, j.begin),
          .shape = {.rows = s.rows, .depth = length(k), .columns = length(j)},
          .bf16_pairs = g.bf16_pairs,
      };
      if (ends_sum && jb + 1 == column_blocks) {
        *last = block;
        multiply_block(last, queue, packed_a, next);
        return;
      }
      Prefetch next_b;
      if (ends_sum) {
        next_b =
            prefetch_matrix(submatrix(g.b, 0, j.end), length(k), min(length(j), s.columns - j.end));
      } else {
        next_b = prefetch_matrix(submatrix(g.b, k.end, j.begin), min(length(k), s.depth - k.end),
                                 length(j));
      }
      multiply_block(&block, &(TaskQueue){0}, packed_a, next_b);
    }
  }
}

void KERNEL(serial_gemm)(const Gemm *gemm, float *workspace, Prefetch next) {
  Block last;
  blocked_gemm(*gemm, workspace, next, &last, &(TaskQueue){0});
}

// Threads form a grid over the output. Each packs its columns of B once, and its rows of A once for
// each block, so this takes the grid that packs least. Many rows are split as the layers around
// this one split them, so that they stay in their core's cache.
static long grid_columns_for(GemmShape s, long threads) {
  bool is_tall = s.rows >= 2 * s.columns && s.rows >= 8 * MC * threads;
  long best = 1;
  long least_packed = -1;
  for (long n = 1; n <= (is_tall ? 1 : threads); n++) {
    long packed = s.columns / n + ceil_div(s.columns / n, NC) * s.rows * n / threads;
    if (threads % n == 0 && n * NR <= s.columns && (least_packed < 0 || packed < least_packed)) {
      best = n;
      least_packed = packed;
    }
  }
  return best;
}

typedef struct {
  Gemm whole;
  long grid_columns;
  Block *last_blocks;
  TaskQueue *queues;
  float *workspace;
  long threads;
  long out_rows;
} ParallelGemm;

static void gemm_thread(const void *args, long thread) {
  const ParallelGemm *p = args;
  Gemm g = p->whole;
  long grid_rows = p->threads / p->grid_columns;
  Range rows = split_aligned(g.shape.rows, MR, thread / p->grid_columns, grid_rows);
  Range columns = split_aligned(g.shape.columns, NR, thread % p->grid_columns, p->grid_columns);
  float *workspace = p->workspace + thread * GEMM_WORKSPACE_FLOATS;
  if (g.out.row_index) {
    zero_unlisted_rows(g.out, g.shape.rows, p->out_rows, thread, p->threads);
  }
  g.a = submatrix(g.a, rows.begin, 0);
  g.b = submatrix(g.b, 0, columns.begin);
  g.addend = submatrix(g.addend, 0, columns.begin);
  g.partial_sums = submatrix(g.partial_sums, rows.begin, columns.begin);
  g.out = submatrix(g.out, rows.begin, columns.begin);
  g.shape.rows = length(rows);
  g.shape.columns = length(columns);
  if (g.shape.rows > 0) {
    blocked_gemm(g, workspace, (Prefetch){0}, p->last_blocks + thread, p->queues + thread);
  }
  long visited = 0;
  Task stolen;
  while (next_task(p->queues, thread, p->threads, &visited, &stolen)) {
    macrokernel(p->last_blocks + stolen.owner, stolen.index, workspace + KC * NC, (Prefetch){0},
                &(Prefetch){0});
  }
}

INLINE bool needs_partial_sums(GemmShape shape, bool out_bf16) {
  return out_bf16 && shape.depth > 2 * KC;
}

long KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, long threads) {
  long partial_sums = needs_partial_sums(shape, out_bf16) ? shape.rows * shape.columns : 0;
  return (threads * GEMM_WORKSPACE_FLOATS + partial_sums) * sizeof(float);
}

static void parallel_gemm(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16,
                          long out_rows, GemmShape shape, bool bf16_pairs, void *workspace,
                          long threads) {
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
  Block last_blocks[threads];
  TaskQueue queues[threads];
  for (long thread = 0; thread < threads; thread++) {
    queue_fill(queues + thread, 0, 0);
  }
  ParallelGemm p = {
      whole, grid_columns_for(shape, threads), last_blocks, queues, workspace, threads, out_rows};
  parallel_threads(gemm_thread, &p, threads);
}

void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, long out_rows,
                  GemmShape shape, void *workspace, long threads) {
  parallel_gemm(a, b, bias, out, out_bf16, out_rows, shape, a.bf16 || out_bf16, workspace, threads);
}

long KERNEL(bf16_gemm_workspace)(GemmShape shape, long threads) {
  return KERNEL(gemm_workspace)(false, shape, threads);
}

void KERNEL(bf16_gemm)(Matrix a, Matrix b, const float *bias, float *out, long out_rows,
                       GemmShape shape, void *workspace, long threads) {
  parallel_gemm(a, b, bias, out, false, out_rows, shape, true, workspace, threads);
}
