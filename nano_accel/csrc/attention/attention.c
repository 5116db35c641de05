// Attention on short sequences, in float32. A thread takes one head through every stage while it
// is in cache.
//
// Sequences are padded with zeros to whole blocks, and a causal head skips the blocks that are
// masked. The softmax's probabilities are saved for the backward pass.
#include "api/attention.h"

#include "arch/threads.h"
#include "arch/vector_math.h"
#include "gemm/microkernel.h"

enum {
  BLOCK = 16,
};

INLINE long padded(long count) {
  return round_up(count, BLOCK);
}

// One head's rows in a tensor, and how far on the next head's are.
typedef struct {
  void *data;
  long start;
  long stride;
  long to_next;
} Head;

INLINE long head_start(HeadTensor t, AttentionShape s, long head) {
  return head / s.heads * t.batch_stride + head % s.heads * t.head_stride;
}

INLINE Head head_of(HeadTensor t, AttentionShape s, long head) {
  long start = head_start(t, s, head);
  return (Head){t.data, start, t.row_stride, head_start(t, s, head + 1) - start};
}

static void load_head(Head from, long rows, AttentionShape s, float scale, float *to) {
  for (long i = 0; i < rows; i++) {
    long row = from.start + i * from.stride;
    for (long c = 0; c < s.head_dim; c += LANES) {
      __builtin_prefetch(element(from.data, row + from.to_next + c, s.bf16), 0, 2);
      store_f32(to + i * s.head_dim + c, load(from.data, row + c, s.bf16) * scale);
    }
  }
  memset(to + rows * s.head_dim, 0, (padded(rows) - rows) * s.head_dim * sizeof(float));
}

static void store_head(const float *from, long rows, AttentionShape s, float scale, Head to) {
  for (long i = 0; i < rows; i++) {
    long row = to.start + i * to.stride;
    for (long c = 0; c < s.head_dim; c += LANES) {
      __builtin_prefetch(element(to.data, row + to.to_next + c, s.bf16), 1, 2);
      store(to.data, row + c, load_f32(from + i * s.head_dim + c) * scale, s.bf16);
    }
  }
}

static void transpose(const float *from, long rows, long columns, float *to) {
  for (long i = 0; i < rows; i += LANES) {
    for (long j = 0; j < columns; j += LANES) {
      transpose_square(from + i * columns + j, columns, to + j * rows + i, rows);
    }
  }
}

// BLOCK rows of a b, into `out`, whose rows are `columns` long.
static void block_gemm(const float *a, long a_row_stride, long a_depth_stride, const float *b,
                       long b_stride, long depth, float *out, long columns) {
  Operands in = {.a = a,
                 .a_row_stride = a_row_stride,
                 .a_depth_stride = a_depth_stride,
                 .b = {b},
                 .b_stride = b_stride,
                 .depth = depth};
  small_gemm(in, PANEL_WIDTH, BLOCK, columns, out, false);
}

// Row r of a block sees its first `first_row + r * per_row` scores, but no more than `keys`.
typedef struct {
  long first_row;
  long per_row;
  long keys;
} Mask;

// Of a block of rows, a stage at a time so that their latencies overlap.
static void softmax(float *scores, long columns, Mask mask, float *probabilities, long stride) {
  const vfloat minus_infinity = (vfloat){0} - __builtin_inff();
  vfloat maxima[BLOCK];
  vfloat inverse_sums[BLOCK];
  vint lanes;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    lanes[i] = i;
  }
  for (long r = 0; r < BLOCK; r++) {
    long visible = min(mask.keys, mask.first_row + r * mask.per_row);
    vfloat maximum = minus_infinity;
    for (long j = 0; j < columns; j += LANES) {
      vfloat score = select_float(lanes < (int)(visible - j), load_f32(scores + r * columns + j),
                                  minus_infinity);
      store_f32(scores + r * columns + j, score);
      maximum = select_float(score > maximum, score, maximum);
      __builtin_prefetch(probabilities + r * stride + j, 1);
    }
    maxima[r] = reduce_max(maximum);
  }
  for (long r = 0; r < BLOCK; r++) {
    vfloat sum = {0};
    for (long index = r * columns; index < (r + 1) * columns; index += LANES) {
      vfloat weight = vexp_nonpositive(load_f32(scores + index) - maxima[r]);
      store_f32(scores + index, weight);
      sum += weight;
    }
    inverse_sums[r] = 1 / reduce_sum(sum);
  }
  for (long r = 0; r < BLOCK; r++) {
    for (long j = 0; j < columns; j += LANES) {
      store_f32(probabilities + r * stride + j,
                load_f32(scores + r * columns + j) * inverse_sums[r]);
    }
  }
}

// The rows of `grad` are `columns` apart, and the others' `stride`.
static void softmax_backward(const float *probabilities, const float *grad, long columns,
                             float *grad_scores, long stride) {
  vfloat means[BLOCK];
  for (long r = 0; r < BLOCK; r++) {
    vfloat sum = {0};
    for (long j = 0; j < columns; j += LANES) {
      __builtin_prefetch(probabilities + (r + 2 * BLOCK) * stride + j, 0, 2);
      sum += load_f32(probabilities + r * stride + j) * load_f32(grad + r * columns + j);
    }
    means[r] = reduce_sum(sum);
  }
  for (long r = 0; r < BLOCK; r++) {
    for (long j = 0; j < columns; j += LANES) {
      vfloat centred = load_f32(grad + r * columns + j) - means[r];
      store_f32(grad_scores + r * stride + j, load_f32(probabilities + r * stride + j) * centred);
    }
  }
}

// A thread's part of the workspace is four buffers for a head's rows, and then rows of scores.
INLINE long head_floats(AttentionShape s) {
  return padded(max(s.queries, s.keys)) * s.head_dim;
}

INLINE long forward_floats(AttentionShape s) {
  return 4 * head_floats(s) + BLOCK * padded(s.keys);
}

INLINE long backward_floats(AttentionShape s) {
  return forward_floats(s) + padded(s.queries) * padded(s.keys);
}

long KERNEL(attention_probabilities_size)(AttentionShape shape) {
  return shape.batch * shape.heads * padded(shape.queries) * padded(shape.keys);
}

typedef struct {
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor output;
  float *probabilities;
  float scale;
  AttentionShape shape;
  float *workspace;
} Forward;

static void forward_head(const void *args, long head, long thread) {
  const Forward *f = args;
  AttentionShape s = f->shape;
  long queries = padded(s.queries);
  long keys = padded(s.keys);
  long d = s.head_dim;
  float *query = f->workspace + thread * forward_floats(s);
  float *value = query + head_floats(s);
  float *key_transposed = value + head_floats(s);
  float *output = key_transposed + head_floats(s);
  float *scores = output + head_floats(s);
  float *probabilities = f->probabilities + head * queries * keys;
  float *key = value;  // until it is transposed
  load_head(head_of(f->key, s, head), s.keys, s, 1, key);
  transpose(key, keys, d, key_transposed);
  load_head(head_of(f->query, s, head), s.queries, s, f->scale, query);
  load_head(head_of(f->value, s, head), s.keys, s, 1, value);
  for (long i = 0; i < queries; i += BLOCK) {
    long visible = s.causal ? min(keys, i + BLOCK) : keys;
    Mask mask = {.first_row = s.causal ? i + 1 : keys, .per_row = s.causal, .keys = s.keys};
    block_gemm(query + i * d, d, 1, key_transposed, keys, d, scores, visible);
    softmax(scores, visible, mask, probabilities + i * keys, keys);
    block_gemm(probabilities + i * keys, keys, 1, value, d, visible, output + i * d, d);
  }
  store_head(output, s.queries, s, 1, head_of(f->output, s, head));
}

long KERNEL(attention_forward_workspace)(AttentionShape shape, long threads) {
  return threads * forward_floats(shape) * sizeof(float);
}

void KERNEL(attention_forward)(HeadTensor query, HeadTensor key, HeadTensor value,
                               HeadTensor output, float *probabilities, double scale,
                               AttentionShape shape, void *workspace, long threads) {
  Forward f = {query, key, value, output, probabilities, scale, shape, workspace};
  parallel_tasks(forward_head, &f, shape.batch * shape.heads, threads);
}

typedef struct {
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor grad_output;
  HeadTensor grad_query;
  HeadTensor grad_key;
  HeadTensor grad_value;
  const float *probabilities;
  float scale;
  AttentionShape shape;
  float *workspace;
} Backward;

static void backward_head(const void *args, long head, long thread) {
  const Backward *b = args;
  AttentionShape s = b->shape;
  long queries = padded(s.queries);
  long keys = padded(s.keys);
  long d = s.head_dim;
  float *grad_output = b->workspace + thread * backward_floats(s);
  float *operand = grad_output + head_floats(s);  // the value, then the key, then the query
  float *value_transposed = operand + head_floats(s);
  float *grad_query = value_transposed + head_floats(s);
  float *grad_probabilities = grad_query + head_floats(s);
  float *grad_scores = grad_probabilities + BLOCK * keys;
  const float *probabilities = b->probabilities + head * queries * keys;

  load_head(head_of(b->value, s, head), s.keys, s, 1, operand);
  transpose(operand, keys, d, value_transposed);
  load_head(head_of(b->grad_output, s, head), s.queries, s, 1, grad_output);
  load_head(head_of(b->key, s, head), s.keys, s, 1, operand);
  for (long i = 0; i < queries; i += BLOCK) {
    long visible = s.causal ? min(keys, i + BLOCK) : keys;
    block_gemm(grad_output + i * d, d, 1, value_transposed, keys, d, grad_probabilities, visible);
    softmax_backward(probabilities + i * keys, grad_probabilities, visible, grad_scores + i * keys,
                     keys);
    block_gemm(grad_scores + i * keys, keys, 1, operand, d, visible, grad_query + i * d, d);
  }
  store_head(grad_query, s.queries, s, b->scale, head_of(b->grad_query, s, head));

  // Those two buffers are free now.
  float *grad_key = grad_query;
  float *grad_value = value_transposed;
  load_head(head_of(b->query, s, head), s.queries, s, b->scale, operand);
  for (long j = 0; j < keys; j += BLOCK) {
    long first = s.causal ? min(j, queries) : 0;
    long corner = first * keys + j;
    long depth = queries - first;
    block_gemm(grad_scores + corner, 1, keys, operand + first * d, d, depth, grad_key + j * d, d);
    block_gemm(probabilities + corner, 1, keys, grad_output + first * d, d, depth,
               grad_value + j * d, d);
  }
  store_head(grad_key, s.keys, s, 1, head_of(b->grad_key, s, head));
  store_head(grad_value, s.keys, s, 1, head_of(b->grad_value, s, head));
}

long KERNEL(attention_backward_workspace)(AttentionShape shape, long threads) {
  return threads * backward_floats(shape) * sizeof(float);
}

void KERNEL(attention_backward)(HeadTensor query, HeadTensor key, HeadTensor value,
                                HeadTensor grad_output, HeadTensor grad_query, HeadTensor grad_key,
                                HeadTensor grad_value, const float *probabilities, double scale,
                                AttentionShape shape, void *workspace, long threads) {
  Backward b = {query,      key,           value, grad_output, grad_query, grad_key,
                grad_value, probabilities, scale, shape,       workspace};
  parallel_tasks(backward_head, &b, shape.batch * shape.heads, threads);
}
