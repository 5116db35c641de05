// What loss/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// Float32 logits with contiguous rows, of any width.
typedef struct {
  const float *logits;
  int64_t row_stride;
  const int64_t *labels;
  int64_t rows;
  int64_t classes;
  int64_t ignore_index;
  double smoothing;
  bool skips_ignored;  // or else a NaN in such a row shows in its gradient, as in PyTorch
} CrossEntropy;

// `normalizers` gets each row's maximum and the logarithm of its sum, for the backward pass.
void KERNEL(cross_entropy_forward)(CrossEntropy problem, float *losses, float *normalizers,
                                   int64_t threads);

// The gradients of the rows' losses are `grad_stride` apart.
void KERNEL(cross_entropy_backward)(CrossEntropy problem, const float *normalizers,
                                    const float *grad_losses, int64_t grad_stride,
                                    float *grad_logits, int64_t threads);

#pragma GCC visibility pop
