// What plan/ exports.
#pragma once

#include "api/gemm.h"

#pragma GCC visibility push(default)

// Two 64-bit words.
typedef struct {
  long buffer;
  long offset;  // in bytes
} Place;

// Fourteen 64-bit words: a program, or else a product of the first two places into the third. A
// fourth place is its bias.
typedef struct {
  const Place *places;
  long place_count;
  long threads;
  const Instruction *code;  // null for a product
  long length;
  const Space *space;
  const Operand *operands;
  long rows;
  long depth;
  long columns;
  long strides[4];  // of the left factor's rows and columns, and then of the right one's
} PlanNode;

// Four 64-bit words.
typedef struct {
  const PlanNode *nodes;
  long count;
  void *const *buffers;
  void *scratch;
} Segment;

// In bytes.
long KERNEL(segment_scratch)(const PlanNode *nodes, long count);

// Runs the nodes in order.
void KERNEL(run_segment)(const Segment *segment);

#pragma GCC visibility pop
