// What gemm/ exports.
#pragma once

#include "api/export.h"
#include "api/pointwise.h"

#pragma GCC visibility push(default)

// One of the strides is 1. The other dimension may have an index, which picks its rows or columns.
typedef struct {
  const void *data;
  long row_stride;
  long column_stride;
  bool bf16;
  const long *row_index;
  const long *column_index;
} Matrix;

// Of any size but 0.
typedef struct {
  long rows;
  long depth;
  long columns;
} GemmShape;

// out = a b + bias. It multiplies in bf16 if `a` or `out` is bf16. If `a` has a row index, which
// must rise, the results go to the same rows of `out`, and the rest of its `out_rows` are zeroed.
void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, long out_rows,
                  GemmShape shape, void *workspace, long threads);
long KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, long threads);

// `gemm` or `bf16_gemm`, with the same result to the bit. The epilogue runs on each block of `out`
// while it is in the cache. Its space has the rows and columns of `out`, no sums, and needs no
// whole rows.
void KERNEL(fused_gemm)(Matrix a, Matrix b, const float *bias, float *out, long out_rows,
                        GemmShape shape, bool in_bf16, ProgramCall epilogue, void *workspace,
                        long threads);
long KERNEL(fused_gemm_workspace)(GemmShape shape, ProgramCall epilogue, long threads);

// In bytes, for products of any shape in a plan, or in place of PyTorch's BLAS.
long KERNEL(products_workspace)(long threads);

// The function that computes those, for `nano_blas_use`.
const void *KERNEL(products_kernel)(void);

// out = x weight' + bias, of contiguous matrices.
void KERNEL(few_rows_gemm)(const float *x, const float *weight, const float *bias, float *out,
                           GemmShape shape, long threads);

// `gemm` for float32 matrices, which are rounded to bf16 as they are packed.
void KERNEL(bf16_gemm)(Matrix a, Matrix b, const float *bias, float *out, long out_rows,
                       GemmShape shape, void *workspace, long threads);
long KERNEL(bf16_gemm_workspace)(GemmShape shape, long threads);

// The same in block-scaled int16. Gives the share of the work that needed float32.
double KERNEL(int16_gemm)(Matrix a, Matrix b, const float *bias, float *out, long out_rows,
                          GemmShape shape, void *workspace, long threads);
long KERNEL(int16_gemm_workspace)(long threads);

// The same in float32, skipping the zeros of `a`. False if `b` holds an infinity or a NaN: zero
// times that is a NaN, which `out` then lacks.
bool KERNEL(sparse_gemm)(Matrix a, Matrix b, const float *bias, float *out, GemmShape shape,
                         void *workspace, long threads);
long KERNEL(sparse_gemm_workspace)(GemmShape shape, long threads);

// out = base + scale (x mask mask_scale) down' up', as in LoRA. `x`, `mask`, `base` and `out` have
// contiguous rows. Only the rows in `index`, which must rise, are computed, and the others zeroed.
typedef struct {
  const float *x;
  const uint8_t *mask;  // may be null
  double mask_scale;
  Matrix down;  // [rank][inputs], with any strides
  Matrix up;    // [outputs][rank], likewise
  double scale;
  const long *index;  // null for every row
  long listed;
  long rows;
  long inputs;
  long rank;
  long outputs;
} LowRank;

// `base` may be null. `hidden` is [rows][rank], and gets the first product.
void KERNEL(low_rank_forward)(LowRank term, const float *base, float *hidden, float *out,
                              void *workspace, long threads);
long KERNEL(low_rank_forward_workspace)(LowRank term, long threads);

// Each gradient may be null. Those of the weights are contiguous.
void KERNEL(low_rank_backward)(LowRank term, const float *hidden, const float *grad_output,
                               float *grad_x, float *grad_down, float *grad_up, void *workspace,
                               long threads);
long KERNEL(low_rank_backward_workspace)(LowRank term, long threads);

// Estimated from a sample.
long KERNEL(percent_nonzero)(const float *values, long count);

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, long rows, long columns,
                           bool bf16, void *workspace, long threads);
long KERNEL(bias_gradient_workspace)(long columns, long threads);

// Lists the rows that matter to a product's gradients, and gives their number: those in which
// `grad_output` is not all zeros, or `input` is not all finite. Both have contiguous float32 rows,
// and `input` may have no data. If `grad_output` has a row index, only those rows are looked at.
long KERNEL(nonzero_rows)(Matrix grad_output, Matrix input, GemmShape shape, long *index,
                          long threads);

#pragma GCC visibility pop
