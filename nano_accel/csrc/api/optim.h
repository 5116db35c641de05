// What optim/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// Eight 64-bit words, with Adam's names. SGD and RMSprop keep their momentum in `exp_avg`, and
// RMSprop its mean square in `exp_avg_sq`. What an optimizer does not have is null.
typedef struct {
  float *param;
  const float *grad;
  float *exp_avg;
  float *exp_avg_sq;
  float *step;
  long count;
  uint8_t *idle_flags;  // one for each block, or null
  const uint8_t *mask;  // or null. Where it is 0, `adam_step` leaves the weight and its moments 0.
} StepTensors;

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

// Advances each `step` first.
void KERNEL(adam_step)(const StepTensors *tensors, long count, AdamOptions options, long threads);

// Leaves `step` alone. Steps one rank's shard, and copies the blocks that change into `message`,
// until that is full. Each thread goes on from its entry in `progress`, whose tensor is `count`
// once it is done.
void KERNEL(adam_step_shard)(const StepTensors *tensors, long count, AdamOptions options, long rank,
                             long world_size, BlockIndex *progress, void *message,
                             long message_bytes, long threads);

// Writes another rank's message to the parameters.
void KERNEL(adam_receive_shard)(const StepTensors *tensors, const void *message, long message_bytes,
                                long threads);

typedef struct {
  double lr;
  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;
} SgdOptions;

void KERNEL(sgd_step)(const StepTensors *tensors, long count, SgdOptions options, long threads);

typedef struct {
  double lr;
  double momentum;
  double alpha;
  double eps;
  double weight_decay;
} RmspropOptions;

// Advances each `step` too.
void KERNEL(rmsprop_step)(const StepTensors *tensors, long count, RmspropOptions options,
                          long threads);

// Two 64-bit words.
typedef struct {
  float *data;
  long count;
} Span;

// It adds up in float64.
double KERNEL(sum_of_squares)(const Span *spans, long count, long threads);

void KERNEL(scale_spans)(const Span *spans, long count, double factor, long threads);

#pragma GCC visibility pop
