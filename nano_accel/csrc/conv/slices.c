// A 3-D convolution is a 2-D one of slices, in which each channel of a volume has become one for
// each tap along the depth. These make such slices, and add up their gradients.
#include "api/conv.h"
#include "arch/threads.h"
#include "conv/window.h"

enum {
  PART_FLOATS = 2048,  // of one plane
  TASK_FLOATS = 1 << 15,
};

typedef struct {
  float *volumes;
  float *slices;
  SliceRange range;
  int64_t parts;  // of a plane
  int64_t items;
  int64_t tasks;
} Job;

static const float ZEROS[PART_FLOATS];

// The part of the plane under a slice's tap. Null in the padding.
INLINE float *plane_under(const Job *j, int64_t slice, int64_t tap, Range part) {
  Side z = j->range.z;
  int64_t number = j->range.first + slice;
  int64_t depth = number % z.out_size * z.stride - z.padding + tap * z.dilation;
  int64_t plane = number / z.out_size * z.size + depth;
  return is_within(depth, z.size) ? j->volumes + plane * j->range.plane + part.begin : NULL;
}

INLINE Range part_of(const Job *j, int64_t index) {
  return (Range){index * PART_FLOATS, min((index + 1) * PART_FLOATS, j->range.plane)};
}

INLINE void unfold(const Job *j, int64_t slice, Range part) {
  int64_t taps = j->range.z.taps;
  float *to = j->slices + (slice * j->range.plane + part.begin) * taps;
  const float *from[taps];
  for (int64_t tap = 0; tap < taps; tap++) {
    from[tap] = plane_under(j, slice, tap, part) ?: ZEROS;
  }
  if (taps == 3) {
    const float *first = from[0], *second = from[1], *third = from[2];
#pragma omp simd
    for (int64_t n = 0; n < length(part); n++) {
      to[3 * n] = first[n];
      to[3 * n + 1] = second[n];
      to[3 * n + 2] = third[n];
    }
    return;
  }
  for (int64_t tap = 0; tap < taps; tap++) {
    for (int64_t n = 0; n < length(part); n++) {
      to[n * taps + tap] = from[tap][n];
    }
  }
}

static void unfold_task(const void *args, int64_t task, int64_t thread) {
  const Job *j = args;
  Range items = split(j->items, task, j->tasks);
  for (int64_t item = items.begin; item < items.end; item++) {
    unfold(j, item / j->parts, part_of(j, item % j->parts));
  }
}

INLINE void fold_as(const Job *j, int64_t slice, Range part, int64_t taps) {
  const float *from = j->slices + (slice * j->range.plane + part.begin) * taps;
  for (int64_t tap = 0; tap < taps; tap++) {
    float *to = plane_under(j, slice, tap, part);
    int64_t count = to ? length(part) : 0;
#pragma omp simd
    for (int64_t n = 0; n < count; n++) {
      to[n] += from[n * taps + tap];
    }
  }
}

// Slices share planes, so a task has the same parts of them all.
static void fold_task(const void *args, int64_t task, int64_t thread) {
  const Job *j = args;
  Range own = split_aligned(j->range.plane, LINE_FLOATS, task, j->tasks);
  int64_t taps = j->range.z.taps;
  for (int64_t first = own.begin; first < own.end; first += PART_FLOATS) {
    Range part = {first, min(first + PART_FLOATS, own.end)};
    for (int64_t slice = 0; slice < j->range.count; slice++) {
      if (taps == 3) {
        fold_as(j, slice, part, 3);
      } else if (taps == 2) {
        fold_as(j, slice, part, 2);
      } else {
        fold_as(j, slice, part, taps);
      }
    }
  }
}

static void run(TaskBody *body, float *volumes, float *slices, SliceRange range, int64_t threads) {
  int64_t parts = ceil_div(range.plane, PART_FLOATS);
  int64_t tasks = tasks_for(range.count * range.plane * range.z.taps, TASK_FLOATS, threads);
  Job job = {volumes, slices, range, parts, range.count * parts, tasks};
  parallel_tasks(body, &job, tasks, tasks > 1 ? threads : 1);
}

void KERNEL(unfold_slices)(const float *volumes, float *slices, SliceRange range, int64_t threads) {
  run(unfold_task, (float *)volumes, slices, range, threads);
}

void KERNEL(fold_slices)(const float *slices, float *volumes, SliceRange range, int64_t threads) {
  run(fold_task, volumes, (float *)slices, range, threads);
}
