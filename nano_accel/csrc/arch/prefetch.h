// Software prefetching. A microkernel fetches a line now and then of what its caller needs next,
// which hides the wait for memory behind its multiplications.
#pragma once

#include "arch/base.h"

// `rows` runs of `row_bytes`, which are `stride` bytes apart.
typedef struct {
  const char *row;
  int64_t offset;
  int64_t row_bytes;
  int64_t stride;
  int64_t rows;
} Prefetch;

INLINE Prefetch prefetch_rows(const void *first, int64_t rows, int64_t row_bytes, int64_t stride) {
  return (Prefetch){.row = first, .row_bytes = row_bytes, .stride = stride, .rows = rows};
}

INLINE Prefetch prefetch_bytes(const void *first, int64_t bytes) {
  return prefetch_rows(first, 1, bytes, 0);
}

INLINE void prefetch_next_line(Prefetch *p) {
  if (p->rows <= 0) {
    return;
  }
  __builtin_prefetch(p->row + p->offset);
  p->offset += LINE_BYTES;
  if (p->offset >= p->row_bytes) {
    p->offset = 0;
    p->row += p->stride;
    p->rows--;
  }
}
