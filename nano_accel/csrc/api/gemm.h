// What gemm/ exports.
#pragma once

#include "api/export.h"
#include "api/pointwise.h"

#pragma GCC visibility push(default)

// One of the strides is 1. The other dimension may have an index, which picks its rows or columns.
typedef struct {
  const void *data;
  int64_t row_stride;
  int64_t column_stride;
  bool bf16;
  const int64_t *row_index;
  const int64_t *column_index;
} Matrix;

// Of any size but 0.
typedef struct {
  int64_t rows;
  int64_t depth;
  int64_t columns;
} GemmShape;

// out = a b + bias. It multiplies in bf16 if `a` or `out` is bf16. If `a` has a row index, which
// must rise, the results go to the same rows of `out`, and the rest of its `out_rows` are zeroed.
void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, int64_t out_rows,
                  GemmShape shape, void *workspace, int64_t threads);
int64_t KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, int64_t threads);

// `gemm` or `bf16_gemm`, with the same result to the bit. The epilogue runs on each block of `out`
// while it is in the cache. Its space has the rows and columns of `out`, no sums, and needs no
// whole rows.
void KERNEL(fused_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                        GemmShape shape, bool in_bf16, ProgramCall epilogue, void *workspace,
                        int64_t threads);
int64_t KERNEL(fused_gemm_workspace)(GemmShape shape, ProgramCall epilogue, int64_t threads);

// In bytes, for products of any shape in a plan, or in place of PyTorch's BLAS.
int64_t KERNEL(products_workspace)(int64_t threads);

// The function that computes those, for `nano_blas_use`.
const void *KERNEL(products_kernel)(void);

// out = x weight' + bias, of contiguous matrices.
void KERNEL(few_rows_gemm)(const float *x, const float *weight, const float *bias, float *out,
                           GemmShape shape, int64_t threads);

// `gemm` for float32 matrices, which are rounded to bf16 as they are packed.
void KERNEL(bf16_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                       GemmShape shape, void *workspace, int64_t threads);
int64_t KERNEL(bf16_gemm_workspace)(GemmShape shape, int64_t threads);

// The same in block-scaled int16. Gives the share of the work that needed float32.
double KERNEL(int16_gemm)(Matrix a, Matrix b, const float *bias, float *out, int64_t out_rows,
                          GemmShape shape, void *workspace, int64_t threads);
int64_t KERNEL(int16_gemm_workspace)(int64_t threads);

// The same in float32, skipping the zeros of `a`. False if `b` holds an infinity or a NaN: zero
// times that is a NaN, which `out` then lacks.
bool KERNEL(sparse_gemm)(Matrix a, Matrix b, const float *bias, float *out, GemmShape shape,
                         void *workspace, int64_t threads);
int64_t KERNEL(sparse_gemm_workspace)(GemmShape shape, int64_t threads);

// out = base + scale (x mask mask_scale) down' up', as in LoRA. `x`, `mask`, `base` and `out` have
// contiguous rows. Only the rows in `index`, which must rise, are computed, and the others zeroed.
typedef struct {
  const float *x;
  const uint8_t *mask;  // may be null
  double mask_scale;
  Matrix down;  // [rank][inputs], with any strides
  Matrix up;    // [outputs][rank], likewise
  double scale;
  const int64_t *index;  // null for every row
  int64_t listed;
  int64_t rows;
  int64_t inputs;
  int64_t rank;
  int64_t outputs;
} LowRank;

// `base` may be null. `hidden` is [rows][rank], and gets the first product.
void KERNEL(low_rank_forward)(LowRank term, const float *base, float *hidden, float *out,
                              void *workspace, int64_t threads);
int64_t KERNEL(low_rank_forward_workspace)(LowRank term, int64_t threads);

// Each gradient may be null. Those of the weights are contiguous.
void KERNEL(low_rank_backward)(LowRank term, const float *hidden, const float *grad_output,
                               float *grad_x, float *grad_down, float *grad_up, void *workspace,
                               int64_t threads);
int64_t KERNEL(low_rank_backward_workspace)(LowRank term, int64_t threads);

// Estimated from a sample.
int64_t KERNEL(percent_nonzero)(const float *values, int64_t count);

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, int64_t rows, int64_t columns,
                           bool bf16, void *workspace, int64_t threads);
int64_t KERNEL(bias_gradient_workspace)(int64_t columns, int64_t threads);

// Lists the rows that matter to a product's gradients, and gives their number: those in which
// `grad_output` is not all zeros, or `input` is not all finite. Both have contiguous float32 rows,
// and `input` may have no data. If `grad_output` has a row index, only those rows are looked at.
// If none matters, or more than `most` do, it lists `all_rows`. That costs a GEMM nothing.
int64_t KERNEL(nonzero_rows)(Matrix grad_output, Matrix input, GemmShape shape, int64_t most,
                             int64_t all_rows, int64_t *index, int64_t threads);

#pragma GCC visibility pop
