// Cuts a result into a grid of tasks, so that every thread gets the same work.
#pragma once

#include "arch/base.h"

// One dimension of the result.
typedef struct {
  long size;
  long unit;      // every cut is at a multiple of this
  long most;      // in one part
  long overhead;  // what a part costs before its first element, in elements
} Extent;

typedef struct {
  long rows;
  long columns;
} Grid;

INLINE long fewest_parts(Extent e) {
  return ceil_div(ceil_div(e.size, e.unit), max(e.most / e.unit, 1));
}

INLINE long largest_part(Extent e, long parts) {
  return ceil_div(ceil_div(e.size, e.unit), parts) * e.unit;
}

// The grid in which the busiest thread is done first.
static inline Grid grid_for(Extent rows, Extent columns, long threads) {
  long fewest_rows = fewest_parts(rows);
  long fewest_columns = fewest_parts(columns);
  long most_columns = min(ceil_div(columns.size, columns.unit), fewest_columns + 2 * threads);
  Grid best = {fewest_rows, fewest_columns};
  double least_cost = __builtin_inf();
  for (long across = fewest_columns; across <= most_columns; across++) {
    long fewest_turns = ceil_div(fewest_rows * across, threads);
    for (long turns = fewest_turns; turns < fewest_turns + 2; turns++) {
      long down = min(turns * threads / across, ceil_div(rows.size, rows.unit));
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
