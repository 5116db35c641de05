// The GRU cell, in PyTorch's form: the reset gate scales the recurrent product, not the state.
#include "arch/vector_math.h"
#include "rnn/recurrence.h"

// In PyTorch's order.
enum {
  RESET,
  UPDATE,
  CANDIDATE,
  GATES
};

INLINE float *product_of(const Recurrence *r, Sequence s, Lanes at, long gate) {
  return s.products + gate * padded_size(r->shape) + at.column;
}

INLINE vfloat recurrent_sum(const Recurrence *r, Sequence s, Lanes at, long gate) {
  vfloat sum = load_f32(product_of(r, s, at, gate));
  if (r->bias) {
    sum += load_partial(r->bias, gate * at.size + at.column, at.count, false);
  }
  return sum;
}

// The two gates replace their products.
INLINE void gates_vector(const Recurrence *r, Sequence s, Lanes at) {
  UNROLL
  for (int g = RESET; g <= UPDATE; g++) {
    vfloat sum = load_part(r->tape.gates, at, GATES, g) + recurrent_sum(r, s, at, g);
    store_f32(product_of(r, s, at, g), vsigmoid(sum));
  }
}

INLINE void state_vector(const Recurrence *r, Sequence s, Lanes at) {
  vfloat reset = load_f32(product_of(r, s, at, RESET));
  vfloat update = load_f32(product_of(r, s, at, UPDATE));
  vfloat inner = recurrent_sum(r, s, at, CANDIDATE);
  vfloat candidate = vtanh(load_part(r->tape.gates, at, GATES, CANDIDATE) + reset * inner);
  vfloat before = load_f32(s.carried + at.column);
  if (r->tape.inner) {
    store_part(r->tape.gates, at, GATES, RESET, reset);
    store_part(r->tape.gates, at, GATES, UPDATE, update);
    store_part(r->tape.gates, at, GATES, CANDIDATE, candidate);
    store_part(r->tape.hidden, at, 1, 0, before);
    store_inner(r, at, inner);
  }
  vfloat hidden = (before - candidate) * update + candidate;
  store_f32(s.carried + at.column, hidden);
  store_hidden(r, s, at, hidden);
}

// In two passes: a sigmoid and then a tanh are too long a chain for the CPU to overlap vectors.
static void forward_cell(const Recurrence *r, long row, Sequence s) {
  for_each_vector(gates_vector, r, row, s);
  for_each_vector(state_vector, r, row, s);
}

INLINE void backward_vector(const Recurrence *r, Sequence s, Lanes at) {
  vfloat reset = load_part(r->tape.gates, at, GATES, RESET);
  vfloat update = load_part(r->tape.gates, at, GATES, UPDATE);
  vfloat candidate = load_part(r->tape.gates, at, GATES, CANDIDATE);
  vfloat before = load_part(r->tape.hidden, at, 1, 0);
  vfloat d_hidden = load_grad_hidden(r, s, at) + load_f32(s.carried + at.column);
  vfloat d_candidate = d_hidden * (1 - update) * (1 - candidate * candidate);
  vfloat d_update = d_hidden * (before - candidate) * (update * (1 - update));
  vfloat d_reset = d_candidate * load_inner(r, at) * (reset * (1 - reset));
  vfloat d_inner = d_candidate * reset;
  store_f32(s.carried + at.column, d_hidden * update);
  store_part(r->grad_sums, at, GRAD_SUMS, 0, d_inner);
  store_part(r->grad_sums, at, GRAD_SUMS, 1 + RESET, d_reset);
  store_part(r->grad_sums, at, GRAD_SUMS, 1 + UPDATE, d_update);
  store_part(r->grad_sums, at, GRAD_SUMS, 1 + CANDIDATE, d_candidate);
  store_factor(s, at, RESET, d_reset);
  store_factor(s, at, UPDATE, d_update);
  store_factor(s, at, CANDIDATE, d_inner);
}

static void backward_cell(const Recurrence *r, long row, Sequence s) {
  for_each_vector(backward_vector, r, row, s);
}

long KERNEL(gru_forward_workspace)(RnnShape shape, long threads) {
  return KERNEL(recurrence_workspace)(shape, GATES, false, threads);
}

void KERNEL(gru_forward)(RnnTape tape, const void *weight, RnnState first, void *output,
                         RnnState last, const float *bias, RnnShape shape, void *workspace,
                         long threads) {
  Recurrence r = {.cell = forward_cell,
                  .gates = GATES,
                  .carries_hidden = true,
                  .shape = shape,
                  .tape = tape,
                  .weight = weight,
                  .bias = bias,
                  .from = first,
                  .to = last,
                  .output = output};
  KERNEL(recurrence)(&r, workspace, threads);
}

long KERNEL(gru_backward_workspace)(RnnShape shape, long threads) {
  return KERNEL(recurrence_workspace)(shape, GATES, true, threads);
}

void KERNEL(gru_backward)(RnnTape tape, const void *weight, const void *grad_output,
                          RnnState grad_last, void *grad_sums, RnnState grad_first, RnnShape shape,
                          void *workspace, long threads) {
  Recurrence r = {.cell = backward_cell,
                  .gates = GATES,
                  .carries_hidden = true,
                  .is_backward = true,
                  .shape = shape,
                  .tape = tape,
                  .weight = weight,
                  .from = grad_last,
                  .to = grad_first,
                  .output = (void *)grad_output,
                  .grad_sums = grad_sums};
  KERNEL(recurrence)(&r, workspace, threads);
}
