// The windows that a convolution slides over NHWC images.
#pragma once

#include "api/conv.h"
#include "arch/base.h"

INLINE int64_t taps_of(ConvShape s) {
  return s.y.taps * s.x.taps;
}

// The values in one image of the input.
INLINE int64_t image_size(ConvShape s) {
  return s.y.size * s.x.size * s.in_channels;
}

// The values in one filter.
INLINE int64_t window_size(ConvShape s) {
  return taps_of(s) * (s.in_channels / s.groups);
}

INLINE int64_t windows_per_image(ConvShape s) {
  return s.y.out_size * s.x.out_size;
}

INLINE bool is_within(int64_t position, int64_t size) {
  return (uint64_t)position < (uint64_t)size;
}

// The index of an undilated window's top left pixel, which may be in the padding, and which of its
// taps are inside the image.
typedef struct {
  int64_t corner;
  Range rows;
  Range columns;
} Window;

INLINE Window window_at(ConvShape s, int64_t image, int64_t row, int64_t column) {
  int64_t y = row * s.y.stride - s.y.padding;
  int64_t x = column * s.x.stride - s.x.padding;
  return (Window){
      .corner = (image * s.y.size + y) * s.x.size + x,
      .rows = {max(0, -y), min(s.y.taps, s.y.size - y)},
      .columns = {max(0, -x), min(s.x.taps, s.x.size - x)},
  };
}

// A pixel of a batch of images.
typedef struct {
  int64_t image;
  int64_t row;
  int64_t column;
} Position;

INLINE Position position_of(int64_t index, int64_t height, int64_t width) {
  int64_t row = index / width;
  return (Position){row / height, row % height, index % width};
}

// To the next pixel, without a division.
INLINE void advance(Position *p, int64_t height, int64_t width) {
  if (++p->column < width) {
    return;
  }
  p->column = 0;
  if (++p->row < height) {
    return;
  }
  p->row = 0;
  p->image++;
}

// A convolution and its input's gradient both gather from a source into a target. Along one side,
// result i goes to `first + i * spacing`, and its term t is the source at
// `origin + i * step + t * gap` times the filter's tap `first_tap + t * tap_step`.
typedef struct {
  int64_t source_size;
  int64_t target_size;
  int64_t count;
  int64_t first;
  int64_t spacing;
  int64_t origin;
  int64_t step;
  int64_t gap;
  int64_t taps;
  int64_t first_tap;
  int64_t tap_step;
} Sweep;

INLINE Sweep forward_sweep(Side s) {
  return (Sweep){.source_size = s.size,
                 .target_size = s.out_size,
                 .count = s.out_size,
                 .spacing = 1,
                 .origin = -s.padding,
                 .step = s.stride,
                 .gap = s.dilation,
                 .taps = s.taps,
                 .tap_step = 1};
}

// The input's pixels fall into `stride` phases, and each phase meets only some of the taps. So no
// product is spent on the zeros that a stride leaves between the output's gradients.
static inline Sweep backward_sweep(Side s, int64_t phase) {
  Sweep sweep = {.source_size = s.out_size,
                 .target_size = s.size,
                 .count = ceil_div(s.size - phase, s.stride),
                 .first = phase,
                 .spacing = s.stride,
                 .step = 1,
                 .gap = 1};
  for (int64_t tap = s.taps - 1; tap >= 0; tap--) {
    int64_t reach = phase + s.padding - tap * s.dilation;
    if (reach % s.stride) {
      continue;
    }
    if (sweep.taps == 0) {
      sweep.first_tap = tap;
      sweep.origin = reach / s.stride;
    } else if (sweep.taps == 1) {
      sweep.tap_step = tap - sweep.first_tap;
      sweep.gap = reach / s.stride - sweep.origin;
    }
    sweep.taps++;
  }
  return sweep;
}

INLINE int64_t phases_of(Side s, bool backward) {
  return backward ? min(s.stride, s.size) : 1;
}

INLINE Sweep sweep_of(Side s, bool backward, int64_t phase) {
  return backward ? backward_sweep(s, phase) : forward_sweep(s);
}
