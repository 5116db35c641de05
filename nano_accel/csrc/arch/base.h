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

INLINE long min(long a, long b) {
  return a < b ? a : b;
}

INLINE long max(long a, long b) {
  return a > b ? a : b;
}

INLINE long ceil_div(long size, long unit) {
  return (size + unit - 1) / unit;
}

INLINE long round_up(long size, long unit) {
  return ceil_div(size, unit) * unit;
}

typedef struct {
  long begin;
  long end;
} Range;

// One of `parts` nearly equal parts of [0, size).
INLINE Range split(long size, long part, long parts) {
  return (Range){size * part / parts, size * (part + 1) / parts};
}

// As `split`, with every cut at a multiple of `unit`.
INLINE Range split_aligned(long size, long unit, long part, long parts) {
  Range units = split(ceil_div(size, unit), part, parts);
  return (Range){min(size, units.begin * unit), min(size, units.end * unit)};
}

INLINE long length(Range range) {
  return range.end - range.begin;
}

// Tensors are float32 or bf16.
INLINE long element_size(bool bf16) {
  return bf16 ? 2 : 4;
}

INLINE void *element(const void *data, long index, bool bf16) {
  return (char *)data + index * element_size(bf16);
}
