// Winograd's method for a filter of one row. At the points 0, +-1, +-2, +-1/2 and infinity, 8
// products give 4 outputs of 5 taps, or 2 of 7. That rounds too much for 3 taps, which get 4
// outputs from the 6 points of F(4x4, 3x3). Under a dilation, a tile's pixels are that far apart.
// It is for float32, and otherwise works as winograd_by_tile.h does.
#pragma once

#include "arch/threads.h"
#include "conv/winograd_by_tile.h"

enum {
  POINTS = 8,  // at most
  WEIGHTS_PER_DIRECT_SUM = 1024,
};

// As NOISE. With so few planes, all of them may be small by chance.
#define NOISE_1D 0x1p-34f

// One over the product of a point's distances to the others.
static const float POINT_SCALES[POINTS] = {1,        -2 / 9.f,  -2 / 9.f,  1 / 90.f,
                                           1 / 90.f, 32 / 45.f, 32 / 45.f, 1};

// B' d
INLINE void transform_input_1d(const vfloat *d, vfloat *r) {
  vfloat even[] = {d[6] + d[2] - 4.25f * d[4], d[6] + 0.25f * d[2] - 1.25f * d[4],
                   d[6] + 4 * d[2] - 5 * d[4]};
  vfloat odd[] = {d[1] + d[5] - 4.25f * d[3], 0.5f * d[1] - 2.5f * d[3] + 2 * d[5],
                  2 * d[1] - 2.5f * d[3] + 0.5f * d[5]};
  r[0] = d[0] - d[6] + 5.25f * (d[4] - d[2]);
  UNROLL
  for (int pair = 0; pair < 3; pair++) {
    r[2 * pair + 1] = even[pair] + odd[pair];
    r[2 * pair + 2] = even[pair] - odd[pair];
  }
  r[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
}

// 1, 2 or 1/2, to the power `k`.
INLINE float power_of_point(int pair, int k) {
  return pair == 0 ? 1 : pair == 1 ? 1 << k : 1.f / (1 << k);
}

// The polynomial with these `count` coefficients, at the points: A y, and G g but for its scales.
INLINE void evaluate(const vfloat *coefficients, int count, vfloat *r) {
  r[0] = coefficients[0];
  UNROLL
  for (int pair = 0; pair < 3; pair++) {
    vfloat halves[] = {coefficients[0], power_of_point(pair, 1) * coefficients[1]};
    UNROLL
    for (int k = 2; k < count; k++) {
      halves[k % 2] += power_of_point(pair, k) * coefficients[k];
    }
    r[2 * pair + 1] = halves[0] + halves[1];
    r[2 * pair + 2] = halves[0] - halves[1];
  }
  r[7] = coefficients[count - 1];
}

// The transpose of `evaluate`. Gives the square of the bound on the results' rounding.
INLINE vfloat sum_powers(const vfloat *m, int count, vfloat *results) {
  vfloat energy = m[0] * m[0] + m[7] * m[7];
  UNROLL
  for (int k = 0; k < count; k++) {
    results[k] = k == 0 ? m[0] : (vfloat){0};
  }
  results[count - 1] = m[7];
  UNROLL
  for (int pair = 0; pair < 3; pair++) {
    vfloat halves[] = {m[2 * pair + 1] + m[2 * pair + 2], m[2 * pair + 1] - m[2 * pair + 2]};
    float largest = pair == 1 ? power_of_point(pair, count - 1) : 1;
    energy += (halves[0] * halves[0] + halves[1] * halves[1]) * (largest * largest / 2);
    UNROLL
    for (int k = 0; k < count; k++) {
      results[k] += power_of_point(pair, k) * halves[k % 2];
    }
  }
  return energy * NOISE_1D;
}

INLINE int points_for(int64_t taps) {
  return taps == FILTER_SIDE ? INPUT_SIDE : POINTS;
}

INLINE int outputs_for(int64_t taps) {
  return points_for(taps) + 1 - taps;
}

// What is transformed.
typedef enum {
  INPUTS,
  OUTPUTS,
  FILTER,
} Role;

INLINE int values_of(Role role, int taps) {
  return role == INPUTS ? points_for(taps) : role == OUTPUTS ? outputs_for(taps) : taps;
}

INLINE void to_planes(Role role, int taps, const vfloat *values, Planes to) {
  vfloat results[POINTS];
  if (taps == FILTER_SIDE) {
    transform_1d(values_of(role, taps), values, 1, results);
  } else if (role == INPUTS) {
    transform_input_1d(values, results);
  } else {
    evaluate(values, values_of(role, taps), results);
  }
  UNROLL
  for (int p = 0; p < points_for(taps); p++) {
    float scale = role == FILTER && taps != FILTER_SIDE ? POINT_SCALES[p] : 1;
    store_f32(to.first + p * to.stride, results[p] * scale);
  }
}

// Gives the square of the bound on the results' rounding.
INLINE vfloat from_planes(Role role, int taps, Planes from, vfloat *results) {
  vfloat m[POINTS];
  UNROLL
  for (int p = 0; p < points_for(taps); p++) {
    float scale = role == FILTER && taps != FILTER_SIDE ? POINT_SCALES[p] : 1;
    m[p] = load_f32(from.first + p * from.stride) * scale;
  }
  if (taps != FILTER_SIDE) {
    return sum_powers(m, values_of(role, taps), results);
  }
  inverse_1d(values_of(role, taps), m, 1, results);
  float at_q = role == OUTPUTS ? Q * Q * Q : AT_Q * Q * Q;
  vfloat energy = (m[3] * m[3] + m[4] * m[4]) * (at_q * at_q) + m[5] * m[5];
  return (energy + m[0] * m[0] + m[1] * m[1] + m[2] * m[2]) * NOISE_1D;
}

INLINE Planes shifted(Planes planes, int64_t floats) {
  return (Planes){planes.first + floats, planes.stride};
}

// Each row of each image is a sequence of its own.
typedef struct {
  Convolution conv;
  float *grad_weight;  // may be null
  int64_t taps;
  int64_t dilation;
  int64_t tiles_per_row;
  float *filters;
  float *grad_filters;  // [threads][points]
  int64_t *weight_sums_left;
} Sequences;

INLINE int64_t row_count(const Sequences *s) {
  return s->conv.images * s->conv.y.height;
}

INLINE float *pixel_at(Images images, int64_t row, int64_t column, float *outside) {
  if (!is_within(column, images.width)) {
    return outside;
  }
  return (float *)images.data + (row * images.width + column) * images.channels;
}

// `dilation` tiles interleave, and together give a stretch of neighbouring outputs.
INLINE Tile tile_1d(const Sequences *s, int64_t index) {
  int64_t n = index % s->tiles_per_row;
  int64_t stretch = outputs_for(s->taps) * s->dilation;
  return (Tile){.top = index / s->tiles_per_row,
                .left = n / s->dilation * stretch + n % s->dilation};
}

// Where the weight, or its gradient, has the tap between two channels.
INLINE int64_t weight_index(const Sequences *s, int64_t x_channel, int64_t y_channel, int64_t tap) {
  if (s->conv.backward) {
    return (x_channel * s->conv.y.channels + y_channel) * s->taps + s->taps - 1 - tap;
  }
  return (y_channel * s->conv.x.channels + x_channel) * s->taps + tap;
}

INLINE void transform_tile_1d(const Sequences *s, Images images, Tile t, Role role, int taps,
                              float *zeros, Planes to) {
  const float *pixels[POINTS];
  UNROLL
  for (int i = 0; i < values_of(role, taps); i++) {
    pixels[i] = pixel_at(images, t.top, t.left + i * s->dilation, zeros);
  }
  for (int64_t c = 0; c < images.channels; c += LANES) {
    vfloat values[POINTS];
    UNROLL
    for (int i = 0; i < values_of(role, taps); i++) {
      values[i] = load_f32(pixels[i] + c);
    }
    to_planes(role, taps, values, shifted(to, c));
  }
}

// Replaces the `noisy` lanes of one output, from channel `o` on.
NOINLINE vfloat sum_directly_1d(const Sequences *s, int64_t row, int64_t column, int64_t o,
                                vint noisy, vfloat output) {
  const Convolution *conv = &s->conv;
  const float *pixels[POINTS];
  vuint bits = {0};
  for (int64_t tap = 0; tap < s->taps; tap++) {
    pixels[tap] = pixel_at(conv->x, row, column - conv->left_padding + tap * s->dilation, NULL);
    for (int64_t c = 0; pixels[tap] && c < conv->x.channels; c += LANES) {
      bits |= (vuint)load_f32(pixels[tap] + c) << 1;
    }
  }
  if (!any_bit(bits)) {
    return (vfloat){0};
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (!noisy[lane] || has_given_up(conv)) {
      continue;
    }
    double sum = 0;
    for (int64_t tap = 0; tap < s->taps; tap++) {
      for (int64_t c = 0; pixels[tap] && c < conv->x.channels; c++) {
        sum += (double)pixels[tap][c] * conv->weight[weight_index(s, c, o + lane, tap)];
      }
    }
    output[lane] = sum;
    __atomic_fetch_sub(conv->direct_sums_left, 1, __ATOMIC_RELAXED);
  }
  return output;
}

// The slow way, for a tile with outputs within the noise, or that are not finite.
INLINE void mend_tile_1d(const Sequences *s, Tile t, int taps, Planes from) {
  const Convolution *conv = &s->conv;
  for (int64_t c = 0; c < conv->y.channels; c += LANES) {
    vfloat outputs[POINTS];
    vfloat noise = from_planes(OUTPUTS, taps, shifted(from, c), outputs);
    if (any_bit((vuint)is_not_finite(noise))) {
      give_up(conv->direct_sums_left);
    }
    for (int i = 0; i < outputs_for(taps); i++) {
      int64_t column = t.left + i * s->dilation;
      float *pixel = pixel_at(conv->y, t.top, column, NULL);
      vint noisy = outputs[i] * outputs[i] < noise;
      if (pixel && any_bit((vuint)noisy)) {
        vfloat output = sum_directly_1d(s, t.top, column, c, noisy, outputs[i]);
        store_f32(pixel + c, output + (conv->bias ? load_f32(conv->bias + c) : (vfloat){0}));
      }
    }
  }
}

INLINE void inverse_tile_1d(const Sequences *s, Tile t, int taps, Planes from, float *discarded) {
  const float *bias = s->conv.bias;
  int64_t channels = s->conv.y.channels;
  float *pixels[POINTS];
  UNROLL
  for (int i = 0; i < outputs_for(taps); i++) {
    pixels[i] = pixel_at(s->conv.y, t.top, t.left + i * s->dilation, discarded);
  }
  vint suspect = {0};
  for (int64_t c = 0; c < channels; c += LANES) {
    vfloat outputs[POINTS];
    vfloat noise = from_planes(OUTPUTS, taps, shifted(from, c), outputs);
    vfloat addend = bias ? load_f32(bias + c) : (vfloat){0};
    suspect |= is_not_finite(noise);
    UNROLL
    for (int i = 0; i < outputs_for(taps); i++) {
      suspect |= outputs[i] * outputs[i] < noise;
      store_f32(pixels[i] + c, outputs[i] + addend);
    }
  }
  if (__builtin_expect(any_bit((vuint)suspect), 0)) {
    mend_tile_1d(s, t, taps, from);
  }
}

// About the pixels of `images` under a block of tiles that begins with this one.
INLINE Prefetch prefetch_block_1d(const Sequences *s, Images images, Tile t) {
  int64_t pixel_bytes = images.channels * sizeof(float);
  int64_t pixels = (BLOCK_TILES + s->dilation) * outputs_for(s->taps);
  if (!images.data) {
    return (Prefetch){0};
  }
  return prefetch_bytes((char *)images.data + (t.top * images.width + t.left) * pixel_bytes,
                        pixels * pixel_bytes);
}

// `taps` is a constant.
INLINE void convolve_block_1d(const Sequences *s, const Buffers *b, Range block, int taps,
                              float *sums, bool accumulate) {
  const Convolution *conv = &s->conv;
  int64_t in = conv->x.channels;
  int64_t out = conv->y.channels;
  int64_t count = length(block);
  Tile tiles[BLOCK_TILES];
  for (int64_t row = 0; row < count; row++) {
    Tile t = tiles[row] = tile_1d(s, block.begin + row);
    transform_tile_1d(s, conv->x, input_under(conv, t), INPUTS, taps, b->zeros,
                      (Planes){b->x_planes + row * in, b->x_stride});
    if (sums) {
      transform_tile_1d(s, conv->forward_input, t, OUTPUTS, taps, b->zeros,
                        (Planes){b->y_planes + row * out, b->y_stride});
    }
  }
  Tile next = tile_1d(s, block.end);
  Prefetch pixels[] = {prefetch_block_1d(s, conv->y, tiles[0]), prefetch_block_1d(s, conv->x, next),
                       prefetch_block_1d(s, conv->forward_input, next)};
  Prefetch *next_pixels = pixels;
  int64_t stride = filter_plane_stride(conv);
  // PyTorch's own gradient of the input rounds less than its output does.
  int64_t slice = conv->backward && taps != FILTER_SIDE ? DEPTH_SLICE / 4 : DEPTH_SLICE / 2;
  for (int p = 0; p < points_for(taps); p++) {
    float *xs = b->x_planes + p * b->x_stride;
    float *ys = b->y_planes + p * b->y_stride;
    while (!next_pixels->rows && next_pixels < pixels + 2) {
      next_pixels++;
    }
    if (sums) {
      gradient_gemm(xs, in, ys, out, (GemmShape){in, count, out}, sums + p * stride, accumulate,
                    next_pixels);
    }
    if (conv->y.data) {
      memset(xs + count * in, 0, count % 2 * in * sizeof(float));
      filter_gemm(xs, in, s->filters + p * stride, (GemmShape){round_up(count, 2), in, out}, slice,
                  ys, false, next_pixels);
    }
  }
  for (int64_t row = 0; row < count && conv->y.data; row++) {
    inverse_tile_1d(s, tiles[row], taps, (Planes){b->y_planes + row * out, b->y_stride},
                    b->discarded);
  }
}

static void convolve_1d_thread(const void *args, int64_t thread) {
  const Sequences *s = args;
  Buffers buffers = buffers_of(&s->conv, points_for(s->taps), thread);
  int64_t floats = points_for(s->taps) * filter_plane_stride(&s->conv);
  float *sums = s->grad_weight ? s->grad_filters + thread * floats : NULL;
  Range own = split(row_count(s) * s->tiles_per_row, thread, s->conv.threads);
  if (sums && length(own) == 0) {
    memset(sums, 0, floats * sizeof(float));
  }
  for (int64_t n = 0; n < ceil_div(length(own), BLOCK_TILES) && !has_given_up(&s->conv); n++) {
    if (s->taps == 3) {
      convolve_block_1d(s, &buffers, block_of(own, n), 3, sums, n > 0);
    } else if (s->taps == 5) {
      convolve_block_1d(s, &buffers, block_of(own, n), 5, sums, n > 0);
    } else {
      convolve_block_1d(s, &buffers, block_of(own, n), 7, sums, n > 0);
    }
  }
}

static void transform_filters_1d_thread(const void *args, int64_t thread) {
  const Sequences *s = args;
  const Convolution *conv = &s->conv;
  int64_t out = conv->y.channels;
  int64_t lane_stride = weight_index(s, 0, 1, 0) - weight_index(s, 0, 0, 0);
  Range own = split_aligned(conv->x.channels * out, LINE_FLOATS, thread, conv->threads);
  for (int64_t n = own.begin; n < own.end; n += LANES) {
    vfloat taps[POINTS] = {0};
    for (int64_t tap = 0; tap < s->taps; tap++) {
      taps[tap] =
          load_strided(conv->weight + weight_index(s, n / out, n % out, tap), lane_stride, LANES);
    }
    Planes to = {s->filters + packed_offset(n / out, n % out, conv->x.channels),
                 filter_plane_stride(conv)};
    if (s->taps == 3) {
      to_planes(FILTER, 3, taps, to);
    } else if (s->taps == 5) {
      to_planes(FILTER, 5, taps, to);
    } else {
      to_planes(FILTER, 7, taps, to);
    }
  }
}

static float sum_weight_directly(const Sequences *s, int64_t x_channel, int64_t y_channel,
                                 int64_t tap) {
  const Convolution *conv = &s->conv;
  if (__atomic_sub_fetch(s->weight_sums_left, 1, __ATOMIC_RELAXED) < 0) {
    give_up(conv->direct_sums_left);
    return 0;
  }
  double sum = 0;
  for (int64_t row = 0; row < row_count(s); row++) {
    for (int64_t column = 0; column < conv->y.width; column++) {
      const float *x =
          pixel_at(conv->x, row, column - conv->left_padding + tap * s->dilation, NULL);
      if (x) {
        sum += (double)x[x_channel] * pixel_at(conv->forward_input, row, column, NULL)[y_channel];
      }
    }
  }
  return sum;
}

// Transforms back the gradient of LANES filters, the first of which is the plane's `n`th.
INLINE void inverse_filters_1d(const Sequences *s, int64_t n, int taps) {
  int64_t out = s->conv.y.channels;
  vfloat grads[POINTS];
  Planes from = {s->grad_filters + n, filter_plane_stride(&s->conv)};
  vfloat noise = from_planes(FILTER, taps, from, grads);
  if (any_bit((vuint)is_not_finite(noise))) {
    give_up(s->conv.direct_sums_left);
  }
  float *to = s->grad_weight + (n + 1) * taps - 1;  // the filters were rotated
  for (int tap = 0; tap < taps; tap++) {
    for (int lane = 0; lane < LANES; lane++) {
      float grad = grads[tap][lane];
      bool is_noisy = grad * grad < noise[lane];
      to[lane * taps - tap] =
          is_noisy ? sum_weight_directly(s, n / out, n % out + lane, tap) : grad;
    }
  }
}

static void weight_gradient_1d_thread(const void *args, int64_t thread) {
  const Sequences *s = args;
  Range own = add_up_planes(&s->conv, s->grad_filters, points_for(s->taps), thread);
  for (int64_t n = own.begin; n < own.end; n += LANES) {
    if (s->taps == 3) {
      inverse_filters_1d(s, n, 3);
    } else if (s->taps == 5) {
      inverse_filters_1d(s, n, 5);
    } else {
      inverse_filters_1d(s, n, 7);
    }
  }
}

static void convolve_1d(Convolution conv, Side side, float *grad_weight, float *workspace) {
  int64_t stretch = outputs_for(side.taps) * side.dilation;
  int64_t weight_sums_left =
      16 + conv.x.channels * conv.y.channels * side.taps / WEIGHTS_PER_DIRECT_SUM;
  conv.buffers = workspace + points_for(side.taps) * filter_plane_stride(&conv);
  Sequences s = {
      .conv = conv,
      .grad_weight = grad_weight,
      .taps = side.taps,
      .dilation = side.dilation,
      .tiles_per_row =
          conv.y.width / stretch * side.dilation + min(conv.y.width % stretch, side.dilation),
      .filters = workspace,
      .grad_filters = workspace + by_tile_floats(conv, points_for(side.taps), false),
      .weight_sums_left = &weight_sums_left,
  };
  if (conv.filters) {
    s.filters = (float *)conv.filters;
  } else if (conv.y.data) {
    parallel_threads(transform_filters_1d_thread, &s, conv.threads);
  }
  parallel_threads(convolve_1d_thread, &s, conv.threads);
  if (grad_weight && !has_given_up(&conv)) {
    parallel_threads(weight_gradient_1d_thread, &s, conv.threads);
  }
}
