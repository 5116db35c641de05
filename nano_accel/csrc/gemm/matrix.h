// Views of a `Matrix`.
#pragma once

#include "api/gemm.h"
#include "arch/prefetch.h"

INLINE Matrix row_major(const void *data, int64_t columns, bool bf16) {
  return (Matrix){data, columns, 1, bf16};
}

// Every row is this one, which may be null.
INLINE Matrix broadcast_row(const float *row) {
  return (Matrix){row, 0, 1, false};
}

INLINE Matrix transposed(Matrix m) {
  return (Matrix){m.data, m.column_stride, m.row_stride, m.bf16, m.column_index, m.row_index};
}

INLINE int64_t row_offset(Matrix m, int64_t row) {
  return (m.row_index ? m.row_index[row] : row) * m.row_stride;
}

INLINE int64_t column_offset(Matrix m, int64_t column) {
  return (m.column_index ? m.column_index[column] : column) * m.column_stride;
}

INLINE Matrix submatrix(Matrix m, int64_t row, int64_t column) {
  if (m.row_index) {
    m.row_index += row;
    row = 0;
  }
  if (m.column_index) {
    m.column_index += column;
    column = 0;
  }
  if (m.data) {
    m.data = element(m.data, row * m.row_stride + column * m.column_stride, m.bf16);
  }
  return m;
}

// A rising index that leaves nothing out is dropped from the factors of a product.
INLINE void drop_whole_indices(Matrix *a, Matrix *b, GemmShape s, int64_t out_rows) {
  if (s.rows == out_rows) {
    a->row_index = NULL;
  }
  if (a->column_index && a->column_index[s.depth - 1] == s.depth - 1) {
    a->column_index = NULL;
  }
  if (b->row_index && b->row_index[s.depth - 1] == s.depth - 1) {
    b->row_index = NULL;
  }
}

// From the same first element on, as if the index had no gaps.
INLINE Matrix without_index(Matrix m) {
  if (m.data) {
    m.data = element(m.data, row_offset(m, 0) + column_offset(m, 0), m.bf16);
  }
  return (Matrix){m.data, m.row_stride, m.column_stride, m.bf16};
}

INLINE Prefetch prefetch_matrix(Matrix m, int64_t rows, int64_t columns) {
  int64_t size = element_size(m.bf16);
  if (rows <= 0 || columns <= 0) {
    return (Prefetch){0};
  }
  m = without_index(m);
  if (m.column_stride == 1) {
    return prefetch_rows(m.data, rows, columns * size, m.row_stride * size);
  }
  return prefetch_rows(m.data, columns, rows * size, m.column_stride * size);
}
