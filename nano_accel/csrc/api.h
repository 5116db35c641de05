// The library's whole interface. The build reads these declarations and stores them in the library,
// and Python takes its argument types from there. So keep to structs and prototypes, of `long`,
// `double`, `bool`, structs by value, and pointers.
//
// - Python fills in a parameter named `threads`, and one named `workspace`. It gets the workspace's
//   size in bytes from <name>_workspace, whose parameters are some of the kernel's, by name.
// - A `void *` tensor is float32, or bf16 if the matching flag is set.
// - Images are NHWC. 16 divides channel counts and widths, unless a kernel says otherwise.
// - A bias may be null.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A kernel is compiled once for each variant: KERNEL(gemm) is nano_gemm_avx2, and so on.
#define KERNEL(name) KERNEL_OF(name, VARIANT)
#define KERNEL_OF(name, variant) KERNEL_SYMBOL(name, variant)
#define KERNEL_SYMBOL(name, variant) nano_##name##_##variant

#pragma GCC visibility push(default)

// ---- arch/

// JSON: the library's version, its variants, and these declarations.
const char *nano_manifest(void);

bool nano_cpu_supports(const char *variant);

// Must be called before any kernel.
void nano_use_openmp(void *gomp_parallel, void *get_thread_num, void *get_num_threads);

// False if PyTorch's allocations can't be redirected, or are already.
bool nano_allocator_install(void);
void nano_allocator_uninstall(void);

// ---- gemm/

// One of the strides is 1.
typedef struct {
  void *data;
  long row_stride;
  long column_stride;
  bool bf16;
} Matrix;

// Of any size but 0.
typedef struct {
  long rows;
  long depth;
  long columns;
} GemmShape;

// out = a b + bias. It multiplies in bf16 if `a` or `out` is bf16.
void KERNEL(gemm)(Matrix a, Matrix b, const float *bias, void *out, bool out_bf16, GemmShape shape,
                  void *workspace, long threads);
long KERNEL(gemm_workspace)(bool out_bf16, GemmShape shape, long threads);

// The same in float32, skipping the zeros of `a`. False if `b` holds an infinity or a NaN: zero
// times that is a NaN, which `out` then lacks.
bool KERNEL(sparse_gemm)(Matrix a, Matrix b, const float *bias, float *out, GemmShape shape,
                         void *workspace, long threads);
long KERNEL(sparse_gemm_workspace)(GemmShape shape, long threads);

// Estimated from a sample.
long KERNEL(percent_nonzero)(const float *values, long count);

void KERNEL(bias_gradient)(const void *grad_output, float *grad_bias, long rows, long columns,
                           bool bf16, void *workspace, long threads);
long KERNEL(bias_gradient_workspace)(long columns, long threads);

// ---- conv/
//
// `grad_weights` gets each thread's part of the weight's gradient, as
// [threads][size][size][in][out].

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

// ---- norm/
//
// `statistics` is [images][mean, variance][channels], and `grad_affine` is [weight's, bias's]
// [channels]. The weight may be null.

// With any number of channels. BatchNorm sees one image that holds all the pixels.
typedef struct {
  long images;
  long pixels;
  long channels;
  bool bf16;
} NormShape;

// Updated unless they are null.
typedef struct {
  float *mean;
  float *variance;
  double momentum;
} RunningStatistics;

// Of each image's groups of `group_size` channels.
void KERNEL(norm_statistics)(const void *input, long group_size, float *statistics,
                             RunningStatistics running, NormShape shape, void *workspace,
                             long threads);
long KERNEL(norm_statistics_workspace)(NormShape shape, long threads);

// A batch's statistics, from those of its shards.
void KERNEL(norm_merge_statistics)(const float *shard_statistics, const long *shard_pixels,
                                   long shards, float *statistics, RunningStatistics running,
                                   long channels);

void KERNEL(norm_forward)(const void *input, const float *statistics, const float *weight,
                          const float *bias, double eps, void *output, NormShape shape,
                          void *workspace, long threads);
long KERNEL(norm_forward_workspace)(NormShape shape, long threads);

void KERNEL(norm_backward_affine)(const void *input, const void *grad_output,
                                  const float *statistics, double eps, float *grad_affine,
                                  NormShape shape, void *workspace, long threads);
long KERNEL(norm_backward_affine_workspace)(NormShape shape, long threads);

// The input's gradient, given the `grad_affine` of each shard of the batch.
void KERNEL(batch_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight,
                                 const float *shard_grad_affine, long shards, double total_pixels,
                                 double eps, void *grad_input, NormShape shape, void *workspace,
                                 long threads);
long KERNEL(batch_norm_backward_workspace)(NormShape shape, long threads);

// `grad_input` may be null.
void KERNEL(group_norm_backward)(const void *input, const void *grad_output,
                                 const float *statistics, const float *weight, long group_size,
                                 double eps, float *grad_affine, void *grad_input, NormShape shape,
                                 void *workspace, long threads);
long KERNEL(group_norm_backward_workspace)(NormShape shape, long threads);

// ---- attention/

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

// ---- rnn/
//
// `gates` is [steps][batch][4][hidden_size]. `hidden` and `cells` are [steps + 1][batch]
// [hidden_size], from the initial state on. The weight is the recurrent one, in the gates' dtype.

typedef struct {
  long steps;
  long batch;
  long hidden_size;
  bool bf16;
} LstmShape;

// `gates` comes with the inputs' part of each sum, and leaves with the gates' activations.
void KERNEL(lstm_forward)(void *gates, const void *weight, void *hidden, float *cells,
                          LstmShape shape, void *workspace, long threads);
long KERNEL(lstm_forward_workspace)(LstmShape shape, long threads);

// `grad_gates` gets the gradients of the gates' sums. `grad_hidden` and `grad_cell` come with the
// gradients of the last state, and leave with those of the initial one.
void KERNEL(lstm_backward)(const void *gates, const void *weight_transposed, const float *cells,
                           const void *grad_output, void *grad_gates, float *grad_hidden,
                           float *grad_cell, LstmShape shape, void *workspace, long threads);
long KERNEL(lstm_backward_workspace)(LstmShape shape, long threads);

// ---- pointwise/

// Gives the function, or with `grad_output` the input's gradient.
void KERNEL(gelu)(const void *input, const void *grad_output, void *result, long count, bool bf16,
                  long threads);

// A sample takes two words from the generator, and is 1 if their low 53 bits are below `threshold`.
void KERNEL(bernoulli)(void *generator_state, uint8_t *mask, long count, long threshold);

// Zeroes the values, of 2, 4 or 8 bytes, whose mask is 0. False if they were zero already.
bool KERNEL(apply_mask)(void *values, const uint8_t *mask, long count, long item_size,
                        long threads);

// ---- optim/

// Seven 64-bit words. `step` has been advanced already.
typedef struct {
  float *param;
  const float *grad;
  float *exp_avg;
  float *exp_avg_sq;
  const float *step;
  long count;
  uint8_t *idle_flags;  // one for each block, or null
} AdamTensors;

typedef struct {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool decoupled;
} AdamOptions;

typedef struct {
  int32_t tensor;
  uint32_t block;
} BlockIndex;

long KERNEL(adam_block_size)(void);

void KERNEL(adam_step)(const AdamTensors *tensors, long count, AdamOptions options, long threads);

// Steps one rank's shard, and copies the blocks that change into `message`, until that is full.
// Each thread goes on from its entry in `progress`, whose tensor is `count` once it is done.
void KERNEL(adam_step_shard)(const AdamTensors *tensors, long count, AdamOptions options, long rank,
                             long world_size, BlockIndex *progress, void *message,
                             long message_bytes, long threads);

// Writes another rank's message to the parameters.
void KERNEL(adam_receive_shard)(const AdamTensors *tensors, const void *message, long message_bytes,
                                long threads);

#pragma GCC visibility pop
