// A whole layer: the loop over the steps, and the GEMMs over all the rows before and after it.
#pragma once

#include "rnn/recurrence.h"

INLINE Tape tape_at(const float *memory, RnnShape shape, int64_t gates, bool is_kept) {
  int64_t plane = shape.rows * shape.hidden_size;
  float *hidden = (float *)memory + gates * plane;
  return (Tape){(float *)memory, is_kept ? hidden : NULL, is_kept ? hidden + plane : NULL};
}

int64_t KERNEL(layer_workspace)(RnnShape shape, int64_t gates, bool is_backward, int64_t threads);
void KERNEL(layer_forward)(const Recurrence *r, void *workspace, int64_t threads);

// The first `gates` of a row's GRAD_SUMS belong to the recurrent weight, and the last `gates` to
// the input's. The bias gets the sums of all of them.
void KERNEL(layer_backward)(Recurrence r, RnnGradients grads, void *workspace, int64_t threads);
