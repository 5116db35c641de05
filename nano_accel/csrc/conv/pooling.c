// Max and average pooling of NHWC images. The argmax is one byte, its place in the window, where
// PyTorch's is eight.
#include "api/conv.h"
#include "arch/threads.h"
#include "arch/vector.h"
#include "conv/window.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// In the backward pass `input` and `output` are their gradients.
typedef struct {
  void *input;
  void *output;
  uint8_t *argmax;  // null for the average
  ConvShape shape;
  bool backward;
  int64_t threads;
} Pooling;

INLINE void store_argmax(uint8_t *to, vint argmax, int64_t lanes) {
  // In two steps: GCC does a single one lane by lane.
  vbyte bytes = CONVERT(CONVERT(argmax, vushort), vbyte);
  if (lanes >= LANES) {
    *(vbyte *)to = bytes;
  } else {
    memcpy(to, &bytes, lanes);
  }
}

INLINE vint load_argmax(const uint8_t *from, int64_t lanes) {
  vbyte bytes = {0};
  memcpy(&bytes, from, min(lanes, LANES));
#if LANES == 8 && defined(__AVX2__)  // GCC 12 converts a portable vector in two halves
  return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)&bytes));
#else
  return (vint)zero_extend(CONVERT(bytes, vushort));
#endif
}

// As in PyTorch, the first of equal values wins, and a NaN wins over all before it.
INLINE void pool_vector(Pooling p, Window w, int64_t position, int64_t c, int64_t lanes,
                        bool is_max) {
  ConvShape s = p.shape;
  vfloat result = (vfloat){0} - (is_max ? __builtin_inff() : 0);
  vint argmax = (vint){0} + (int)(w.rows.begin * s.x.taps + w.columns.begin);
#pragma GCC unroll 3
  for (int64_t i = w.rows.begin; i < w.rows.end; i++) {
#pragma GCC unroll 3
    for (int64_t j = w.columns.begin; j < w.columns.end; j++) {
      int64_t index = (w.corner + i * s.x.size + j) * s.in_channels + c;
      vfloat value = load_partial(p.input, index, lanes, s.bf16);
      __builtin_prefetch(element(p.input, index + s.y.stride * s.x.size * s.in_channels, s.bf16));
      if (is_max) {
        vint wins = (value > result) | is_nan(value);
        result = select_float(wins, value, result);
        argmax = select_int(wins, (vint){0} + (int)(i * s.x.taps + j), argmax);
      } else {
        result += value;
      }
    }
  }
  if (is_max) {
    store_argmax(p.argmax + position + c, argmax, lanes);
  } else {
    result /= (float)taps_of(s);
  }
  store_partial(p.output, position + c, result, lanes, s.bf16);
}

INLINE void pool_window(Pooling p, Window w, int64_t position, bool is_max) {
  int64_t channels = p.shape.in_channels;
  int64_t c = 0;
  for (; c + LANES <= channels; c += LANES) {
    pool_vector(p, w, position, c, LANES, is_max);
  }
  if (c < channels) {
    pool_vector(p, w, position, c, channels - c, is_max);
  }
}

// `pixels` are the output's, counted through the whole batch.
INLINE void forward_pixels(Pooling p, Range pixels, bool is_max) {
  ConvShape s = p.shape;
  Position at = position_of(pixels.begin, s.y.out_size, s.x.out_size);
  for (int64_t n = pixels.begin; n < pixels.end; n++, advance(&at, s.y.out_size, s.x.out_size)) {
    Window w = window_at(s, at.image, at.row, at.column);
    if (length(w.rows) == s.y.taps && length(w.columns) == s.x.taps) {
      Window whole = {w.corner, {0, s.y.taps}, {0, s.x.taps}};  // constants, for the usual windows
      pool_window(p, whole, n * s.in_channels, is_max);
    } else {
      pool_window(p, w, n * s.in_channels, is_max);
    }
  }
}

// The windows that an input pixel lies in.
INLINE Range windows_over(Side s, int64_t position) {
  int64_t padded = position + s.padding;
  return (Range){max(0, padded - s.taps + s.stride) / s.stride,
                 min(s.out_size, padded / s.stride + 1)};
}

// Each input pixel gathers the gradients of its windows, so it is written once.
INLINE void gather_vector(Pooling p, Position at, Range rows, Range columns, int64_t index,
                          int64_t c, int64_t lanes, bool is_max) {
  ConvShape s = p.shape;
  vfloat sum = {0};
  // A constant bound for the usual windows, whose loops then unroll.
  for (int64_t i = 0; i < ceil_div(s.y.taps, s.y.stride) && rows.begin + i < rows.end; i++) {
    for (int64_t j = 0; j < ceil_div(s.x.taps, s.x.stride) && columns.begin + j < columns.end;
         j++) {
      int64_t row = rows.begin + i;
      int64_t column = columns.begin + j;
      int64_t from = ((at.image * s.y.out_size + row) * s.x.out_size + column) * s.in_channels + c;
      int tap = (at.row + s.y.padding - row * s.y.stride) * s.x.taps + at.column + s.x.padding -
                column * s.x.stride;
      vfloat grad = load_partial(p.output, from, lanes, s.bf16);
      if (is_max) {
        sum += (vfloat)((load_argmax(p.argmax + from, lanes) == tap) & (vint)grad);
      } else {
        sum += grad / (float)taps_of(s);
      }
    }
  }
  store_partial(p.input, index + c, sum, lanes, s.bf16);
}

// `pixels` are the input's.
INLINE void backward_pixels(Pooling p, Range pixels, bool is_max) {
  ConvShape s = p.shape;
  int64_t channels = s.in_channels;
  Position at = position_of(pixels.begin, s.y.size, s.x.size);
  for (int64_t n = pixels.begin; n < pixels.end; n++, advance(&at, s.y.size, s.x.size)) {
    Range rows = windows_over(s.y, at.row);
    Range columns = windows_over(s.x, at.column);
    int64_t c = 0;
    for (; c + LANES <= channels; c += LANES) {
      gather_vector(p, at, rows, columns, n * channels, c, LANES, is_max);
    }
    if (c < channels) {
      gather_vector(p, at, rows, columns, n * channels, c, channels - c, is_max);
    }
  }
}

INLINE void pool_as(Pooling p, int64_t thread, bool is_max) {
  ConvShape s = p.shape;
  if (p.backward) {
    backward_pixels(p, split(s.images * s.y.size * s.x.size, thread, p.threads), is_max);
  } else {
    forward_pixels(p, split(s.images * windows_per_image(s), thread, p.threads), is_max);
  }
}

// The usual windows get code of their own, in which these are constants.
INLINE bool try_halving(Pooling p, int64_t thread, int64_t taps, bool is_max) {
  ConvShape s = p.shape;
  if (s.y.taps != taps || s.x.taps != taps || s.y.stride != 2 || s.x.stride != 2 || s.bf16) {
    return false;
  }
  p.shape.y.taps = p.shape.x.taps = taps;
  p.shape.y.stride = p.shape.x.stride = 2;
  p.shape.bf16 = false;
  pool_as(p, thread, is_max);
  return true;
}

static void max_thread(const void *args, int64_t thread) {
  Pooling p = *(const Pooling *)args;
  if (!try_halving(p, thread, 2, true) && !try_halving(p, thread, 3, true)) {
    pool_as(p, thread, true);
  }
}

static void average_thread(const void *args, int64_t thread) {
  Pooling p = *(const Pooling *)args;
  if (!try_halving(p, thread, 2, false)) {
    pool_as(p, thread, false);
  }
}

void KERNEL(max_pool_forward)(const void *input, void *output, uint8_t *argmax, ConvShape shape,
                              int64_t threads) {
  Pooling p = {(void *)input, output, argmax, shape, false, threads};
  parallel_threads(max_thread, &p, threads);
}

void KERNEL(max_pool_backward)(const void *grad_output, const uint8_t *argmax, void *grad_input,
                               ConvShape shape, int64_t threads) {
  Pooling p = {grad_input, (void *)grad_output, (uint8_t *)argmax, shape, true, threads};
  parallel_threads(max_thread, &p, threads);
}

void KERNEL(average_pool_forward)(const void *input, void *output, ConvShape shape,
                                  int64_t threads) {
  Pooling p = {(void *)input, output, NULL, shape, false, threads};
  parallel_threads(average_thread, &p, threads);
}

void KERNEL(average_pool_backward)(const void *grad_output, void *grad_input, ConvShape shape,
                                   int64_t threads) {
  Pooling p = {grad_input, (void *)grad_output, NULL, shape, true, threads};
  parallel_threads(average_thread, &p, threads);
}
