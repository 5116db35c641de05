// Gathers and scatters along one dimension, in the order in which PyTorch's kernels add.
#pragma once

#include "api/plan.h"
#include "arch/vector.h"

// False at an index that is out of range.
INLINE bool index_row(const IndexNode *node, const int64_t *index, float *walked, float *picked) {
  int64_t columns = node->sizes[3];
  int64_t index_step = node->strides[0][3];
  int64_t walked_step = node->strides[1][3];
  int64_t picked_step = node->strides[2][3];
  int64_t run = index_step == 0 && walked_step == 1 && picked_step == 1 ? columns : 1;
  for (int64_t j = 0; j < columns; j += run) {
    int64_t place = index[j * index_step];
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
    for (int64_t n = 0; n < run; n += LANES) {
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
  for (int64_t a = 0; a < node->sizes[0]; a++) {
    for (int64_t b = 0; b < node->sizes[1]; b++) {
      for (int64_t c = 0; c < node->sizes[2]; c++) {
        int64_t at[3];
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
