// What rnn/ exports: one direction of one recurrent layer, over all its steps.
//
// A row is one step of one sequence, and the rows of a step follow each other. The weight is the
// recurrent one, [gates][hidden_size][hidden_size]. Whatever is `void` has the shape's dtype.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

typedef struct {
  long steps;
  long batch;
  long hidden_size;
  // For packed sequences, which come longest first: each step's first row, and then the end.
  const long *first_rows;
  long direction;  // 1 runs from the last step to the first
  long directions;
  bool bf16;
} RnnShape;

// Each is [batch][hidden_size] in a first state, and [directions][batch][hidden_size] in a last
// one. A GRU has no cell. Null stands for zeros in what is read, and for unwanted in what is
// written.
typedef struct {
  float *hidden;
  float *cell;
} RnnState;

// What forward leaves for backward, for each row. Without a backward, the last two are null.
typedef struct {
  void *gates;   // it comes with the inputs' part of each sum, and leaves with the activations
  void *hidden;  // the state before the step
  float *inner;  // an LSTM's cell before the step, or the sum that a GRU's reset gate scales
} RnnTape;

// `output` is [rows][directions][hidden_size]. `bias` is the recurrent one, and may be null.
void KERNEL(lstm_forward)(RnnTape tape, const void *weight, RnnState first, void *output,
                          RnnState last, RnnShape shape, void *workspace, long threads);
long KERNEL(lstm_forward_workspace)(RnnShape shape, long threads);
void KERNEL(gru_forward)(RnnTape tape, const void *weight, RnnState first, void *output,
                         RnnState last, const float *bias, RnnShape shape, void *workspace,
                         long threads);
long KERNEL(gru_forward_workspace)(RnnShape shape, long threads);

// `grad_sums` is [rows][4][hidden_size], and gets the gradients of the gates' sums. For a GRU the
// first is that of `inner`, and the three gates' follow. `grad_output` may be null.
void KERNEL(lstm_backward)(RnnTape tape, const void *weight, const void *grad_output,
                           RnnState grad_last, void *grad_sums, RnnState grad_first, RnnShape shape,
                           void *workspace, long threads);
long KERNEL(lstm_backward_workspace)(RnnShape shape, long threads);
void KERNEL(gru_backward)(RnnTape tape, const void *weight, const void *grad_output,
                          RnnState grad_last, void *grad_sums, RnnState grad_first, RnnShape shape,
                          void *workspace, long threads);
long KERNEL(gru_backward_workspace)(RnnShape shape, long threads);

#pragma GCC visibility pop
