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
  int64_t count;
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

int64_t KERNEL(adam_block_size)(void);

// Advances each `step` first.
void KERNEL(adam_step)(const StepTensors *tensors, int64_t count, AdamOptions options,
                       int64_t threads);

// Leaves `step` alone. Steps one rank's shard, and copies the blocks that change into `message`,
// until that is full. Each thread goes on from its entry in `progress`, whose tensor is `count`
// once it is done.
void KERNEL(adam_step_shard)(const StepTensors *tensors, int64_t count, AdamOptions options,
                             int64_t rank, int64_t world_size, BlockIndex *progress, void *message,
                             int64_t message_bytes, int64_t threads);

// Writes another rank's message to the parameters.
void KERNEL(adam_receive_shard)(const StepTensors *tensors, const void *message,
                                int64_t message_bytes, int64_t threads);

typedef struct {
  double lr;
  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;
} SgdOptions;

void KERNEL(sgd_step)(const StepTensors *tensors, int64_t count, SgdOptions options,
                      int64_t threads);

typedef struct {
  double lr;
  double momentum;
  double alpha;
  double eps;
  double weight_decay;
} RmspropOptions;

// Advances each `step` too.
void KERNEL(rmsprop_step)(const StepTensors *tensors, int64_t count, RmspropOptions options,
                          int64_t threads);

// Two 64-bit words.
typedef struct {
  float *data;
  int64_t count;
} Span;

// It adds up in float64.
double KERNEL(sum_of_squares)(const Span *spans, int64_t count, int64_t threads);

void KERNEL(scale_spans)(const Span *spans, int64_t count, double factor, int64_t threads);

#pragma GCC visibility pop
