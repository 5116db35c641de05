// Depthwise convolution: each channel has a filter of its own. It computes in float32.
#include "api/conv.h"
#include "arch/threads.h"
#include "arch/vector.h"
#include "conv/window.h"

typedef struct {
  const void *input;
  const float *weight;
  const float *bias;
  void *output;
  ConvShape shape;
  long threads;
} Forward;

// `row` counts the output's rows through the whole batch.
INLINE void forward_row(Forward f, long row, bool bf16) {
  ConvShape s = f.shape;
  long channels = s.in_channels;
  for (long column = 0; column < s.out_width; column++) {
    Window w = window_at(s, row / s.out_height, row % s.out_height, column);
    for (long c = 0; c < channels; c += LANES) {
      vfloat sum = f.bias ? load_f32(f.bias + c) : (vfloat){0};
      for (long i = w.rows.begin; i < w.rows.end; i++) {
        for (long j = w.columns.begin; j < w.columns.end; j++) {
          vfloat x = load(f.input, (w.corner + i * s.width + j) * channels + c, bf16);
          sum += x * load_f32(f.weight + (i * s.kernel_size + j) * channels + c);
        }
      }
      store(f.output, (row * s.out_width + column) * channels + c, sum, bf16);
    }
  }
}

static void forward_thread(const void *args, long thread) {
  Forward f = *(const Forward *)args;
  Range rows = split(f.shape.images * f.shape.out_height, thread, f.threads);
  for (long row = rows.begin; row < rows.end; row++) {
    if (f.shape.bf16) {
      forward_row(f, row, true);
    } else {
      forward_row(f, row, false);
    }
  }
}

void KERNEL(depthwise_forward)(const void *input, const float *weight, const float *bias,
                               void *output, ConvShape shape, long threads) {
  parallel_threads(forward_thread, &(Forward){input, weight, bias, output, shape, threads},
                   threads);
}

typedef struct {
  const void *input;
  const float *weight;
  const void *grad_output;
  void *grad_input;
  float *grad_weights;
  ConvShape shape;
  float *image_sums;  // an image for each thread
  long threads;
} Backward;

// Adds one image's gradients to `grad_input` and `grad_weight`.
INLINE void backward_image(Backward b, long image, float *grad_input, float *grad_weight,
                           bool bf16) {
  ConvShape s = b.shape;
  long channels = s.in_channels;
  const void *input = element(b.input, image * image_size(s), bf16);
  long position = image * windows_per_image(s) * channels;
  for (long row = 0; row < s.out_height; row++) {
    for (long column = 0; column < s.out_width; column++, position += channels) {
      Window w = window_at(s, 0, row, column);
      for (long i = w.rows.begin; i < w.rows.end; i++) {
        for (long j = w.columns.begin; j < w.columns.end; j++) {
          for (long c = 0; c < channels; c += LANES) {
            long pixel = (w.corner + i * s.width + j) * channels + c;
            long tap = (i * s.kernel_size + j) * channels + c;
            vfloat grad = load(b.grad_output, position + c, bf16);
            *(vfloat *)(grad_input + pixel) += grad * load_f32(b.weight + tap);
            *(vfloat *)(grad_weight + tap) += grad * load(input, pixel, bf16);
          }
        }
      }
    }
  }
}

static void backward_thread(const void *args, long thread) {
  Backward b = *(const Backward *)args;
  long values = image_size(b.shape);
  float *sums = b.image_sums + thread * values;
  float *grad_weight = b.grad_weights + thread * window_size(b.shape);
  memset(grad_weight, 0, window_size(b.shape) * sizeof(float));
  Range images = split(b.shape.images, thread, b.threads);
  for (long image = images.begin; image < images.end; image++) {
    memset(sums, 0, values * sizeof(float));
    if (b.shape.bf16) {
      backward_image(b, image, sums, grad_weight, true);
    } else {
      backward_image(b, image, sums, grad_weight, false);
    }
    for (long i = 0; i < values; i += LANES) {
      store(b.grad_input, image * values + i, load_f32(sums + i), b.shape.bf16);
    }
  }
}

long KERNEL(depthwise_backward_workspace)(ConvShape shape, long threads) {
  return threads * image_size(shape) * sizeof(float);
}

void KERNEL(depthwise_backward)(const void *input, const float *weight, const void *grad_output,
                                void *grad_input, float *grad_weights, ConvShape shape,
                                void *workspace, long threads) {
  Backward b = {input, weight, grad_output, grad_input, grad_weights, shape, workspace, threads};
  parallel_threads(backward_thread, &b, threads);
}
