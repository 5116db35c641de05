// What rnn/ exports: one direction of one recurrent layer, over all its steps.
//
// A row is one step of one sequence, and the rows of a step follow each other. No size is 0, and
// whatever is `void` has the shape's dtype.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

typedef struct {
  int64_t steps;
  int64_t batch;
  int64_t rows;
  int64_t input_size;
  int64_t hidden_size;
  // For packed sequences, which come longest first: each step's first row, and then the end.
  const int64_t *first_rows;
  int64_t direction;  // 1 runs from the last step to the first
  int64_t directions;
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
                          int64_t threads);
int64_t KERNEL(lstm_forward_workspace)(RnnShape shape, int64_t threads);
void KERNEL(gru_forward)(RnnOperands operands, RnnState first, void *output, RnnState last,
                         float *tape, bool keeps_tape, RnnShape shape, void *workspace,
                         int64_t threads);
int64_t KERNEL(gru_forward_workspace)(RnnShape shape, int64_t threads);

// `grad_output` may be null.
void KERNEL(lstm_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                           RnnState grad_last, RnnGradients grads, RnnState grad_first,
                           RnnShape shape, void *workspace, int64_t threads);
int64_t KERNEL(lstm_backward_workspace)(RnnShape shape, int64_t threads);
void KERNEL(gru_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                          RnnState grad_last, RnnGradients grads, RnnState grad_first,
                          RnnShape shape, void *workspace, int64_t threads);
int64_t KERNEL(gru_backward_workspace)(RnnShape shape, int64_t threads);

#pragma GCC visibility pop
