// The GEMM microkernel, which sums one tile of the output in registers, and a GEMM for operands
// that are in cache already.
//
// Depth is counted in words: one float, or a pair of bf16 values that follow each other in depth.
#pragma once

#include "arch/prefetch.h"
#include "arch/vector.h"

// The register tile is MR x NR: two vectors wide, and as tall as the registers allow.
#if LANES == 16 || defined(__aarch64__)
#define MR 12
#else
#define MR 6
#endif
#define NR (2 * LANES)

enum {
  PANEL_WIDTH = 16,  // columns in a panel of B for `small_gemm`, whatever the vector's width
};

// Word (i, k) of A is at i * a_row_stride + k * a_depth_stride. Row k of B's two vectors is at
// k * b_stride.
typedef struct {
  const float *a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float *b[2];
  int64_t b_stride;
  int64_t depth;
  bool bf16_pairs;
  Prefetch *prefetch;  // may be null
} Operands;

// out = addend + A B. The addend may be null.
typedef struct {
  const float *addend;
  int64_t addend_stride;
  void *out;
  int64_t out_stride;
  bool out_bf16;
} Epilogue;

INLINE vfloat dot_bf16_pairs(vfloat sum, uint32_t a, vfloat b) {
  vuint pair = (vuint){0} + a;
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)pair, (__m512bh)b);
#else
  sum += (vfloat)(pair << 16) * (vfloat)((vuint)b << 16);
  return sum + (vfloat)(pair & 0xffff0000) * (vfloat)((vuint)b & 0xffff0000);
#endif
}

// Of 16 registers a tile needs all but one, and GCC spills sums unless each stays in its place.
INLINE vfloat multiply_add(vfloat sum, float a, vfloat b) {
#if LANES == 8 && defined(__FMA__)
  __asm__ volatile("vfmadd231ps %2, %1, %0"
                   : "+x"(sum)
                   : "x"((vfloat){a, a, a, a, a, a, a, a}), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE void rank_one_update(Operands *in, int rows, int vectors, vfloat sums[MR][2]) {
  vfloat b[2];
  UNROLL
  for (int v = 0; v < vectors; v++) {
    b[v] = load_f32(in->b[v]);
    in->b[v] += in->b_stride;
  }
  UNROLL
  for (int i = 0; i < rows; i++) {
    // Read once: Clang would read it again after each asm statement.
    const float *word = in->a + i * in->a_row_stride;
    float a = *word;
    uint32_t a_pair = *(const uint32_t __attribute__((may_alias)) *)word;
    UNROLL
    for (int v = 0; v < vectors; v++) {
      vfloat sum = sums[i][v];
      if (in->bf16_pairs) {
        sum = dot_bf16_pairs(sum, a_pair, b[v]);
      } else {
        sum = multiply_add(sum, a, b[v]);
      }
      KEEP_IN_REGISTER(sum);
      sums[i][v] = sum;
    }
  }
  in->a += in->a_depth_stride;
}

// `rows` and `vectors` are constants.
INLINE void microkernel(Operands in, int rows, int vectors, Epilogue to) {
  vfloat sums[MR][2];
  UNROLL
  for (int i = 0; i < rows; i++) {
    __builtin_prefetch(element(to.out, i * to.out_stride, to.out_bf16), 1);
    __builtin_prefetch(element(to.out, i * to.out_stride + vectors * LANES - 1, to.out_bf16), 1);
    UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[i][v] = (vfloat){0};
    }
  }
  int64_t remaining = in.depth;
  for (; remaining >= 4; remaining -= 4) {
    UNROLL
    for (int k = 0; k < 4; k++) {
      rank_one_update(&in, rows, vectors, sums);
      if (in.prefetch && k % 2 == 0) {
        prefetch_next_line(in.prefetch);
      }
    }
  }
  for (; remaining > 0; remaining--) {
    rank_one_update(&in, rows, vectors, sums);
  }
  if (to.addend) {
    UNROLL
    for (int i = 0; i < rows; i++) {
      UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[i][v] += load_f32(to.addend + i * to.addend_stride + v * LANES);
      }
    }
  }
  UNROLL
  for (int i = 0; i < rows; i++) {
    UNROLL
    for (int v = 0; v < vectors; v++) {
      store(to.out, i * to.out_stride + v * LANES, sums[i][v], to.out_bf16);
    }
  }
}

// One column of tiles. Two equal tiles keep the multipliers busier than a tall and a flat one.
INLINE void tile_column(Operands in, int64_t rows, int vectors, float *out, int64_t stride,
                        bool accumulate) {
  while (rows > 0) {
    Epilogue to = {accumulate ? out : NULL, stride, out, stride, false};
    int64_t height;
    if (rows >= MR && rows != MR + 2 && (MR < 8 || rows != 16)) {
      height = MR;
      microkernel(in, MR, vectors, to);
    } else if (MR > 8 && rows >= 8) {
      height = 8;
      microkernel(in, 8, vectors, to);
    } else if (rows >= 4) {
      height = 4;
      microkernel(in, 4, vectors, to);
    } else {
      height = 2;
      microkernel(in, 2, vectors, to);
    }
    rows -= height;
    in.a += height * in.a_row_stride;
    out += height * stride;
  }
}

// out = A B, or out += A B, for an even number of rows. B begins at `in.b[0]`, and is in panels of
// PANEL_WIDTH columns that are `panel_stride` apart.
INLINE void small_gemm(Operands in, int64_t panel_stride, int64_t rows, int64_t columns, float *out,
                       bool accumulate) {
  const float *b = in.b[0];
  for (int64_t j = 0; j < columns; j += NR) {
    in.b[0] = b + j / PANEL_WIDTH * panel_stride + j % PANEL_WIDTH;
    in.b[1] = in.b[0] + (LANES == PANEL_WIDTH ? panel_stride : LANES);
    if (LANES < PANEL_WIDTH || j + LANES < columns) {
      tile_column(in, rows, 2, out + j, columns, accumulate);
    } else {
      tile_column(in, rows, 1, out + j, columns, accumulate);
    }
  }
}
