// 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144. Its
// stages are a transform, 36 GEMMs and the inverse transform. The transforms are in float32, and
// the GEMMs may be in int16. A filter of one row has a method of its own.
#include "api/conv.h"
#include "conv/winograd_1d.h"
#include "conv/winograd_by_filter.h"
#include "conv/winograd_by_tile.h"

enum {
  SMALL_PLANE = 64 * 64,  // filters
  LARGE_PLANE = 128 * 128,
};

// Between the two sizes, it pays to store the transformed weight if each thread uses it often.
static bool goes_by_filter(Convolution conv) {
  bool has_many_tiles = tile_count(&conv) >= 3 * BLOCK_TILES * conv.threads;
  return conv.int16 ||
         conv.x.channels * conv.y.channels > (has_many_tiles ? LARGE_PLANE : SMALL_PLANE);
}

static int64_t workspace_bytes(Convolution conv, ConvShape shape, bool sums_weight) {
  if (shape.y.taps == 1) {
    return by_tile_floats(conv, points_for(shape.x.taps), sums_weight) * sizeof(float);
  }
  if (goes_by_filter(conv)) {
    return by_filter_floats(conv, sums_weight) * sizeof(float);
  }
  return by_tile_floats(conv, PLANES, sums_weight) * sizeof(float);
}

// False if it has given up.
static bool convolve(Convolution conv, WeightGradient gradient, float *workspace) {
  int64_t outputs = conv.images * conv.y.height * conv.y.width * conv.y.channels;
  int64_t direct_sums_left = 64 + outputs / OUTPUTS_PER_DIRECT_SUM;
  conv.direct_sums_left = &direct_sums_left;
  gradient.direct_sums_left = &direct_sums_left;
  if (gradient.shape.y.taps == 1) {
    convolve_1d(conv, gradient.shape.x, gradient.grad_weight, workspace);
  } else if (goes_by_filter(conv)) {
    convolve_by_filter(conv, gradient, workspace);
  } else {
    convolve_by_tile(conv, gradient, workspace);
  }
  return direct_sums_left >= 0;
}

static Convolution forward_pass(const void *input, void *output, ConvShape shape, bool int16,
                                int64_t threads) {
  return (Convolution){
      .images = shape.images,
      .x = input_images(input, shape),
      .y = output_images(output, shape),
      .top_padding = shape.y.padding,
      .left_padding = shape.x.padding,
      .int16 = int16,
      .threads = threads,
  };
}

int64_t KERNEL(winograd_forward_workspace)(ConvShape shape, bool int16, int64_t threads) {
  return workspace_bytes(forward_pass(NULL, NULL, shape, int16, threads), shape, false);
}

bool KERNEL(winograd_forward)(const void *input, const float *weight, const float *filters,
                              const float *bias, void *output, ConvShape shape, bool int16,
                              void *workspace, int64_t threads) {
  Convolution conv = forward_pass(input, output, shape, int16, threads);
  conv.weight = weight;
  conv.filters = filters;
  conv.bias = bias;
  return convolve(conv, (WeightGradient){.shape = shape}, workspace);
}

static Convolution backward_pass(const void *grad_output, void *grad_input, ConvShape shape,
                                 bool int16, int64_t threads) {
  return (Convolution){
      .images = shape.images,
      .x = output_images(grad_output, shape),
      .y = input_images(grad_input, shape),
      .top_padding = shape.y.taps - 1 - shape.y.padding,
      .left_padding = (shape.x.taps - 1) * shape.x.dilation - shape.x.padding,
      .backward = true,
      .int16 = int16,
      .threads = threads,
  };
}

int64_t KERNEL(winograd_backward_workspace)(float *grad_weight, ConvShape shape, bool int16,
                                            int64_t threads) {
  return workspace_bytes(backward_pass(NULL, NULL, shape, int16, threads), shape, grad_weight);
}

bool KERNEL(winograd_backward)(const void *input, const float *weight, const float *filters,
                               const void *grad_output, void *grad_input, float *grad_weight,
                               ConvShape shape, bool int16, void *workspace, int64_t threads) {
  Convolution conv = backward_pass(grad_output, grad_input, shape, int16, threads);
  conv.weight = weight;
  conv.filters = filters;
  conv.forward_input = input_images(grad_weight ? input : NULL, shape);
  return convolve(conv, (WeightGradient){input, grad_output, grad_weight, shape}, workspace);
}

int64_t KERNEL(winograd_filters)(const float *weight, float *filters, ConvShape shape,
                                 bool backward, bool int16, int64_t threads) {
  Convolution conv = (backward ? backward_pass : forward_pass)(NULL, NULL, shape, int16, threads);
  conv.weight = weight;
  if (shape.y.taps == 1) {
    if (filters) {
      Sequences s = {.conv = conv, .taps = shape.x.taps, .filters = filters};
      parallel_threads(transform_filters_1d_thread, &s, threads);
    }
    return points_for(shape.x.taps) * filter_plane_stride(&conv);
  }
  if (goes_by_filter(conv)) {
    conv.buffers = filters;
    if (filters) {
      parallel_tasks(store_slice_task, &conv, panels_of(&conv) * slices_of(conv.x), threads);
    }
    return stored_offset(&conv, panels_of(&conv), 0);
  }
  if (filters) {
    parallel_threads(transform_filters_thread, &(ByTile){.conv = conv, .filters = filters},
                     threads);
  }
  return PLANES * filter_plane_stride(&conv);
}
