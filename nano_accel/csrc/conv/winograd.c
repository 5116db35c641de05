// 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144. Each
// thread takes a block of 4x4 tiles through all three stages while it is in cache: transform, 36
// GEMMs, inverse transform. It computes in float32.
//
// A tile's rounding reaches all its results, also those that a direct sum leaves exactly 0. ReLU
// and Adam tell 0 from noise, so an output within the noise is summed again directly, and such a
// weight gradient is set to 0 unless a term of it is found. The kernels give up on a NaN or an
// infinity, which would spread likewise, and where too many outputs are within the noise.
#include "api/conv.h"
#include "arch/threads.h"
#include "conv/winograd_transforms.h"
#include "gemm/microkernel.h"

enum {
  BLOCK_TILES = 36,
  LARGE_PLANE = 1 << 15,    // floats in a plane of filters
  PLANE_GAP = LINE_FLOATS,  // or all the planes would compete for one cache set
  DEPTH_SLICE = 64,         // channels in one running sum, whose rounding the inverse magnifies
  PROBES = 64,  // pixels that are searched for a term of a weight gradient within the noise
  OUTPUTS_PER_DIRECT_SUM = 512,  // each costs about as much as 100 outputs
};

typedef struct {
  void *data;
  long height;
  long width;
  long channels;
  bool bf16;
} Images;

INLINE Images input_images(const void *data, ConvShape s) {
  return (Images){(void *)data, s.height, s.width, s.in_channels, s.bf16};
}

INLINE Images output_images(const void *data, ConvShape s) {
  return (Images){(void *)data, s.out_height, s.out_width, s.out_channels, s.bf16};
}

INLINE long filter_plane_stride(long in, long out) {
  return in * out + PLANE_GAP;
}

// Tap t between channel c of x and channel o of y is at t * tap + c * in + o * out.
typedef struct {
  const float *data;
  long tap;
  long in;
  long out;
} Weight;

// Convolves x into y, if y has data. The backward pass is the same, from the output's gradient to
// the input's. It sums the weight's gradient on the way, which needs no second transform of x.
typedef struct {
  long images;
  Images x;
  Images y;
  long padding;
  Weight weight;
  const float *filters;  // the weight, transformed
  const float *bias;
  Images forward_input;  // shaped like y
  float *grad_filters;   // [threads][PLANES], or null
  float *buffers;
  long *direct_sums_left;  // below 0, the kernel has given up
  TaskQueue *queues;
  long threads;
} Convolution;

INLINE bool has_given_up(const Convolution *conv) {
  return __atomic_load_n(conv->direct_sums_left, __ATOMIC_RELAXED) < 0;
}

typedef struct {
  long image;
  long top;
  long left;
} Tile;

INLINE Tile tile_at(long index, Images y) {
  long across = ceil_div(y.width, OUTPUT_SIDE);
  long down = ceil_div(y.height, OUTPUT_SIDE);
  return (Tile){index / across / down, index / across % down * OUTPUT_SIDE,
                index % across * OUTPUT_SIDE};
}

INLINE Tile input_under(const Convolution *conv, Tile t) {
  return (Tile){t.image, t.top - conv->padding, t.left - conv->padding};
}

// The pixels of a square from the tile's corner. Those outside the image are `outside`.
INLINE void locate(Images x, Tile t, int side, void *outside, void **pixels) {
  long bytes = x.channels * element_size(x.bf16);
  char *corner = (char *)x.data + ((t.image * x.height + t.top) * x.width + t.left) * bytes;
  UNROLL
  for (int i = 0; i < side; i++) {
    UNROLL
    for (int j = 0; j < side; j++) {
      bool is_inside = (unsigned long)(t.top + i) < (unsigned long)x.height &&
                       (unsigned long)(t.left + j) < (unsigned long)x.width;
      pixels[i * side + j] = is_inside ? corner + (i * x.width + j) * bytes : outside;
    }
  }
}

// One thread's planes for a block of x and of y, with a row to spare. `zeros` and `discarded` stand
// in for the pixels outside an image.
typedef struct {
  float *zeros;
  float *discarded;
  float *x_planes;
  float *y_planes;
  long x_stride;
  long y_stride;
} Buffers;

INLINE long block_plane_stride(long channels) {
  return (BLOCK_TILES + 1) * channels + PLANE_GAP;
}

INLINE long buffer_floats(long in, long out) {
  return 2 * (in + out) + PLANES * (block_plane_stride(in) + block_plane_stride(out));
}

static Buffers buffers_of(const Convolution *conv, long thread) {
  long in = conv->x.channels;
  long out = conv->y.channels;
  Buffers b = {.x_stride = block_plane_stride(in), .y_stride = block_plane_stride(out)};
  b.zeros = memset(conv->buffers + thread * buffer_floats(in, out), 0, (in + out) * sizeof(float));
  b.discarded = b.zeros + in + out;
  b.x_planes = b.discarded + in + out;
  b.y_planes = b.x_planes + PLANES * b.x_stride;
  return b;
}

INLINE void transform_tile(Images x, Tile t, int side, float *zeros, float *planes, long stride) {
  void *pixels[PLANES];
  locate(x, t, side, zeros, pixels);
  if (x.bf16) {
    transform_2d(side, pixels, x.channels, planes, stride, true);
  } else {
    transform_2d(side, pixels, x.channels, planes, stride, false);
  }
}

// The stages are not inlined, or their caller would take seconds to compile.
NOINLINE void transform_input_tile(Images x, Tile t, const Buffers *b, long row) {
  transform_tile(x, t, INPUT_SIDE, b->zeros, b->x_planes + row * x.channels, b->x_stride);
}

NOINLINE void transform_output_tile(Images y, Tile t, const Buffers *b, long row) {
  transform_tile(y, t, OUTPUT_SIDE, b->zeros, b->y_planes + row * y.channels, b->y_stride);
}

// ys = xs filters, in one plane.
NOINLINE void filter_gemm(const float *xs, const float *filters, long tiles, long in, long out,
                          float *ys, Prefetch *prefetch) {
  Prefetch own = *prefetch;
  for (long c = 0; c < in; c += DEPTH_SLICE) {
    Operands slice = {.a = xs + c,
                      .a_row_stride = in,
                      .a_depth_stride = 1,
                      .b = {filters + PANEL_WIDTH * c},
                      .b_stride = PANEL_WIDTH,
                      .depth = min(DEPTH_SLICE, in - c),
                      .prefetch = &own};
    small_gemm(slice, PANEL_WIDTH * in, tiles, out, ys, c > 0);
  }
  *prefetch = own;
}

// sums = xs' ys, in one plane.
NOINLINE void gradient_gemm(const float *xs, const float *ys, long tiles, long in, long out,
                            float *sums, bool accumulate, Prefetch *prefetch) {
  Prefetch own = *prefetch;
  Operands operands = {.a = xs,
                       .a_row_stride = 1,
                       .a_depth_stride = in,
                       .b = {ys},
                       .b_stride = out,
                       .depth = tiles,
                       .prefetch = &own};
  small_gemm(operands, PANEL_WIDTH, in, out, sums, accumulate);
  *prefetch = own;
}

// The 6x6 input pixels under a tile. Those that are all zeros are null.
NOINLINE void find_nonzero_inputs(const Convolution *conv, Tile t, void **inputs) {
  Images x = conv->x;
  locate(x, input_under(conv, t), INPUT_SIDE, NULL, inputs);
  for (int p = 0; p < INPUT_SIDE * INPUT_SIDE; p++) {
    long c = 0;
    while (inputs[p] && c < x.channels && !any_bit((vuint)load(inputs[p], c, x.bf16) << 1)) {
      c += LANES;
    }
    if (c == x.channels) {
      inputs[p] = NULL;
    }
  }
}

// Replaces the `noisy` lanes of one output, from channel `o` on. `window` points into what
// `find_nonzero_inputs` gave.
NOINLINE void sum_directly(const Convolution *conv, void *const *window, long o, vint noisy,
                           vfloat *output) {
  Weight w = conv->weight;
  for (int lane = 0; lane < LANES; lane++) {
    if (!noisy[lane]) {
      continue;
    }
    double sum = 0;
    bool is_empty = true;
    for (int tap = 0; tap < 9; tap++) {
      const void *pixel = window[tap / FILTER_SIDE * INPUT_SIDE + tap % FILTER_SIDE];
      const float *weights = w.data + tap * w.tap + (o + lane) * w.out;
      for (long c = 0; pixel && c < conv->x.channels; c += LANES) {
        vfloat values = load(pixel, c, conv->x.bf16);
        for (int k = 0; k < LANES; k++) {
          sum += (double)values[k] * weights[(c + k) * w.in];
        }
        is_empty = false;
      }
    }
    if (is_empty) {
      *output = (vfloat){0};
      return;
    }
    (*output)[lane] = sum;
    __atomic_fetch_sub(conv->direct_sums_left, 1, __ATOMIC_RELAXED);
  }
}

INLINE void inverse_tile_as(const Convolution *conv, Tile t, Buffers b, long row, bool bf16) {
  enum {
    OUTPUTS = OUTPUT_SIDE * OUTPUT_SIDE
  };
  void *pixels[OUTPUTS];
  void *inputs[INPUT_SIDE * INPUT_SIDE];
  bool has_inputs = false;
  long rows = conv->y.height - t.top;
  long columns = conv->y.width - t.left;
  const float *planes = b.y_planes + row * conv->y.channels;
  locate(conv->y, t, OUTPUT_SIDE, b.discarded, pixels);
  for (long c = 0; c < conv->y.channels; c += LANES) {
    vfloat outputs[OUTPUTS];
    vfloat bias = conv->bias ? load_f32(conv->bias + c) : (vfloat){0};
    vfloat noise = inverse_2d(OUTPUT_SIDE, planes + c, b.y_stride, rows >= OUTPUT_SIDE,
                              columns >= OUTPUT_SIDE, outputs);
    vint suspect = is_not_finite(noise);
    UNROLL
    for (int p = 0; p < OUTPUTS; p++) {
      store(pixels[p], c, outputs[p] + bias, bf16);
      if (p / OUTPUT_SIDE < rows && p % OUTPUT_SIDE < columns) {
        suspect |= outputs[p] * outputs[p] < noise;
      }
    }
    if (__builtin_expect(!any_bit((vuint)suspect), 1)) {
      continue;
    }
    if (any_bit((vuint)is_not_finite(noise))) {
      __atomic_store_n(conv->direct_sums_left, -1, __ATOMIC_RELAXED);
    }
    if (has_given_up(conv)) {
      return;
    }
    if (!has_inputs) {
      find_nonzero_inputs(conv, t, inputs);
      has_inputs = true;
    }
    for (int p = 0; p < OUTPUTS; p++) {
      int i = p / OUTPUT_SIDE;
      int j = p % OUTPUT_SIDE;
      vint noisy = outputs[p] * outputs[p] < noise;
      if (i >= rows || j >= columns || !any_bit((vuint)noisy)) {
        continue;
      }
      sum_directly(conv, inputs + i * INPUT_SIDE + j, c, noisy, outputs + p);
      store(pixels[p], c, outputs[p] + bias, bf16);
    }
  }
}

NOINLINE void inverse_tile(const Convolution *conv, Tile t, const Buffers *b, long row) {
  if (conv->y.bf16) {
    inverse_tile_as(conv, t, *b, row, true);
  } else {
    inverse_tile_as(conv, t, *b, row, false);
  }
}

// The rows of pixels in `images` that these tiles of y lie in.
INLINE Prefetch prefetch_tiles(Images images, Images y, long first, long count) {
  if (!images.data) {
    return (Prefetch){0};
  }
  Tile from = tile_at(first, y);
  Tile to = tile_at(first + count - 1, y);
  long row_bytes = images.width * images.channels * element_size(images.bf16);
  long top = from.image * images.height + from.top;
  long bottom = to.image * images.height + to.top + 5;
  return prefetch_rows((char *)images.data + top * row_bytes, bottom - top, row_bytes, row_bytes);
}

// Only a tile's fourth column needs the last six planes, and only its fourth row every sixth plane.
// So a block's tiles are sorted into this order, in which those that need a plane are adjacent.
enum {
  WIDE,
  WHOLE,
  TALL,
  CORNER,
  KINDS
};

INLINE int kind_of(Tile t, Images y) {
  bool is_tall = t.top + OUTPUT_SIDE <= y.height;
  if (t.left + OUTPUT_SIDE <= y.width) {
    return is_tall ? WHOLE : WIDE;
  }
  return is_tall ? TALL : CORNER;
}

INLINE Range rows_for_plane(int plane, const long *kind_begins) {
  bool is_for_last_row = plane % 6 == 5;
  bool is_for_last_column = plane >= 30;
  int end = is_for_last_column ? TALL : is_for_last_row ? CORNER : KINDS;
  return (Range){kind_begins[is_for_last_row ? WHOLE : WIDE], kind_begins[end]};
}

// What to compute for a block.
typedef struct {
  bool y;
  float *grad_filters;  // may be null
  bool accumulate;
} Wanted;

NOINLINE void convolve_block(const Convolution *conv, const Buffers *b, Range block,
                             Wanted wanted) {
  if (has_given_up(conv)) {
    return;
  }
  long in = conv->x.channels;
  long out = conv->y.channels;
  long count = length(block);
  Tile tiles[BLOCK_TILES];
  long row_of[BLOCK_TILES];
  long kind_begins[KINDS + 2] = {0};  // a counting sort
  for (long t = 0; t < count; t++) {
    tiles[t] = tile_at(block.begin + t, conv->y);
    kind_begins[kind_of(tiles[t], conv->y) + 2]++;
  }
  for (int kind = 2; kind <= KINDS; kind++) {
    kind_begins[kind] += kind_begins[kind - 1];
  }
  for (long t = 0; t < count; t++) {
    row_of[t] = kind_begins[kind_of(tiles[t], conv->y) + 1]++;
    transform_input_tile(conv->x, input_under(conv, tiles[t]), b, row_of[t]);
    if (wanted.grad_filters) {
      transform_output_tile(conv->forward_input, tiles[t], b, row_of[t]);
    }
  }

  // The GEMMs prefetch the pixels that come next, or where a plane is large, the next plane.
  Prefetch pixels[] = {
      prefetch_tiles(conv->y, conv->y, block.begin, count),
      prefetch_tiles(conv->x, conv->y, block.end, count),
      prefetch_tiles(conv->forward_input, conv->y, block.end, count),
  };
  Prefetch *next_pixels = pixels;
  bool is_large = in * out >= LARGE_PLANE;
  long stride = filter_plane_stride(in, out);
  long plane_bytes = in * out * sizeof(float);
  for (int p = 0; p < PLANES; p++) {
    Range rows = rows_for_plane(p, kind_begins);
    float *xs = b->x_planes + p * b->x_stride + rows.begin * in;
    float *ys = b->y_planes + p * b->y_stride + rows.begin * out;
    const float *filters = conv->filters + p * stride;
    const float *next_plane = filters + stride;
    while (!next_pixels->rows && next_pixels < pixels + 2) {
      next_pixels++;
    }
    if (wanted.grad_filters) {
      float *sums = wanted.grad_filters + p * stride;
      Prefetch plane = prefetch_bytes(filters, plane_bytes);
      plane.rows = wanted.y;
      gradient_gemm(xs, ys, length(rows), in, out, sums, wanted.accumulate,
                    is_large ? &plane : next_pixels);
      next_plane = sums + stride;
    }
    if (wanted.y) {
      Prefetch plane = prefetch_bytes(next_plane, plane_bytes);
      if (length(rows) % 2) {
        memset(xs + length(rows) * in, 0, in * sizeof(float));
      }
      filter_gemm(xs, filters, round_up(length(rows), 2), in, out, ys,
                  is_large ? &plane : next_pixels);
    }
  }

  for (long t = 0; t < count && wanted.y; t++) {
    inverse_tile(conv, tiles[t], b, row_of[t]);
  }
}

static Range tiles_of(const Convolution *conv, long thread) {
  long per_image = ceil_div(conv->y.height, OUTPUT_SIDE) * ceil_div(conv->y.width, OUTPUT_SIDE);
  return split(conv->images * per_image, thread, conv->threads);
}

static Range block_of(Range tiles, long index) {
  long begin = tiles.begin + index * BLOCK_TILES;
  return (Range){begin, min(begin + BLOCK_TILES, tiles.end)};
}

// Only the work on y can be stolen: the order of a thread's sums must be the same every time.
static void convolve_thread(const void *args, long thread) {
  const Convolution *conv = args;
  Buffers buffers = buffers_of(conv, thread);
  if (conv->grad_filters) {
    long floats = PLANES * filter_plane_stride(conv->x.channels, conv->y.channels);
    float *sums = conv->grad_filters + thread * floats;
    Range own = tiles_of(conv, thread);
    if (length(own) == 0) {
      memset(sums, 0, floats * sizeof(float));
    }
    for (long n = 0; n < ceil_div(length(own), BLOCK_TILES); n++) {
      Wanted wanted = {
          .y = queue_pop(conv->queues + thread) >= 0, .grad_filters = sums, .accumulate = n > 0};
      convolve_block(conv, &buffers, block_of(own, n), wanted);
    }
  }
  long visited = 0;
  Task task;
  while (next_task(conv->queues, thread, conv->threads, &visited, &task)) {
    convolve_block(conv, &buffers, block_of(tiles_of(conv, task.owner), task.index),
                   (Wanted){.y = true});
  }
}

// False if it has given up.
static bool convolve(Convolution conv) {
  long outputs = conv.images * conv.y.height * conv.y.width * conv.y.channels;
  long direct_sums_left = 64 + outputs / OUTPUTS_PER_DIRECT_SUM;
  TaskQueue queues[conv.threads];
  for (long thread = 0; thread < conv.threads; thread++) {
    long blocks = ceil_div(length(tiles_of(&conv, thread)), BLOCK_TILES);
    queue_fill(queues + thread, 0, conv.y.data ? blocks : 0);
  }
  conv.direct_sums_left = &direct_sums_left;
  conv.queues = queues;
  parallel_threads(convolve_thread, &conv, conv.threads);
  return direct_sums_left >= 0;
}

// From the weight to planes of [out / PANEL_WIDTH][in][PANEL_WIDTH]. For the backward pass they are
// [in / PANEL_WIDTH][out][PANEL_WIDTH], of the filters rotated by 180 degrees.
typedef struct {
  const float *weight;
  float *filters;
  long in;
  long out;
  bool backward;
  long threads;
} FilterTransform;

static void transform_filters_thread(const void *args, long thread) {
  FilterTransform f = *(const FilterTransform *)args;
  Range squares = split(f.in / LANES * (f.out / LANES), thread, f.threads);
  for (long square = squares.begin; square < squares.end; square++) {
    long o = square / (f.in / LANES) * LANES;
    long c = square % (f.in / LANES) * LANES;
    const float *first = f.weight + (o * f.in + c) * 9;
    float by_input[9 * LANES][LANES];
    float by_output[9][LANES][LANES];
    for (int n = 0; n < 9 * LANES; n += LANES) {
      transpose_square(first + n, 9 * f.in, by_input[n], LANES);
    }
    for (int tap = 0; tap < 9 && f.backward; tap++) {
      transpose_square(by_input[tap], 9 * LANES, by_output[tap][0], LANES);
    }
    for (long r = 0; r < LANES; r++) {
      void *taps[9];
      for (int tap = 0; tap < 9; tap++) {
        taps[tap] = f.backward ? by_output[8 - tap][r] : by_input[r * 9 + tap];
      }
      long row = f.backward ? c / PANEL_WIDTH * f.out + o + r : o / PANEL_WIDTH * f.in + c + r;
      float *to = f.filters + row * PANEL_WIDTH + (f.backward ? c : o) % PANEL_WIDTH;
      transform_2d(FILTER_SIDE, taps, LANES, to, filter_plane_stride(f.in, f.out), false);
    }
  }
}

// The workspace holds the transformed weight, the threads' buffers, and then their gradients of the
// transformed weight.
INLINE long filter_floats(ConvShape s) {
  return PLANES * filter_plane_stride(s.in_channels, s.out_channels);
}

INLINE long forward_floats(ConvShape s, long threads) {
  return filter_floats(s) + threads * buffer_floats(s.in_channels, s.out_channels);
}

long KERNEL(winograd_forward_workspace)(ConvShape shape, long threads) {
  return forward_floats(shape, threads) * sizeof(float);
}

bool KERNEL(winograd_forward)(const void *input, const float *weight, const float *bias,
                              void *output, ConvShape shape, void *workspace, long threads) {
  FilterTransform f = {weight, workspace, shape.in_channels, shape.out_channels, false, threads};
  parallel_threads(transform_filters_thread, &f, threads);
  return convolve((Convolution){
      .images = shape.images,
      .x = input_images(input, shape),
      .y = output_images(output, shape),
      .padding = shape.padding,
      .weight = {.data = weight, .tap = 1, .in = 9, .out = 9 * shape.in_channels},
      .filters = f.filters,
      .bias = bias,
      .buffers = f.filters + filter_floats(shape),
      .threads = threads,
  });
}

typedef struct {
  const void *input;
  const void *grad_output;
  float *grad_filters;
  float *grad_weight;
  ConvShape shape;
  bool *is_finite;
  long threads;
} WeightGradient;

// The lanes in which a few pixels show that the gradient of a tap, between output channel `o` and
// the input channels from `c`, has a term that is not 0.
static vint has_nonzero_term(const WeightGradient *g, long o, long c, int tap) {
  ConvShape s = g->shape;
  long pixels = s.images * s.out_height * s.out_width;
  vint found = {0};
  for (long n = 0; n < PROBES; n++) {
    long pixel = n * 2654435761 % pixels;
    long image = pixel / s.out_width / s.out_height;
    long row = pixel / s.out_width % s.out_height + tap / FILTER_SIDE - s.padding;
    long column = pixel % s.out_width + tap % FILTER_SIDE - s.padding;
    if (row < 0 || row >= s.height || column < 0 || column >= s.width) {
      continue;
    }
    vfloat grads = load(g->grad_output, pixel * s.out_channels + o - o % LANES, s.bf16);
    long index = ((image * s.height + row) * s.width + column) * s.in_channels + c;
    if (grads[o % LANES] != 0) {
      found |= load(g->input, index, s.bf16) != 0;
    }
  }
  return found;
}

// Adds up the threads' planes, and transforms them back.
static void weight_gradient_thread(const void *args, long thread) {
  const WeightGradient *g = args;
  long in = g->shape.in_channels;
  long stride = filter_plane_stride(in, g->shape.out_channels);
  Range channels = split(g->shape.out_channels, thread, g->threads);
  for (long o = channels.begin; o < channels.end; o++) {
    float *sums = g->grad_filters + o * in;
    float *grad_weight = g->grad_weight + o * in * 9;
    for (long other = 1; other < g->threads; other++) {
      for (long p = 0; p < PLANES; p++) {
        for (long c = 0; c < in; c += LANES) {
          *(vfloat *)(sums + p * stride + c) += load_f32(sums + (other * PLANES + p) * stride + c);
        }
      }
    }
    for (long c = 0; c < in; c += LANES) {
      vfloat rotated[9];
      vfloat noise = inverse_2d(FILTER_SIDE, sums + c, stride, true, true, rotated);
      if (any_bit((vuint)is_not_finite(noise))) {
        __atomic_store_n(g->is_finite, false, __ATOMIC_RELAXED);
      }
      UNROLL
      for (int tap = 8; tap >= 0; tap--) {
        vfloat grad = rotated[8 - tap];
        vint is_zero = grad * grad < noise;
        if (any_bit((vuint)is_zero)) {
          is_zero &= ~has_nonzero_term(g, o, c, tap);
        }
        grad = select_float(is_zero, (vfloat){0}, grad);
        UNROLL
        for (int k = 0; k < LANES; k++) {
          grad_weight[(c + k) * 9 + tap] = grad[k];
        }
      }
    }
  }
}

long KERNEL(winograd_backward_workspace)(float *grad_weight, ConvShape shape, long threads) {
  long gradients = grad_weight ? threads * filter_floats(shape) : 0;
  return (forward_floats(shape, threads) + gradients) * sizeof(float);
}

bool KERNEL(winograd_backward)(const void *input, const float *weight, const void *grad_output,
                               void *grad_input, float *grad_weight, ConvShape shape,
                               void *workspace, long threads) {
  FilterTransform f = {weight, workspace, shape.in_channels, shape.out_channels, true, threads};
  float *grad_filters = grad_weight ? f.filters + forward_floats(shape, threads) : NULL;
  if (grad_input) {
    parallel_threads(transform_filters_thread, &f, threads);
  }
  bool is_done = convolve((Convolution){
      .images = shape.images,
      .x = output_images(grad_output, shape),
      .y = input_images(grad_input, shape),
      .padding = 2 - shape.padding,
      .weight = {.data = weight + 8, .tap = -1, .in = 9 * shape.in_channels, .out = 9},
      .filters = f.filters,
      .forward_input = input_images(grad_weight ? input : NULL, shape),
      .grad_filters = grad_filters,
      .buffers = f.filters + filter_floats(shape),
      .threads = threads,
  });
  if (is_done && grad_weight) {
    WeightGradient g = {input, grad_output, grad_filters, grad_weight, shape, &is_done, threads};
    parallel_threads(weight_gradient_thread, &g, threads);
  }
  return is_done;
}
