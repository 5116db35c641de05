// What pointwise/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// Gives the function, or with `grad_output` the input's gradient. 16 divides `count`.
void KERNEL(gelu)(const void *input, const void *grad_output, void *result, int64_t count,
                  bool bf16, int64_t threads);

// A sample takes two words from the generator, and is 1 if their low 53 bits are below `threshold`.
void KERNEL(bernoulli)(void *generator_state, uint8_t *mask, int64_t count, int64_t threshold);

// Zeroes the values, of 2, 4 or 8 bytes, whose mask is 0. False if they were zero already.
bool KERNEL(apply_mask)(void *values, const uint8_t *mask, int64_t count, int64_t item_size,
                        int64_t threads);

// A program runs over four dimensions of rows and one of columns. program.c lists the operations.

// Registers are numbered from 0. `memory` is the operand that is loaded or summed into, or else
// the one that the result is stored in, or -1.
typedef struct {
  int32_t operation;
  int32_t result;
  int32_t a;
  int32_t b;
  int32_t c;
  int32_t d;
  int32_t memory;
  float low;
  float high;
} Instruction;

// Eight 64-bit words. Strides are 0 where it is broadcast.
typedef struct {
  int64_t strides[4];
  int64_t column_stride;
  int64_t item_bytes;  // 4 for float32, 2 for bf16, and 1 for a mask
  int64_t sums;        // its size, if it is summed into; otherwise 0
  int64_t sums_start;  // among all the operands' sums
} Operand;

// Ten 64-bit words.
typedef struct {
  int64_t sizes[4];
  int64_t columns;
  int64_t whole_rows;  // whether some operation needs a whole row at once
  int64_t registers;
  int64_t operands;
  int64_t sums;
  int64_t
      live;  // the operand with a byte for each row, of which 0 skips it and stores zeros; or -1
} Space;

// -1 if there is no such operation.
int64_t KERNEL(program_operation)(const char *name);

typedef struct {
  const Instruction *code;
  int64_t length;
  const Space *space;
  const Operand *operands;
  void *const *addresses;
} ProgramCall;

void KERNEL(run_program)(ProgramCall call, void *workspace, int64_t threads);
int64_t KERNEL(run_program_workspace)(ProgramCall call, int64_t threads);

// On any number of float32 values, which lie side by side. `out` may be an operand.
void KERNEL(copy_floats)(const float *a, float *out, int64_t count, int64_t threads);
void KERNEL(add_floats)(const float *a, const float *b, float *out, int64_t count, int64_t threads);
bool KERNEL(are_equal)(const float *a, const float *b, int64_t count, int64_t threads);
bool KERNEL(are_finite)(const float *a, int64_t count, int64_t threads);

// Tells whether memory has changed. It does not depend on the variant or on the threads.
int64_t KERNEL(checksum)(const void *data, int64_t bytes, int64_t threads);

#pragma GCC visibility pop
