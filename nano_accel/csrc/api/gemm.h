// What gemm/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// One of the strides is 1.
typedef struct {
  void *data;
  long row_stride;
  long column_stride;
  bool bf16;
} Matrix;

// Of any size but 0.
typedef struct {
  long rows;
  long depth;
  long columns;
} GemmShape;

// out = a b + bias. It multiplies in bf16 if `a` or `out` is bf16.
void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, GemmShape shape,
                  void *workspace, long threads);
long KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, long threads);

// The same in float32, skipping the zeros of `a`. False if `b` holds an infinity or a NaN: zero
// times that is a NaN, which `out` then lacks.
bool KERNEL(sparse_gemm)(Matrix a, Matrix b, const float *bias, float *out, GemmShape shape,
                         void *workspace, long threads);
long KERNEL(sparse_gemm_workspace)(GemmShape shape, long threads);

// Estimated from a sample.
long KERNEL(percent_nonzero)(const float *values, long count);

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, long rows, long columns,
                           bool bf16, void *workspace, long threads);
long KERNEL(bias_gradient_workspace)(long columns, long threads);

#pragma GCC visibility pop
