// The LSTM cell.
#include "arch/vector_math.h"
#include "rnn/layer.h"

// In PyTorch's order.
enum {
  INPUT,
  FORGET,
  CANDIDATE,
  OUTPUT,
  GATES
};

INLINE vfloat next_cell(const vfloat gate[GATES], vfloat cell) {
  return gate[FORGET] * cell + gate[INPUT] * gate[CANDIDATE];
}

INLINE void forward_vector(const Recurrence *r, Sequence s, Lanes at) {
  vfloat gate[GATES];
  UNROLL
  for (int g = 0; g < GATES; g++) {
    vfloat sum = load_part(r->tape.gates, at, GATES, g);
    sum += load_f32(s.products + g * padded_size(r->shape) + at.column);
    gate[g] = g == CANDIDATE ? vtanh(sum) : vsigmoid(sum);
  }
  vfloat before = load_f32(s.carried + at.column);
  if (r->tape.inner) {
    UNROLL
    for (int g = 0; g < GATES; g++) {
      store_part(r->tape.gates, at, GATES, g, gate[g]);
    }
    store_part(r->tape.hidden, at, 1, 0, load_partial(s.factor, at.column, at.count, at.bf16));
    store_part(r->tape.inner, at, 1, 0, before);
  }
  vfloat cell = next_cell(gate, before);
  store_f32(s.carried + at.column, cell);
  store_hidden(r, s, at, gate[OUTPUT] * vtanh(cell));
}

static void forward_cell(const Recurrence *r, int64_t row, Sequence s) {
  for_each_vector(forward_vector, r, row, s);
}

INLINE void backward_vector(const Recurrence *r, Sequence s, Lanes at) {
  vfloat gate[GATES];
  UNROLL
  for (int g = 0; g < GATES; g++) {
    gate[g] = load_part(r->tape.gates, at, GATES, g);
  }
  vfloat before = load_part(r->tape.inner, at, 1, 0);
  vfloat tanh_cell = vtanh(next_cell(gate, before));
  vfloat d_hidden = load_grad_hidden(r, s, at);
  vfloat d_cell = load_f32(s.carried + at.column);
  d_cell += d_hidden * gate[OUTPUT] * (1 - tanh_cell * tanh_cell);
  vfloat d_gate[GATES] = {
      [INPUT] = d_cell * gate[CANDIDATE],
      [FORGET] = d_cell * before,
      [CANDIDATE] = d_cell * gate[INPUT],
      [OUTPUT] = d_hidden * tanh_cell,
  };
  store_f32(s.carried + at.column, d_cell * gate[FORGET]);
  UNROLL
  for (int g = 0; g < GATES; g++) {
    vfloat d_sum = d_gate[g] * (g == CANDIDATE ? 1 - gate[g] * gate[g] : gate[g] * (1 - gate[g]));
    store_part(r->grad_sums, at, GRAD_SUMS, g, d_sum);
    store_factor(s, at, g, d_sum);
  }
}

static void backward_cell(const Recurrence *r, int64_t row, Sequence s) {
  for_each_vector(backward_vector, r, row, s);
}

int64_t KERNEL(lstm_forward_workspace)(RnnShape shape, int64_t threads) {
  return KERNEL(layer_workspace)(shape, GATES, false, threads);
}

void KERNEL(lstm_forward)(RnnOperands operands, RnnState first, void *output, RnnState last,
                          float *tape, bool keeps_tape, RnnShape shape, void *workspace,
                          int64_t threads) {
  Recurrence r = {.cell = forward_cell,
                  .gates = GATES,
                  .shape = shape,
                  .operands = operands,
                  .tape = tape_at(tape, shape, GATES, keeps_tape),
                  .from = first,
                  .to = last,
                  .output = output};
  KERNEL(layer_forward)(&r, workspace, threads);
}

int64_t KERNEL(lstm_backward_workspace)(RnnShape shape, int64_t threads) {
  return KERNEL(layer_workspace)(shape, GATES, true, threads);
}

void KERNEL(lstm_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                           RnnState grad_last, RnnGradients grads, RnnState grad_first,
                           RnnShape shape, void *workspace, int64_t threads) {
  Recurrence r = {.cell = backward_cell,
                  .gates = GATES,
                  .shape = shape,
                  .operands = operands,
                  .tape = tape_at(tape, shape, GATES, true),
                  .from = grad_last,
                  .to = grad_first,
                  .output = (void *)grad_output};
  KERNEL(layer_backward)(r, grads, workspace, threads);
}
