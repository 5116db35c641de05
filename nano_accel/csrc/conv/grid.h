// Cuts a result into a grid of tasks, so that every thread gets the same work.
#pragma once

#include "arch/base.h"

// One dimension of the result.
typedef struct {
  int64_t size;
  int64_t unit;      // every cut is at a multiple of this
  int64_t most;      // in one part
  int64_t overhead;  // what a part costs before its first element, in elements
} Extent;

typedef struct {
  int64_t rows;
  int64_t columns;
} Grid;

INLINE int64_t fewest_parts(Extent e) {
  return ceil_div(ceil_div(e.size, e.unit), max(e.most / e.unit, 1));
}

INLINE int64_t largest_part(Extent e, int64_t parts) {
  return ceil_div(ceil_div(e.size, e.unit), parts) * e.unit;
}

// The grid in which the busiest thread is done first.
static inline Grid grid_for(Extent rows, Extent columns, int64_t threads) {
  int64_t fewest_rows = fewest_parts(rows);
  int64_t fewest_columns = fewest_parts(columns);
  int64_t most_columns = min(ceil_div(columns.size, columns.unit), fewest_columns + 2 * threads);
  Grid best = {fewest_rows, fewest_columns};
  double least_cost = __builtin_inf();
  for (int64_t across = fewest_columns; across <= most_columns; across++) {
    int64_t fewest_turns = ceil_div(fewest_rows * across, threads);
    for (int64_t turns = fewest_turns; turns < fewest_turns + 2; turns++) {
      int64_t down = min(turns * threads / across, ceil_div(rows.size, rows.unit));
      double cost = (double)ceil_div(down * across, threads) *
                    (largest_part(rows, down) + rows.overhead) *
                    (largest_part(columns, across) + columns.overhead);
      if (cost < least_cost) {
        least_cost = cost;
        best = (Grid){down, across};
      }
    }
  }
  return best;
}
