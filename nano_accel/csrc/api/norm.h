// What norm/ exports: the stages of BatchNorm and GroupNorm, with any number of channels.
//
// The weight may be null.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// BatchNorm sees one image that holds all the pixels.
typedef struct {
  int64_t images;
  int64_t pixels;
  int64_t channels;
} NormShape;

// Each pixel's channels are neighbours, and `stride` from the next pixel's.
typedef struct {
  const void *data;
  int64_t stride;
  bool bf16;
} Pixels;

// Updated unless they are null.
typedef struct {
  float *mean;
  float *variance;
  double momentum;
} RunningStatistics;

// Of each image's groups of `group_size` channels, as [images][mean, variance][channels].
void KERNEL(norm_statistics)(Pixels input, int64_t group_size, float *statistics,
                             RunningStatistics running, NormShape shape, void *workspace,
                             int64_t threads);
int64_t KERNEL(norm_statistics_workspace)(NormShape shape, int64_t threads);

// A batch's statistics, from those of its shards.
void KERNEL(norm_merge_statistics)(const float *shard_statistics, const int64_t *shard_pixels,
                                   int64_t shards, float *statistics, RunningStatistics running,
                                   int64_t channels);

// The norm is (x - mean) * scale + shift. An image's statistics are `stride` from the next one's,
// and `coefficients` is [mean, scale, shift][images][channels].
void KERNEL(norm_coefficients)(const float *mean, const float *variance, int64_t stride,
                               const float *weight, const float *bias, double eps,
                               float *coefficients, NormShape shape);

// What follows the norm. Each is as the expression of its name.
typedef struct {
  int64_t kind;  // 0 to 5: none, relu, open_clamp, silu, hardswish and leaky
  double low;
  double high;
  bool follows_residual;
} Activation;

typedef struct {
  Pixels input;
  Pixels residual;  // is added, if it has data
  const float *coefficients;
  Activation activation;
  const float *slopes;  // of leaky, for each channel. If it is null, they are all `low`
} NormLayer;

void KERNEL(norm_forward)(NormLayer layer, Pixels output, NormShape shape, int64_t threads);

// `sums` gets the gradients of [scale, shift, slope][images][channels]. If `grad_norm` has data, it
// gets the gradient from before the activation.
void KERNEL(norm_gradient_sums)(NormLayer layer, Pixels grad_output, Pixels grad_norm, float *sums,
                                NormShape shape, void *workspace, int64_t threads);
int64_t KERNEL(norm_gradient_sums_workspace)(NormShape shape, int64_t threads);

// From the gradients of the scale and the shift to those of the weight and the bias. `corrections`
// gets p and q: through the statistics, the input's gradient gains p * (x - mean) + q.
void KERNEL(norm_corrections)(const float *variance, int64_t stride, const float *weight,
                              double eps, const float *grad_scale, const float *grad_shift,
                              int64_t group_size, float *grad_weight, float *grad_bias,
                              float *corrections, NormShape shape);

// `corrections` is null if the statistics are not the input's own.
void KERNEL(norm_input_gradient)(NormLayer layer, Pixels grad_output, const float *corrections,
                                 Pixels grad_input, NormShape shape, int64_t threads);

#pragma GCC visibility pop
