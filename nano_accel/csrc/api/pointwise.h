// What pointwise/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// Gives the function, or with `grad_output` the input's gradient.
void KERNEL(gelu)(const void *input, const void *grad_output, void *result, long count, bool bf16,
                  long threads);

// A sample takes two words from the generator, and is 1 if their low 53 bits are below `threshold`.
void KERNEL(bernoulli)(void *generator_state, uint8_t *mask, long count, long threshold);

// Zeroes the values, of 2, 4 or 8 bytes, whose mask is 0. False if they were zero already.
bool KERNEL(apply_mask)(void *values, const uint8_t *mask, long count, long item_size,
                        long threads);

#pragma GCC visibility pop
