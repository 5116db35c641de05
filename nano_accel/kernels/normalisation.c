/* BatchNorm and GroupNorm of NHWC images. PyTorch's NHWC kernels add up all the pixels in float32,
 * and round up to 40 times as much as its NCHW ones. These add up in float64.
 *
 * BatchNorm sees one image that holds all the pixels. `statistics` is [images][mean, variance]
 * [channels], and `gradients` is [weight's, bias's][channels]. The weight and the bias may be null.
 * Vectors may reach past the last channel, into the next pixel: those lanes are never used. */
#include "vectors.h"

#define BLOCK 32 /* pixels that are summed in float32 before the sum goes on in float64 */

typedef struct {
  long images, pixels, channels, bf16, threads;
  long row;   /* `channels`, padded to whole vectors */
  long parts; /* of an image, so that every thread has one */
  double *sums; /* [images][parts][2][row] */
  float *terms; /* [images][TERMS][row] */
} Norm;

/* out = (x - MEAN) * SCALE + SHIFT, plus gradient * GRADIENT_SCALE in backward. */
enum { MEAN, SCALE, SHIFT, GRADIENT_SCALE, TERMS };

#define SIZES double *workspace, long images, long pixels, long channels, long bf16, long threads
#define THE_NORM norm_of(workspace, images, pixels, channels, bf16, threads)
#define RUNNING float *running_mean, float *running_variance, double momentum

static Norm norm_of(SIZES) {
  Norm n = {images, pixels, channels, bf16, threads};
  n.row = (channels + LANES - 1) / LANES * LANES;
  n.parts = threads > 1 && images % threads && images < 4 * threads ? threads : 1;
  n.sums = workspace;
  n.terms = workspace ? (float *)(workspace + images * n.parts * 2 * n.row) : 0;
  return n;
}

/* In floats. */
int workspace_size(long images, long channels, long threads) {
  Norm n = norm_of(0, images, 0, channels, 0, threads);
  return images * n.row * (4 * n.parts + TERMS);
}

INLINE double *sums_of(Norm n, long image) { return n.sums + image * n.parts * 2 * n.row; }

INLINE float *term(Norm n, long image, int which) { return n.terms + (image * TERMS + which) * n.row; }

INLINE long first_pixel(Norm n, long task) {
  return task / n.parts * n.pixels + n.pixels * (task % n.parts) / n.parts;
}

INLINE void add_block(Norm n, const void *x, const void *gradient, const float *mean, long first, long pixels,
                      double *sums, long bf16) {
  long end = (first + pixels) * n.channels;
  for (long c = 0; c < n.channels; c += LANES) {
    long at = first * n.channels + c;
    /* Squares are taken around a nearby value, or a large mean would swallow the variance. */
    vec centre = gradient ? load(mean, c, 0) : load_some(x, at, end - at, bf16);
    vec linear = {0}, quadratic = {0};
    for (; at < end; at += n.channels) {
      __builtin_prefetch(element(x, at + BLOCK * n.channels, bf16));
      if (gradient) __builtin_prefetch(element(gradient, at + BLOCK * n.channels, bf16));
      vec centred = load_some(x, at, end - at, bf16) - centre;
      vec other = gradient ? load_some(gradient, at, end - at, bf16) : centred;
      linear += other;
      quadratic += other * centred;
    }
    doubles one = AS(linear, doubles), two = AS(quadratic, doubles), shift = AS(centre, doubles);
    if (!gradient) {
      two += shift * (2 * one + (double)pixels * shift);
      one += (double)pixels * shift;
    }
    *(doubles *)(sums + c) += one;
    *(doubles *)(sums + n.row + c) += two;
  }
}

/* Fills each image's `sums_of` with the sums of x and its square; or, with a gradient g, with those
 * of g and g (x - MEAN). */
static void reduce(Norm n, const void *x, const void *g) {
  long threads = n.threads;
  PARALLEL for (long task = 0; task < n.images * n.parts; task++) {
    double *sums = memset(n.sums + task * 2 * n.row, 0, 2 * n.row * sizeof(double));
    const float *mean = term(n, task / n.parts, MEAN);
    for (long first = first_pixel(n, task), last = first_pixel(n, task + 1); first < last; first += BLOCK) {
#define ADD(g, bf16) add_block(n, x, g, mean, first, least(BLOCK, last - first), sums, bf16)
      g ? (n.bf16 ? ADD(g, 1) : ADD(g, 0)) : (n.bf16 ? ADD(0, 1) : ADD(0, 0));
    }
  }
  for (long image = 0; image < n.images; image++) {
    double *sums = sums_of(n, image);
    for (long part = 1; part < n.parts; part++)
      for (long c = 0; c < 2 * n.row; c++) sums[c] += sums[part * 2 * n.row + c];
  }
}

INLINE void apply_to_part(Norm n, const void *x, const void *gradient, void *out, long task, long bf16) {
  const float *terms = term(n, task / n.parts, 0);
  long end = first_pixel(n, task + 1) * n.channels;
  for (long pixel = first_pixel(n, task) * n.channels; pixel < end; pixel += n.channels)
    for (long c = 0, at = pixel; c < n.channels; c += LANES, at += LANES) {
      vec centred = load_some(x, at, end - at, bf16) - load(terms, MEAN * n.row + c, 0);
      vec y = centred * load(terms, SCALE * n.row + c, 0) + load(terms, SHIFT * n.row + c, 0);
      if (gradient) y += load_some(gradient, at, end - at, bf16) * load(terms, GRADIENT_SCALE * n.row + c, 0);
      store_some(out, at, y, end - at, bf16);
    }
}

static void apply_terms(Norm n, const void *x, const void *g, void *out) {
  long threads = n.threads;
  PARALLEL for (long task = 0; task < n.images * n.parts; task++) {
#define APPLY(g, bf16) apply_to_part(n, x, g, out, task, bf16)
    g ? (n.bf16 ? APPLY(g, 1) : APPLY(g, 0)) : (n.bf16 ? APPLY(0, 1) : APPLY(0, 0));
  }
}

static void start_terms(Norm n, const float *statistics) {
  memset(n.terms, 0, n.images * TERMS * n.row * sizeof(float));
  for (long image = 0; image < n.images; image++)
    memcpy(term(n, image, MEAN), statistics + image * 2 * n.channels, n.channels * sizeof(float));
}

INLINE double inverse_std(Norm n, const float *statistics, long image, long c, double eps) {
  return 1 / __builtin_sqrt(statistics[(2 * image + 1) * n.channels + c] + eps);
}

INLINE void record(double mean, double variance, double count, long c, long channels, float *statistics, RUNNING) {
  statistics[c] = mean;
  statistics[channels + c] = variance;
  if (!running_mean) return;
  running_mean[c] = momentum * mean + (1 - momentum) * running_mean[c];
  running_variance[c] = momentum * variance * count / (count - 1) + (1 - momentum) * running_variance[c];
}

/* The statistics of each image's groups of `group` channels. */
void measure(const void *x, long group, float *statistics, RUNNING, SIZES) {
  Norm n = THE_NORM;
  double count = (double)pixels * group;
  reduce(n, x, 0);
  for (long image = 0; image < images; image++)
    for (long first = 0; first < channels; first += group) {
      double mean = 0, square = 0, *sums = sums_of(n, image);
      for (long c = first; c < first + group; c++) {
        mean += sums[c];
        square += sums[n.row + c];
      }
      mean /= count;
      double variance = square / count - mean * mean;
      for (long c = first; c < first + group; c++)
        record(mean, variance < 0 ? 0 : variance, count, c, channels, statistics + image * 2 * channels,
               running_mean, running_variance, momentum);
    }
}

/* The statistics of a whole, from those of its `parts`, which have `counts` pixels. */
void merge(const float *parts, const long *counts, long number, float *statistics, RUNNING, long channels, long threads) {
  long count = 0;
  for (long n = 0; n < number; n++) count += counts[n];
  for (long c = 0; c < channels; c++) {
    double mean = 0, variance = 0;
    for (long n = 0; n < number; n++) mean += (double)parts[2 * n * channels + c] * counts[n];
    mean /= count;
    for (long n = 0; n < number; n++) {
      double away = parts[2 * n * channels + c] - mean;
      variance += (parts[(2 * n + 1) * channels + c] + away * away) * counts[n];
    }
    record(mean, variance / count, count, c, channels, statistics, running_mean, running_variance, momentum);
  }
}

void normalise(const void *x, const float *statistics, const float *weight, const float *bias, double eps,
               void *y, SIZES) {
  Norm n = THE_NORM;
  start_terms(n, statistics);
  for (long image = 0; image < images; image++)
    for (long c = 0; c < channels; c++) {
      term(n, image, SCALE)[c] = inverse_std(n, statistics, image, c, eps) * (weight ? weight[c] : 1);
      term(n, image, SHIFT)[c] = bias ? bias[c] : 0;
    }
  apply_terms(n, x, 0, y);
}

void affine_backward(const void *x, const void *gradient, const float *statistics, double eps,
                     float *gradients, SIZES) {
  Norm n = THE_NORM;
  start_terms(n, statistics);
  reduce(n, x, gradient);
  for (long c = 0; c < channels; c++) {
    double of_weight = 0, of_bias = 0;
    for (long image = 0; image < images; image++) {
      of_weight += sums_of(n, image)[n.row + c] * inverse_std(n, statistics, image, c, eps);
      of_bias += sums_of(n, image)[c];
    }
    gradients[c] = of_weight;
    gradients[channels + c] = of_bias;
  }
}

/* The gradient of x. `gradients` are those of `number` parts, which have `total` pixels in all. */
void batch_norm_backward(const void *x, const void *gradient, const float *statistics, const float *weight,
                         const float *gradients, long number, double total, double eps, void *grad_x, SIZES) {
  Norm n = THE_NORM;
  start_terms(n, statistics);
  for (long c = 0; c < channels; c++) {
    double inverse = inverse_std(n, statistics, 0, c, eps), scale = inverse * (weight ? weight[c] : 1);
    double of_weight = 0, of_bias = 0;
    for (long part = 0; part < number; part++) {
      of_weight += gradients[2 * part * channels + c];
      of_bias += gradients[(2 * part + 1) * channels + c];
    }
    term(n, 0, SCALE)[c] = -scale * inverse * of_weight / total;
    term(n, 0, SHIFT)[c] = -scale * of_bias / total;
    term(n, 0, GRADIENT_SCALE)[c] = scale;
  }
  apply_terms(n, x, gradient, grad_x);
}

/* As `affine_backward`, and the gradient of x too unless `grad_x` is null. */
void group_norm_backward(const void *x, const void *gradient, const float *statistics, const float *weight,
                         long group, double eps, float *gradients, void *grad_x, SIZES) {
  Norm n = THE_NORM;
  affine_backward(x, gradient, statistics, eps, gradients, workspace, images, pixels, channels, bf16, threads);
  if (!grad_x) return;
  for (long image = 0; image < images; image++)
    for (long first = 0; first < channels; first += group) {
      double inverse = inverse_std(n, statistics, image, first, eps), *sums = sums_of(n, image);
      double linear = 0, quadratic = 0, share = inverse / pixels / group;
      for (long c = first; c < first + group; c++) {
        linear += sums[c] * (weight ? weight[c] : 1);
        quadratic += sums[n.row + c] * (weight ? weight[c] : 1);
      }
      for (long c = first; c < first + group; c++) {
        term(n, image, SCALE)[c] = -share * inverse * inverse * quadratic;
        term(n, image, SHIFT)[c] = -share * linear;
        term(n, image, GRADIENT_SCALE)[c] = inverse * (weight ? weight[c] : 1);
      }
    }
  apply_terms(n, x, gradient, grad_x);
}
