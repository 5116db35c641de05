// What csr/ exports: the products of a layer whose weight is mostly zeros, in float32.
//
// Matrices are contiguous. A `row_index`, which may be null, lists the rows of the batch to use.
// A kernel gives false if it finds more than `most_nonzeros`, and its result is then of no use.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// Of any size but 0.
typedef struct {
  int64_t samples;
  int64_t outputs;
  int64_t inputs;
  int64_t most_nonzeros;
} CsrShape;

// out = input weight^T + bias, or input weight + bias if the weight is `transposed`. False also if
// `input` holds an infinity or a NaN: zero times that is a NaN, which `out` then lacks.
bool KERNEL(spmm)(const float *input, const float *weight, bool transposed, const float *bias,
                  float *out, const int64_t *row_index, CsrShape shape, void *workspace,
                  int64_t threads);
int64_t KERNEL(spmm_workspace)(CsrShape shape, int64_t threads);

// grad_weight = grad_output^T input where `mask` is true, and 0 elsewhere.
bool KERNEL(sddmm)(const float *grad_output, const float *input, const uint8_t *mask,
                   float *grad_weight, const int64_t *row_index, CsrShape shape, void *workspace,
                   int64_t threads);
int64_t KERNEL(sddmm_workspace)(CsrShape shape, int64_t threads);

#pragma GCC visibility pop
