// What plan/ exports. All the fields here are 64-bit words.
#pragma once

#include "api/gemm.h"

#pragma GCC visibility push(default)

typedef struct {
  long buffer;
  long offset;  // in bytes
} Place;

// Its places are the program's operands.
typedef struct {
  const Instruction *code;
  long length;
  const Space *space;
  const Operand *operands;
} ProgramNode;

// Its places are the two factors, the result and, if there is one, the addend.
typedef struct {
  long count;
  long rows;
  long depth;
  long columns;
  long strides[4][3];  // for each place: of the batch, the rows and the columns
} ProductNode;

// Its places are an int64 index, the floats that are walked with it, and those that it picks from.
// A gather copies the picked values to the walked ones, and a scatter adds the other way.
typedef struct {
  long is_scatter;
  long sizes[4];
  long strides[3][4];
  long step;     // among the picked values, for each unit of the index
  long limit;    // of the index
  long wraps;    // whether a negative index counts from the limit
  long ignored;  // an index that picks nothing, for which a gather gives 0
} IndexNode;

typedef struct {
  long kind;  // 0, 1 or 2, in the order above
  const void *own;
  const Place *places;
  long place_count;
  long threads;
} PlanNode;

typedef struct {
  const PlanNode *nodes;
  long count;
  void *const *buffers;
  void *scratch;
} Segment;

// In bytes.
long KERNEL(segment_scratch)(const PlanNode *nodes, long count);

// Runs the nodes in order. It stops, and gives 1, at an index that is out of range.
long KERNEL(run_segment)(const Segment *segment);

#pragma GCC visibility pop
