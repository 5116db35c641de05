// Batches of float32 products of any size, as plans and PyTorch's BLAS calls have them.
#pragma once

#include "api/gemm.h"

// out = addend + a b, `count` times. The addend may have no data, and may be `out`. The columns of
// those two have a stride of 1.
typedef struct {
  Matrix a;
  Matrix b;
  Matrix addend;
  Matrix out;
  GemmShape shape;
  int64_t count;
  int64_t steps[4];  // from one product to the next, for each of the four matrices
} Products;

void KERNEL(products)(const Products *products, float *workspace, int64_t threads);
