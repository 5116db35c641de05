// The GEMM of one thread, for kernels that divide the work themselves.
#pragma once

#include "arch/vector.h"
#include "gemm/matrix.h"

// The block sizes, by their names in BLIS. KC is in words, and AVX-512's CPUs have larger caches.
enum {
  KC = LANES == 16 ? 512 : 256,
  NC = 256,
  MC = 48,                        // whole cache lines, and whole register tiles
  PACKED_ROW = KC + LINE_FLOATS,  // padded, or all the rows would compete for one cache set
  GEMM_WORKSPACE_FLOATS = KC * NC + MC * PACKED_ROW,
  MOST_TOUCHED = 3,
};

// Is told of each block of the whole output that is complete.
typedef struct {
  void (*body)(const void *args, Range rows, Range columns, int64_t thread);
  const void *args;
  int64_t first_row;  // of this GEMM's part
  int64_t first_column;
  // In bytes from the output to matrices of its shape that `body` will touch. They are prefetched.
  int64_t distances[MOST_TOUCHED];
  int64_t touched;
} OnComplete;

// out = addend + a b, where the addend is float32 and may have no data.
typedef struct {
  Matrix a;
  Matrix b;
  Matrix addend;
  Matrix partial_sums;  // float32, for a sum that is deeper than KC words; it may be `out`
  Matrix out;
  GemmShape shape;
  bool bf16_pairs;         // whether it multiplies in bf16
  OnComplete on_complete;  // may have no body
} Gemm;

// Threads form a grid over the output.
typedef struct {
  int64_t rows;
  int64_t columns;
  int64_t cost;  // of its largest part, for each step in depth
} GemmGrid;

// The one of at most `threads` parts whose largest costs least, to multiply and to pack.
GemmGrid KERNEL(gemm_grid)(GemmShape shape, int64_t threads);

// `next` is what the caller will read next.
void KERNEL(serial_gemm)(const Gemm *gemm, float *workspace, Prefetch next);

// `out` has `out_rows` rows, of which its index may list only some.
void KERNEL(parallel_gemm)(Gemm gemm, int64_t out_rows, float *workspace, int64_t threads);

// Of the `rows` rows of `out`, its index lists `count`. This zeroes one part of the others.
INLINE void zero_unlisted_rows(Matrix out, int64_t count, int64_t rows, int64_t part,
                               int64_t parts) {
  int64_t bytes = out.row_stride * element_size(out.bf16);
  Range own = split(rows - count, part, parts);
  int64_t listed = 0;
  for (int64_t row = 0; row < rows; row++) {
    if (listed < count && out.row_index[listed] == row) {
      listed++;
    } else if (row - listed >= own.begin && row - listed < own.end) {
      memset((char *)out.data + row * bytes, 0, bytes);
    }
  }
}
