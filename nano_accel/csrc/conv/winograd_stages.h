// The stages of Winograd's method, which both of its schedules are made of.
//
// A tile's rounding reaches all its results, also those that a direct sum leaves exactly 0. ReLU
// and Adam tell 0 from noise, so an output within the noise is summed again directly, and such a
// weight gradient is set to 0 unless a term of it is found. The kernels give up on a NaN or an
// infinity, which would spread likewise, and where too many outputs are within the noise.
#pragma once

#include "api/conv.h"
#include "api/gemm.h"
#include "conv/transpose.h"
#include "conv/window.h"
#include "conv/winograd_transforms.h"
#include "gemm/microkernel.h"

enum {
  GROUP_TILES = 72,         // the most that one GEMM takes
  PLANE_GAP = LINE_FLOATS,  // or all the planes would compete for one cache set
  DEPTH_SLICE = 64,         // channels that are transformed together
  // In one running sum, whose rounding the inverse magnifies. With AVX-512, plain rounds less too.
  SUM_CHANNELS = LANES == 16 ? 32 : 64,
  PROBES = 64,  // pixels that are searched for a term of a weight gradient within the noise
  OUTPUTS_PER_DIRECT_SUM = 512,  // each costs about as much as 100 outputs
};

typedef struct {
  void *data;
  int64_t height;
  int64_t width;
  int64_t channels;
  bool bf16;
} Images;

INLINE Images input_images(const void *data, ConvShape s) {
  return (Images){(void *)data, s.y.size, s.x.size, s.in_channels, s.bf16};
}

INLINE Images output_images(const void *data, ConvShape s) {
  return (Images){(void *)data, s.y.out_size, s.x.out_size, s.out_channels, s.bf16};
}

// Where something is in the first of the 36 planes.
typedef struct {
  float *first;
  int64_t stride;
} Planes;

// Convolves x into y, if y has data. The backward pass is the same, from the output's gradient to
// the input's. It sums the weight's gradient on the way, which needs no second transform of x.
typedef struct {
  int64_t images;
  Images x;
  Images y;
  int64_t top_padding;
  int64_t left_padding;
  const float *weight;
  const float *filters;  // the weight, if it has been transformed already
  bool backward;
  bool int16;
  const float *bias;
  Images forward_input;  // shaped like y
  float *buffers;
  int64_t *direct_sums_left;  // below 0, the kernel has given up
  int64_t threads;
} Convolution;

INLINE void give_up(int64_t *direct_sums_left) {
  __atomic_store_n(direct_sums_left, -1, __ATOMIC_RELAXED);
}

INLINE bool has_given_up(const Convolution *conv) {
  return __atomic_load_n(conv->direct_sums_left, __ATOMIC_RELAXED) < 0;
}

typedef struct {
  int64_t image;
  int64_t top;
  int64_t left;
} Tile;

INLINE Tile tile_at(int64_t index, Images y) {
  int64_t across = ceil_div(y.width, OUTPUT_SIDE);
  int64_t down = ceil_div(y.height, OUTPUT_SIDE);
  return (Tile){index / across / down, index / across % down * OUTPUT_SIDE,
                index % across * OUTPUT_SIDE};
}

INLINE Tile input_under(const Convolution *conv, Tile t) {
  return (Tile){t.image, t.top - conv->top_padding, t.left - conv->left_padding};
}

// The pixels of a square from the tile's corner. Those outside the image are `outside`.
INLINE void locate(Images x, Tile t, int side, void *outside, void **pixels) {
  int64_t bytes = x.channels * element_size(x.bf16);
  char *corner = (char *)x.data + ((t.image * x.height + t.top) * x.width + t.left) * bytes;
  UNROLL
  for (int i = 0; i < side; i++) {
    UNROLL
    for (int j = 0; j < side; j++) {
      bool is_inside =
          (uint64_t)(t.top + i) < (uint64_t)x.height && (uint64_t)(t.left + j) < (uint64_t)x.width;
      pixels[i * side + j] = is_inside ? corner + (i * x.width + j) * bytes : outside;
    }
  }
}

INLINE int64_t tile_count(const Convolution *conv) {
  return conv->images * ceil_div(conv->y.height, OUTPUT_SIDE) *
         ceil_div(conv->y.width, OUTPUT_SIDE);
}

// Only a tile's fourth column needs the last six planes, and only its fourth row every sixth plane.
// So a group's tiles are sorted into this order, in which those that need a plane are adjacent.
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

typedef struct {
  Tile tiles[GROUP_TILES];
  int64_t count;
  int64_t kind_begins[KINDS + 2];
} Group;

// A counting sort.
static void sort_tiles(Range range, Images y, Group *group) {
  Tile tiles[GROUP_TILES];
  int64_t *begins = memset(group->kind_begins, 0, sizeof(group->kind_begins));
  group->count = length(range);
  for (int64_t t = 0; t < group->count; t++) {
    tiles[t] = tile_at(range.begin + t, y);
    begins[kind_of(tiles[t], y) + 2]++;
  }
  for (int kind = 2; kind <= KINDS; kind++) {
    begins[kind] += begins[kind - 1];
  }
  for (int64_t t = 0; t < group->count; t++) {
    group->tiles[begins[kind_of(tiles[t], y) + 1]++] = tiles[t];
  }
}

INLINE Range rows_for_plane(int plane, const Group *group) {
  bool is_for_last_row = plane % 6 == 5;
  bool is_for_last_column = plane >= 30;
  int end = is_for_last_column ? TALL : is_for_last_row ? CORNER : KINDS;
  return (Range){group->kind_begins[is_for_last_row ? WHOLE : WIDE], group->kind_begins[end]};
}

// Of the first `channels`. `zeros` stand in for the pixels outside an image.
INLINE void transform_tile(Images x, Tile t, int side, int64_t channels, const float *zeros,
                           Planes to) {
  void *pixels[PLANES];
  locate(x, t, side, (void *)zeros, pixels);
  if (x.bf16) {
    transform_2d(side, pixels, channels, to.first, to.stride, true);
  } else {
    transform_2d(side, pixels, channels, to.first, to.stride, false);
  }
}

// The stages are not inlined, or their caller would take seconds to compile.
NOINLINE void transform_input_tile(Images x, Tile t, int64_t channels, const float *zeros,
                                   Planes to) {
  transform_tile(x, t, INPUT_SIDE, channels, zeros, to);
}

NOINLINE void transform_output_tile(Images y, Tile t, int64_t channels, const float *zeros,
                                    Planes to) {
  transform_tile(y, t, OUTPUT_SIDE, channels, zeros, to);
}

// A plane of filters is [channels of y / PANEL_WIDTH][depth channels of x][PANEL_WIDTH].
INLINE int64_t packed_offset(int64_t x_channel, int64_t y_channel, int64_t depth) {
  return (y_channel / PANEL_WIDTH * depth + x_channel) * PANEL_WIDTH + y_channel % PANEL_WIDTH;
}

// Transforms the filters between LANES channels of x and LANES of y. For the backward pass they are
// rotated by 180 degrees.
NOINLINE void transform_filter_square(const Convolution *conv, int64_t x_channel, int64_t y_channel,
                                      Planes to) {
  bool backward = conv->backward;
  int64_t in = (backward ? conv->y : conv->x).channels;
  const float *first =
      conv->weight + 9 * (backward ? x_channel * in + y_channel : y_channel * in + x_channel);
  float by_input[9 * LANES][LANES];
  float by_output[9][LANES][LANES];
  for (int n = 0; n < 9 * LANES; n += LANES) {
    transpose_lanes(first + n, 9 * in, by_input[n], LANES);
  }
  for (int tap = 0; tap < 9 && backward; tap++) {
    transpose_lanes(by_input[tap], 9 * LANES, by_output[tap][0], LANES);
  }
  for (int64_t r = 0; r < LANES; r++) {
    float *first_tap = backward ? by_output[8][r] : by_input[r * 9];
    void *taps[9];
    UNROLL
    for (int tap = 0; tap < 9; tap++) {
      taps[tap] = first_tap + tap * (backward ? -LANES * LANES : LANES);
    }
    transform_2d(FILTER_SIDE, taps, LANES, to.first + r * PANEL_WIDTH, to.stride, false);
  }
}

// ys = xs filters, in one plane. Each running sum takes `slice` channels.
NOINLINE void filter_gemm(const float *xs, int64_t x_stride, const float *filters, GemmShape shape,
                          int64_t slice, float *ys, bool accumulate, Prefetch *prefetch) {
  Prefetch own = *prefetch;
  for (int64_t c = 0; c < shape.depth; c += slice) {
    Operands operands = {.a = xs + c,
                         .a_row_stride = x_stride,
                         .a_depth_stride = 1,
                         .b = {filters + PANEL_WIDTH * c},
                         .b_stride = PANEL_WIDTH,
                         .depth = min(slice, shape.depth - c),
                         .prefetch = &own};
    small_gemm(operands, PANEL_WIDTH * shape.depth, shape.rows, shape.columns, ys,
               accumulate || c > 0);
  }
  *prefetch = own;
}

// sums = xs' ys, in one plane.
NOINLINE void gradient_gemm(const float *xs, int64_t x_stride, const float *ys, int64_t y_stride,
                            GemmShape shape, float *sums, bool accumulate, Prefetch *prefetch) {
  Prefetch own = *prefetch;
  Operands operands = {.a = xs,
                       .a_row_stride = 1,
                       .a_depth_stride = x_stride,
                       .b = {ys},
                       .b_stride = y_stride,
                       .depth = shape.depth,
                       .prefetch = &own};
  small_gemm(operands, PANEL_WIDTH, shape.rows, shape.columns, sums, accumulate);
  *prefetch = own;
}

// The 6x6 input pixels under a tile. Those that are all zeros are null.
NOINLINE void find_nonzero_inputs(const Convolution *conv, Tile t, void **inputs) {
  Images x = conv->x;
  locate(x, input_under(conv, t), INPUT_SIDE, NULL, inputs);
  for (int p = 0; p < INPUT_SIDE * INPUT_SIDE; p++) {
    int64_t c = 0;
    while (inputs[p] && c < x.channels && !any_bit((vuint)load(inputs[p], c, x.bf16) << 1)) {
      c += LANES;
    }
    if (c == x.channels) {
      inputs[p] = NULL;
    }
  }
}

// Tap t between channel c of x and channel o of y is at t * tap + c * in + o * out.
typedef struct {
  const float *data;
  int64_t tap;
  int64_t in;
  int64_t out;
} Weight;

INLINE Weight weight_of(const Convolution *conv) {
  if (conv->backward) {
    return (Weight){.data = conv->weight + 8, .tap = -1, .in = 9 * conv->y.channels, .out = 9};
  }
  return (Weight){.data = conv->weight, .tap = 1, .in = 9, .out = 9 * conv->x.channels};
}

// Replaces the `noisy` lanes of one output, from channel `o` on. `window` points into what
// `find_nonzero_inputs` gave.
NOINLINE void sum_directly(const Convolution *conv, void *const *window, int64_t o, vint noisy,
                           vfloat *output) {
  Weight w = weight_of(conv);
  for (int lane = 0; lane < LANES; lane++) {
    if (!noisy[lane]) {
      continue;
    }
    double sum = 0;
    bool is_empty = true;
    for (int tap = 0; tap < 9; tap++) {
      const void *pixel = window[tap / FILTER_SIDE * INPUT_SIDE + tap % FILTER_SIDE];
      const float *weights = w.data + tap * w.tap + (o + lane) * w.out;
      for (int64_t c = 0; pixel && c < conv->x.channels; c += LANES) {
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

INLINE void inverse_tile_as(const Convolution *conv, Tile t, Range channels, Planes from,
                            float *discarded, bool bf16) {
  enum {
    PIXELS = OUTPUT_SIDE * OUTPUT_SIDE
  };
  void *pixels[PIXELS];
  void *inputs[INPUT_SIDE * INPUT_SIDE];
  bool has_inputs = false;
  int64_t rows = conv->y.height - t.top;
  int64_t columns = conv->y.width - t.left;
  locate(conv->y, t, OUTPUT_SIDE, discarded, pixels);
  for (int64_t c = channels.begin; c < channels.end; c += LANES) {
    vfloat outputs[PIXELS];
    vfloat bias = conv->bias ? load_f32(conv->bias + c) : (vfloat){0};
    vfloat noise = inverse_2d(OUTPUT_SIDE, from.first + c - channels.begin, from.stride,
                              rows >= OUTPUT_SIDE, columns >= OUTPUT_SIDE, outputs);
    vint suspect = is_not_finite(noise);
    UNROLL
    for (int p = 0; p < PIXELS; p++) {
      store(pixels[p], c, outputs[p] + bias, bf16);
      if (p / OUTPUT_SIDE < rows && p % OUTPUT_SIDE < columns) {
        suspect |= outputs[p] * outputs[p] < noise;
      }
    }
    if (__builtin_expect(!any_bit((vuint)suspect), 1)) {
      continue;
    }
    if (any_bit((vuint)is_not_finite(noise))) {
      give_up(conv->direct_sums_left);
    }
    if (has_given_up(conv)) {
      return;
    }
    if (!has_inputs) {
      find_nonzero_inputs(conv, t, inputs);
      has_inputs = true;
    }
    for (int p = 0; p < PIXELS; p++) {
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

// `discarded` stands in for the pixels outside an image.
NOINLINE void inverse_tile(const Convolution *conv, Tile t, Range channels, Planes from,
                           float *discarded) {
  if (conv->y.bf16) {
    inverse_tile_as(conv, t, channels, from, discarded, true);
  } else {
    inverse_tile_as(conv, t, channels, from, discarded, false);
  }
}

typedef struct {
  const void *input;
  const void *grad_output;
  float *grad_weight;
  ConvShape shape;
  int64_t *direct_sums_left;
} WeightGradient;

// Those of `lanes` in which a few pixels show no term but zeros for the gradient of a tap, between
// output channel `o` and the input channels from `c`.
static vint without_terms(const WeightGradient *g, int64_t o, int64_t c, int tap, vint lanes) {
  ConvShape s = g->shape;
  int64_t pixels = s.images * s.y.out_size * s.x.out_size;
  for (int64_t n = 0; n < PROBES && any_bit((vuint)lanes); n++) {
    int64_t pixel = n * 2654435761 % pixels;
    int64_t image = pixel / s.x.out_size / s.y.out_size;
    int64_t row = pixel / s.x.out_size % s.y.out_size + tap / FILTER_SIDE - s.y.padding;
    int64_t column = pixel % s.x.out_size + tap % FILTER_SIDE - s.x.padding;
    if (row < 0 || row >= s.y.size || column < 0 || column >= s.x.size) {
      continue;
    }
    vfloat grads = load(g->grad_output, pixel * s.out_channels + o - o % LANES, s.bf16);
    int64_t index = ((image * s.y.size + row) * s.x.size + column) * s.in_channels + c;
    if (grads[o % LANES] != 0) {
      lanes &= load(g->input, index, s.bf16) == 0;
    }
  }
  return lanes;
}

// Transforms back the gradient between output channel `o` and the input channels from `c`.
// `int16_noise` may be null.
NOINLINE void inverse_weight_gradient(const WeightGradient *g, int64_t o, int64_t c, Planes from,
                                      const float *int16_noise, bool accumulate) {
  float *to = g->grad_weight + (o * g->shape.in_channels + c) * 9;
  for (int64_t n = 0; n < 9 * LANES; n += LINE_FLOATS) {
    __builtin_prefetch(to + 9 * g->shape.in_channels + n, 1);
  }
  vfloat rotated[9];
  vfloat noise = inverse_2d(FILTER_SIDE, from.first, from.stride, true, true, rotated);
  if (int16_noise) {
    noise += load_f32(int16_noise);
  }
  vint suspect = is_not_finite(noise);
  float taps[9][LANES];
  UNROLL
  for (int tap = 0; tap < 9; tap++) {
    store_f32(taps[tap], rotated[8 - tap]);
    suspect |= rotated[tap] * rotated[tap] < noise;
  }
  if (__builtin_expect(any_bit((vuint)suspect), 0)) {
    if (any_bit((vuint)is_not_finite(noise))) {
      give_up(g->direct_sums_left);
    }
    for (int tap = 0; tap < 9; tap++) {
      vfloat grad = load_f32(taps[tap]);
      vint is_zero = grad * grad < noise;
      if (any_bit((vuint)is_zero)) {
        is_zero = without_terms(g, o, c, tap, is_zero);
        store_f32(taps[tap], select_float(is_zero, (vfloat){0}, grad));
      }
    }
  }
  int tap = 0;
  for (; tap + LANES <= 9 && !accumulate; tap += LANES) {
    transpose_lanes(taps[tap], LANES, to + tap, 9);
  }
  for (; tap < 9; tap++) {
    UNROLL
    for (int k = 0; k < LANES; k++) {
      to[k * 9 + tap] = accumulate ? to[k * 9 + tap] + taps[tap][k] : taps[tap][k];
    }
  }
}
