// What conv/ exports.
//
// `grad_weights` gets each thread's part of the weight's gradient, as
// [threads][size][size][in][out].
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

typedef struct {
  long images;
  long height;
  long width;
  long in_channels;
  long out_channels;
  long out_height;
  long out_width;
  long kernel_size;
  long stride;
  long padding;
  bool bf16;
} ConvShape;

// The weight and its gradient are [out][in][3][3]. Either gradient may be null. False if it has
// given up, and its results are not to be used.
bool KERNEL(winograd_forward)(const void *input, const float *weight, const float *bias,
                              void *output, ConvShape shape, void *workspace, long threads);
long KERNEL(winograd_forward_workspace)(ConvShape shape, long threads);
bool KERNEL(winograd_backward)(const void *input, const float *weight, const void *grad_output,
                               void *grad_input, float *grad_weight, ConvShape shape,
                               void *workspace, long threads);
long KERNEL(winograd_backward_workspace)(float *grad_weight, ConvShape shape, long threads);

// The weight is [out][size][size][in].
void KERNEL(im2col_forward)(const void *input, const void *weight, bool weight_bf16,
                            const float *bias, void *output, ConvShape shape, void *workspace,
                            long threads);
long KERNEL(im2col_forward_workspace)(ConvShape shape, long threads);
void KERNEL(im2col_backward_input)(const void *grad_output, const void *weight, bool weight_bf16,
                                   void *grad_input, ConvShape shape, void *workspace,
                                   long threads);
long KERNEL(im2col_backward_input_workspace)(ConvShape shape, long threads);
void KERNEL(im2col_backward_weight)(const void *input, const void *grad_output, float *grad_weights,
                                    ConvShape shape, void *workspace, long threads);
long KERNEL(im2col_backward_weight_workspace)(ConvShape shape, long threads);

// The weight is [size][size][in][out], with any number of input channels.
void KERNEL(direct_forward)(const void *input, const float *weight, const float *bias, void *output,
                            ConvShape shape, void *workspace, long threads);
long KERNEL(direct_forward_workspace)(ConvShape shape, long threads);
void KERNEL(direct_backward_weight)(const void *input, const void *grad_output, float *grad_weights,
                                    ConvShape shape, void *workspace, long threads);
long KERNEL(direct_backward_weight_workspace)(ConvShape shape, long threads);

// The weight is [size][size][channels], and so is each thread's part of its gradient.
void KERNEL(depthwise_forward)(const void *input, const float *weight, const float *bias,
                               void *output, ConvShape shape, long threads);
void KERNEL(depthwise_backward)(const void *input, const float *weight, const void *grad_output,
                                void *grad_input, float *grad_weights, ConvShape shape,
                                void *workspace, long threads);
long KERNEL(depthwise_backward_workspace)(ConvShape shape, long threads);

// `argmax` is shaped like the output.
void KERNEL(max_pool_forward)(const void *input, void *output, uint8_t *argmax, ConvShape shape,
                              long threads);
void KERNEL(max_pool_backward)(const void *grad_output, const uint8_t *argmax, void *grad_input,
                               ConvShape shape, long threads);

#pragma GCC visibility pop
