// Max pooling of NHWC images. The argmax is one byte, its place in the window, where PyTorch's is
// eight.
#include "api/conv.h"
#include "arch/threads.h"
#include "arch/vector.h"

// In the backward pass `input` and `output` are their gradients.
typedef struct {
  void *input;
  void *output;
  uint8_t *argmax;
  ConvShape shape;
  long threads;
} MaxPool;

// The usual window gets code of its own, in which these are constants.
INLINE bool is_2x2(ConvShape s) {
  return s.kernel_size == 2 && s.stride == 2 && s.padding == 0;
}

INLINE MaxPool as_2x2(MaxPool p, bool bf16) {
  p.shape.kernel_size = 2;
  p.shape.stride = 2;
  p.shape.padding = 0;
  p.shape.bf16 = bf16;
  return p;
}

// The taps, along one side, of a window that starts at `start` and are inside the image.
INLINE Range taps_inside(ConvShape s, long start, long side) {
  if (!s.padding) {
    return (Range){0, s.kernel_size};
  }
  return (Range){max(0, -start), min(s.kernel_size, side - start)};
}

// As in PyTorch, the first of equal values wins, and a NaN wins over all before it.
INLINE void forward_row(MaxPool p, long row) {
  ConvShape s = p.shape;
  long channels = s.in_channels;
  long image = row / s.out_height;
  long top = row % s.out_height * s.stride - s.padding;
  Range rows = taps_inside(s, top, s.height);
  for (long column = 0; column < s.out_width; column++) {
    long left = column * s.stride - s.padding;
    Range columns = taps_inside(s, left, s.width);
    long corner = ((image * s.height + top) * s.width + left) * channels;
    long position = (row * s.out_width + column) * channels;
    for (long c = 0; c < channels; c += LANES) {
      vfloat best = (vfloat){0} - __builtin_inff();
      vint argmax = (vint){0} + (int)(rows.begin * s.kernel_size + columns.begin);
      UNROLL_TWICE
      for (long i = rows.begin; i < rows.end; i++) {
        UNROLL_TWICE
        for (long j = columns.begin; j < columns.end; j++) {
          long index = corner + (i * s.width + j) * channels + c;
          vfloat value = load(p.input, index, s.bf16);
          __builtin_prefetch(element(p.input, index + s.stride * s.width * channels, s.bf16));
          vint wins = (value > best) | is_nan(value);
          best = select_float(wins, value, best);
          argmax = select_int(wins, (vint){0} + (int)(i * s.kernel_size + j), argmax);
        }
      }
      store(p.output, position + c, best, s.bf16);
      // In two steps: GCC does a single one lane by lane.
      *(vbyte *)(p.argmax + position + c) = CONVERT(CONVERT(argmax, vushort), vbyte);
    }
  }
}

// Each input pixel gathers the gradients of the windows that it won, so it is written once.
INLINE void backward_row(MaxPool p, long input_row) {
  ConvShape s = p.shape;
  long channels = s.in_channels;
  long image = input_row / s.height;
  long y = input_row % s.height + s.padding;
  bool overlap = s.kernel_size > s.stride;  // or else a pixel is in one window at most
  Range rows = {max(0, y - s.kernel_size + s.stride) / s.stride,
                min(s.out_height, y / s.stride + 1)};
  Range columns = {0, 0};
  for (long x = s.padding; x < s.width + s.padding; x++) {
    while (columns.begin * s.stride + s.kernel_size <= x) {
      columns.begin++;
    }
    while (columns.end < s.out_width && columns.end * s.stride <= x) {
      columns.end++;
    }
    for (long c = 0; c < channels; c += LANES) {
      vfloat sum = {0};
      for (long row = rows.begin; row < rows.end; row++) {
        for (long column = columns.begin; column < columns.end; column++) {
          long index = ((image * s.out_height + row) * s.out_width + column) * channels + c;
          vint argmax = (vint)zero_extend(CONVERT(*(const vbyte *)(p.argmax + index), vushort));
          int tap = (y - row * s.stride) * s.kernel_size + x - column * s.stride;
          sum += (vfloat)((argmax == tap) & (vint)load(p.output, index, s.bf16));
          if (!overlap) {
            break;
          }
        }
        if (!overlap) {
          break;
        }
      }
      store(p.input, (input_row * s.width + x - s.padding) * channels + c, sum, s.bf16);
    }
  }
}

static void forward_thread(const void *args, long thread) {
  MaxPool p = *(const MaxPool *)args;
  Range rows = split(p.shape.images * p.shape.out_height, thread, p.threads);
  for (long row = rows.begin; row < rows.end; row++) {
    if (!is_2x2(p.shape)) {
      forward_row(p, row);
    } else if (p.shape.bf16) {
      forward_row(as_2x2(p, true), row);
    } else {
      forward_row(as_2x2(p, false), row);
    }
  }
}

static void backward_thread(const void *args, long thread) {
  MaxPool p = *(const MaxPool *)args;
  Range rows = split(p.shape.images * p.shape.height, thread, p.threads);
  for (long row = rows.begin; row < rows.end; row++) {
    if (!is_2x2(p.shape)) {
      backward_row(p, row);
    } else if (p.shape.bf16) {
      backward_row(as_2x2(p, true), row);
    } else {
      backward_row(as_2x2(p, false), row);
    }
  }
}

void KERNEL(max_pool_forward)(const void *input, void *output, uint8_t *argmax, ConvShape shape,
                              long threads) {
  MaxPool p = {(void *)input, output, argmax, shape, threads};
  parallel_threads(forward_thread, &p, threads);
}

void KERNEL(max_pool_backward)(const void *grad_output, const uint8_t *argmax, void *grad_input,
                               ConvShape shape, long threads) {
  MaxPool p = {grad_input, (void *)grad_output, (uint8_t *)argmax, shape, threads};
  parallel_threads(backward_thread, &p, threads);
}
