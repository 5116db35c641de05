// What norm/ exports.
//
// `statistics` is [images][mean, variance][channels], and `grad_affine` is [weight's, bias's]
// [channels]. The weight may be null.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// With any number of channels. BatchNorm sees one image that holds all the pixels.
typedef struct {
  long images;
  long pixels;
  long channels;
  bool bf16;
} NormShape;

// Updated unless they are null.
typedef struct {
  float *mean;
  float *variance;
  double momentum;
} RunningStatistics;

// Of each image's groups of `group_size` channels.
void KERNEL(norm_statistics)(const void *input, long group_size, float *statistics,
                             RunningStatistics running, NormShape shape, void *workspace,
                             long threads);
long KERNEL(norm_statistics_workspace)(NormShape shape, long threads);

// A batch's statistics, from those of its shards.
void KERNEL(norm_merge_statistics)(const float *shard_statistics, const long *shard_pixels,
                                   long shards, float *statistics, RunningStatistics running,
                                   long channels);

void KERNEL(norm_forward)(const void *input, const float *statistics, const float *weight,
                          const float *bias, double eps, void *output, NormShape shape,
                          void *workspace, long threads);
long KERNEL(norm_forward_workspace)(NormShape shape, long threads);

void KERNEL(norm_backward_affine)(const void *input, const void *grad_output,
                                  const float *statistics, double eps, float *grad_affine,
                                  NormShape shape, void *workspace, long threads);
long KERNEL(norm_backward_affine_workspace)(NormShape shape, long threads);

// The input's gradient, given the `grad_affine` of each shard of the batch.
void KERNEL(batch_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight,
                                 const float *shard_grad_affine, long shards, double total_pixels,
                                 double eps, void *grad_input, NormShape shape, void *workspace,
                                 long threads);
long KERNEL(batch_norm_backward_workspace)(NormShape shape, long threads);

// `grad_input` may be null.
void KERNEL(group_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight, long group_size,
                                 double eps, float *grad_affine, void *grad_input, NormShape shape,
                                 void *workspace, long threads);
long KERNEL(group_norm_backward_workspace)(NormShape shape, long threads);

// For a norm that is fused as (x - mean) * scale + shift. An image's statistics are `stride` from
// the next one's, and `coefficients` is [mean, scale, shift][images][channels].
void KERNEL(norm_coefficients)(const float *mean, const float *variance, long stride,
                               const float *weight, const float *bias, double eps,
                               float *coefficients, NormShape shape);

// From the gradients of that scale and shift to those of the weight and the bias. `corrections`
// gets p and q: through the statistics, the input's gradient gains p * (x - mean) + q.
void KERNEL(norm_corrections)(const float *variance, long stride, const float *weight, double eps,
                              const float *grad_scale, const float *grad_shift, long group_size,
                              float *grad_weight, float *grad_bias, float *corrections,
                              NormShape shape);

#pragma GCC visibility pop
