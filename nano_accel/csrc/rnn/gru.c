// The GRU cell, in PyTorch's form: the reset gate scales the recurrent product, not the state.
#include "arch/threads.h"
#include "arch/vector_math.h"
#include "rnn/layer.h"

// In PyTorch's order.
enum {
  RESET,
  UPDATE,
  CANDIDATE,
  GATES
};

INLINE float *product_of(const Recurrence *r, Sequence s, Lanes at, int64_t gate) {
  return s.products + gate * padded_size(r->shape) + at.column;
}

INLINE vfloat recurrent_sum(const Recurrence *r, Sequence s, Lanes at, int64_t gate) {
  vfloat sum = load_f32(product_of(r, s, at, gate));
  if (r->operands.bias) {
    sum += load_partial(r->operands.bias, (GATES + gate) * at.size + at.column, at.count, false);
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
    store_part(r->tape.inner, at, 1, 0, inner);
  }
  vfloat hidden = (before - candidate) * update + candidate;
  store_f32(s.carried + at.column, hidden);
  store_hidden(r, s, at, hidden);
}

// In two passes: a sigmoid and then a tanh are too long a chain for the CPU to overlap vectors.
static void forward_cell(const Recurrence *r, int64_t row, Sequence s) {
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
  vfloat d_reset = d_candidate * load_part(r->tape.inner, at, 1, 0) * (reset * (1 - reset));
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

static void backward_cell(const Recurrence *r, int64_t row, Sequence s) {
  for_each_vector(backward_vector, r, row, s);
}

typedef struct {
  RnnGradients grads;
  int64_t size;
  int64_t threads;
} Reordering;

// The gradients come in the order of `grad_sums`, in which the candidate's recurrent part is first.
static void reorder_thread(const void *args, int64_t thread) {
  Reordering o = *(const Reordering *)args;
  int64_t size = o.size;
  Range units = split(size, thread, o.threads);
  float *weight = o.grads.weight_hh;
  int64_t gate = size * size;
  for (int64_t i = units.begin * size; weight && i < units.end * size; i++) {
    float inner = weight[i];
    weight[RESET * gate + i] = weight[(1 + RESET) * gate + i];
    weight[UPDATE * gate + i] = weight[(1 + UPDATE) * gate + i];
    weight[CANDIDATE * gate + i] = inner;
  }
  float *bias = o.grads.bias;
  for (int64_t i = units.begin; bias && i < units.end; i++) {
    float inner = bias[i];
    for (int64_t g = 0; g < GATES; g++) {
      bias[g * size + i] = bias[(1 + g) * size + i];
    }
    for (int64_t g = 0; g < GATES; g++) {
      bias[(GATES + g) * size + i] = g == CANDIDATE ? inner : bias[g * size + i];
    }
  }
}

int64_t KERNEL(gru_forward_workspace)(RnnShape shape, int64_t threads) {
  return KERNEL(layer_workspace)(shape, GATES, false, threads);
}

void KERNEL(gru_forward)(RnnOperands operands, RnnState first, void *output, RnnState last,
                         float *tape, bool keeps_tape, RnnShape shape, void *workspace,
                         int64_t threads) {
  Recurrence r = {.cell = forward_cell,
                  .gates = GATES,
                  .carries_hidden = true,
                  .shape = shape,
                  .operands = operands,
                  .tape = tape_at(tape, shape, GATES, keeps_tape),
                  .from = first,
                  .to = last,
                  .output = output};
  KERNEL(layer_forward)(&r, workspace, threads);
}

int64_t KERNEL(gru_backward_workspace)(RnnShape shape, int64_t threads) {
  return KERNEL(layer_workspace)(shape, GATES, true, threads);
}

void KERNEL(gru_backward)(RnnOperands operands, const float *tape, const void *grad_output,
                          RnnState grad_last, RnnGradients grads, RnnState grad_first,
                          RnnShape shape, void *workspace, int64_t threads) {
  Recurrence r = {.cell = backward_cell,
                  .gates = GATES,
                  .carries_hidden = true,
                  .shape = shape,
                  .operands = operands,
                  .tape = tape_at(tape, shape, GATES, true),
                  .from = grad_last,
                  .to = grad_first,
                  .output = (void *)grad_output};
  KERNEL(layer_backward)(r, grads, workspace, threads);
  parallel_threads(reorder_thread, &(Reordering){grads, shape.hidden_size, threads}, threads);
}
