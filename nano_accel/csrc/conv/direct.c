// Direct convolution, for images with a few channels, as a network's first layer has. Each thread
// copies an image into a buffer with zero padding, in which a tap is one offset. It computes in
// float32.
#include "api/conv.h"
#include "arch/threads.h"
#include "arch/vector.h"
#include "conv/window.h"

enum {
  TILE_PIXELS = 8,  // of a row, that are computed together
  TILE_TAPS = 9,    // whose gradients are summed together
};

// The workspace holds a padded image for each thread, and then the taps' offsets.
typedef struct {
  ConvShape shape;
  float *padded_images;
  const long *offsets;  // filled up with zeros to whole tiles
  long threads;
} Layout;

// A row has room for a last tile that sticks out, and for a last whole vector.
INLINE long padded_row(ConvShape s) {
  return (s.width + 2 * s.padding + TILE_PIXELS * s.stride) * s.in_channels + LINE_FLOATS;
}

INLINE long padded_size(ConvShape s) {
  return round_up((s.height + 2 * s.padding) * padded_row(s), LINE_FLOATS);
}

static long workspace_bytes(ConvShape s, long threads) {
  return threads * padded_size(s) * sizeof(float) +
         round_up(window_size(s), TILE_TAPS) * sizeof(long);
}

static Layout lay_out(ConvShape s, float *workspace, long threads) {
  long *offsets = (long *)(workspace + threads * padded_size(s));
  long row_taps = s.kernel_size * s.in_channels;
  for (long tap = 0; tap < round_up(window_size(s), TILE_TAPS); tap++) {
    offsets[tap] = tap < window_size(s) ? tap / row_taps * padded_row(s) + tap % row_taps : 0;
  }
  return (Layout){s, workspace, offsets, threads};
}

static float *zeroed_buffer(Layout layout, long thread) {
  long size = padded_size(layout.shape);
  return memset(layout.padded_images + thread * size, 0, size * sizeof(float));
}

static void pad_image(const void *input, ConvShape s, long image, float *padded) {
  long values = s.width * s.in_channels;
  for (long y = 0; y < s.height; y++) {
    float *to = padded + (y + s.padding) * padded_row(s) + s.padding * s.in_channels;
    for (long x = 0; x < values; x += LANES) {
      store_f32(to + x,
                load_partial(input, (image * s.height + y) * values + x, values - x, s.bf16));
    }
  }
}

typedef struct {
  const void *input;
  const float *weight;
  const float *bias;
  void *output;
  Layout layout;
} Forward;

NOINLINE void forward_image(Forward f, const float *padded, long image) {
  ConvShape s = f.layout.shape;
  long taps = window_size(s);
  long step = s.stride * s.in_channels;
  for (long row = 0; row < s.out_height; row++) {
    for (long column = 0; column < s.out_width; column += TILE_PIXELS) {
      const float *corner = padded + row * s.stride * padded_row(s) + column * step;
      long pixel = (image * s.out_height + row) * s.out_width + column;
      for (long c = 0; c < s.out_channels; c += LANES) {
        vfloat bias = f.bias ? load_f32(f.bias + c) : (vfloat){0};
        vfloat sums[TILE_PIXELS];
        UNROLL
        for (int i = 0; i < TILE_PIXELS; i++) {
          sums[i] = bias;
        }
        for (long tap = 0; tap < taps; tap++) {
          vfloat weight = load_f32(f.weight + tap * s.out_channels + c);
          UNROLL
          for (int i = 0; i < TILE_PIXELS; i++) {
            sums[i] += corner[f.layout.offsets[tap] + i * step] * weight;
          }
        }
        UNROLL
        for (int i = 0; i < TILE_PIXELS; i++) {
          if (column + i < s.out_width) {
            store(f.output, (pixel + i) * s.out_channels + c, sums[i], s.bf16);
          }
        }
      }
    }
  }
}

static void forward_thread(const void *args, long thread) {
  const Forward *f = args;
  float *padded = zeroed_buffer(f->layout, thread);
  Range images = split(f->layout.shape.images, thread, f->layout.threads);
  for (long image = images.begin; image < images.end; image++) {
    pad_image(f->input, f->layout.shape, image, padded);
    forward_image(*f, padded, image);
  }
}

long KERNEL(direct_forward_workspace)(ConvShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(direct_forward)(const void *input, const float *weight, const float *bias, void *output,
                            ConvShape shape, void *workspace, long threads) {
  Forward f = {input, weight, bias, output, lay_out(shape, workspace, threads)};
  parallel_threads(forward_thread, &f, threads);
}

typedef struct {
  const void *input;
  const void *grad_output;
  float *grad_weights;
  Layout layout;
} Backward;

NOINLINE void backward_image(Backward b, const float *padded, long image, float *grad_weight) {
  ConvShape s = b.layout.shape;
  long taps = window_size(s);
  long step = s.stride * s.in_channels;
  for (long c = 0; c < s.out_channels; c += LANES) {
    for (long tap = 0; tap < taps; tap += TILE_TAPS) {
      vfloat sums[TILE_TAPS] = {0};
      long position = image * windows_per_image(s) * s.out_channels + c;
      for (long row = 0; row < s.out_height; row++) {
        for (long column = 0; column < s.out_width; column++, position += s.out_channels) {
          const float *corner = padded + row * s.stride * padded_row(s) + column * step;
          vfloat grad = load(b.grad_output, position, s.bf16);
          UNROLL
          for (int i = 0; i < TILE_TAPS; i++) {
            sums[i] += corner[b.layout.offsets[tap + i]] * grad;
          }
        }
      }
      UNROLL
      for (int i = 0; i < TILE_TAPS; i++) {
        if (tap + i < taps) {
          *(vfloat *)(grad_weight + (tap + i) * s.out_channels + c) += sums[i];
        }
      }
    }
  }
}

static void backward_thread(const void *args, long thread) {
  const Backward *b = args;
  ConvShape s = b->layout.shape;
  long weights = window_size(s) * s.out_channels;
  float *grad_weight = memset(b->grad_weights + thread * weights, 0, weights * sizeof(float));
  float *padded = zeroed_buffer(b->layout, thread);
  Range images = split(s.images, thread, b->layout.threads);
  for (long image = images.begin; image < images.end; image++) {
    pad_image(b->input, s, image, padded);
    backward_image(*b, padded, image, grad_weight);
  }
}

long KERNEL(direct_backward_weight_workspace)(ConvShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(direct_backward_weight)(const void *input, const void *grad_output, float *grad_weights,
                                    ConvShape shape, void *workspace, long threads) {
  Backward b = {input, grad_output, grad_weights, lay_out(shape, workspace, threads)};
  parallel_threads(backward_thread, &b, threads);
}
