// How a norm's threads share the pixels.
#pragma once

#include "api/norm.h"
#include "arch/threads.h"
#include "arch/vector.h"

enum {
  BLOCK_PIXELS = 32,  // that are summed in float32 before the sum goes on in float64
  TASK_SIZE = 1 << 14,
  SUMS = 3,
};

// Each task has a part of one image, and SUMS sums for each channel.
typedef struct {
  NormShape shape;
  int64_t row;  // the channels, padded to whole vectors
  int64_t parts;
  int64_t threads;
  double *sums;  // [images][parts][SUMS][row]
} Sweep;

INLINE Sweep sweep_of(NormShape s, double *sums, int64_t threads) {
  int64_t tasks = tasks_for(s.images * s.pixels * s.channels, TASK_SIZE, threads);
  int64_t parts = min(ceil_div(tasks, s.images), ceil_div(s.pixels, BLOCK_PIXELS));
  return (Sweep){s, round_up(s.channels, LANES), parts, tasks > 1 ? threads : 1, sums};
}

INLINE int64_t sums_bytes(NormShape shape, int64_t threads) {
  Sweep s = sweep_of(shape, NULL, threads);
  return shape.images * s.parts * SUMS * s.row * sizeof(double);
}

INLINE void run_sweep(TaskBody *body, const void *args, Sweep s) {
  parallel_tasks(body, args, s.shape.images * s.parts, s.threads);
}

// They are counted through all the images.
INLINE Range pixels_of(Sweep s, int64_t task) {
  int64_t first = task / s.parts * s.shape.pixels;
  Range within = split(s.shape.pixels, task % s.parts, s.parts);
  return (Range){first + within.begin, first + within.end};
}

INLINE double *zeroed_sums(Sweep s, int64_t task) {
  return memset(s.sums + task * SUMS * s.row, 0, SUMS * s.row * sizeof(double));
}

// Adds up an image's parts, once.
INLINE const double *total_of(Sweep s, int64_t image) {
  double *sums = s.sums + image * s.parts * SUMS * s.row;
  for (int64_t part = 1; part < s.parts; part++) {
#pragma omp simd
    for (int64_t c = 0; c < SUMS * s.row; c++) {
      sums[c] += sums[part * SUMS * s.row + c];
    }
  }
  return sums;
}

// The channels from `c` on, of which there are `count`.
INLINE vfloat load_pixel(Pixels p, int64_t pixel, int64_t c, int64_t count) {
  return load_partial(p.data, pixel * p.stride + c, count, p.bf16);
}

INLINE void store_pixel(Pixels p, int64_t pixel, int64_t c, int64_t count, vfloat values) {
  store_partial((void *)p.data, pixel * p.stride + c, values, count, p.bf16);
}

// For a sweep that goes down a block's pixels, which the CPU would not foresee.
INLINE void prefetch_next_block(Pixels p, int64_t pixel, int64_t c) {
  __builtin_prefetch(element(p.data, (pixel + BLOCK_PIXELS) * p.stride + c, p.bf16));
}
