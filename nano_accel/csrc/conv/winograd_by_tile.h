// Winograd's method where the transformed weight is small. Each thread takes a block of tiles
// through all three stages while it is in cache, and keeps its own sums of the weight's gradient.
#pragma once

#include "arch/threads.h"
#include "conv/winograd_stages.h"

enum {
  BLOCK_TILES = 36,
};

typedef struct {
  Convolution conv;
  WeightGradient gradient;  // its `grad_weight` may be null
  float *filters;           // the weight, transformed
  float *grad_filters;      // [threads][PLANES]
  TaskQueue *queues;
} ByTile;

INLINE int64_t filter_plane_stride(const Convolution *conv) {
  return conv->x.channels * conv->y.channels + PLANE_GAP;
}

// One thread's planes for a block of x and of y, with a row to spare. `zeros` and `discarded` stand
// in for the pixels outside an image.
typedef struct {
  float *zeros;
  float *discarded;
  float *x_planes;
  float *y_planes;
  int64_t x_stride;
  int64_t y_stride;
} Buffers;

INLINE int64_t block_plane_stride(int64_t channels) {
  return (BLOCK_TILES + 1) * channels + PLANE_GAP;
}

INLINE int64_t buffer_floats(int64_t in, int64_t out, int64_t planes) {
  return 2 * (in + out) + planes * (block_plane_stride(in) + block_plane_stride(out));
}

static Buffers buffers_of(const Convolution *conv, int64_t planes, int64_t thread) {
  int64_t in = conv->x.channels;
  int64_t out = conv->y.channels;
  Buffers b = {.x_stride = block_plane_stride(in), .y_stride = block_plane_stride(out)};
  b.zeros = memset(conv->buffers + thread * buffer_floats(in, out, planes), 0,
                   (in + out) * sizeof(float));
  b.discarded = b.zeros + in + out;
  b.x_planes = b.discarded + in + out;
  b.y_planes = b.x_planes + planes * b.x_stride;
  return b;
}

// The rows of pixels in `images` that these tiles of y lie in.
INLINE Prefetch prefetch_tiles(Images images, Images y, int64_t first, int64_t count) {
  if (!images.data) {
    return (Prefetch){0};
  }
  Tile from = tile_at(first, y);
  Tile to = tile_at(first + count - 1, y);
  int64_t row_bytes = images.width * images.channels * element_size(images.bf16);
  int64_t top = from.image * images.height + from.top;
  int64_t bottom = to.image * images.height + to.top + 5;
  return prefetch_rows((char *)images.data + top * row_bytes, bottom - top, row_bytes, row_bytes);
}

// What to compute for a block.
typedef struct {
  bool y;
  float *grad_filters;  // may be null
  bool accumulate;
} Wanted;

NOINLINE void convolve_block(const ByTile *by, const Buffers *b, Range block, Wanted wanted) {
  const Convolution *conv = &by->conv;
  if (has_given_up(conv)) {
    return;
  }
  int64_t in = conv->x.channels;
  int64_t out = conv->y.channels;
  int64_t count = length(block);
  Group group;
  sort_tiles(block, conv->y, &group);
  for (int64_t row = 0; row < count; row++) {
    transform_input_tile(conv->x, input_under(conv, group.tiles[row]), in, b->zeros,
                         (Planes){b->x_planes + row * in, b->x_stride});
    if (wanted.grad_filters) {
      transform_output_tile(conv->forward_input, group.tiles[row], out, b->zeros,
                            (Planes){b->y_planes + row * out, b->y_stride});
    }
  }

  // The GEMMs prefetch the pixels that come next.
  Prefetch pixels[] = {
      prefetch_tiles(conv->y, conv->y, block.begin, count),
      prefetch_tiles(conv->x, conv->y, block.end, count),
      prefetch_tiles(conv->forward_input, conv->y, block.end, count),
  };
  Prefetch *next_pixels = pixels;
  int64_t stride = filter_plane_stride(conv);
  for (int p = 0; p < PLANES; p++) {
    Range rows = rows_for_plane(p, &group);
    float *xs = b->x_planes + p * b->x_stride + rows.begin * in;
    float *ys = b->y_planes + p * b->y_stride + rows.begin * out;
    while (!next_pixels->rows && next_pixels < pixels + 2) {
      next_pixels++;
    }
    if (wanted.grad_filters) {
      gradient_gemm(xs, in, ys, out, (GemmShape){in, length(rows), out},
                    wanted.grad_filters + p * stride, wanted.accumulate, next_pixels);
    }
    if (wanted.y) {
      if (length(rows) % 2) {
        memset(xs + length(rows) * in, 0, in * sizeof(float));
      }
      filter_gemm(xs, in, by->filters + p * stride, (GemmShape){round_up(length(rows), 2), in, out},
                  SUM_CHANNELS, ys, false, next_pixels);
    }
  }

  for (int64_t row = 0; row < count && wanted.y; row++) {
    inverse_tile(conv, group.tiles[row], (Range){0, out},
                 (Planes){b->y_planes + row * out, b->y_stride}, b->discarded);
  }
}

static Range tiles_of(const Convolution *conv, int64_t thread) {
  return split(tile_count(conv), thread, conv->threads);
}

static Range block_of(Range tiles, int64_t index) {
  int64_t begin = tiles.begin + index * BLOCK_TILES;
  return (Range){begin, min(begin + BLOCK_TILES, tiles.end)};
}

// Only the work on y can be stolen: the order of a thread's sums must be the same every time.
static void convolve_thread(const void *args, int64_t thread) {
  const ByTile *by = args;
  const Convolution *conv = &by->conv;
  Buffers buffers = buffers_of(conv, PLANES, thread);
  if (by->gradient.grad_weight) {
    int64_t floats = PLANES * filter_plane_stride(conv);
    float *sums = by->grad_filters + thread * floats;
    Range own = tiles_of(conv, thread);
    if (length(own) == 0) {
      memset(sums, 0, floats * sizeof(float));
    }
    for (int64_t n = 0; n < ceil_div(length(own), BLOCK_TILES); n++) {
      Wanted wanted = {
          .y = queue_pop(by->queues + thread) >= 0, .grad_filters = sums, .accumulate = n > 0};
      convolve_block(by, &buffers, block_of(own, n), wanted);
    }
  }
  int64_t visited = 0;
  Task task;
  while (next_task(by->queues, thread, conv->threads, &visited, &task)) {
    convolve_block(by, &buffers, block_of(tiles_of(conv, task.owner), task.index),
                   (Wanted){.y = true});
  }
}

static void transform_filters_thread(const void *args, int64_t thread) {
  const ByTile *by = args;
  const Convolution *conv = &by->conv;
  int64_t across = conv->y.channels / LANES;
  Range squares = split(conv->x.channels / LANES * across, thread, conv->threads);
  for (int64_t square = squares.begin; square < squares.end; square++) {
    int64_t c = square / across * LANES;
    int64_t o = square % across * LANES;
    Planes to = {by->filters + packed_offset(c, o, conv->x.channels), filter_plane_stride(conv)};
    transform_filter_square(conv, c, o, to);
  }
}

// Adds this thread's share of all the threads' planes to the first's, and gives that share.
static Range add_up_planes(const Convolution *conv, float *grad_filters, int64_t planes,
                           int64_t thread) {
  int64_t stride = filter_plane_stride(conv);
  Range own =
      split_aligned(conv->x.channels * conv->y.channels, LINE_FLOATS, thread, conv->threads);
  for (int64_t p = 0; p < planes; p++) {
    float *sums = grad_filters + p * stride;
    for (int64_t other = 1; other < conv->threads; other++) {
      for (int64_t n = own.begin; n < own.end; n += LANES) {
        *(vfloat *)(sums + n) += load_f32(sums + other * planes * stride + n);
      }
    }
  }
  return own;
}

static void weight_gradient_thread(const void *args, int64_t thread) {
  const ByTile *by = args;
  int64_t in = by->conv.y.channels;
  int64_t stride = filter_plane_stride(&by->conv);
  Range own = add_up_planes(&by->conv, by->grad_filters, PLANES, thread);
  for (int64_t n = own.begin; n < own.end; n += LANES) {
    inverse_weight_gradient(&by->gradient, n / in, n % in, (Planes){by->grad_filters + n, stride},
                            NULL, false);
  }
}

// The workspace holds the transformed weight, the threads' buffers, and then their gradients of the
// transformed weight.
static int64_t by_tile_floats(Convolution conv, int64_t planes, bool sums_weight) {
  int64_t weights = 1 + (sums_weight ? conv.threads : 0);
  return weights * planes * filter_plane_stride(&conv) +
         conv.threads * buffer_floats(conv.x.channels, conv.y.channels, planes);
}

static void convolve_by_tile(Convolution conv, WeightGradient gradient, float *workspace) {
  TaskQueue queues[conv.threads];
  for (int64_t thread = 0; thread < conv.threads; thread++) {
    int64_t blocks = ceil_div(length(tiles_of(&conv, thread)), BLOCK_TILES);
    queue_fill(queues + thread, 0, conv.y.data ? blocks : 0);
  }
  conv.buffers = workspace + PLANES * filter_plane_stride(&conv);
  ByTile by = {conv, gradient, workspace, workspace + by_tile_floats(conv, PLANES, false), queues};
  if (conv.filters) {
    by.filters = (float *)conv.filters;
  } else if (conv.y.data) {
    parallel_threads(transform_filters_thread, &by, conv.threads);
  }
  parallel_threads(convolve_thread, &by, conv.threads);
  if (gradient.grad_weight && !has_given_up(&conv)) {
    parallel_threads(weight_gradient_thread, &by, conv.threads);
  }
}
