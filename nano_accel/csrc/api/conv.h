// What conv/ exports. Channel counts are free, unless a kernel says otherwise.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// How a window slides along one side of an image. The padding at the far end follows from the rest.
typedef struct {
  int64_t size;
  int64_t out_size;
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  int64_t padding;
} Side;

typedef struct {
  int64_t images;
  int64_t in_channels;
  int64_t out_channels;
  Side y;
  Side x;
  bool bf16;
  int64_t groups;  // only the direct kernels take more than one
} ConvShape;

// Of stride 1, and 16 divides the channel counts. The filter is an undilated 3x3, or in float32 a
// row of 3, 5 or 7 taps with no padding above or below. The weight and its gradient are
// [out][in][taps]. Either gradient may be null. False if it has given up, and its results are not
// to be used. `int16` is only for a 3x3 in float32. `filters` may be null.
bool KERNEL(winograd_forward)(const void *input, const float *weight, const float *filters,
                              const float *bias, void *output, ConvShape shape, bool int16,
                              void *workspace, int64_t threads);
int64_t KERNEL(winograd_forward_workspace)(ConvShape shape, bool int16, int64_t threads);
bool KERNEL(winograd_backward)(const void *input, const float *weight, const float *filters,
                               const void *grad_output, void *grad_input, float *grad_weight,
                               ConvShape shape, bool int16, void *workspace, int64_t threads);
int64_t KERNEL(winograd_backward_workspace)(float *grad_weight, ConvShape shape, bool int16,
                                            int64_t threads);

// Transforms a weight for one pass with the same last arguments, unless `filters` is null. Gives
// the floats in `filters`.
int64_t KERNEL(winograd_filters)(const float *weight, float *filters, ConvShape shape,
                                 bool backward, bool int16, int64_t threads);

// Without dilation, and 16 divides the channel counts. The weight is [out][taps][in].
// `grad_weights` gets each thread's part of its gradient, as [threads][taps][in][out].
void KERNEL(im2col_forward)(const void *input, const void *weight, bool weight_bf16,
                            const float *bias, void *output, ConvShape shape, void *workspace,
                            int64_t threads);
int64_t KERNEL(im2col_forward_workspace)(ConvShape shape, int64_t threads);
void KERNEL(im2col_backward_input)(const void *grad_output, const void *weight, bool weight_bf16,
                                   void *grad_input, ConvShape shape, void *workspace,
                                   int64_t threads);
int64_t KERNEL(im2col_backward_input_workspace)(ConvShape shape, int64_t threads);
void KERNEL(im2col_backward_weight)(const void *input, const void *grad_output, float *grad_weights,
                                    ConvShape shape, void *workspace, int64_t threads);
int64_t KERNEL(im2col_backward_weight_workspace)(ConvShape shape, int64_t threads);

// In float32 only. The weight and its gradient are [out][in][taps], or [out][taps][in] if they are
// `channels_last`, with the inputs of one group. With a bias, the input's gradient is a transposed
// convolution. `packed` may be null, and with groups it must be.
void KERNEL(direct_forward)(const float *input, const float *weight, bool channels_last,
                            const float *packed, const float *bias, float *output, ConvShape shape,
                            void *workspace, int64_t threads);
int64_t KERNEL(direct_forward_workspace)(ConvShape shape, int64_t threads);
void KERNEL(direct_backward_input)(const float *grad_output, const float *weight,
                                   bool channels_last, const float *packed, const float *bias,
                                   float *grad_input, ConvShape shape, void *workspace,
                                   int64_t threads);
int64_t KERNEL(direct_backward_input_workspace)(ConvShape shape, int64_t threads);
void KERNEL(direct_backward_weight)(const float *input, const float *grad_output,
                                    float *grad_weight, bool channels_last, ConvShape shape,
                                    void *workspace, int64_t threads);
int64_t KERNEL(direct_backward_weight_workspace)(ConvShape shape, int64_t threads);

// As `winograd_filters`.
int64_t KERNEL(direct_pack)(const float *weight, bool channels_last, float *packed, ConvShape shape,
                            bool backward, int64_t threads);

// The weight and its gradient are [channels][taps]. Either gradient may be null.
void KERNEL(depthwise_forward)(const void *input, const float *weight, const float *bias,
                               void *output, ConvShape shape, void *workspace, int64_t threads);
int64_t KERNEL(depthwise_forward_workspace)(ConvShape shape);
void KERNEL(depthwise_backward)(const void *input, const float *weight, const void *grad_output,
                                void *grad_input, float *grad_weight, ConvShape shape,
                                void *workspace, int64_t threads);
int64_t KERNEL(depthwise_backward_workspace)(ConvShape shape, int64_t threads);

// Some slices of NDHWC volumes, whose planes have `plane` floats. There is one for each window
// along the depth, counted through all the volumes. It is [plane][taps].
typedef struct {
  Side z;
  int64_t plane;
  int64_t first;
  int64_t count;
} SliceRange;

void KERNEL(unfold_slices)(const float *volumes, float *slices, SliceRange range, int64_t threads);
// Adds each value to the place that it would be unfolded from.
void KERNEL(fold_slices)(const float *slices, float *volumes, SliceRange range, int64_t threads);

// Without dilation. `argmax` is shaped like the output.
void KERNEL(max_pool_forward)(const void *input, void *output, uint8_t *argmax, ConvShape shape,
                              int64_t threads);
void KERNEL(max_pool_backward)(const void *grad_output, const uint8_t *argmax, void *grad_input,
                               ConvShape shape, int64_t threads);

// Without dilation. The padding counts as zeros.
void KERNEL(average_pool_forward)(const void *input, void *output, ConvShape shape,
                                  int64_t threads);
void KERNEL(average_pool_backward)(const void *grad_output, void *grad_input, ConvShape shape,
                                   int64_t threads);

#pragma GCC visibility pop
