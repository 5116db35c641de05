// Winograd's method where the transformed weight is too large for the cache, or for each thread to
// keep its gradient. The transformed weight is never stored. Instead the threads transform a chunk
// of tiles together. Then each task transforms a few filters, or sums their gradient, in its cache.
#pragma once

#include "arch/threads.h"
#include "conv/grid.h"
#include "conv/winograd_stages.h"

enum {
  TASK_CHANNELS = NR > PANEL_WIDTH ? NR : PANEL_WIDTH,  // of y
  CHUNK_FLOATS = 3 << 20,                               // which the L3 cache holds
  FILTER_STRIDE = DEPTH_SLICE * TASK_CHANNELS + PLANE_GAP,
  RESULT_STRIDE = (GROUP_TILES + 1) * TASK_CHANNELS + PLANE_GAP,
  GRADIENT_ROWS = 16,
};

// A chunk's planes are [groups][slices of channels][PLANES][tiles and one to spare][DEPTH_SLICE].
typedef struct {
  Convolution conv;
  WeightGradient gradient;  // its `grad_weight` may be null
  long chunks;
  long groups;
  long plane_stride;
  long gradient_rows;  // the channels of x and of y in one task of the weight's gradient
  long gradient_columns;
  Range chunk;
  float *x_planes;
  float *input_planes;
} ByFilter;

INLINE long slices_of(Images images) {
  return ceil_div(images.channels, DEPTH_SLICE);
}

INLINE long slice_offset(const ByFilter *f, Images images, long group, long slice) {
  return (group * slices_of(images) + slice) * PLANES * f->plane_stride;
}

INLINE long task_floats(const ByFilter *f) {
  return PLANES * (FILTER_STRIDE + RESULT_STRIDE) + f->conv.y.channels;
}

_Static_assert(GRADIENT_ROWS *DEPTH_SLICE + PLANE_GAP <= FILTER_STRIDE + RESULT_STRIDE,
               "the sums of the weight's gradient take the same buffer");

INLINE Range tiles_in_group(const ByFilter *f, long group) {
  Range part = split(length(f->chunk), group, f->groups);
  return (Range){f->chunk.begin + part.begin, f->chunk.begin + part.end};
}

// This thread's share of the chunk's tiles and slices.
static void transform_share(const ByFilter *f, Images images, bool is_x, float *planes,
                            long thread) {
  static const float zeros[DEPTH_SLICE];
  long slices = slices_of(images);
  Range share = split(length(f->chunk) * slices, thread, f->conv.threads);
  for (long g = 0; g < f->groups; g++) {
    Range tiles = tiles_in_group(f, g);
    long first = (tiles.begin - f->chunk.begin) * slices;
    Range own = {max(share.begin - first, 0), min(share.end - first, length(tiles) * slices)};
    if (length(own) <= 0) {
      continue;
    }
    Group group;
    sort_tiles(tiles, f->conv.y, &group);
    for (long n = own.begin; n < own.end; n++) {
      long slice = n / group.count;
      long row = n % group.count;
      Images part = images;
      part.data = element(images.data, slice * DEPTH_SLICE, images.bf16);
      long channels = min(DEPTH_SLICE, images.channels - slice * DEPTH_SLICE);
      Planes to = {planes + slice_offset(f, images, g, slice) + row * DEPTH_SLICE, f->plane_stride};
      if (is_x) {
        transform_input_tile(part, input_under(&f->conv, group.tiles[row]), channels, zeros, to);
      } else {
        transform_output_tile(part, group.tiles[row], channels, zeros, to);
      }
      for (int p = 0; p < PLANES && row + 1 == group.count; p++) {
        memset(to.first + p * to.stride + DEPTH_SLICE, 0, sizeof(zeros));
      }
    }
  }
}

static void transform_chunk_thread(const void *args, long thread) {
  const ByFilter *f = args;
  transform_share(f, f->conv.x, true, f->x_planes, thread);
  if (f->gradient.grad_weight) {
    transform_share(f, f->conv.forward_input, false, f->input_planes, thread);
  }
}

// The filters between these channels of x and y, as they lie in the weight.
INLINE Prefetch prefetch_filters(const Convolution *conv, Range xs, Range ys) {
  Range outputs = conv->backward ? xs : ys;
  Range inputs = conv->backward ? ys : xs;
  long filter_floats = 9 * (conv->backward ? conv->y : conv->x).channels;
  return prefetch_rows(conv->weight + outputs.begin * filter_floats + 9 * inputs.begin,
                       length(outputs), 9 * length(inputs) * sizeof(float),
                       filter_floats * sizeof(float));
}

INLINE Range channels_from(long first, long most, Images images) {
  return (Range){first, min(first + most, images.channels)};
}

// A few channels of y, in one group of tiles.
static void convolve_task(const void *args, long task, long thread) {
  const ByFilter *f = args;
  const Convolution *conv = &f->conv;
  long panels = ceil_div(conv->y.channels, TASK_CHANNELS);
  Range ys = channels_from(task % panels * TASK_CHANNELS, TASK_CHANNELS, conv->y);
  Group group;
  sort_tiles(tiles_in_group(f, task / panels), conv->y, &group);
  if (has_given_up(conv) || group.count == 0) {
    return;
  }
  float *filters = conv->buffers + thread * task_floats(f);
  float *results = filters + PLANES * FILTER_STRIDE;
  for (long slice = 0; slice < slices_of(conv->x); slice++) {
    Range xs = channels_from(slice * DEPTH_SLICE, DEPTH_SLICE, conv->x);
    for (long c = 0; c < length(xs); c += LANES) {
      for (long o = 0; o < length(ys); o += LANES) {
        Planes to = {filters + packed_offset(c, o, length(xs)), FILTER_STRIDE};
        transform_filter_square(conv, xs.begin + c, ys.begin + o, to);
      }
    }
    bool is_last = xs.end == conv->x.channels;
    Prefetch next =
        prefetch_filters(conv, channels_from(is_last ? 0 : xs.end, DEPTH_SLICE, conv->x),
                         is_last ? channels_from(ys.end, TASK_CHANNELS, conv->y) : ys);
    const float *planes = f->x_planes + slice_offset(f, conv->x, task / panels, slice);
    for (int p = 0; p < PLANES; p++) {
      Range rows = rows_for_plane(p, &group);
      GemmShape shape = {round_up(length(rows), 2), length(xs), length(ys)};
      filter_gemm(planes + p * f->plane_stride + rows.begin * DEPTH_SLICE, DEPTH_SLICE,
                  filters + p * FILTER_STRIDE, shape, DEPTH_SLICE,
                  results + p * RESULT_STRIDE + rows.begin * length(ys), slice > 0, &next);
    }
  }
  for (long row = 0; row < group.count; row++) {
    inverse_tile(conv, group.tiles[row], ys, (Planes){results + row * length(ys), RESULT_STRIDE},
                 results + PLANES * RESULT_STRIDE);
  }
}

// A block of the weight's gradient, over the whole chunk.
static void gradient_task(const void *args, long task, long thread) {
  const ByFilter *f = args;
  const Convolution *conv = &f->conv;
  long down = conv->x.channels / f->gradient_rows;
  Range xs = channels_from(task % down * f->gradient_rows, f->gradient_rows, conv->x);
  Range ys = channels_from(task / down * f->gradient_columns, f->gradient_columns, conv->y);
  Planes sums = {conv->buffers + thread * task_floats(f), length(xs) * length(ys) + PLANE_GAP};
  for (long g = 0; g < f->groups; g++) {
    Group group;
    sort_tiles(tiles_in_group(f, g), conv->y, &group);
    const float *a =
        f->x_planes + slice_offset(f, conv->x, g, xs.begin / DEPTH_SLICE) + xs.begin % DEPTH_SLICE;
    const float *b = f->input_planes + slice_offset(f, conv->y, g, ys.begin / DEPTH_SLICE) +
                     ys.begin % DEPTH_SLICE;
    for (int p = 0; p < PLANES; p++, a += f->plane_stride, b += f->plane_stride) {
      Range rows = rows_for_plane(p, &group);
      for (long row = 0; row < group.count; row++) {
        __builtin_prefetch(a + f->plane_stride + row * DEPTH_SLICE);
      }
      Prefetch next = prefetch_rows(b + f->plane_stride, group.count, length(ys) * sizeof(float),
                                    DEPTH_SLICE * sizeof(float));
      gradient_gemm(a + rows.begin * DEPTH_SLICE, DEPTH_SLICE, b + rows.begin * DEPTH_SLICE,
                    DEPTH_SLICE, (GemmShape){length(xs), length(rows), length(ys)},
                    sums.first + p * sums.stride, g > 0, &next);
    }
  }
  for (long o = 0; o < length(xs); o++) {
    for (long c = 0; c < length(ys); c += LANES) {
      Planes from = {sums.first + o * length(ys) + c, sums.stride};
      inverse_weight_gradient(&f->gradient, xs.begin + o, ys.begin + c, from, f->chunk.begin > 0);
    }
  }
}

INLINE long gradient_tasks(const ByFilter *f) {
  return f->conv.x.channels / f->gradient_rows * ceil_div(f->conv.y.channels, f->gradient_columns);
}

static ByFilter plan_by_filter(Convolution conv, bool sums_weight) {
  ByFilter f = {.conv = conv, .gradient_rows = GRADIENT_ROWS, .gradient_columns = DEPTH_SLICE};
  long tiles = tile_count(&conv);
  long tile_floats = PLANES * (conv.x.channels + (sums_weight ? conv.y.channels : 0));
  // Each chunk pays for the weight's transforms anew.
  f.chunks = ceil_div(tiles, max(CHUNK_FLOATS / tile_floats, 2 * GROUP_TILES));
  long chunk_tiles = ceil_div(tiles, f.chunks);
  Extent panels = {conv.y.channels, TASK_CHANNELS, TASK_CHANNELS, 0};
  f.groups = grid_for((Extent){chunk_tiles, 1, GROUP_TILES, 6}, panels, conv.threads).rows;
  f.plane_stride = (ceil_div(chunk_tiles, f.groups) + 1) * DEPTH_SLICE + PLANE_GAP;
  while (gradient_tasks(&f) < 3 * conv.threads && f.gradient_rows > 4) {
    if (f.gradient_columns > PANEL_WIDTH) {
      f.gradient_columns /= 2;
    } else {
      f.gradient_rows /= 2;
    }
  }
  return f;
}

// The workspace holds the threads' buffers, the planes of x, and then the forward input's.
static long by_filter_floats(Convolution conv, bool sums_weight) {
  ByFilter f = plan_by_filter(conv, sums_weight);
  return conv.threads * task_floats(&f) + slice_offset(&f, conv.x, f.groups, 0) +
         (sums_weight ? slice_offset(&f, conv.y, f.groups, 0) : 0);
}

static void convolve_by_filter(Convolution conv, WeightGradient gradient, float *workspace) {
  conv.buffers = workspace;
  ByFilter f = plan_by_filter(conv, gradient.grad_weight);
  f.gradient = gradient;
  f.x_planes = workspace + conv.threads * task_floats(&f);
  f.input_planes = f.x_planes + slice_offset(&f, conv.x, f.groups, 0);
  for (long chunk = 0; chunk < f.chunks && !has_given_up(&conv); chunk++) {
    f.chunk = split(tile_count(&conv), chunk, f.chunks);
    parallel_threads(transform_chunk_thread, &f, conv.threads);
    if (conv.y.data) {
      long panels = ceil_div(conv.y.channels, TASK_CHANNELS);
      parallel_tasks(convolve_task, &f, f.groups * panels, conv.threads);
    }
    if (gradient.grad_weight) {
      parallel_tasks(gradient_task, &f, gradient_tasks(&f), conv.threads);
    }
  }
}
