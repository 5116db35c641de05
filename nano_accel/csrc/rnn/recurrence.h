// The loop over the steps, which every kind of cell shares. Sequences don't depend on each other,
// so a thread takes a group of them through all the steps, with the weight in its cache and without
// waiting for another thread.
#pragma once

#include "api/rnn.h"
#include "arch/vector.h"

enum {
  GRAD_SUMS = 4,  // in a row of `grad_sums`: the gradients of the sums that enter the gates
};

// What forward leaves for backward, for each row. Without a backward, the last two are null.
typedef struct {
  float *gates;   // first the input's part of each sum, and then the activations
  float *hidden;  // the state before the step
  float *inner;   // an LSTM's cell before the step, or the sum that a GRU's reset gate scales
} Tape;

// One sequence's part of a thread's workspace. In `products` and `carried`, each gate is padded to
// whole vectors.
typedef struct {
  float *products;  // of the last `factor` and the weight
  float *carried;   // what goes to the next step without passing the weight
  void *factor;     // what the cell gives to be multiplied next
} Sequence;

typedef struct Recurrence Recurrence;

// One step of one sequence.
typedef void Cell(const Recurrence *r, int64_t row, Sequence sequence);

struct Recurrence {
  Cell *cell;
  int64_t gates;
  bool carries_hidden;  // as a GRU does; an LSTM carries its cell
  bool is_backward;
  RnnShape shape;
  RnnOperands operands;
  Tape tape;
  RnnState from;  // the state that the loop starts with, or its gradient
  RnnState to;
  void *output;  // or its gradient
  float *grad_sums;
};

int64_t KERNEL(recurrence_workspace)(RnnShape shape, int64_t gates, bool is_backward,
                                     int64_t threads);
void KERNEL(recurrence)(const Recurrence *r, void *workspace, int64_t threads);

// From one gate to the next in a sequence's `products`.
INLINE int64_t padded_size(RnnShape shape) {
  return round_up(shape.hidden_size, LINE_FLOATS);
}

// The lanes of a vector at `column` of one row. The row may end before the vector does.
typedef struct {
  int64_t row;
  int64_t column;
  int64_t count;
  int64_t size;
  bool bf16;
} Lanes;

// In a tensor of [rows][parts][hidden_size].
INLINE int64_t index_of(Lanes at, int64_t parts, int64_t part) {
  return (at.row * parts + part) * at.size + at.column;
}

INLINE vfloat load_part(const float *data, Lanes at, int64_t parts, int64_t part) {
  return load_partial(data, index_of(at, parts, part), at.count, false);
}

INLINE void store_part(float *data, Lanes at, int64_t parts, int64_t part, vfloat value) {
  store_partial(data, index_of(at, parts, part), value, at.count, false);
}

INLINE int64_t output_index(const Recurrence *r, Lanes at) {
  return index_of(at, r->shape.directions, r->shape.direction);
}

INLINE void store_factor(Sequence s, Lanes at, int64_t part, vfloat value) {
  store_partial(s.factor, part * at.size + at.column, value, at.count, at.bf16);
}

// To the output, and for the next step.
INLINE void store_hidden(const Recurrence *r, Sequence s, Lanes at, vfloat hidden) {
  store_partial(r->output, output_index(r, at), hidden, at.count, at.bf16);
  store_factor(s, at, 0, hidden);
}

// The output's gradient, and what the later step passes back through the weight.
INLINE vfloat load_grad_hidden(const Recurrence *r, Sequence s, Lanes at) {
  vfloat grad = load_f32(s.products + at.column);
  if (r->output) {
    grad += load_partial(r->output, output_index(r, at), at.count, at.bf16);
  }
  return grad;
}

typedef void VectorBody(const Recurrence *r, Sequence s, Lanes at);

// Whole vectors of float32 get code of their own, without a branch or a call.
INLINE void for_each_vector(VectorBody *body, const Recurrence *given, int64_t row, Sequence s) {
  const Recurrence r = *given;  // a store may alias the original
  int64_t size = r.shape.hidden_size;
  int64_t column = 0;
  for (; !r.shape.bf16 && column + LANES <= size; column += LANES) {
    body(&r, s, (Lanes){row, column, LANES, size, false});
  }
  for (; column < size; column += LANES) {
    body(&r, s, (Lanes){row, column, size - column, size, r.shape.bf16});
  }
}
