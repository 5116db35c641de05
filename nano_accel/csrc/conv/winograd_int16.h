// What Winograd's method needs to multiply in int16, whose noise is too large to tell a small
// output from one that must be 0.
//
// So the inputs tell. Where no weight is 0, an output has no term exactly if its window is all
// zeros. Filters that hold a 0 run in float32, and so do tiles in which a window is far below
// another, whose rounding would drown it.
#pragma once

#include "conv/winograd_stages.h"
#include "gemm/int16_small.h"

enum {
  MOST_OCTAVES = 5,  // between the windows of a tile
  UNEVEN = -1,
  NOISE_DEVIATIONS = 6,  // within which a weight's gradient may be a 0
};

// The bits of the largest magnitude in each of these pixels.
NOINLINE void find_peaks(Images x, Range pixels, int32_t *peaks) {
  for (int64_t first = pixels.begin; first < pixels.end; first += LANES) {
    int64_t count = min(LANES, pixels.end - first);
    float lanes[2][LANES * LANES];
    for (int64_t i = 0; i < LANES; i++) {
      const float *pixel = (const float *)x.data + (first + min(i, count - 1)) * x.channels;
      vint largest = {0};
      for (int64_t c = 0; c < x.channels; c += LANES) {
        largest = max_int(largest, (vint)load_f32(pixel + c) & 0x7fffffff);
      }
      store_f32(lanes[0] + i * LANES, (vfloat)largest);
    }
    transpose_lanes(lanes[0], LANES, lanes[1], LANES);
    vint largest = {0};
    UNROLL
    for (int i = 0; i < LANES; i++) {
      largest = max_int(largest, (vint)load_f32(lanes[1] + i * LANES));
    }
    store_partial(peaks, first, (vfloat)largest, count, false);
  }
}

// A bit for each of the tile's outputs whose window is all zeros, or UNEVEN.
NOINLINE int32_t empty_windows(const Convolution *conv, const int32_t *peaks, Tile t) {
  static const int32_t outside = 0;
  void *pixels[PLANES];
  Images of_peaks = {(void *)peaks, conv->x.height, conv->x.width, 1, false};
  locate(of_peaks, input_under(conv, t), INPUT_SIDE, (void *)&outside, pixels);
  int64_t in_rows[INPUT_SIDE][OUTPUT_SIDE];
  int64_t largest = 0;
  for (int i = 0; i < INPUT_SIDE; i++) {
    const int32_t *const *row = (const int32_t *const *)pixels + i * INPUT_SIDE;
    for (int j = 0; j < OUTPUT_SIDE; j++) {
      in_rows[i][j] = max(*row[j], max(*row[j + 1], *row[j + 2]));
      largest = max(largest, in_rows[i][j]);
    }
  }
  int32_t empty = 0;
  for (int i = 0; i < min(OUTPUT_SIDE, conv->y.height - t.top); i++) {
    for (int j = 0; j < min(OUTPUT_SIDE, conv->y.width - t.left); j++) {
      int64_t peak = max(in_rows[i][j], max(in_rows[i + 1][j], in_rows[i + 2][j]));
      if (peak && largest - peak > MOST_OCTAVES << 23) {
        return UNEVEN;
      }
      empty |= (peak == 0) << (i * OUTPUT_SIDE + j);
    }
  }
  return empty;
}

// Among the filters between these channels of x and y.
NOINLINE bool has_zero_weight(const Convolution *conv, Range xs, Range ys) {
  Range outputs = conv->backward ? xs : ys;
  Range inputs = conv->backward ? ys : xs;
  vint found = {0};
  for (int64_t o = outputs.begin; o < outputs.end; o++) {
    const float *filter = conv->weight + o * 9 * (conv->backward ? conv->y : conv->x).channels;
    for (int64_t n = 9 * inputs.begin; n < 9 * inputs.end; n += LANES) {
      found |= load_f32(filter + n) == 0;
    }
  }
  return any_bit((vuint)found);
}

// As `inverse_tile`, given what `empty_windows` has found.
NOINLINE void inverse_int16_tile(const Convolution *conv, Tile t, Range channels, Planes from,
                                 int32_t empty, float *discarded) {
  void *pixels[OUTPUT_SIDE * OUTPUT_SIDE];
  int64_t rows = conv->y.height - t.top;
  int64_t columns = conv->y.width - t.left;
  locate(conv->y, t, OUTPUT_SIDE, discarded, pixels);
  vfloat total = {0};
  for (int64_t c = channels.begin; c < channels.end; c += LANES) {
    vfloat outputs[OUTPUT_SIDE * OUTPUT_SIDE];
    vfloat bias = conv->bias ? load_f32(conv->bias + c) : (vfloat){0};
    inverse_2d(OUTPUT_SIDE, from.first + c - channels.begin, from.stride, true, true, outputs);
    UNROLL
    for (int p = 0; p < OUTPUT_SIDE * OUTPUT_SIDE; p++) {
      store(pixels[p], c, outputs[p] + bias, false);
      if (p / OUTPUT_SIDE < rows && p % OUTPUT_SIDE < columns) {
        total += outputs[p];
      }
    }
    for (int32_t left = empty; left; left &= left - 1) {
      store(pixels[__builtin_ctz(left)], c, bias, false);
    }
  }
  if (any_bit((vuint)is_not_finite(total))) {
    give_up(conv->direct_sums_left);
  }
}

// How many times its own deviation a plane's rounding may move a weight's gradient.
INLINE float noise_gain(int plane) {
  static const float largest_factors[] = {AT_0, AT_P, AT_P, AT_Q * Q * Q, AT_Q * Q * Q, 1};
  return NOISE_DEVIATIONS * largest_factors[plane / 6] * largest_factors[plane % 6];
}
