// What rnn/ exports: one direction of one recurrent layer, over all its steps.
//
// A row is one step of one sequence, and the rows of a step follow each other. No size is 0, and
// whatever is `void` has the shape's dtype.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

typedef struct {
  long steps;
  long batch;
  long rows;
  long input_size;
  long hidden_size;
  // For packed sequences, which come longest first: each step's first row, and then the end.
  const long *first_rows;
  long direction;  // 1 runs from the last step to the first
  long directions;
  bool bf16;
} RnnShape;

// In PyTorch's shapes. An LSTM's bias is the sum of its two, and a GRU's is one after the other.
typedef struct {
  const void *x;
  const void *weight_ih;
  const void *weight_hh;
  const float *bias;
} RnnOperands;

// Null for those that are not wanted. The second direction adds to `x`.
typedef struct {
  float *x;
  float *weight_ih;
  float *weight_hh;
  float *bias;
} RnnGradients;

// Each is [batch][hidden_size] in a first state, and [directions][batch][hidden_size] in a last
// one. A GRU has no cell. Null stands for zeros in what is read, and for unwanted in what is
// written.
typedef struct {
  float *hidden;
  float *cell;
} RnnState;

// `output` is [rows][directions][hidden_size]. `tape` has [rows][hidden_size] values for each gate,
// and for two more if it is kept for backward.
void KERNEL(lstm_forward)(RnnOperands operands, RnnState first, void *output, RnnState last,
                          float *tape, bool keeps_tape, RnnShape shape, void *workspace,
                          long threads);
long KERNEL(lstm_forward_workspace)(RnnShape shape, long threads);
void KERNEL(gru_forward)(RnnOperands operands, RnnState first, void *output, RnnState last,
                         float *tape, bool keeps_tape, RnnShape shape, void *workspace,
                         long threads);
long KERNEL(gru_forward_workspace)(RnnShape shape, long threads);

// `grad_output` may be null.
void KERNEL(lstm_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                           RnnState grad_last, RnnGradients grads, RnnState grad_first,
                           RnnShape shape, void *workspace, long threads);
long KERNEL(lstm_backward_workspace)(RnnShape shape, long threads);
void KERNEL(gru_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                          RnnState grad_last, RnnGradients grads, RnnState grad_first,
                          RnnShape shape, void *workspace, long threads);
long KERNEL(gru_backward_workspace)(RnnShape shape, long threads);

#pragma GCC visibility pop
