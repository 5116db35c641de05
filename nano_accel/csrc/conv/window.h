// The windows that a convolution slides over NHWC images.
#pragma once

#include "api/conv.h"
#include "arch/base.h"

// The index of a window's top left pixel, which may be in the padding, and which of its taps are
// inside the image.
typedef struct {
  long corner;
  Range rows;
  Range columns;
} Window;

INLINE Window window_at(ConvShape s, long image, long row, long column) {
  long y = row * s.stride - s.padding;
  long x = column * s.stride - s.padding;
  return (Window){
      .corner = (image * s.height + y) * s.width + x,
      .rows = {max(0, -y), min(s.kernel_size, s.height - y)},
      .columns = {max(0, -x), min(s.kernel_size, s.width - x)},
  };
}

// The values in one image of the input.
INLINE long image_size(ConvShape s) {
  return s.height * s.width * s.in_channels;
}

// The values under one window.
INLINE long window_size(ConvShape s) {
  return s.kernel_size * s.kernel_size * s.in_channels;
}

INLINE long windows_per_image(ConvShape s) {
  return s.out_height * s.out_width;
}
