// A norm's arithmetic for each channel, between its sweeps over the pixels.
#include "api/norm.h"
#include "arch/base.h"

void KERNEL(norm_coefficients)(const float *mean, const float *variance, long stride,
                               const float *weight, const float *bias, double eps,
                               float *coefficients, NormShape shape) {
  long all = shape.images * shape.channels;
  for (long image = 0; image < shape.images; image++) {
    float *own = coefficients + image * shape.channels;
    for (long c = 0; c < shape.channels; c++) {
      own[c] = mean[image * stride + c];
      own[all + c] = (weight ? weight[c] : 1) / __builtin_sqrt(variance[image * stride + c] + eps);
      own[2 * all + c] = bias ? bias[c] : 0;
    }
  }
}

void KERNEL(norm_corrections)(const float *variance, long stride, const float *weight, double eps,
                              const float *grad_scale, const float *grad_shift, long group_size,
                              float *grad_weight, float *grad_bias, float *corrections,
                              NormShape shape) {
  long all = shape.images * shape.channels;
  memset(grad_weight, 0, shape.channels * sizeof(float));
  memset(grad_bias, 0, shape.channels * sizeof(float));
  for (long image = 0; image < shape.images; image++) {
    long start = image * shape.channels;
    for (long first = 0; first < shape.channels; first += group_size) {
      double inverse = 1 / __builtin_sqrt(variance[image * stride + first] + eps);
      double per_value = inverse / shape.pixels / group_size;
      double linear = 0;
      double quadratic = 0;
      for (long c = first; c < first + group_size; c++) {
        linear += (double)grad_shift[start + c] * (weight ? weight[c] : 1);
        quadratic += (double)grad_scale[start + c] * (weight ? weight[c] : 1);
        grad_weight[c] += grad_scale[start + c] * inverse;
        grad_bias[c] += grad_shift[start + c];
      }
      for (long c = first; c < first + group_size; c++) {
        corrections[start + c] = -per_value * inverse * inverse * quadratic;
        corrections[all + start + c] = -per_value * linear;
      }
    }
  }
}
