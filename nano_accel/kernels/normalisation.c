/* BatchNorm of NHWC images, as `count` pixels of `channels`. `statistics` is [mean, variance], and
 * `slopes` the gradients of [weight, bias]. The weight and the bias may be null. */
#include "vectors.h"

#define BLOCK 64 /* pixels that are summed in float32 before the sum goes on in float64 */
#define SIZES long count, long channels, long bf16, long threads

/* Sums x and its square; or with a gradient g, sums g and g (x - mean). */
INLINE void add_block(const void *x, const void *g, const float *mean, long first, long pixels,
                      long channels, double *sums, long bf16) {
  for (long c = 0; c < channels; c += LANES) {
    /* Squares are taken around a nearby value, or a large mean would swallow the variance. */
    vec centre = g ? load(mean, c, 0) : load(x, first * channels + c, bf16), ones = {0}, twos = {0};
    for (long i = 0, at = first * channels + c; i < pixels; i++, at += channels) {
      __builtin_prefetch(element(x, at + BLOCK * channels, bf16));
      if (g) __builtin_prefetch(element(g, at + BLOCK * channels, bf16));
      vec away = load(x, at, bf16) - centre, other = g ? load(g, at, bf16) : away;
      ones += other, twos += other * away;
    }
    doubles one = AS(ones, doubles), two = AS(twos, doubles), shift = AS(centre, doubles);
    if (!g) two += shift * (2 * one + (double)pixels * shift), one += (double)pixels * shift;
    *(doubles *)(sums + c) += one, *(doubles *)(sums + channels + c) += two;
  }
}

/* `sums` is [threads][2][channels]. The totals end up in the first thread's. */
INLINE void add_up(const void *x, const void *g, const float *mean, double *sums, SIZES) {
  memset(sums, 0, threads * 2 * channels * sizeof(double));
  PARALLEL for (long part = 0; part < threads; part++)
    for (long first = count * part / threads, last = count * (part + 1) / threads; first < last; first += BLOCK) {
#define ADD(g, bf16) add_block(x, g, mean, first, least(BLOCK, last - first), channels, sums + part * 2 * channels, bf16)
      g ? (bf16 ? ADD(g, 1) : ADD(g, 0)) : (bf16 ? ADD(0, 1) : ADD(0, 0));
    }
  for (long part = 1; part < threads; part++)
    for (long c = 0; c < 2 * channels; c++) sums[c] += sums[part * 2 * channels + c];
}

/* out = (x - mean) * terms[0] + terms[1], plus g * terms[2] if there is a g. */
INLINE void combine_pixels(const void *x, const void *g, const float *mean, const float *terms, void *out,
                           long first, long last, long channels, long bf16) {
  for (long at = first * channels; at < last * channels;)
    for (long c = 0; c < channels; c += LANES, at += LANES) {
      vec y = (load(x, at, bf16) - load(mean, c, 0)) * load(terms, c, 0) + load(terms, channels + c, 0);
      if (g) y += load(g, at, bf16) * load(terms, 2 * channels + c, 0);
      store(out, at, y, bf16);
    }
}

INLINE void combine(const void *x, const void *g, const float *mean, const float *terms, void *out, SIZES) {
  PARALLEL for (long part = 0; part < threads; part++) {
#define COMBINE(g, bf16) combine_pixels(x, g, mean, terms, out, count * part / threads, count * (part + 1) / threads, channels, bf16)
    g ? (bf16 ? COMBINE(g, 1) : COMBINE(g, 0)) : (bf16 ? COMBINE(0, 1) : COMBINE(0, 0));
  }
}

INLINE double inverse_spread(const float *statistics, long c, long channels, double eps) {
  return 1 / __builtin_sqrt(statistics[channels + c] + eps);
}

#define RUNNING float *running_mean, float *running_variance, double momentum

INLINE void record(double mean, double variance, double count, long c, long channels, float *statistics, RUNNING) {
  statistics[c] = mean, statistics[channels + c] = variance;
  if (!running_mean) return;
  running_mean[c] = momentum * mean + (1 - momentum) * running_mean[c];
  running_variance[c] = momentum * variance * count / (count - 1) + (1 - momentum) * running_variance[c];
}

void measure(const void *x, float *statistics, RUNNING, double *sums, SIZES) {
  add_up(x, 0, 0, sums, count, channels, bf16, threads);
  for (long c = 0; c < channels; c++) {
    double mean = sums[c] / count, variance = sums[channels + c] / count - mean * mean;
    record(mean, variance < 0 ? 0 : variance, count, c, channels, statistics, running_mean, running_variance, momentum);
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
               void *y, float *terms, SIZES) {
  for (long c = 0; c < channels; c++) {
    terms[c] = inverse_spread(statistics, c, channels, eps) * (weight ? weight[c] : 1);
    terms[channels + c] = bias ? bias[c] : 0;
  }
  combine(x, 0, statistics, terms, y, count, channels, bf16, threads);
}

void measure_slopes(const void *x, const void *gradient, const float *statistics, double eps,
                    float *slopes, double *sums, SIZES) {
  add_up(x, gradient, statistics, sums, count, channels, bf16, threads);
  for (long c = 0; c < channels; c++)
    slopes[c] = sums[channels + c] * inverse_spread(statistics, c, channels, eps), slopes[channels + c] = sums[c];
}

/* The gradient of x. `slopes` are those of `number` parts, which have `total` pixels in all. */
void propagate(const void *x, const void *gradient, const float *statistics, const float *weight,
               const float *slopes, long number, double total, double eps, void *to_x, float *terms, SIZES) {
  for (long c = 0; c < channels; c++) {
    double inverse = inverse_spread(statistics, c, channels, eps), scale = inverse * (weight ? weight[c] : 1);
    double of_weight = 0, of_bias = 0;
    for (const float *own = slopes + c; own < slopes + 2 * number * channels; own += 2 * channels)
      of_weight += own[0], of_bias += own[channels];
    terms[c] = -scale * inverse * of_weight / total;
    terms[channels + c] = -scale * of_bias / total;
    terms[2 * channels + c] = scale;
  }
  combine(x, gradient, statistics, terms, to_x, count, channels, bf16, threads);
}
