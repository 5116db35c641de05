// Convolution of any size and stride as a GEMM. Each thread expands a chunk of windows at a time
// into rows that stay in its cache. Windows are numbered through the whole batch.
#include "api/conv.h"
#include "arch/threads.h"
#include "conv/window.h"
#include "gemm/gemm.h"

enum {
  CHUNK = 240,  // enough windows to pay for packing the weight, and few enough to stay in cache
};

static void im2col(const void *input, ConvShape s, int64_t first, int64_t count, void *rows) {
  int64_t pixel_bytes = s.in_channels * element_size(s.bf16);
  int64_t row_bytes = s.x.taps * pixel_bytes;
  Position p = position_of(first, s.y.out_size, s.x.out_size);
  for (int64_t n = 0; n < count; n++, advance(&p, s.y.out_size, s.x.out_size)) {
    Window w = window_at(s, p.image, p.row, p.column);
    char *to = (char *)rows + n * s.y.taps * row_bytes;
    if (length(w.rows) < s.y.taps || length(w.columns) < s.x.taps) {
      memset(to, 0, s.y.taps * row_bytes);
    }
    for (int64_t i = w.rows.begin; i < w.rows.end && length(w.columns) > 0; i++) {
      const char *from =
          (const char *)input + (w.corner + i * s.x.size + w.columns.begin) * pixel_bytes;
      memcpy(to + i * row_bytes + w.columns.begin * pixel_bytes, from,
             length(w.columns) * pixel_bytes);
    }
  }
}

// Adds each row to the pixels of its window. `sums` begins at `first_image`.
static void col2im(const float *rows, ConvShape s, int64_t first, int64_t count, float *sums,
                   int64_t first_image) {
  Position p = position_of(first, s.y.out_size, s.x.out_size);
  for (int64_t n = 0; n < count; n++, advance(&p, s.y.out_size, s.x.out_size)) {
    Window w = window_at(s, p.image - first_image, p.row, p.column);
    for (int64_t i = w.rows.begin; i < w.rows.end; i++) {
      const float *from = rows + (n * s.y.taps + i) * s.x.taps * s.in_channels;
      float *to = sums + (w.corner + i * s.x.size) * s.in_channels;
      for (int64_t c = w.columns.begin * s.in_channels; c < w.columns.end * s.in_channels;
           c += LANES) {
        *(vfloat *)(to + c) += load_f32(from + c);
      }
    }
  }
}

// The rows of pixels under these windows.
INLINE Prefetch prefetch_windows(const void *input, ConvShape s, int64_t first, int64_t count) {
  int64_t row_bytes = s.x.size * s.in_channels * element_size(s.bf16);
  Position p = position_of(first, s.y.out_size, s.x.out_size);
  const char *top = (const char *)input + (p.image * s.y.size + p.row * s.y.stride) * row_bytes;
  int64_t out_rows = count / s.x.out_size + 1;
  if (s.y.taps == 1) {
    return prefetch_rows(top, out_rows, row_bytes, row_bytes * s.y.stride);
  }
  return prefetch_rows(top, out_rows * s.y.stride, row_bytes, row_bytes);
}

// One thread's part of the workspace.
typedef struct {
  float *gemm;
  float *rows;
  float *sums;
} Buffers;

INLINE int64_t thread_floats(ConvShape s, int64_t sums) {
  return GEMM_WORKSPACE_FLOATS + CHUNK * window_size(s) + sums;
}

INLINE Buffers buffers_of(float *workspace, ConvShape s, int64_t sums, int64_t thread) {
  float *own = workspace + thread * thread_floats(s, sums);
  float *rows = own + GEMM_WORKSPACE_FLOATS;
  return (Buffers){own, rows, rows + CHUNK * window_size(s)};
}

typedef struct {
  const void *input;
  Matrix weight;  // [out][window]
  const float *bias;
  void *output;
  ConvShape shape;
  float *workspace;
  int64_t threads;
} Forward;

static void forward_thread(const void *args, int64_t thread) {
  const Forward *f = args;
  ConvShape s = f->shape;
  Buffers own = buffers_of(f->workspace, s, CHUNK * s.out_channels, thread);
  Range windows = split(s.images * windows_per_image(s), thread, f->threads);
  for (int64_t first = windows.begin; first < windows.end; first += CHUNK) {
    int64_t count = min(CHUNK, windows.end - first);
    im2col(f->input, s, first, count, own.rows);
    Gemm gemm = {
        .a = row_major(own.rows, window_size(s), s.bf16),
        .b = transposed(f->weight),
        .addend = broadcast_row(f->bias),
        .partial_sums = row_major(own.sums, s.out_channels, false),
        .out = submatrix(row_major(f->output, s.out_channels, s.bf16), first, 0),
        .shape = {.rows = count, .depth = window_size(s), .columns = s.out_channels},
        .bf16_pairs = s.bf16,
    };
    KERNEL(serial_gemm)(&gemm, own.gemm, prefetch_windows(f->input, s, first + count, count));
  }
}

int64_t KERNEL(im2col_forward_workspace)(ConvShape shape, int64_t threads) {
  return threads * thread_floats(shape, CHUNK * shape.out_channels) * sizeof(float);
}

void KERNEL(im2col_forward)(const void *input, const void *weight, bool weight_bf16,
                            const float *bias, void *output, ConvShape shape, void *workspace,
                            int64_t threads) {
  Matrix matrix = row_major(weight, window_size(shape), weight_bf16);
  Forward f = {input, matrix, bias, output, shape, workspace, threads};
  parallel_threads(forward_thread, &f, threads);
}

typedef struct {
  Matrix grad_output;
  Matrix weight;
  void *grad_input;
  ConvShape shape;
  float *workspace;
  int64_t threads;
} BackwardInput;

// The images whose gradients a thread sums at a time.
INLINE int64_t group_size(ConvShape s) {
  return max(CHUNK / windows_per_image(s), 1);
}

static void backward_input_thread(const void *args, int64_t thread) {
  const BackwardInput *b = args;
  ConvShape s = b->shape;
  Buffers own = buffers_of(b->workspace, s, group_size(s) * image_size(s), thread);
  Matrix rows = row_major(own.rows, window_size(s), false);
  Range images = split(s.images, thread, b->threads);
  for (int64_t image = images.begin; image < images.end; image += group_size(s)) {
    int64_t group = min(group_size(s), images.end - image);
    int64_t values = group * image_size(s);
    int64_t end = (image + group) * windows_per_image(s);
    void *grad_input = element(b->grad_input, image * image_size(s), s.bf16);
    memset(own.sums, 0, values * sizeof(float));
    for (int64_t first = image * windows_per_image(s); first < end; first += CHUNK) {
      int64_t count = min(CHUNK, end - first);
      Gemm gemm = {
          .a = submatrix(b->grad_output, first, 0),
          .b = b->weight,
          .partial_sums = rows,
          .out = rows,
          .shape = {.rows = count, .depth = s.out_channels, .columns = window_size(s)},
          .bf16_pairs = s.bf16,
      };
      Prefetch results = prefetch_bytes(grad_input, values * element_size(s.bf16));
      KERNEL(serial_gemm)(&gemm, own.gemm, first + count == end ? results : (Prefetch){0});
      col2im(own.rows, s, first, count, own.sums, image);
    }
    for (int64_t i = 0; i < values; i += LANES) {
      store(grad_input, i, load_f32(own.sums + i), s.bf16);
    }
  }
}

int64_t KERNEL(im2col_backward_input_workspace)(ConvShape shape, int64_t threads) {
  return threads * thread_floats(shape, group_size(shape) * image_size(shape)) * sizeof(float);
}

void KERNEL(im2col_backward_input)(const void *grad_output, const void *weight, bool weight_bf16,
                                   void *grad_input, ConvShape shape, void *workspace,
                                   int64_t threads) {
  BackwardInput b = {
      .grad_output = row_major(grad_output, shape.out_channels, shape.bf16),
      .weight = row_major(weight, window_size(shape), weight_bf16),
      .grad_input = grad_input,
      .shape = shape,
      .workspace = workspace,
      .threads = threads,
  };
  parallel_threads(backward_input_thread, &b, threads);
}

typedef struct {
  const void *input;
  const void *grad_output;
  float *grad_weights;
  ConvShape shape;
  float *workspace;
  int64_t threads;
} BackwardWeight;

static void backward_weight_thread(const void *args, int64_t thread) {
  const BackwardWeight *b = args;
  ConvShape s = b->shape;
  Buffers own = buffers_of(b->workspace, s, 0, thread);
  int64_t weights = window_size(s) * s.out_channels;
  Matrix sums = row_major(b->grad_weights + thread * weights, s.out_channels, false);
  memset((void *)sums.data, 0, weights * sizeof(float));
  Range windows = split(s.images * windows_per_image(s), thread, b->threads);
  for (int64_t first = windows.begin; first < windows.end; first += CHUNK) {
    int64_t count = min(CHUNK, windows.end - first);
    im2col(b->input, s, first, count, own.rows);
    Gemm gemm = {
        .a = transposed(row_major(own.rows, window_size(s), s.bf16)),
        .b = submatrix(row_major(b->grad_output, s.out_channels, s.bf16), first, 0),
        .addend = sums,
        .partial_sums = sums,
        .out = sums,
        .shape = {.rows = window_size(s), .depth = count, .columns = s.out_channels},
        .bf16_pairs = s.bf16,
    };
    KERNEL(serial_gemm)(&gemm, own.gemm, prefetch_windows(b->input, s, first + count, count));
  }
}

int64_t KERNEL(im2col_backward_weight_workspace)(ConvShape shape, int64_t threads) {
  return threads * thread_floats(shape, 0) * sizeof(float);
}

void KERNEL(im2col_backward_weight)(const void *input, const void *grad_output, float *grad_weights,
                                    ConvShape shape, void *workspace, int64_t threads) {
  BackwardWeight b = {input, grad_output, grad_weights, shape, workspace, threads};
  parallel_threads(backward_weight_thread, &b, threads);
}
