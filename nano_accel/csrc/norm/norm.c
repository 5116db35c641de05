// A norm of NHWC images with its activation and its residual: one sweep forward, and two backward.
#include "arch/vector_math.h"
#include "norm/sweep.h"

enum {
  NONE,
  RELU,
  OPEN_CLAMP,
  SILU,
  HARDSWISH,
  LEAKY
};

typedef struct {
  Sweep sweep;
  NormLayer layer;
  Pixels grad_output;
  const float *corrections;
  Pixels result;
} Job;

// Each activation has code of its own.
#define TASK(name, body)                                             \
  static void name(const void *args, int64_t task, int64_t thread) { \
    Job job = *(const Job *)args;                                    \
    switch (job.layer.activation.kind) {                             \
      case NONE:                                                     \
        return body(job, task, NONE);                                \
      case RELU:                                                     \
        return body(job, task, RELU);                                \
      case OPEN_CLAMP:                                               \
        return body(job, task, OPEN_CLAMP);                          \
      case SILU:                                                     \
        return body(job, task, SILU);                                \
      case LEAKY:                                                    \
        return body(job, task, LEAKY);                               \
      default:                                                       \
        return body(job, task, HARDSWISH);                           \
    }                                                                \
  }

INLINE vfloat activated(Activation a, int kind, vfloat slope, vfloat x) {
  switch (kind) {
    case RELU:
    case OPEN_CLAMP:
      return vclamp(x, splat(a.low), splat(a.high));
    case SILU:
      return x * vsigmoid(x);
    case HARDSWISH:
      return vhardswish(x);
    case LEAKY:
      return select_float(x > 0, x, x * slope);
  }
  return x;
}

INLINE vfloat before_activation(Activation a, int kind, vfloat slope, vfloat x, vfloat grad) {
  switch (kind) {
    case RELU:
      return vabove(x, splat(a.low), grad);
    case OPEN_CLAMP:
      return vbetween(x, splat(a.low), splat(a.high), grad);
    case SILU:
      return vsilu_derivative(x) * grad;
    case HARDSWISH:
      return vhardswish_backward(x, grad);
    case LEAKY:
      return select_float(x > 0, grad, grad * slope);
  }
  return grad;
}

// For some channels.
typedef struct {
  vfloat mean;
  vfloat scale;
  vfloat shift;
  vfloat slope;
} Coefficients;

// `table` is [rows][images][channels].
INLINE vfloat by_channel(const float *table, int64_t row, NormShape s, int64_t image, int64_t c) {
  return load_partial(table, (row * s.images + image) * s.channels + c, s.channels - c, false);
}

INLINE Coefficients coefficients_of(NormLayer l, NormShape s, int64_t image, int64_t c, int kind) {
  bool is_given = kind == LEAKY && l.slopes;
  return (Coefficients){by_channel(l.coefficients, 0, s, image, c),
                        by_channel(l.coefficients, 1, s, image, c),
                        by_channel(l.coefficients, 2, s, image, c),
                        is_given ? by_channel(l.slopes, 0, s, 0, c) : splat(l.activation.low)};
}

// What the activation is given.
INLINE vfloat normalised(NormLayer l, Coefficients k, vfloat centred, int64_t pixel, int64_t c,
                         int64_t left) {
  vfloat y = centred * k.scale + k.shift;
  if (l.activation.follows_residual) {
    y += load_pixel(l.residual, pixel, c, left);
  }
  return y;
}

INLINE void forward(Job j, int64_t task, int kind) {
  NormShape s = j.sweep.shape;
  NormLayer l = j.layer;
  Range pixels = pixels_of(j.sweep, task);
  int64_t image = task / j.sweep.parts;
  bool adds_last = l.residual.data && !l.activation.follows_residual;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel++) {
    for (int64_t c = 0, left = s.channels; left > 0; c += LANES, left -= LANES) {
      Coefficients k = coefficients_of(l, s, image, c, kind);
      vfloat centred = load_pixel(l.input, pixel, c, left) - k.mean;
      vfloat y = activated(l.activation, kind, k.slope, normalised(l, k, centred, pixel, c, left));
      if (adds_last) {
        y += load_pixel(l.residual, pixel, c, left);
      }
      store_pixel(j.result, pixel, c, left, y);
    }
  }
}

TASK(forward_task, forward)

void KERNEL(norm_forward)(NormLayer layer, Pixels output, NormShape shape, int64_t threads) {
  Job job = {sweep_of(shape, NULL, threads), layer, .result = output};
  run_sweep(forward_task, &job, job.sweep);
}

INLINE void gradient_sums(Job j, int64_t task, int kind) {
  NormShape s = j.sweep.shape;
  NormLayer l = j.layer;
  Range pixels = pixels_of(j.sweep, task);
  int64_t image = task / j.sweep.parts;
  double *sums = zeroed_sums(j.sweep, task);
  for (int64_t first = pixels.begin; first < pixels.end; first += BLOCK_PIXELS) {
    int64_t end = min(pixels.end, first + BLOCK_PIXELS);
    for (int64_t c = 0, left = s.channels; left > 0; c += LANES, left -= LANES) {
      Coefficients k = coefficients_of(l, s, image, c, kind);
      vfloat of_scale = {0};
      vfloat of_shift = {0};
      vfloat of_slope = {0};
      for (int64_t pixel = first; pixel < end; pixel++) {
        prefetch_next_block(l.input, pixel, c);
        prefetch_next_block(j.grad_output, pixel, c);
        vfloat centred = load_pixel(l.input, pixel, c, left) - k.mean;
        vfloat y = normalised(l, k, centred, pixel, c, left);
        vfloat grad = load_pixel(j.grad_output, pixel, c, left);
        if (kind == LEAKY) {
          of_slope += select_float(y > 0, (vfloat){0}, y * grad);
        }
        grad = before_activation(l.activation, kind, k.slope, y, grad);
        of_scale += centred * grad;
        of_shift += grad;
        if (j.result.data) {
          prefetch_next_block(l.residual, pixel, c);
          prefetch_next_block(j.result, pixel, c);
          store_pixel(j.result, pixel, c, left, grad);
        }
      }
      add_widened(sums + c, of_scale);
      add_widened(sums + j.sweep.row + c, of_shift);
      if (kind == LEAKY) {
        add_widened(sums + 2 * j.sweep.row + c, of_slope);
      }
    }
  }
}

TASK(gradient_sums_task, gradient_sums)

int64_t KERNEL(norm_gradient_sums_workspace)(NormShape shape, int64_t threads) {
  return sums_bytes(shape, threads);
}

void KERNEL(norm_gradient_sums)(NormLayer layer, Pixels grad_output, Pixels grad_norm, float *sums,
                                NormShape shape, void *workspace, int64_t threads) {
  Job job = {sweep_of(shape, workspace, threads), layer, grad_output, .result = grad_norm};
  run_sweep(gradient_sums_task, &job, job.sweep);
  for (int64_t image = 0; image < shape.images; image++) {
    const double *total = total_of(job.sweep, image);
    for (int64_t n = 0; n < SUMS; n++) {
      for (int64_t c = 0; c < shape.channels; c++) {
        sums[(n * shape.images + image) * shape.channels + c] = total[n * job.sweep.row + c];
      }
    }
  }
}

INLINE void input_gradient(Job j, int64_t task, int kind) {
  NormShape s = j.sweep.shape;
  NormLayer l = j.layer;
  Range pixels = pixels_of(j.sweep, task);
  int64_t image = task / j.sweep.parts;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel++) {
    for (int64_t c = 0, left = s.channels; left > 0; c += LANES, left -= LANES) {
      Coefficients k = coefficients_of(l, s, image, c, kind);
      vfloat centred = load_pixel(l.input, pixel, c, left) - k.mean;
      vfloat grad =
          before_activation(l.activation, kind, k.slope, normalised(l, k, centred, pixel, c, left),
                            load_pixel(j.grad_output, pixel, c, left));
      grad *= k.scale;
      if (j.corrections) {
        grad += centred * by_channel(j.corrections, 0, s, image, c) +
                by_channel(j.corrections, 1, s, image, c);
      }
      store_pixel(j.result, pixel, c, left, grad);
    }
  }
}

TASK(input_gradient_task, input_gradient)

void KERNEL(norm_input_gradient)(NormLayer layer, Pixels grad_output, const float *corrections,
                                 Pixels grad_input, NormShape shape, int64_t threads) {
  Job job = {sweep_of(shape, NULL, threads), layer, grad_output, corrections, grad_input};
  run_sweep(input_gradient_task, &job, job.sweep);
}
