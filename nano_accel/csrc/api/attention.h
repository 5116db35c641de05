// What attention/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// (batch, heads, rows, head_dim), with contiguous rows.
typedef struct {
  void *data;
  long batch_stride;
  long head_stride;
  long row_stride;
} HeadTensor;

typedef struct {
  long batch;
  long heads;
  long queries;
  long keys;
  long head_dim;
  bool causal;
  bool bf16;
} AttentionShape;

// The floats in `probabilities`, which the forward pass saves for the backward.
long KERNEL(attention_probabilities_size)(AttentionShape shape);

void KERNEL(attention_forward)(HeadTensor query, HeadTensor key, HeadTensor value,
                               HeadTensor output, float *probabilities, double scale,
                               AttentionShape shape, void *workspace, long threads);
long KERNEL(attention_forward_workspace)(AttentionShape shape, long threads);
void KERNEL(attention_backward)(HeadTensor query, HeadTensor key, HeadTensor value,
                                HeadTensor grad_output, HeadTensor grad_query, HeadTensor grad_key,
                                HeadTensor grad_value, const float *probabilities, double scale,
                                AttentionShape shape, void *workspace, long threads);
long KERNEL(attention_backward_workspace)(AttentionShape shape, long threads);

#pragma GCC visibility pop
