// A norm's arithmetic for each channel, between its sweeps over the pixels.
#include "api/norm.h"
#include "arch/base.h"

void KERNEL(norm_coefficients)(const float *mean, const float *variance, int64_t stride,
                               const float *weight, const float *bias, double eps,
                               float *coefficients, NormShape shape) {
  int64_t all = shape.images * shape.channels;
  for (int64_t image = 0; image < shape.images; image++) {
    float *own = coefficients + image * shape.channels;
    for (int64_t c = 0; c < shape.channels; c++) {
      own[c] = mean[image * stride + c];
      own[all + c] = (weight ? weight[c] : 1) / __builtin_sqrt(variance[image * stride + c] + eps);
      own[2 * all + c] = bias ? bias[c] : 0;
    }
  }
}

void KERNEL(norm_corrections)(const float *variance, int64_t stride, const float *weight,
                              double eps, const float *grad_scale, const float *grad_shift,
                              int64_t group_size, float *grad_weight, float *grad_bias,
                              float *corrections, NormShape shape) {
  int64_t all = shape.images * shape.channels;
  memset(grad_weight, 0, shape.channels * sizeof(float));
  memset(grad_bias, 0, shape.channels * sizeof(float));
  for (int64_t image = 0; image < shape.images; image++) {
    int64_t start = image * shape.channels;
    for (int64_t first = 0; first < shape.channels; first += group_size) {
      double inverse = 1 / __builtin_sqrt(variance[image * stride + first] + eps);
      double per_value = inverse / shape.pixels / group_size;
      double linear = 0;
      double quadratic = 0;
      for (int64_t c = first; c < first + group_size; c++) {
        linear += (double)grad_shift[start + c] * (weight ? weight[c] : 1);
        quadratic += (double)grad_scale[start + c] * (weight ? weight[c] : 1);
        grad_weight[c] += grad_scale[start + c] * inverse;
        grad_bias[c] += grad_shift[start + c];
      }
      for (int64_t c = first; c < first + group_size; c++) {
        corrections[start + c] = -per_value * inverse * inverse * quadratic;
        corrections[all + start + c] = -per_value * linear;
      }
    }
  }
}
