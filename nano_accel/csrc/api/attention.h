// What attention/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// (batch, heads, rows, columns), with contiguous rows of any length. Its data may be null.
typedef struct {
  const void *data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride;
} HeadTensor;

// `key_heads` divides `heads`. `block` is from `attention_block`, and the same in both passes.
typedef struct {
  int64_t batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  int64_t head_dim;
  int64_t block;
  bool bf16;
  bool int16;  // whether it multiplies in block-scaled int16. Only for a `head_dim` up to 512
  bool pairs;  // or in pairs of bf16 values
} AttentionShape;

// A score is scale * q k + bias + addend. Both are float32, and the masks are bytes.
typedef struct {
  HeadTensor bias;
  HeadTensor addend;
  HeadTensor mask;
  HeadTensor dropout;
  const uint8_t *live;  // [batch][heads][queries]: the output may be zeros where it is 0. Or null
  double scale;
  double dropout_scale;
  double fill;
  bool fills_where;  // the value of `mask` at which `fill` takes the bias's place
  bool fills_score;  // or the whole score's
  bool causal;
  bool safe;  // whether a row of minus infinities gives zeros, and not NaNs
} Scores;

typedef struct {
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor output;
} AttentionTensors;

// How many queries are taken together.
int64_t KERNEL(attention_block)(AttentionShape shape, int64_t threads);

// The floats in `probabilities`. Without them the backward pass computes them again.
int64_t KERNEL(attention_probabilities_size)(AttentionShape shape);

// Sets [batch][key_heads][keys] to whether a live query can give that key any weight.
void KERNEL(attention_needed_keys)(Scores scores, AttentionShape shape, uint8_t *needed);

// Both give false if an operand is not finite, and their results are then not to be used.
bool KERNEL(attention_forward)(AttentionTensors tensors, Scores scores, float *probabilities,
                               AttentionShape shape, void *workspace, int64_t threads);
int64_t KERNEL(attention_forward_workspace)(AttentionShape shape, int64_t threads);

// `grads.output` is given. `grad_bias` is [batch][heads][queries][keys], or null.
bool KERNEL(attention_backward)(AttentionTensors tensors, AttentionTensors grads, float *grad_bias,
                                Scores scores, const float *probabilities, AttentionShape shape,
                                void *workspace, int64_t threads);
int64_t KERNEL(attention_backward_workspace)(AttentionShape shape, int64_t threads);

#pragma GCC visibility pop
