// What rnn/ exports.
//
// `gates` is [steps][batch][4][hidden_size]. `hidden` and `cells` are [steps + 1][batch]
// [hidden_size], from the initial state on. The weight is the recurrent one, in the gates' dtype.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

typedef struct {
  long steps;
  long batch;
  long hidden_size;
  bool bf16;
} LstmShape;

// `gates` comes with the inputs' part of each sum, and leaves with the gates' activations.
void KERNEL(lstm_forward)(void *gates, const void *weight, void *hidden, float *cells,
                          LstmShape shape, void *workspace, long threads);
long KERNEL(lstm_forward_workspace)(LstmShape shape, long threads);

// `grad_gates` gets the gradients of the gates' sums. `grad_hidden` and `grad_cell` come with the
// gradients of the last state, and leave with those of the initial one.
void KERNEL(lstm_backward)(const void *gates, const void *weight_transposed, const float *cells,
                           const void *grad_output, void *grad_gates, float *grad_hidden,
                           float *grad_cell, LstmShape shape, void *workspace, long threads);
long KERNEL(lstm_backward_workspace)(LstmShape shape, long threads);

#pragma GCC visibility pop
