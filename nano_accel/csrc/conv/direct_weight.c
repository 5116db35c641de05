// The weight's gradient of any convolution: the output's gradient, transposed, times the windows.
//
// A task sums one block of the gradient over one part of the pixels, and expands the windows a
// chunk at a time. The pixels are cut only as far as there are too few blocks for the threads, so
// the partial sums take a few blocks for each thread, however large the weight is.
#include "api/conv.h"
#include "api/gemm.h"
#include "arch/threads.h"
#include "conv/grid.h"
#include "conv/window.h"
#include "gemm/microkernel.h"

enum {
  CHUNK = 128,  // pixels: a panel of their windows stays in the L1 cache
  BLOCK_OUTPUTS = 192,
  BLOCK_COLUMNS = 320,  // taps times input channels, if the filter's size allows
  BLOCK_FLOATS = 36 << 10,
  OUTPUT_UNIT = 8,
};

typedef struct {
  const float *input;
  const float *grad_output;
  float *grad_weight;
  bool channels_last;
  ConvShape shape;
  Grid blocks;    // a group's output channels by its input channels
  int64_t parts;  // of the pixels
  int64_t block_outputs;
  int64_t block_columns;
  float *buffers;
  float *partial_sums;  // a block for each task, unless there is one part
  int64_t threads;
} WeightGradient;

// An odd number of cache lines, or the rows would compete for a few cache sets. A whole vector can
// be stored at any column.
INLINE int64_t padded_row(int64_t columns) {
  return (ceil_div(columns + LANES, LINE_FLOATS) | 1) * LINE_FLOATS;
}

INLINE int64_t block_floats(const WeightGradient *g) {
  return g->block_outputs * g->block_columns;
}

INLINE int64_t thread_floats(const WeightGradient *g) {
  return CHUNK * (padded_row(g->block_outputs) + padded_row(g->block_columns)) + block_floats(g);
}

// Its sums are [outputs][taps][inputs], in rows of `columns`.
typedef struct {
  Range outputs;
  Range inputs;
  int64_t columns;
} Block;

INLINE int64_t blocks_of(const WeightGradient *g) {
  return g->shape.groups * g->blocks.rows * g->blocks.columns;
}

// One of the parts of a group's channels.
INLINE Range channels_of(int64_t group, int64_t count, int64_t unit, int64_t part, int64_t parts) {
  Range own = split_aligned(count, unit, part, parts);
  return (Range){group * count + own.begin, group * count + own.end};
}

INLINE Block block_of(const WeightGradient *g, int64_t index) {
  ConvShape s = g->shape;
  Position p = position_of(index, g->blocks.rows, g->blocks.columns);
  Range inputs =
      channels_of(p.image, s.in_channels / s.groups, PANEL_WIDTH, p.column, g->blocks.columns);
  return (Block){
      channels_of(p.image, s.out_channels / s.groups, OUTPUT_UNIT, p.row, g->blocks.rows), inputs,
      round_up(length(inputs) * taps_of(s), LANES)};
}

// In whole vectors, but for one that would reach past `end`.
INLINE void copy_run(const float *from, int64_t count, const float *end, float *to) {
  if (__builtin_expect(from + count + LANES > end, 0)) {
    memcpy(to, from, count * sizeof(float));
    return;
  }
  for (int64_t k = 0; k < count; k += LANES) {
    vfloat values = load_f32(from + k);
    KEEP_IN_REGISTER(values);  // or the loop becomes a call to memcpy
    store_f32(to + k, values);
  }
}

INLINE void zero_run(int64_t count, float *to) {
  for (int64_t k = 0; k < count; k += LANES) {
    vfloat zeros = {0};
    KEEP_IN_REGISTER(zeros);
    store_f32(to + k, zeros);
  }
}

// im2col, of some of the channels.
NOINLINE void expand_windows(const WeightGradient *g, Range inputs, Range pixels, float *rows) {
  ConvShape s = g->shape;
  int64_t count = length(inputs);
  int64_t stride = padded_row(g->block_columns);
  const float *end = g->input + s.images * image_size(s);
  bool joins_taps = count == s.in_channels && s.x.dilation == 1;
  Position p = position_of(pixels.begin, s.y.out_size, s.x.out_size);
  for (int64_t n = 0; n < length(pixels); n++, advance(&p, s.y.out_size, s.x.out_size)) {
    float *to = rows + n * stride;
    int64_t left = p.column * s.x.stride - s.x.padding;
    for (int64_t i = 0; i < s.y.taps; i++, to += s.x.taps * count) {
      int64_t y = p.row * s.y.stride - s.y.padding + i * s.y.dilation;
      const float *row =
          g->input + (p.image * s.y.size + y) * s.x.size * s.in_channels + inputs.begin;
      if (!is_within(y, s.y.size)) {
        zero_run(s.x.taps * count, to);
      } else if (joins_taps && left >= 0 && left + s.x.taps <= s.x.size) {
        copy_run(row + left * count, s.x.taps * count, end, to);
      } else {
        for (int64_t j = 0; j < s.x.taps; j++) {
          int64_t x = left + j * s.x.dilation;
          if (is_within(x, s.x.size)) {
            copy_run(row + x * s.in_channels, count, end, to + j * count);
          } else {
            zero_run(count, to + j * count);
          }
        }
      }
    }
  }
}

// The input's pixel under the last row of a window, or the nearest in the image.
INLINE int64_t pixel_under(ConvShape s, int64_t window) {
  Position p = position_of(window, s.y.out_size, s.x.out_size);
  int64_t y = p.row * s.y.stride - s.y.padding + (s.y.taps - 1) * s.y.dilation;
  return (p.image * s.y.size + min(y, s.y.size - 1)) * s.x.size + p.column * s.x.stride;
}

// A block of a matrix with `width` columns.
INLINE Prefetch prefetch_slice(const float *matrix, int64_t width, Range columns, Range rows) {
  const float *first = matrix + rows.begin * width + columns.begin;
  if (length(columns) == width) {
    return prefetch_bytes(first, length(rows) * width * sizeof(float));
  }
  return prefetch_rows(first, length(rows), length(columns) * sizeof(float), width * sizeof(float));
}

// A chunk of one factor, with a row for each pixel.
typedef struct {
  const float *first;
  int64_t stride;
} Rows;

// sums += grads' windows. It prefetches the two of `next` in turn.
NOINLINE void multiply_chunk(Rows grads, Rows windows, GemmShape shape, float *sums,
                             bool accumulate, const Prefetch *next) {
  Prefetch own = next[0];
  bool is_first = true;
  int64_t outputs = shape.rows;
  int64_t columns = shape.columns;
  Operands in = {.a = grads.first,
                 .a_row_stride = 1,
                 .a_depth_stride = grads.stride,
                 .b_stride = windows.stride,
                 .depth = shape.depth,
                 .prefetch = &own};
  for (int64_t j = 0; j < columns; j += NR) {
    if (is_first && own.rows <= 0) {
      own = next[1];
      is_first = false;
    }
    in.b[0] = windows.first + j;
    in.b[1] = windows.first + j + LANES;
    if (j + LANES < columns) {
      tile_column(in, outputs, 2, sums + j, columns, accumulate);
    } else {
      tile_column(in, outputs, 1, sums + j, columns, accumulate);
    }
  }
}

// Writes one output channel's row of a block's sums to the gradient.
static void write_row(const WeightGradient *g, Range inputs, int64_t output, const float *sums) {
  int64_t taps = taps_of(g->shape);
  int64_t count = length(inputs);
  int64_t channels = g->shape.in_channels / g->shape.groups;
  int64_t first = inputs.begin % channels;
  float *filter = g->grad_weight + output * window_size(g->shape);
  for (int64_t tap = 0; tap < taps; tap++, sums += count) {
    if (g->channels_last || taps == 1) {
      memcpy(filter + tap * channels + first, sums, count * sizeof(float));
      continue;
    }
    float *to = filter + first * taps + tap;
    for (int64_t c = 0; c < count; c++) {
      to[c * taps] = sums[c];
    }
  }
}

// Whether rows of this many channels compete for a few cache sets, and so had better be copied.
INLINE bool is_aliased(int64_t channels) {
  return channels % (4 * LINE_FLOATS) == 0;
}

static Rows grads_of(const WeightGradient *g, Range outputs, Range pixels, float *buffer) {
  ConvShape s = g->shape;
  Rows rows = {g->grad_output + pixels.begin * s.out_channels + outputs.begin, s.out_channels};
  // A tile's rows come in pairs. It reads each cache line only thrice, so the L2 cache will do.
  if (s.out_channels / s.groups % 2 == 0 &&
      (s.out_channels <= 256 || !is_aliased(s.out_channels))) {
    return rows;
  }
  const float *end = g->grad_output + s.images * windows_per_image(s) * s.out_channels;
  int64_t stride = padded_row(g->block_outputs);
  for (int64_t n = 0; n < length(pixels); n++) {
    copy_run(rows.first + n * rows.stride, length(outputs), end, buffer + n * stride);
  }
  return (Rows){buffer, stride};
}

INLINE bool is_pointwise(Side s) {
  return s.taps == 1 && s.stride == 1 && s.size == s.out_size;
}

static Rows windows_of(const WeightGradient *g, Range inputs, Range pixels, float *buffer) {
  ConvShape s = g->shape;
  if (is_pointwise(s.y) && is_pointwise(s.x) && s.in_channels / s.groups % LANES == 0 &&
      !is_aliased(s.in_channels)) {
    return (Rows){g->input + pixels.begin * s.in_channels + inputs.begin, s.in_channels};
  }
  expand_windows(g, inputs, pixels, buffer);
  return (Rows){buffer, padded_row(g->block_columns)};
}

static void sum_task(const void *args, int64_t task, int64_t thread) {
  const WeightGradient *g = args;
  ConvShape s = g->shape;
  int64_t blocks = blocks_of(g);
  Block b = block_of(g, task % blocks);
  Range pixels = split(s.images * windows_per_image(s), task / blocks, g->parts);
  float *grads = g->buffers + thread * thread_floats(g);
  float *windows = grads + CHUNK * padded_row(g->block_outputs);
  float *own_sums = windows + CHUNK * padded_row(g->block_columns);
  float *sums = g->parts > 1 ? g->partial_sums + task * block_floats(g) : own_sums;
  int64_t chunks = ceil_div(length(pixels), CHUNK);
  int64_t step = ceil_div(length(pixels), chunks);
  for (int64_t first = pixels.begin; first < pixels.end; first += step) {
    Range chunk = {first, min(first + step, pixels.end)};
    Range ahead = {chunk.end, min(chunk.end + step, pixels.end)};
    Range under = {pixel_under(s, ahead.begin), pixel_under(s, ahead.end)};
    Prefetch next[] = {prefetch_slice(g->grad_output, s.out_channels, b.outputs, ahead),
                       prefetch_slice(g->input, s.in_channels, b.inputs, under)};
    if (length(ahead) == 0 && g->parts == 1 && !g->channels_last && s.groups == 1) {
      Range columns = {b.inputs.begin * taps_of(s), b.inputs.end * taps_of(s)};
      next[0] = prefetch_slice(g->grad_weight, window_size(s), columns, b.outputs);
    }
    GemmShape shape = {round_up(length(b.outputs), 2), length(chunk), b.columns};
    multiply_chunk(grads_of(g, b.outputs, chunk, grads), windows_of(g, b.inputs, chunk, windows),
                   shape, sums, first > pixels.begin, next);
  }
  for (int64_t o = 0; o < length(b.outputs) && g->parts == 1; o++) {
    write_row(g, b.inputs, b.outputs.begin + o, sums + o * b.columns);
  }
}

// Adds up the parts, always in the same order.
static void reduce_thread(const void *args, int64_t thread) {
  const WeightGradient *g = args;
  int64_t blocks = blocks_of(g);
  Range rows = split(blocks * g->block_outputs, thread, g->threads);
  for (int64_t row = rows.begin; row < rows.end; row++) {
    Block b = block_of(g, row / g->block_outputs);
    int64_t o = row % g->block_outputs;
    if (o >= length(b.outputs)) {
      continue;
    }
    float *sums = g->partial_sums + row / g->block_outputs * block_floats(g) + o * b.columns;
    for (int64_t part = 1; part < g->parts; part++) {
      for (int64_t j = 0; j < b.columns; j += LANES) {
        *(vfloat *)(sums + j) += load_f32(sums + part * blocks * block_floats(g) + j);
      }
    }
    write_row(g, b.inputs, b.outputs.begin + o, sums);
  }
}

// The parts of the pixels with which the busiest thread is done first.
static int64_t parts_for(int64_t blocks, int64_t pixels, int64_t threads) {
  enum {
    PART_OVERHEAD = 32,  // storing and adding up a block, in pixels
    MOST_TURNS = 4,
  };
  int64_t best = 1;
  int64_t least_cost = ceil_div(blocks, threads) * pixels;
  for (int64_t turns = 1; turns <= MOST_TURNS; turns++) {
    int64_t parts = min(max(turns * threads / blocks, 1), pixels);
    int64_t cost = ceil_div(blocks * parts, threads) * (ceil_div(pixels, parts) + PART_OVERHEAD);
    if (cost < least_cost) {
      least_cost = cost;
      best = parts;
    }
  }
  return best;
}

static WeightGradient plan(ConvShape s, int64_t threads) {
  WeightGradient g = {.shape = s, .threads = threads};
  Extent inputs = {s.in_channels / s.groups, PANEL_WIDTH, BLOCK_COLUMNS / taps_of(s), 0};
  g.blocks.columns = fewest_parts(inputs);
  int64_t widest = min(largest_part(inputs, g.blocks.columns), inputs.size);
  g.block_columns = round_up(widest * taps_of(s), LINE_FLOATS);
  Extent outputs = {s.out_channels / s.groups, OUTPUT_UNIT,
                    min(BLOCK_OUTPUTS, BLOCK_FLOATS / g.block_columns), 0};
  g.blocks.rows = fewest_parts(outputs);
  g.block_outputs = largest_part(outputs, g.blocks.rows);
  g.parts = parts_for(blocks_of(&g), s.images * windows_per_image(s), threads);
  return g;
}

INLINE int64_t tasks_of(const WeightGradient *g) {
  return blocks_of(g) * g->parts;
}

int64_t KERNEL(direct_backward_weight_workspace)(ConvShape shape, int64_t threads) {
  WeightGradient g = plan(shape, threads);
  int64_t partial_sums = g.parts > 1 ? tasks_of(&g) * block_floats(&g) : 0;
  return (threads * thread_floats(&g) + partial_sums) * sizeof(float);
}

void KERNEL(direct_backward_weight)(const float *input, const float *grad_output,
                                    float *grad_weight, bool channels_last, ConvShape shape,
                                    void *workspace, int64_t threads) {
  WeightGradient g = plan(shape, threads);
  g.input = input;
  g.grad_output = grad_output;
  g.grad_weight = grad_weight;
  g.channels_last = channels_last;
  g.buffers = workspace;
  g.partial_sums = g.buffers + threads * thread_floats(&g);
  parallel_tasks(sum_task, &g, tasks_of(&g), threads);
  if (g.parts > 1) {
    parallel_threads(reduce_thread, &g, threads);
  }
}
