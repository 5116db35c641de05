// A program on one block of its space, for kernels that divide the work themselves.
#pragma once

#include "api/pointwise.h"
#include "arch/base.h"

// The scratch memory of one thread.
int64_t KERNEL(program_block_floats)(const Space *space);

// The program has no sums, and needs no whole rows.
void KERNEL(program_block)(const ProgramCall *call, Range rows, Range columns, float *scratch);
