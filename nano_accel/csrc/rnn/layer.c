#include "rnn/layer.h"

#include "arch/threads.h"
#include "gemm/gemm.h"
#include "gemm/microkernel.h"

enum {
  SUMMED_ROWS = 32,  // in float32, before their sum joins the total in float64
};

typedef struct {
  const Recurrence *recurrence;
  RnnGradients grads;
  float *workspace;
  int64_t threads;
} Layer;

// One thread's part of out = addend + a b.
static void multiply_part(const Layer *layer, int64_t thread, Matrix a, Matrix b, Matrix addend,
                          float *out, GemmShape shape) {
  GemmGrid grid = KERNEL(gemm_grid)(shape, layer->threads);
  Range rows = split_aligned(shape.rows, MR, thread / grid.columns, grid.rows);
  Range columns = split_aligned(shape.columns, NR, thread % grid.columns, grid.columns);
  if (length(rows) <= 0 || length(columns) == 0) {
    return;
  }
  Matrix part = submatrix(row_major(out, shape.columns, false), rows.begin, columns.begin);
  Gemm gemm = {
      .a = submatrix(a, rows.begin, 0),
      .b = submatrix(b, 0, columns.begin),
      .addend = submatrix(addend, rows.begin, columns.begin),
      .partial_sums = part,
      .out = part,
      .shape = {length(rows), shape.depth, length(columns)},
      .bf16_pairs = layer->recurrence->shape.bf16,
  };
  KERNEL(serial_gemm)(&gemm, layer->workspace + thread * GEMM_WORKSPACE_FLOATS, (Prefetch){0});
}

static void project_thread(const void *args, int64_t thread) {
  const Layer *layer = args;
  const Recurrence *r = layer->recurrence;
  RnnShape s = r->shape;
  Matrix x = row_major(r->operands.x, s.input_size, s.bf16);
  Matrix weight = row_major(r->operands.weight_ih, s.input_size, s.bf16);
  GemmShape shape = {s.rows, s.input_size, r->gates * s.hidden_size};
  multiply_part(layer, thread, x, transposed(weight), broadcast_row(r->operands.bias),
                r->tape.gates, shape);
}

static void sum_columns(const float *matrix, int64_t rows, int64_t stride, Range columns,
                        float *sums) {
  for (int64_t first = columns.begin; first < columns.end; first += NC) {
    int64_t width = min(NC, columns.end - first);
    vdouble totals[NC / LANES] = {0};
    for (int64_t top = 0; top < rows; top += SUMMED_ROWS) {
      for (int64_t c = 0; c < width; c += LANES) {
        vfloat sum = {0};
        for (int64_t row = top; row < min(rows, top + SUMMED_ROWS); row++) {
          sum += load_partial(matrix, row * stride + first + c, width - c, false);
        }
        totals[c / LANES] += CONVERT(sum, vdouble);
      }
    }
    for (int64_t c = 0; c < width; c += LANES) {
      store_partial(sums, first + c, CONVERT(totals[c / LANES], vfloat), width - c, false);
    }
  }
}

static void gradients_thread(const void *args, int64_t thread) {
  const Layer *layer = args;
  const Recurrence *r = layer->recurrence;
  RnnShape s = r->shape;
  RnnGradients grads = layer->grads;
  int64_t sums = r->gates * s.hidden_size;
  int64_t stride = GRAD_SUMS * s.hidden_size;
  Matrix of_hidden = row_major(r->grad_sums, stride, false);
  Matrix of_input = submatrix(of_hidden, 0, stride - sums);
  Matrix none = {0};
  if (grads.weight_ih) {
    Matrix x = row_major(r->operands.x, s.input_size, s.bf16);
    GemmShape shape = {sums, s.rows, s.input_size};
    multiply_part(layer, thread, transposed(of_input), x, none, grads.weight_ih, shape);
  }
  if (grads.weight_hh) {
    Matrix hidden = row_major(r->tape.hidden, s.hidden_size, false);
    GemmShape shape = {sums, s.rows, s.hidden_size};
    multiply_part(layer, thread, transposed(of_hidden), hidden, none, grads.weight_hh, shape);
  }
  if (grads.bias) {
    Range columns = split_aligned(stride, LINE_FLOATS, thread, layer->threads);
    sum_columns(r->grad_sums, s.rows, stride, columns, grads.bias);
  }
  if (grads.x) {
    Matrix weight = row_major(r->operands.weight_ih, s.input_size, s.bf16);
    Matrix earlier = s.direction ? row_major(grads.x, s.input_size, false) : none;
    GemmShape shape = {s.rows, sums, s.input_size};
    multiply_part(layer, thread, of_input, weight, earlier, grads.x, shape);
  }
}

// They come first in backward's workspace. The GEMMs and the loop take turns with the rest.
INLINE int64_t grad_sums_floats(RnnShape shape) {
  return round_up(shape.rows * GRAD_SUMS * shape.hidden_size, LINE_FLOATS);
}

int64_t KERNEL(layer_workspace)(RnnShape shape, int64_t gates, bool is_backward, int64_t threads) {
  int64_t gemms = threads * GEMM_WORKSPACE_FLOATS * sizeof(float);
  int64_t loop = KERNEL(recurrence_workspace)(shape, gates, is_backward, threads);
  return is_backward * grad_sums_floats(shape) * sizeof(float) + max(gemms, loop);
}

void KERNEL(layer_forward)(const Recurrence *r, void *workspace, int64_t threads) {
  Layer layer = {.recurrence = r, .workspace = workspace, .threads = threads};
  parallel_threads(project_thread, &layer, threads);
  KERNEL(recurrence)(r, workspace, threads);
}

void KERNEL(layer_backward)(Recurrence r, RnnGradients grads, void *workspace, int64_t threads) {
  r.is_backward = true;
  r.grad_sums = workspace;
  Layer layer = {&r, grads, r.grad_sums + grad_sums_floats(r.shape), threads};
  KERNEL(recurrence)(&r, layer.workspace, threads);
  parallel_threads(gradients_thread, &layer, threads);
}
