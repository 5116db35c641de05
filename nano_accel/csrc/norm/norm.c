// BatchNorm and GroupNorm of NHWC images. PyTorch's NHWC kernels add up all the pixels in float32,
// and round up to 40 times as much as its NCHW ones. These add up in float64.
//
// Vectors may reach past the last channel, into the next pixel: those lanes are never used.
#include "api/norm.h"

#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK_PIXELS = 32,  // that are summed in float32 before the sum goes on in float64
};

// result = (x - MEAN) * SCALE + SHIFT, plus grad_output * GRAD_SCALE in the backward pass.
enum {
  MEAN,
  SCALE,
  SHIFT,
  GRAD_SCALE,
  COEFFICIENTS
};

typedef struct {
  NormShape shape;
  long row;             // the channels, padded to whole vectors
  long parts;           // of an image, so that every thread has one
  double *sums;         // [images][parts][2][row]
  float *coefficients;  // [images][COEFFICIENTS][row]
  long threads;
} Norm;

static Norm plan(NormShape s, double *workspace, long threads) {
  long row = round_up(s.channels, LANES);
  long parts = s.images % threads && s.images < 4 * threads ? threads : 1;
  float *coefficients = workspace ? (float *)(workspace + s.images * parts * 2 * row) : NULL;
  return (Norm){s, row, parts, workspace, coefficients, threads};
}

static long workspace_bytes(NormShape shape, long threads) {
  Norm n = plan(shape, NULL, threads);
  return shape.images * n.row * (2 * n.parts * sizeof(double) + COEFFICIENTS * sizeof(float));
}

INLINE double *sums_of(Norm n, long image) {
  return n.sums + image * n.parts * 2 * n.row;
}

INLINE float *coefficient(Norm n, long image, int which) {
  return n.coefficients + (image * COEFFICIENTS + which) * n.row;
}

// Parts and pixels are counted through all the images.
INLINE Range pixels_of(Norm n, long part) {
  long first = part / n.parts * n.shape.pixels;
  Range within = split(n.shape.pixels, part % n.parts, n.parts);
  return (Range){first + within.begin, first + within.end};
}

// One sweep over the pixels.
typedef struct {
  Norm norm;
  const void *input;
  const void *grad_output;  // null in the forward pass
  void *result;
} Sweep;

#define SPECIALISED(function, sweep, part)                \
  do {                                                    \
    if ((sweep).grad_output && (sweep).norm.shape.bf16) { \
      function(sweep, part, true, true);                  \
    } else if ((sweep).grad_output) {                     \
      function(sweep, part, true, false);                 \
    } else if ((sweep).norm.shape.bf16) {                 \
      function(sweep, part, false, true);                 \
    } else {                                              \
      function(sweep, part, false, false);                \
    }                                                     \
  } while (0)

INLINE void reduce_part(Sweep s, long part, bool backward, bool bf16) {
  Norm n = s.norm;
  long channels = n.shape.channels;
  double *sums = memset(n.sums + part * 2 * n.row, 0, 2 * n.row * sizeof(double));
  const float *mean = coefficient(n, part / n.parts, MEAN);
  Range pixels = pixels_of(n, part);
  for (long first = pixels.begin; first < pixels.end; first += BLOCK_PIXELS) {
    long count = min(BLOCK_PIXELS, pixels.end - first);
    long end = (first + count) * channels;
    for (long c = 0; c < channels; c += LANES) {
      long i = first * channels + c;
      // Squares are taken around a nearby value, or a large mean would swallow the variance.
      vfloat centre = backward ? load_f32(mean + c) : load_partial(s.input, i, end - i, bf16);
      vfloat linear = {0};
      vfloat quadratic = {0};
      for (; i < end; i += channels) {
        __builtin_prefetch(element(s.input, i + BLOCK_PIXELS * channels, bf16));
        if (backward) {
          __builtin_prefetch(element(s.grad_output, i + BLOCK_PIXELS * channels, bf16));
        }
        vfloat centred = load_partial(s.input, i, end - i, bf16) - centre;
        vfloat other = backward ? load_partial(s.grad_output, i, end - i, bf16) : centred;
        linear += other;
        quadratic += other * centred;
      }
      vdouble sum = CONVERT(linear, vdouble);
      vdouble sum_of_products = CONVERT(quadratic, vdouble);
      if (!backward) {
        vdouble shift = CONVERT(centre, vdouble) - CONVERT(load_f32(mean + c), vdouble);
        sum_of_products += shift * (2 * sum + (double)count * shift);
        sum += (double)count * shift;
      }
      *(vdouble *)(sums + c) += sum;
      *(vdouble *)(sums + n.row + c) += sum_of_products;
    }
  }
}

static void reduce_thread(const void *args, long thread) {
  Sweep s = *(const Sweep *)args;
  Range parts = split(s.norm.shape.images * s.norm.parts, thread, s.norm.threads);
  for (long part = parts.begin; part < parts.end; part++) {
    SPECIALISED(reduce_part, s, part);
  }
}

// Fills each image's `sums_of` with the sums of x - MEAN and its square; or, with a gradient g,
// with those of g and g (x - MEAN).
static void reduce(Norm n, const void *input, const void *grad_output) {
  parallel_threads(reduce_thread, &(Sweep){n, input, grad_output, NULL}, n.threads);
  for (long image = 0; image < n.shape.images; image++) {
    double *sums = sums_of(n, image);
    for (long part = 1; part < n.parts; part++) {
      for (long c = 0; c < 2 * n.row; c++) {
        sums[c] += sums[part * 2 * n.row + c];
      }
    }
  }
}

INLINE void apply_part(Sweep s, long part, bool backward, bool bf16) {
  Norm n = s.norm;
  long channels = n.shape.channels;
  const float *mean = coefficient(n, part / n.parts, MEAN);
  const float *scale = coefficient(n, part / n.parts, SCALE);
  const float *shift = coefficient(n, part / n.parts, SHIFT);
  const float *grad_scale = coefficient(n, part / n.parts, GRAD_SCALE);
  Range pixels = pixels_of(n, part);
  long end = pixels.end * channels;
  for (long pixel = pixels.begin * channels; pixel < end; pixel += channels) {
    for (long c = 0; c < channels; c += LANES) {
      long i = pixel + c;
      vfloat centred = load_partial(s.input, i, end - i, bf16) - load_f32(mean + c);
      vfloat y = centred * load_f32(scale + c) + load_f32(shift + c);
      if (backward) {
        y += load_partial(s.grad_output, i, end - i, bf16) * load_f32(grad_scale + c);
      }
      store_partial(s.result, i, y, end - i, bf16);
    }
  }
}

static void apply_thread(const void *args, long thread) {
  Sweep s = *(const Sweep *)args;
  Range parts = split(s.norm.shape.images * s.norm.parts, thread, s.norm.threads);
  for (long part = parts.begin; part < parts.end; part++) {
    SPECIALISED(apply_part, s, part);
  }
}

static void apply_coefficients(Norm n, const void *input, const void *grad_output, void *result) {
  parallel_threads(apply_thread, &(Sweep){n, input, grad_output, result}, n.threads);
}

// Sets MEAN, and the other coefficients to 0.
static void start_coefficients(Norm n, const float *statistics) {
  NormShape s = n.shape;
  memset(n.coefficients, 0, s.images * COEFFICIENTS * n.row * sizeof(float));
  for (long image = 0; image < s.images; image++) {
    memcpy(coefficient(n, image, MEAN), statistics + image * 2 * s.channels,
           s.channels * sizeof(float));
  }
}

INLINE double inverse_std(NormShape s, const float *statistics, long image, long c, double eps) {
  return 1 / __builtin_sqrt(statistics[(2 * image + 1) * s.channels + c] + eps);
}

INLINE void record(double mean, double variance, double count, long c, long channels,
                   float *statistics, RunningStatistics running) {
  statistics[c] = mean;
  statistics[channels + c] = variance;
  if (!running.mean) {
    return;
  }
  double momentum = running.momentum;
  running.mean[c] = momentum * mean + (1 - momentum) * running.mean[c];
  running.variance[c] =
      momentum * variance * count / (count - 1) + (1 - momentum) * running.variance[c];
}

long KERNEL(norm_statistics_workspace)(NormShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(norm_statistics)(const void *input, long group_size, float *statistics,
                             RunningStatistics running, NormShape shape, void *workspace,
                             long threads) {
  Norm n = plan(shape, workspace, threads);
  double count = (double)shape.pixels * group_size;
  // The sums are taken around a group's first value, so that equal values have no variance at all.
  for (long image = 0; image < shape.images; image++) {
    float *origin = memset(coefficient(n, image, MEAN), 0, n.row * sizeof(float));
    long start = image * shape.pixels * shape.channels;
    for (long first = 0; first < shape.channels; first += group_size) {
      float value = load_partial(input, start + first, 1, shape.bf16)[0];
      for (long c = first; c < first + group_size; c++) {
        origin[c] = __builtin_isfinite(value) ? value : 0;
      }
    }
  }
  reduce(n, input, NULL);
  for (long image = 0; image < shape.images; image++) {
    const double *sums = sums_of(n, image);
    float *own = statistics + image * 2 * shape.channels;
    for (long first = 0; first < shape.channels; first += group_size) {
      double sum = 0;
      double sum_of_squares = 0;
      for (long c = first; c < first + group_size; c++) {
        sum += sums[c];
        sum_of_squares += sums[n.row + c];
      }
      double offset = sum / count;
      double mean = coefficient(n, image, MEAN)[first] + offset;
      double variance = sum_of_squares / count - offset * offset;
      for (long c = first; c < first + group_size; c++) {
        record(mean, variance < 0 ? 0 : variance, count, c, shape.channels, own, running);
      }
    }
  }
}

void KERNEL(norm_merge_statistics)(const float *shard_statistics, const long *shard_pixels,
                                   long shards, float *statistics, RunningStatistics running,
                                   long channels) {
  long count = 0;
  for (long n = 0; n < shards; n++) {
    count += shard_pixels[n];
  }
  for (long c = 0; c < channels; c++) {
    double mean = 0;
    double variance = 0;
    for (long n = 0; n < shards; n++) {
      mean += (double)shard_statistics[2 * n * channels + c] * shard_pixels[n];
    }
    mean /= count;
    for (long n = 0; n < shards; n++) {
      double offset = shard_statistics[2 * n * channels + c] - mean;
      variance +=
          (shard_statistics[(2 * n + 1) * channels + c] + offset * offset) * shard_pixels[n];
    }
    record(mean, variance / count, count, c, channels, statistics, running);
  }
}

long KERNEL(norm_forward_workspace)(NormShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(norm_forward)(const void *input, const float *statistics, const float *weight,
                          const float *bias, double eps, void *output, NormShape shape,
                          void *workspace, long threads) {
  Norm n = plan(shape, workspace, threads);
  start_coefficients(n, statistics);
  for (long image = 0; image < shape.images; image++) {
    for (long c = 0; c < shape.channels; c++) {
      double inverse = inverse_std(shape, statistics, image, c, eps);
      coefficient(n, image, SCALE)[c] = inverse * (weight ? weight[c] : 1);
      coefficient(n, image, SHIFT)[c] = bias ? bias[c] : 0;
    }
  }
  apply_coefficients(n, input, NULL, output);
}

long KERNEL(norm_backward_affine_workspace)(NormShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(norm_backward_affine)(const void *input, const void *grad_output,
                                  const float *statistics, double eps, float *grad_affine,
                                  NormShape shape, void *workspace, long threads) {
  Norm n = plan(shape, workspace, threads);
  start_coefficients(n, statistics);
  reduce(n, input, grad_output);
  for (long c = 0; c < shape.channels; c++) {
    double grad_weight = 0;
    double grad_bias = 0;
    for (long image = 0; image < shape.images; image++) {
      grad_weight += sums_of(n, image)[n.row + c] * inverse_std(shape, statistics, image, c, eps);
      grad_bias += sums_of(n, image)[c];
    }
    grad_affine[c] = grad_weight;
    grad_affine[shape.channels + c] = grad_bias;
  }
}

long KERNEL(batch_norm_backward_workspace)(NormShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(batch_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight,
                                 const float *shard_grad_affine, long shards, double total_pixels,
                                 double eps, void *grad_input, NormShape shape, void *workspace,
                                 long threads) {
  Norm n = plan(shape, workspace, threads);
  start_coefficients(n, statistics);
  for (long c = 0; c < shape.channels; c++) {
    double inverse = inverse_std(shape, statistics, 0, c, eps);
    double scale = inverse * (weight ? weight[c] : 1);
    double grad_weight = 0;
    double grad_bias = 0;
    for (long shard = 0; shard < shards; shard++) {
      grad_weight += shard_grad_affine[2 * shard * shape.channels + c];
      grad_bias += shard_grad_affine[(2 * shard + 1) * shape.channels + c];
    }
    coefficient(n, 0, SCALE)[c] = -scale * inverse * grad_weight / total_pixels;
    coefficient(n, 0, SHIFT)[c] = -scale * grad_bias / total_pixels;
    coefficient(n, 0, GRAD_SCALE)[c] = scale;
  }
  apply_coefficients(n, input, grad_output, grad_input);
}

long KERNEL(group_norm_backward_workspace)(NormShape shape, long threads) {
  return workspace_bytes(shape, threads);
}

void KERNEL(group_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight, long group_size,
                                 double eps, float *grad_affine, void *grad_input, NormShape shape,
                                 void *workspace, long threads) {
  Norm n = plan(shape, workspace, threads);
  KERNEL(norm_backward_affine)(input, grad_output, statistics, eps, grad_affine, shape, workspace,
                               threads);
  if (!grad_input) {
    return;
  }
  for (long image = 0; image < shape.images; image++) {
    const double *sums = sums_of(n, image);
    for (long first = 0; first < shape.channels; first += group_size) {
      double inverse = inverse_std(shape, statistics, image, first, eps);
      double per_value = inverse / shape.pixels / group_size;
      double linear = 0;
      double quadratic = 0;
      for (long c = first; c < first + group_size; c++) {
        linear += sums[c] * (weight ? weight[c] : 1);
        quadratic += sums[n.row + c] * (weight ? weight[c] : 1);
      }
      for (long c = first; c < first + group_size; c++) {
        coefficient(n, image, SCALE)[c] = -per_value * inverse * inverse * quadratic;
        coefficient(n, image, SHIFT)[c] = -per_value * linear;
        coefficient(n, image, GRAD_SCALE)[c] = inverse * (weight ? weight[c] : 1);
      }
    }
  }
  apply_coefficients(n, input, grad_output, grad_input);
}
