// Depthwise convolution: each channel has a filter of its own. It computes in float32.
//
// A tile is a few neighbouring pixels of a row, and goes through all its channels, so memory is
// read in order. It reads through a table of pointers, in which the padding is a pixel of zeros.
#include "api/conv.h"
#include "arch/threads.h"
#include "arch/vector.h"
#include "conv/grid.h"
#include "conv/transpose.h"
#include "conv/window.h"

enum {
  TILE = 8,       // pixels
  MOST_TAPS = 7,  // in a row of the filter, for code of its own
  MOST_SPAN = (TILE - 1) * 2 + MOST_TAPS,
};

typedef struct {
  const void *input;
  void *output;
  const void *grad_output;
  void *grad_input;
  float *grad_weight;
  const float *bias;
  float *zeros;         // a pixel
  float *filters;       // [taps][padded channels]
  float *partial_sums;  // [grid.rows][taps][padded channels]
  ConvShape shape;
  Grid grid;  // rows by channels
  int64_t threads;
} Depthwise;

// An odd number of cache lines, or the taps would compete for one cache set.
INLINE int64_t padded_channels(ConvShape s) {
  return (ceil_div(s.in_channels, LINE_FLOATS) | 1) * LINE_FLOATS;
}

INLINE int64_t filter_floats(ConvShape s) {
  return taps_of(s) * padded_channels(s);
}

// The first channel of the vector that the filters hold at `slot`. The last vector overlaps the one
// before it, so that it is whole.
INLINE int64_t channel_at(int64_t slot, int64_t channels) {
  return max(min(slot, channels - LANES), 0);
}

// One row of results, and the windows under it.
typedef struct {
  Sweep y;
  Sweep x;
  const void *image;  // of the source
  int64_t top;        // the source's row under the first tap
  void *results;      // for the weight's gradient, the output's gradient
  int64_t channels;
  Range slice;
  float *taps;  // the sweeps' first tap of the filters, or of their gradient
  int64_t tap_row_stride;
  int64_t tap_stride;
  const float *bias;
  const void *zeros;
  bool bf16;
} Row;

// What the compiler knows of a tile. Knowing `taps` and `step`, it loads each of the source's
// pixels once for a row of the filter. With `taps` 0 it takes any filter, and less than a vector.
typedef struct {
  int taps;
  int step;
  bool bf16;
  bool sums_weight;
} Form;

INLINE int64_t table_width(const Row *r, Form f) {
  return f.taps ? (TILE - 1) * f.step + f.taps : TILE * r->x.taps;
}

INLINE void fill_table(const Row *r, Form f, int64_t first, const void **table) {
  int64_t pixel_bytes = r->channels * element_size(f.bf16);
  int64_t left = r->x.origin + first * r->x.step;
  int64_t width = table_width(r, f);
  for (int64_t i = 0; i < r->y.taps; i++, table += width) {
    int64_t y = r->top + i * r->y.gap;
    int64_t size = is_within(y, r->y.source_size) ? r->x.source_size : 0;
    const char *row = (const char *)r->image + y * r->x.source_size * pixel_bytes;
    for (int64_t n = 0; n < width; n++) {
      int64_t x = left + (f.taps ? n : n % TILE * r->x.step + n / TILE * r->x.gap);
      table[n] = is_within(x, size) ? row + x * pixel_bytes : r->zeros;
    }
  }
}

// For one row of the filter: pixels[p] += values * taps[j], or else taps[j] += values * pixels[p].
INLINE void slide(Form f, const void **table, int64_t c, int64_t count, vfloat *pixels,
                  vfloat *taps) {
  vfloat values[MOST_SPAN];
  UNROLL
  for (int p = 0; p < TILE; p++) {
    if (p >= count) {
      break;
    }
    UNROLL
    for (int j = 0; j < f.taps; j++) {
      int n = p * f.step + j;
      if (p == 0 || j >= f.taps - f.step) {
        values[n] = load(table[n], c, f.bf16);
      }
      if (f.sums_weight) {
        taps[j] += values[n] * pixels[p];
      } else {
        pixels[p] += values[n] * taps[j];
      }
    }
  }
}

INLINE void apply_filter_row(const Row *r, Form f, const void **table, int64_t c, int64_t count,
                             float *filter, vfloat *pixels) {
  if (f.taps) {
    vfloat taps[MOST_TAPS];
    UNROLL
    for (int j = 0; j < f.taps; j++) {
      taps[j] = f.sums_weight ? (vfloat){0} : load_f32(filter + j * r->tap_stride);
    }
    slide(f, table, c, count, pixels, taps);
    UNROLL
    for (int j = 0; j < f.taps; j++) {
      if (f.sums_weight) {
        *(vfloat *)(filter + j * r->tap_stride) += taps[j];
      }
    }
    return;
  }
  for (int64_t j = 0; j < r->x.taps; j++, filter += r->tap_stride) {
    vfloat tap = f.sums_weight ? (vfloat){0} : load_f32(filter);
    UNROLL
    for (int p = 0; p < TILE; p++) {
      if (p >= count) {
        break;
      }
      vfloat value = load_partial(table[j * TILE + p], c, r->channels, f.bf16);
      if (f.sums_weight) {
        tap += value * pixels[p];
      } else {
        pixels[p] += value * tap;
      }
    }
    if (f.sums_weight) {
      *(vfloat *)filter += tap;
    }
  }
}

// Fetches the share of the next tile's pixels that falls to one vector of channels. Going by
// address, and not by channel, lets the CPU's own prefetcher help.
INLINE void prefetch_share(const void *next, int64_t pixels, int64_t c, bool bf16) {
  UNROLL
  for (int64_t n = 0; n < pixels * LANES; n += LINE_FLOATS) {
    __builtin_prefetch(element(next, c * pixels + n, bf16));
  }
}

INLINE void sweep_row_as(const Row *shared, Form f) {
  Row r = *shared;
  int64_t width = table_width(&r, f);
  int64_t pixel_stride = r.x.spacing * r.channels;
  const void *table[r.y.taps * width + 1];
  for (int64_t first = 0; first < r.x.count; first += TILE) {
    int64_t count = min(TILE, r.x.count - first);
    void *results = element(r.results, first * pixel_stride, f.bf16);
    fill_table(&r, f, first, table);
    int64_t bottom = r.top + (r.y.taps - 1) * r.y.gap;
    const void *next = element(
        r.image, (bottom * r.x.source_size + (first + TILE) * r.x.step) * r.channels, f.bf16);
    const void *above = element(next, -r.x.source_size * r.channels, f.bf16);
    for (int64_t slot = r.slice.begin; slot < r.slice.end; slot += LANES) {
      int64_t c = channel_at(slot, r.channels);
      int64_t lanes = f.taps ? LANES : r.channels;
      vfloat bias = r.bias ? load_partial(r.bias, c, lanes, false) : (vfloat){0};
      vfloat pixels[TILE];
      prefetch_share(next, TILE * f.step, c, f.bf16);
      if (f.step > 1) {
        prefetch_share(above, TILE * f.step, c, f.bf16);
      }
      prefetch_share(element(results, TILE * pixel_stride, f.bf16), TILE, c * r.x.spacing, f.bf16);
      UNROLL
      for (int p = 0; p < TILE; p++) {
        bool is_read = f.sums_weight && p < count;
        pixels[p] = is_read ? load_partial(results, p * pixel_stride + c, lanes, f.bf16) : bias;
      }
      for (int64_t i = 0; i < r.y.taps; i++) {
        apply_filter_row(&r, f, table + i * width, c, count, r.taps + i * r.tap_row_stride + slot,
                         pixels);
      }
      UNROLL
      for (int p = 0; p < TILE; p++) {
        if (!f.sums_weight && p < count) {
          store_partial(results, p * pixel_stride + c, pixels[p], lanes, f.bf16);
        }
      }
    }
  }
}

INLINE bool try_form(const Row *r, int taps, int step, bool sums_weight) {
  if (r->x.taps != taps || r->x.step != step) {
    return false;
  }
  sweep_row_as(r, (Form){taps, step, false, sums_weight});
  return true;
}

// The even sizes are the phases of the input's gradient under a stride of 2.
INLINE bool try_forms(const Row *r, bool sums_weight) {
  if (r->bf16 || r->x.gap != 1 || r->channels < LANES) {
    return false;
  }
  return try_form(r, 3, 1, sums_weight) || try_form(r, 3, 2, sums_weight) ||
         try_form(r, 5, 1, sums_weight) || try_form(r, 5, 2, sums_weight) ||
         try_form(r, 7, 1, sums_weight) || try_form(r, 7, 2, sums_weight) ||
         (!sums_weight &&
          (try_form(r, 1, 1, false) || try_form(r, 2, 1, false) || try_form(r, 4, 1, false)));
}

INLINE void sweep_row(const Row *r, bool sums_weight) {
  if (try_forms(r, sums_weight)) {
    return;
  }
  if (r->bf16) {
    sweep_row_as(r, (Form){0, 1, true, sums_weight});
  } else {
    sweep_row_as(r, (Form){0, 1, false, sums_weight});
  }
}

NOINLINE void convolve_row(const Row *r) {
  sweep_row(r, false);
}

NOINLINE void sum_weight_row(const Row *r) {
  sweep_row(r, true);
}

// Result row `index` of the sweep `y`, in one image.
INLINE Row row_of(const Depthwise *d, Sweep y, Sweep x, const void *source, const void *target,
                  float *filters, int64_t image, int64_t index, Range slice) {
  ConvShape s = d->shape;
  int64_t target_row = image * y.target_size + y.first + index * y.spacing;
  return (Row){
      .y = y,
      .x = x,
      .image = element(source, image * y.source_size * x.source_size * s.in_channels, s.bf16),
      .top = y.origin + index * y.step,
      .results = element(target, (target_row * x.target_size + x.first) * s.in_channels, s.bf16),
      .channels = s.in_channels,
      .slice = slice,
      .taps = filters + (y.first_tap * s.x.taps + x.first_tap) * padded_channels(s),
      .tap_row_stride = y.tap_step * s.x.taps * padded_channels(s),
      .tap_stride = x.tap_step * padded_channels(s),
      .bias = d->bias,
      .zeros = d->zeros,
      .bf16 = s.bf16,
  };
}

// The output's rows, counted through the whole batch.
INLINE Range rows_of(const Depthwise *d, int64_t task) {
  return split(d->shape.images * d->shape.y.out_size, task / d->grid.columns, d->grid.rows);
}

// The channels that can be divided. The rest go to the last slice, which they overlap.
INLINE int64_t whole_lines(ConvShape s) {
  return max(s.in_channels / LINE_FLOATS, 1) * LINE_FLOATS;
}

INLINE Range slice_of(const Depthwise *d, int64_t task) {
  int64_t part = task % d->grid.columns;
  Range slice = split_aligned(whole_lines(d->shape), LINE_FLOATS, part, d->grid.columns);
  return (Range){slice.begin, part + 1 < d->grid.columns ? slice.end : d->shape.in_channels};
}

static void forward_task(const void *args, int64_t task, int64_t thread) {
  const Depthwise *d = args;
  ConvShape s = d->shape;
  Range rows = rows_of(d, task);
  Range slice = slice_of(d, task);
  for (int64_t row = rows.begin; row < rows.end; row++) {
    Row r = row_of(d, forward_sweep(s.y), forward_sweep(s.x), d->input, d->output, d->filters,
                   row / s.y.out_size, row % s.y.out_size, slice);
    convolve_row(&r);
  }
}

// Both gradients go down the images together, so the output's gradient is fetched once.
static void backward_task(const void *args, int64_t task, int64_t thread) {
  const Depthwise *d = args;
  ConvShape s = d->shape;
  Range rows = rows_of(d, task);
  Range slice = slice_of(d, task);
  float *sums = d->partial_sums + task / d->grid.columns * filter_floats(s);
  for (int64_t tap = 0; tap < taps_of(s); tap++) {
    memset(sums + tap * padded_channels(s) + slice.begin, 0,
           round_up(length(slice), LANES) * sizeof(float));
  }
  for (int64_t row = rows.begin; row < rows.end; row++) {
    int64_t image = row / s.y.out_size;
    if (d->grad_weight) {
      Row r = row_of(d, forward_sweep(s.y), forward_sweep(s.x), d->input, d->grad_output, sums,
                     image, row % s.y.out_size, slice);
      sum_weight_row(&r);
    }
    Range inputs = split(s.y.size, row % s.y.out_size, s.y.out_size);
    for (int64_t y = inputs.begin; y < inputs.end && d->grad_input; y++) {
      Sweep down = backward_sweep(s.y, y % s.y.stride);
      for (int64_t phase = 0; phase < phases_of(s.x, true); phase++) {
        Row r = row_of(d, down, backward_sweep(s.x, phase), d->grad_output, d->grad_input,
                       d->filters, image, y / s.y.stride, slice);
        convolve_row(&r);
      }
    }
  }
}

// Adds up the parts, always in the same order.
static void reduce_thread(const void *args, int64_t thread) {
  const Depthwise *d = args;
  ConvShape s = d->shape;
  int64_t taps = taps_of(s);
  Range vectors = split(ceil_div(s.in_channels, LANES) * taps, thread, d->threads);
  for (int64_t n = vectors.begin; n < vectors.end; n++) {
    int64_t slot = n / taps * LANES;
    int64_t c = channel_at(slot, s.in_channels);
    int64_t tap = n % taps;
    vfloat sum = {0};
    for (int64_t part = 0; part < d->grid.rows; part++) {
      sum += load_f32(d->partial_sums + part * filter_floats(s) + tap * padded_channels(s) + slot);
    }
    for (int64_t lane = slot - c; lane < min(LANES, s.in_channels - c); lane++) {
      d->grad_weight[(c + lane) * taps + tap] = sum[lane];
    }
  }
}

// Cutting by channel breaks up the runs of memory, so it is the last resort.
static Grid grid_of(ConvShape s, int64_t threads) {
  enum {
    TASKS_PER_THREAD = 4,
    SLICE_OVERHEAD = 32
  };
  int64_t rows = s.images * s.y.out_size;
  return grid_for((Extent){rows, 1, max(ceil_div(rows, TASKS_PER_THREAD * threads), 8), 1},
                  (Extent){whole_lines(s), LINE_FLOATS, padded_channels(s), SLICE_OVERHEAD},
                  threads);
}

// The workspace holds the zeros, the filters, and then the partial sums.
static Depthwise lay_out(const float *weight, ConvShape s, float *workspace, int64_t threads) {
  float *filters = workspace + padded_channels(s);
  int64_t taps = taps_of(s);
  memset(workspace, 0, (padded_channels(s) + filter_floats(s)) * sizeof(float));
  for (int64_t slot = 0; slot < s.in_channels; slot += LANES) {
    const float *first = weight + channel_at(slot, s.in_channels) * taps;
    for (int64_t tap = 0; tap < taps; tap++) {
      store_f32(filters + tap * padded_channels(s) + slot,
                load_strided(first + tap, taps, s.in_channels));
    }
  }
  return (Depthwise){.zeros = workspace,
                     .filters = filters,
                     .partial_sums = filters + filter_floats(s),
                     .shape = s,
                     .grid = grid_of(s, threads),
                     .threads = threads};
}

int64_t KERNEL(depthwise_forward_workspace)(ConvShape shape) {
  return (padded_channels(shape) + filter_floats(shape)) * sizeof(float);
}

void KERNEL(depthwise_forward)(const void *input, const float *weight, const float *bias,
                               void *output, ConvShape shape, void *workspace, int64_t threads) {
  Depthwise d = lay_out(weight, shape, workspace, threads);
  d.input = input;
  d.output = output;
  d.bias = bias;
  parallel_tasks(forward_task, &d, d.grid.rows * d.grid.columns, threads);
}

int64_t KERNEL(depthwise_backward_workspace)(ConvShape shape, int64_t threads) {
  int64_t copies = 1 + grid_of(shape, threads).rows;
  return (padded_channels(shape) + copies * filter_floats(shape)) * sizeof(float);
}

void KERNEL(depthwise_backward)(const void *input, const float *weight, const void *grad_output,
                                void *grad_input, float *grad_weight, ConvShape shape,
                                void *workspace, int64_t threads) {
  Depthwise d = lay_out(weight, shape, workspace, threads);
  d.input = input;
  d.grad_output = grad_output;
  d.grad_input = grad_input;
  d.grad_weight = grad_weight;
  parallel_tasks(backward_task, &d, d.grid.rows * d.grid.columns, threads);
  if (grad_weight) {
    parallel_threads(reduce_thread, &d, threads);
  }
}
