// A whole layer: the loop over the steps, and the GEMMs over all the rows before and after it.
#pragma once

#include "rnn/recurrence.h"

INLINE Tape tape_at(const float *memory, RnnShape shape, long gates, bool is_kept) {
  long plane = shape.rows * shape.hidden_size;
  float *hidden = (float *)memory + gates * plane;
  return (Tape){(float *)memory, is_kept ? hidden : NULL, is_kept ? hidden + plane : NULL};
}

long KERNEL(layer_workspace)(RnnShape shape, long gates, bool is_backward, long threads);
void KERNEL(layer_forward)(const Recurrence *r, void *workspace, long threads);

// The first `gates` of a row's GRAD_SUMS belong to the recurrent weight, and the last `gates` to
// the input's. The bias gets the sums of all of them.
void KERNEL(layer_backward)(Recurrence r, RnnGradients grads, void *workspace, long threads);
