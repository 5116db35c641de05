// A low-rank term, as in LoRA (Hu et al., 2021). Its products are too thin to pay for a GEMM's
// packing, so a few rows at a time go through the dropout, both products and the sum.
//
// No sum is split between threads, so their number does not change the result.
#include "api/gemm.h"
#include "arch/threads.h"
#include "gemm/gemm.h"

enum {
  ROWS = 3,  // a register tile has these by RANKS, or by VECTORS
  RANKS = 4,
  VECTORS = 4,
  STRIP = 2 * LANES,  // columns in a tile of a weight's gradient
  SUMMED_ROWS = 32,   // of a weight's gradient, in registers
};

// The inputs' side of the term or the outputs', with what is read and written there.
typedef struct {
  int64_t width;
  Matrix weight;        // [rank][width]
  float *packed;        // the same, filled up with zeros to whole tiles
  const float *values;  // that are multiplied by the weight, or summed into its gradient
  const uint8_t *mask;
  float mask_scale;
} Side;

INLINE int64_t padded(int64_t width) {
  return round_up(width, VECTORS * LANES) + LINE_FLOATS;  // or rows compete for one cache set
}

INLINE vfloat masked(const Side *s, vfloat value, int64_t index, int64_t count) {
  if (!s->mask) {
    return value;
  }
  return value * (CONVERT(load_bytes(s->mask + index, count), vfloat) * s->mask_scale);
}

INLINE vfloat load_values(const Side *s, int64_t index, int64_t count) {
  return masked(s, load_partial(s->values, index, count, false), index, count);
}

// hidden = from_scale from.values from.weight', and out = base + to_scale hidden to.weight.
typedef struct {
  LowRank term;
  Side from;
  Side to;
  float from_scale;
  float to_scale;
  float *hidden;
  const float *base;
  float *out;  // may be null
  float *buffers;
  int64_t threads;
} Chain;

INLINE int64_t row_at(const LowRank *t, int64_t place) {
  return t->index ? t->index[place] : place;
}

static void pack_side(const Side *s, int64_t rank, int64_t thread, int64_t threads) {
  int64_t stride = padded(s->width);
  Range own = split(stride, thread, threads);
  for (int64_t r = 0; r < round_up(rank, RANKS); r++) {
    const float *from = (const float *)s->weight.data + r * s->weight.row_stride;
    float *to = s->packed + r * stride;
    int64_t j = own.begin;
    for (int64_t end = r < rank ? min(own.end, s->width) : 0; j < end; j++) {
      to[j] = from[j * s->weight.column_stride];
    }
    memset(to + j, 0, (own.end - j) * sizeof(float));
  }
}

static void pack_thread(const void *args, int64_t thread) {
  const Chain *c = args;
  pack_side(&c->from, c->term.rank, thread, c->threads);
  pack_side(&c->to, c->term.rank, thread, c->threads);
}

// `count` is a constant, here and in `expand`.
INLINE void project(const Chain *c, const int64_t *rows, int count, float *buffer) {
  Side s = c->from;
  int64_t stride = padded(s.width);
  for (int i = 0; i < count; i++) {
    for (int64_t j = 0; j < s.width; j += LANES) {
      store_f32(buffer + i * stride + j, load_values(&s, rows[i] * s.width + j, s.width - j));
    }
  }
  for (int64_t first = 0; first < c->term.rank; first += RANKS) {
    vfloat sums[ROWS][RANKS] = {0};
    for (int64_t j = 0; j < s.width; j += LANES) {
      UNROLL
      for (int r = 0; r < RANKS; r++) {
        vfloat weight = load_f32(s.packed + (first + r) * stride + j);
        KEEP_IN_REGISTER(weight);
        UNROLL
        for (int i = 0; i < count; i++) {
          sums[i][r] += weight * load_f32(buffer + i * stride + j);
        }
      }
    }
    UNROLL
    for (int i = 0; i < count; i++) {
      UNROLL
      for (int r = 0; r < RANKS; r++) {
        if (first + r < c->term.rank) {
          c->hidden[rows[i] * c->term.rank + first + r] = reduce_sum(sums[i][r])[0] * c->from_scale;
        }
      }
    }
  }
}

// `left` is a constant in all but a row's last tile.
INLINE void expand_tile(const Chain *c, const int64_t *rows, int count, int64_t j, int64_t left) {
  const Side *s = &c->to;
  vfloat sums[ROWS][VECTORS] = {0};
  for (int64_t r = 0; r < c->term.rank; r++) {
    UNROLL
    for (int i = 0; i < count; i++) {
      vfloat factor = splat(c->hidden[rows[i] * c->term.rank + r]);
      UNROLL
      for (int v = 0; v < VECTORS; v++) {
        sums[i][v] += factor * load_f32(s->packed + r * padded(s->width) + j + v * LANES);
      }
    }
  }
  UNROLL
  for (int i = 0; i < count; i++) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      int64_t index = rows[i] * s->width + j + v * LANES;
      vfloat value = masked(s, sums[i][v] * c->to_scale, index, left - v * LANES);
      if (c->base) {
        value += load_partial(c->base, index, left - v * LANES, false);
      }
      store_partial(c->out, index, value, left - v * LANES, false);
    }
  }
}

INLINE void expand(const Chain *shared, const int64_t *rows, int count) {
  const Chain c = *shared;  // a store may alias the original
  int64_t j = 0;
  for (; j + VECTORS * LANES <= c.to.width; j += VECTORS * LANES) {
    expand_tile(&c, rows, count, j, VECTORS * LANES);
  }
  for (int i = 0; j < c.to.width && i < count; i++) {
    expand_tile(&c, rows + i, 1, j, c.to.width - j);
  }
}

INLINE void chain_rows(const Chain *c, int64_t first, int count, float *buffer) {
  int64_t rows[ROWS];
  UNROLL
  for (int i = 0; i < count; i++) {
    rows[i] = row_at(&c->term, first + i);
  }
  project(c, rows, count, buffer);
  if (c->out) {
    expand(c, rows, count);
  }
}

static void zero_unlisted(const LowRank *t, float *data, int64_t width, int64_t thread,
                          int64_t threads) {
  if (t->index && data) {
    Matrix matrix = {data, width, 1, false, t->index};
    zero_unlisted_rows(matrix, t->listed, t->rows, thread, threads);
  }
}

static void chain_thread(const void *args, int64_t thread) {
  const Chain *c = args;
  float *buffer = c->buffers + thread * ROWS * padded(c->from.width);
  Range own = split(c->term.listed, thread, c->threads);
  zero_unlisted(&c->term, c->out, c->to.width, thread, c->threads);
  zero_unlisted(&c->term, c->hidden, c->term.rank, thread, c->threads);
  int64_t first = own.begin;
  for (; first + ROWS <= own.end; first += ROWS) {
    chain_rows(c, first, ROWS, buffer);
  }
  for (; first < own.end; first++) {
    chain_rows(c, first, 1, buffer);
  }
}

INLINE int64_t packed_floats(LowRank t, int64_t width) {
  return round_up(t.rank, RANKS) * padded(width);
}

INLINE int64_t chain_floats(LowRank t, int64_t threads) {
  return packed_floats(t, t.inputs) + packed_floats(t, t.outputs) +
         threads * ROWS * padded(max(t.inputs, t.outputs));
}

static Chain forward_chain(LowRank t, float *workspace, int64_t threads) {
  float *packed_up = workspace + packed_floats(t, t.inputs);
  return (Chain){
      .term = t,
      .from = {t.inputs, t.down, workspace, t.x, t.mask, t.mask_scale},
      .to = {t.outputs, transposed(t.up), packed_up},
      .from_scale = 1,
      .to_scale = t.scale,
      .buffers = packed_up + packed_floats(t, t.outputs),
      .threads = threads,
  };
}

static void run_chain(const Chain *c) {
  parallel_threads(pack_thread, c, c->threads);
  parallel_threads(chain_thread, c, c->threads);
}

int64_t KERNEL(low_rank_forward_workspace)(LowRank term, int64_t threads) {
  return chain_floats(term, threads) * sizeof(float);
}

void KERNEL(low_rank_forward)(LowRank term, const float *base, float *hidden, float *out,
                              void *workspace, int64_t threads) {
  Chain c = forward_chain(term, workspace, threads);
  c.hidden = hidden;
  c.base = base;
  c.out = out;
  run_chain(&c);
}

// grad = scale factors' side.values. It is summed where the side's weight was packed.
typedef struct {
  Side side;
  const float *factors;  // [rows][rank]
  float scale;
  Matrix grad;  // [rank][width]; it may have no data
} WeightGradient;

INLINE int64_t tiles_of(const WeightGradient *w, int64_t rank) {
  return w->grad.data ? ceil_div(w->side.width, STRIP) * ceil_div(rank, RANKS) : 0;
}

// `left` is a constant in all but the last strip.
INLINE void sum_tile(const LowRank *t, const Side *s, const int64_t *rows, int64_t count,
                     const float *factors, int64_t j, int64_t left, float *sums) {
  vfloat own[RANKS][2] = {0};
  for (int64_t i = 0; i < count; i++, factors += round_up(t->rank, RANKS)) {
    int64_t index = rows[i] * s->width + j;
    __builtin_prefetch(s->values + index + 2 * STRIP);
    UNROLL
    for (int v = 0; v < 2; v++) {
      vfloat value = load_values(s, index + v * LANES, left - v * LANES);
      UNROLL
      for (int r = 0; r < RANKS; r++) {
        own[r][v] += factors[r] * value;
      }
    }
  }
  UNROLL
  for (int r = 0; r < RANKS; r++) {
    UNROLL
    for (int v = 0; v < 2; v++) {
      *(vfloat *)(sums + r * padded(s->width) + v * LANES) += own[r][v];
    }
  }
}

static void sum_tiles(const LowRank *t, const WeightGradient *w, Range tiles) {
  const Side s = w->side;
  int64_t groups = ceil_div(t->rank, RANKS);
  int64_t stride = padded(s.width);
  for (int64_t n = tiles.begin; n < tiles.end; n++) {
    for (int64_t r = n % groups * RANKS; r < (n % groups + 1) * RANKS; r++) {
      memset(s.packed + r * stride + n / groups * STRIP, 0, STRIP * sizeof(float));
    }
  }
  int64_t rows[SUMMED_ROWS];
  float factors[SUMMED_ROWS][groups * RANKS];
  memset(factors, 0, sizeof factors);
  for (int64_t top = 0; top < t->listed && length(tiles) > 0; top += SUMMED_ROWS) {
    int64_t count = min(SUMMED_ROWS, t->listed - top);
    for (int64_t i = 0; i < count; i++) {
      rows[i] = row_at(t, top + i);
      memcpy(factors[i], w->factors + rows[i] * t->rank, t->rank * sizeof(float));
    }
    for (int64_t n = tiles.begin; n < tiles.end; n++) {
      int64_t j = n / groups * STRIP;
      int64_t r = n % groups * RANKS;
      float *sums = s.packed + r * stride + j;
      if (j + STRIP <= s.width) {
        sum_tile(t, &s, rows, count, factors[0] + r, j, STRIP, sums);
      } else {
        sum_tile(t, &s, rows, count, factors[0] + r, j, s.width - j, sums);
      }
    }
  }
  for (int64_t n = tiles.begin; n < tiles.end; n++) {
    Range columns = {n / groups * STRIP, min(s.width, (n / groups + 1) * STRIP)};
    for (int64_t r = n % groups * RANKS; r < min(t->rank, (n % groups + 1) * RANKS); r++) {
      float *to = (float *)w->grad.data + r * w->grad.row_stride;
      for (int64_t j = columns.begin; j < columns.end; j++) {
        to[j * w->grad.column_stride] = s.packed[r * stride + j] * w->scale;
      }
    }
  }
}

typedef struct {
  LowRank term;
  WeightGradient down;
  WeightGradient up;
  int64_t threads;
} WeightGradients;

static void weights_thread(const void *args, int64_t thread) {
  const WeightGradients *w = args;
  int64_t first = tiles_of(&w->down, w->term.rank);
  Range own = split(first + tiles_of(&w->up, w->term.rank), thread, w->threads);
  sum_tiles(&w->term, &w->down, (Range){own.begin, min(own.end, first)});
  sum_tiles(&w->term, &w->up, (Range){max(own.begin - first, 0), own.end - first});
}

int64_t KERNEL(low_rank_backward_workspace)(LowRank term, int64_t threads) {
  return (chain_floats(term, threads) + term.rows * term.rank) * sizeof(float);
}

void KERNEL(low_rank_backward)(LowRank term, const float *hidden, const float *grad_output,
                               float *grad_x, float *grad_down, float *grad_up, void *workspace,
                               int64_t threads) {
  Chain forward = forward_chain(term, workspace, threads);
  Chain c = forward;
  c.from = forward.to;
  c.from.values = grad_output;
  c.to = forward.from;
  c.from_scale = term.scale;
  c.to_scale = 1;
  c.hidden = (float *)workspace + chain_floats(term, threads);
  c.out = grad_x;
  if (grad_x || grad_down) {
    run_chain(&c);
  }
  WeightGradients w = {
      .term = term,
      .down = {c.to, c.hidden, 1, row_major(grad_down, term.inputs, false)},
      .up = {c.from, hidden, term.scale, transposed(row_major(grad_up, term.rank, false))},
      .threads = threads,
  };
  parallel_threads(weights_thread, &w, threads);
}
