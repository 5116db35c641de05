// Winograd's method where the transformed weight is too large for the cache, or for each thread to
// keep its gradient. Only a frozen weight is stored transformed. Otherwise the threads transform a
// chunk of tiles together. Then each task transforms a few filters, or sums their gradient, in its
// cache.
#pragma once

#include "arch/threads.h"
#include "conv/grid.h"
#include "conv/winograd_int16.h"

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
  int64_t chunks;
  int64_t groups;
  int64_t plane_stride;
  int64_t gradient_rows;  // the channels of x and of y in one task of the weight's gradient
  int64_t gradient_columns;
  Range chunk;
  float *x_planes;
  float *input_planes;
  // The rest is for int16. Rounded planes are `rounded_stride` apart, in the same order.
  int64_t rounded_stride;
  float *x_by_tile;
  float *x_by_channel;
  float *input_by_channel;
  int32_t *empty_windows;  // [groups][GROUP_TILES]
  int32_t *peaks;          // of each pixel of x
} ByFilter;

INLINE int64_t slices_of(Images images) {
  return ceil_div(images.channels, DEPTH_SLICE);
}

INLINE int64_t first_plane(Images images, int64_t group, int64_t slice) {
  return (group * slices_of(images) + slice) * PLANES;
}

INLINE int64_t slice_offset(const ByFilter *f, Images images, int64_t group, int64_t slice) {
  return first_plane(images, group, slice) * f->plane_stride;
}

INLINE Range channels_from(int64_t first, int64_t most, Images images) {
  return (Range){first, min(first + most, images.channels)};
}

INLINE Range slice_of(Images images, int64_t slice) {
  return channels_from(slice * DEPTH_SLICE, DEPTH_SLICE, images);
}

INLINE int64_t task_floats(const ByFilter *f) {
  return PLANES * (FILTER_STRIDE + RESULT_STRIDE) + f->conv.y.channels;
}

_Static_assert((PLANES + 1) * (GRADIENT_ROWS * DEPTH_SLICE + PLANE_GAP) <=
                   PLANES * (FILTER_STRIDE + RESULT_STRIDE),
               "the sums of the weight's gradient, and their noise, take the same buffer");

INLINE Range tiles_in_group(const ByFilter *f, int64_t group) {
  Range part = split(length(f->chunk), group, f->groups);
  return (Range){f->chunk.begin + part.begin, f->chunk.begin + part.end};
}

// This thread's share of the chunk's tiles and slices.
static void transform_share(const ByFilter *f, Images images, bool is_x, float *planes,
                            int64_t thread) {
  static const float zeros[DEPTH_SLICE];
  int64_t slices = slices_of(images);
  Range share = split(length(f->chunk) * slices, thread, f->conv.threads);
  for (int64_t g = 0; g < f->groups; g++) {
    Range tiles = tiles_in_group(f, g);
    int64_t first = (tiles.begin - f->chunk.begin) * slices;
    Range own = {max(share.begin - first, 0), min(share.end - first, length(tiles) * slices)};
    if (length(own) <= 0) {
      continue;
    }
    Group group;
    sort_tiles(tiles, f->conv.y, &group);
    for (int64_t n = own.begin; n < own.end; n++) {
      int64_t slice = n / group.count;
      int64_t row = n % group.count;
      Images part = images;
      part.data = element(images.data, slice * DEPTH_SLICE, images.bf16);
      int64_t channels = min(DEPTH_SLICE, images.channels - slice * DEPTH_SLICE);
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

static void transform_chunk_thread(const void *args, int64_t thread) {
  const ByFilter *f = args;
  transform_share(f, f->conv.x, true, f->x_planes, thread);
  if (f->gradient.grad_weight) {
    transform_share(f, f->conv.forward_input, false, f->input_planes, thread);
  }
}

static void find_peaks_thread(const void *args, int64_t thread) {
  const ByFilter *f = args;
  Images x = f->conv.x;
  find_peaks(x, split(f->conv.images * x.height * x.width, thread, f->conv.threads), f->peaks);
}

// A plane as the factor that has a line for each tile, with the one to spare.
INLINE Rounded by_tile(const ByFilter *f, int64_t plane, const Group *group) {
  return rows_in(f->x_by_tile + plane * f->rounded_stride, group->count + 1);
}

// This thread's share of one group's planes.
static void round_group(const ByFilter *f, int64_t g, const Group *group, int64_t thread) {
  const Convolution *conv = &f->conv;
  int64_t turn = (thread + g * ceil_div(conv->threads, f->groups)) % conv->threads;
  Range own = split(slices_of(conv->x) * PLANES, turn, conv->threads);
  for (int64_t n = own.begin; n < own.end; n++) {
    int64_t plane = first_plane(conv->x, g, 0) + n;
    int64_t channels = length(slice_of(conv->x, n / PLANES));
    const float *floats = f->x_planes + plane * f->plane_stride;
    Range rows = rows_for_plane(n % PLANES, group);
    if (conv->y.data) {
      round_rows(floats, DEPTH_SLICE, group->count + 1, channels, by_tile(f, plane, group));
    }
    if (f->gradient.grad_weight) {
      Rounded to = transposed_rows_in(f->x_by_channel + plane * f->rounded_stride, DEPTH_SLICE);
      round_transposed_rows(floats + rows.begin * DEPTH_SLICE, DEPTH_SLICE, channels, length(rows),
                            to);
    }
  }
  own = split(f->gradient.grad_weight ? slices_of(conv->y) * PLANES : 0, turn, conv->threads);
  for (int64_t n = own.begin; n < own.end; n++) {
    int64_t plane = first_plane(conv->y, g, 0) + n;
    Range rows = rows_for_plane(n % PLANES, group);
    Rounded to =
        panels_in(f->input_by_channel + plane * f->rounded_stride, DEPTH_SLICE, length(rows));
    round_columns(f->input_planes + plane * f->plane_stride + rows.begin * DEPTH_SLICE, DEPTH_SLICE,
                  PANEL_WIDTH, length(slice_of(conv->y, n / PLANES)), length(rows), to);
  }
  own = split(conv->y.data ? group->count : 0, turn, conv->threads);
  for (int64_t row = own.begin; row < own.end; row++) {
    f->empty_windows[g * GROUP_TILES + row] = empty_windows(conv, f->peaks, group->tiles[row]);
  }
}

static void round_chunk_thread(const void *args, int64_t thread) {
  const ByFilter *f = args;
  for (int64_t g = 0; g < f->groups; g++) {
    Group group;
    sort_tiles(tiles_in_group(f, g), f->conv.y, &group);
    if (group.count) {
      round_group(f, g, &group, thread);
    }
  }
}

// The filters between these channels of x and y, as they lie in the weight.
INLINE Prefetch prefetch_filters(const Convolution *conv, Range xs, Range ys) {
  Range outputs = conv->backward ? xs : ys;
  Range inputs = conv->backward ? ys : xs;
  int64_t filter_floats = 9 * (conv->backward ? conv->y : conv->x).channels;
  return prefetch_rows(conv->weight + outputs.begin * filter_floats + 9 * inputs.begin,
                       length(outputs), 9 * length(inputs) * sizeof(float),
                       filter_floats * sizeof(float));
}

INLINE int64_t panels_of(const Convolution *conv) {
  return ceil_div(conv->y.channels, TASK_CHANNELS);
}

INLINE Range panel_of(const Convolution *conv, int64_t panel) {
  return channels_from(panel * TASK_CHANNELS, TASK_CHANNELS, conv->y);
}

// A stored weight is [panels][slices][PLANES][FILTER_STRIDE].
INLINE int64_t stored_offset(const Convolution *conv, int64_t panel, int64_t slice) {
  return first_plane(conv->x, panel, slice) * FILTER_STRIDE;
}

static void transform_slice(const Convolution *conv, Range xs, Range ys, float *filters) {
  for (int64_t c = 0; c < length(xs); c += LANES) {
    for (int64_t o = 0; o < length(ys); o += LANES) {
      Planes to = {filters + packed_offset(c, o, length(xs)), FILTER_STRIDE};
      transform_filter_square(conv, xs.begin + c, ys.begin + o, to);
    }
  }
}

// Into `conv->buffers`.
static void store_slice_task(const void *args, int64_t task, int64_t thread) {
  const Convolution *conv = args;
  int64_t panel = task / slices_of(conv->x);
  int64_t slice = task % slices_of(conv->x);
  transform_slice(conv, slice_of(conv->x, slice), panel_of(conv, panel),
                  conv->buffers + stored_offset(conv, panel, slice));
}

// As `filter_gemm` of one slice. False if it has ended in float32.
NOINLINE bool int16_filter_gemm(const float *xs, Rounded rounded, const float *filters,
                                GemmShape shape, float *ys, bool accumulate, Prefetch *prefetch) {
  _Alignas(LINE_BYTES) float room[TASK_CHANNELS * (1 + DEPTH_SLICE / 2)];
  SmallProduct product = {
      .floats = {.a = xs,
                 .a_row_stride = DEPTH_SLICE,
                 .a_depth_stride = 1,
                 .b = {filters},
                 .b_stride = PANEL_WIDTH,
                 .depth = shape.depth,
                 .prefetch = prefetch},
      .panel_stride = PANEL_WIDTH * shape.depth,
      .a = rounded,
      .b = panels_in(room, shape.columns, shape.depth),
      .rows = shape.rows,
      .columns = shape.columns,
      .out = ys,
      .accumulate = accumulate,
  };
  round_columns(filters, PANEL_WIDTH, product.panel_stride, shape.columns, shape.depth, product.b);
  return small_int16_gemm(&product);
}

// The planes of a task's results. False if it was to be in int16, and a weight is 0.
static bool multiply_planes(const ByFilter *f, int64_t task, const Group *group, bool int16,
                            float *buffer, float *results) {
  const Convolution *conv = &f->conv;
  int64_t panel = task % panels_of(conv);
  Range ys = panel_of(conv, panel);
  bool rounds = int16;
  for (int64_t slice = 0; slice < slices_of(conv->x); slice++) {
    Range xs = slice_of(conv->x, slice);
    if (int16 && has_zero_weight(conv, xs, ys)) {
      return false;
    }
    const float *filters = buffer;
    Prefetch next;
    if (conv->filters) {
      filters = conv->filters + stored_offset(conv, panel, slice);
    } else {
      bool is_last = xs.end == conv->x.channels;
      transform_slice(conv, xs, ys, buffer);
      next = prefetch_filters(conv, slice_of(conv->x, is_last ? 0 : slice + 1),
                              is_last ? panel_of(conv, panel + 1) : ys);
    }
    int64_t plane = first_plane(conv->x, task / panels_of(conv), slice);
    for (int p = 0; p < PLANES; p++, plane++, filters += FILTER_STRIDE) {
      Range rows = rows_for_plane(p, group);
      GemmShape shape = {round_up(length(rows), 2), length(xs), length(ys)};
      const float *tiles = f->x_planes + plane * f->plane_stride + rows.begin * DEPTH_SLICE;
      float *sums = results + p * RESULT_STRIDE + rows.begin * length(ys);
      if (conv->filters) {
        next = prefetch_bytes(filters + 2 * FILTER_STRIDE, FILTER_STRIDE * sizeof(float));
      }
      if (rounds) {
        Rounded rounded = from_row(by_tile(f, plane, group), rows.begin);
        rounds = int16_filter_gemm(tiles, rounded, filters, shape, sums, slice > 0, &next);
      } else {
        filter_gemm(tiles, DEPTH_SLICE, filters, shape, SUM_CHANNELS, sums, slice > 0, &next);
      }
    }
  }
  return true;
}

// A few channels of y, in one group of tiles.
static void convolve_task(const void *args, int64_t task, int64_t thread) {
  const ByFilter *f = args;
  const Convolution *conv = &f->conv;
  int64_t g = task / panels_of(conv);
  Range ys = panel_of(conv, task % panels_of(conv));
  Group group;
  sort_tiles(tiles_in_group(f, g), conv->y, &group);
  if (has_given_up(conv) || group.count == 0) {
    return;
  }
  float *buffer = conv->buffers + thread * task_floats(f);
  float *results = buffer + PLANES * FILTER_STRIDE;
  float *discarded = results + PLANES * RESULT_STRIDE;
  bool int16 = conv->int16;
  for (int64_t row = 0; row < group.count && int16; row++) {
    int16 = f->empty_windows[g * GROUP_TILES + row] != UNEVEN;
  }
  int16 = int16 && multiply_planes(f, task, &group, true, buffer, results);
  if (!int16) {
    multiply_planes(f, task, &group, false, buffer, results);
  }
  for (int64_t row = 0; row < group.count; row++) {
    Planes from = {results + row * length(ys), RESULT_STRIDE};
    if (int16) {
      int32_t empty = f->empty_windows[g * GROUP_TILES + row];
      inverse_int16_tile(conv, group.tiles[row], ys, from, empty, discarded);
    } else {
      inverse_tile(conv, group.tiles[row], ys, from, discarded);
    }
  }
}

// Adds one group's terms to the sums between these channels of x and y.
static void sum_gradient(const ByFilter *f, int64_t g, Range xs, Range ys, Planes sums,
                         float *noise) {
  const Convolution *conv = &f->conv;
  Group group;
  sort_tiles(tiles_in_group(f, g), conv->y, &group);
  int64_t x_plane = first_plane(conv->x, g, xs.begin / DEPTH_SLICE);
  int64_t y_plane = first_plane(conv->y, g, ys.begin / DEPTH_SLICE);
  bool rounds = conv->int16 && group.count;
  for (int p = 0; p < PLANES; p++, x_plane++, y_plane++, sums.first += sums.stride) {
    Range rows = rows_for_plane(p, &group);
    const float *a = f->x_planes + x_plane * f->plane_stride + xs.begin % DEPTH_SLICE;
    const float *b = f->input_planes + y_plane * f->plane_stride + ys.begin % DEPTH_SLICE;
    if (!rounds) {
      for (int64_t row = 0; row < group.count; row++) {
        __builtin_prefetch(a + f->plane_stride + row * DEPTH_SLICE);
      }
      Prefetch next = prefetch_rows(b + f->plane_stride, group.count, length(ys) * sizeof(float),
                                    DEPTH_SLICE * sizeof(float));
      gradient_gemm(a + rows.begin * DEPTH_SLICE, DEPTH_SLICE, b + rows.begin * DEPTH_SLICE,
                    DEPTH_SLICE, (GemmShape){length(xs), length(rows), length(ys)}, sums.first,
                    g > 0, &next);
      continue;
    }
    Rounded of_x = transposed_rows_in(f->x_by_channel + x_plane * f->rounded_stride, DEPTH_SLICE);
    Rounded of_y =
        panels_in(f->input_by_channel + y_plane * f->rounded_stride, DEPTH_SLICE, length(rows));
    for (int64_t k = 0; k <= ceil_div(group.count, 2); k++) {
      __builtin_prefetch(of_x.scales + f->rounded_stride + k * DEPTH_SLICE +
                         xs.begin % DEPTH_SLICE);
    }
    Prefetch next = prefetch_bytes(of_y.scales + f->rounded_stride,
                                   rounded_floats(DEPTH_SLICE, group.count) * sizeof(float));
    rounds = small_int16_gemm(&(SmallProduct){
        .floats = {.a = a + rows.begin * DEPTH_SLICE,
                   .a_row_stride = 1,
                   .a_depth_stride = DEPTH_SLICE,
                   .b = {b + rows.begin * DEPTH_SLICE},
                   .b_stride = DEPTH_SLICE,
                   .depth = length(rows),
                   .prefetch = &next},
        .panel_stride = PANEL_WIDTH,
        .a = from_row(of_x, xs.begin % DEPTH_SLICE),
        .b = from_column_on(of_y, ys.begin % DEPTH_SLICE),
        .rows = length(xs),
        .columns = length(ys),
        .out = sums.first,
        .accumulate = g > 0,
        .noise = noise,
        .gain = noise_gain(p),
    });
  }
}

// A block of the weight's gradient, over the whole chunk.
static void gradient_task(const void *args, int64_t task, int64_t thread) {
  const ByFilter *f = args;
  const Convolution *conv = &f->conv;
  int64_t down = conv->x.channels / f->gradient_rows;
  Range xs = channels_from(task % down * f->gradient_rows, f->gradient_rows, conv->x);
  Range ys = channels_from(task / down * f->gradient_columns, f->gradient_columns, conv->y);
  Planes sums = {conv->buffers + thread * task_floats(f), length(xs) * length(ys) + PLANE_GAP};
  float *noise = memset(sums.first + PLANES * sums.stride, 0, sums.stride * sizeof(float));
  for (int64_t g = 0; g < f->groups; g++) {
    sum_gradient(f, g, xs, ys, sums, noise);
  }
  for (int64_t o = 0; o < length(xs); o++) {
    for (int64_t c = 0; c < length(ys); c += LANES) {
      Planes from = {sums.first + o * length(ys) + c, sums.stride};
      inverse_weight_gradient(&f->gradient, xs.begin + o, ys.begin + c, from,
                              noise + o * length(ys) + c, f->chunk.begin > 0);
    }
  }
}

INLINE int64_t gradient_tasks(const ByFilter *f) {
  return f->conv.x.channels / f->gradient_rows * ceil_div(f->conv.y.channels, f->gradient_columns);
}

static ByFilter plan_by_filter(Convolution conv, bool sums_weight) {
  ByFilter f = {.conv = conv, .gradient_rows = GRADIENT_ROWS, .gradient_columns = DEPTH_SLICE};
  int64_t tiles = tile_count(&conv);
  int64_t tile_floats = PLANES * (conv.x.channels + (sums_weight ? conv.y.channels : 0));
  tile_floats *= 1 + conv.int16;  // with their rounded forms
  // Each chunk pays for the weight's transforms anew.
  f.chunks = ceil_div(tiles, max(CHUNK_FLOATS / tile_floats, 2 * GROUP_TILES));
  int64_t chunk_tiles = ceil_div(tiles, f.chunks);
  Extent panels = {conv.y.channels, TASK_CHANNELS, TASK_CHANNELS, 0};
  f.groups = grid_for((Extent){chunk_tiles, 1, GROUP_TILES, 6}, panels, conv.threads).rows;
  f.plane_stride = (ceil_div(chunk_tiles, f.groups) + 1) * DEPTH_SLICE + PLANE_GAP;
  if (conv.int16) {
    int64_t rows = ceil_div(chunk_tiles, f.groups) + 1;
    f.rounded_stride =
        max(rounded_floats(rows, DEPTH_SLICE), rounded_floats(DEPTH_SLICE, rows)) + PLANE_GAP;
  }
  while (gradient_tasks(&f) < 3 * conv.threads && f.gradient_rows > 4) {
    if (f.gradient_columns > PANEL_WIDTH) {
      f.gradient_columns /= 2;
    } else {
      f.gradient_rows /= 2;
    }
  }
  if (gradient_tasks(&f) < conv.threads) {
    f.gradient_rows = 2;
  }
  return f;
}

// Where each array begins in the workspace, after the threads' buffers.
typedef struct {
  int64_t x_planes;
  int64_t input_planes;
  int64_t x_by_tile;
  int64_t x_by_channel;
  int64_t input_by_channel;
  int64_t empty_windows;
  int64_t peaks;
  int64_t end;
} Offsets;

static Offsets offsets_of(const ByFilter *f, bool sums_weight) {
  const Convolution *conv = &f->conv;
  int64_t x_planes = first_plane(conv->x, f->groups, 0);
  int64_t input_planes = sums_weight * first_plane(conv->y, f->groups, 0);
  Offsets at = {.x_planes = conv->threads * task_floats(f)};
  at.input_planes = at.x_planes + x_planes * f->plane_stride;
  at.x_by_tile = at.input_planes + input_planes * f->plane_stride;
  at.x_by_channel = at.x_by_tile + x_planes * f->rounded_stride;
  at.input_by_channel = at.x_by_channel + sums_weight * x_planes * f->rounded_stride;
  at.empty_windows = at.input_by_channel + input_planes * f->rounded_stride;
  at.peaks = at.empty_windows + conv->int16 * f->groups * GROUP_TILES;
  at.end = at.peaks + conv->int16 * conv->images * conv->x.height * conv->x.width;
  return at;
}

static int64_t by_filter_floats(Convolution conv, bool sums_weight) {
  ByFilter f = plan_by_filter(conv, sums_weight);
  return offsets_of(&f, sums_weight).end;
}

static void convolve_by_filter(Convolution conv, WeightGradient gradient, float *workspace) {
  conv.buffers = workspace;
  ByFilter f = plan_by_filter(conv, gradient.grad_weight);
  Offsets at = offsets_of(&f, gradient.grad_weight);
  f.gradient = gradient;
  f.x_planes = workspace + at.x_planes;
  f.input_planes = workspace + at.input_planes;
  f.x_by_tile = workspace + at.x_by_tile;
  f.x_by_channel = workspace + at.x_by_channel;
  f.input_by_channel = workspace + at.input_by_channel;
  f.empty_windows = (int32_t *)(workspace + at.empty_windows);
  f.peaks = (int32_t *)(workspace + at.peaks);
  if (conv.int16 && conv.y.data) {
    parallel_threads(find_peaks_thread, &f, conv.threads);
  }
  for (int64_t chunk = 0; chunk < f.chunks && !has_given_up(&conv); chunk++) {
    f.chunk = split(tile_count(&conv), chunk, f.chunks);
    parallel_threads(transform_chunk_thread, &f, conv.threads);
    if (conv.int16) {
      parallel_threads(round_chunk_thread, &f, conv.threads);
    }
    if (conv.y.data) {
      parallel_tasks(convolve_task, &f, f.groups * panels_of(&conv), conv.threads);
    }
    if (gradient.grad_weight) {
      parallel_tasks(gradient_task, &f, gradient_tasks(&f), conv.threads);
    }
  }
}
