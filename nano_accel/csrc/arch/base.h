// What every source file uses.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "api/export.h"

// A call with a constant argument, such as `bf16`, gets code of its own without the branch.
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 36")
#endif
#define UNROLL_TWICE _Pragma("GCC unroll 2")

enum {
  LINE_BYTES = 64,  // a cache line
  LINE_FLOATS = LINE_BYTES / sizeof(float),
};

INLINE int64_t min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

INLINE int64_t max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

INLINE int64_t ceil_div(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit;
}

INLINE int64_t round_up(int64_t size, int64_t unit) {
  return ceil_div(size, unit) * unit;
}

typedef struct {
  int64_t begin;
  int64_t end;
} Range;

// One of `parts` nearly equal parts of [0, size).
INLINE Range split(int64_t size, int64_t part, int64_t parts) {
  return (Range){size * part / parts, size * (part + 1) / parts};
}

// As `split`, with every cut at a multiple of `unit`.
INLINE Range split_aligned(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  Range units = split(ceil_div(size, unit), part, parts);
  return (Range){min(size, units.begin * unit), min(size, units.end * unit)};
}

INLINE int64_t length(Range range) {
  return range.end - range.begin;
}

// Tensors are float32 or bf16.
INLINE int64_t element_size(bool bf16) {
  return bf16 ? 2 : 4;
}

INLINE void *element(const void *data, int64_t index, bool bf16) {
  return (char *)data + index * element_size(bf16);
}
