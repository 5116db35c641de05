// Gathers and scatters along one dimension, in the order in which PyTorch's kernels add.
#pragma once

#include "api/plan.h"
#include "arch/vector.h"

// False at an index that is out of range.
INLINE bool index_row(const IndexNode *node, const int64_t *index, float *walked, float *picked) {
  long columns = node->sizes[3];
  long index_step = node->strides[0][3];
  long walked_step = node->strides[1][3];
  long picked_step = node->strides[2][3];
  long run = index_step == 0 && walked_step == 1 && picked_step == 1 ? columns : 1;
  for (long j = 0; j < columns; j += run) {
    long place = index[j * index_step];
    float *own = walked + j * walked_step;
    if (place == node->ignored) {
      memset(own, 0, node->is_scatter ? 0 : run * sizeof(float));
      continue;
    }
    place += node->wraps && place < 0 ? node->limit : 0;
    if (place < 0 || place >= node->limit) {
      return false;
    }
    float *other = picked + j * picked_step + place * node->step;
    if (run == 1) {
      node->is_scatter ? (*other += *own) : (*own = *other);
      continue;
    }
    for (long n = 0; n < run; n += LANES) {
      vfloat values = load_partial(other, n, run - n, false);
      if (node->is_scatter) {
        store_partial(other, n, values + load_partial(own, n, run - n, false), run - n, false);
      } else {
        store_partial(own, n, values, run - n, false);
      }
    }
  }
  return true;
}

INLINE bool run_index(const IndexNode *node, const int64_t *index, float *walked, float *picked) {
  for (long a = 0; a < node->sizes[0]; a++) {
    for (long b = 0; b < node->sizes[1]; b++) {
      for (long c = 0; c < node->sizes[2]; c++) {
        long at[3];
        UNROLL
        for (int n = 0; n < 3; n++) {
          at[n] = a * node->strides[n][0] + b * node->strides[n][1] + c * node->strides[n][2];
        }
        if (!index_row(node, index + at[0], walked + at[1], picked + at[2])) {
          return false;
        }
      }
    }
  }
  return true;
}
