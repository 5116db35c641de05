// What plan/ exports. All the fields here are 64-bit words.
#pragma once

#include "api/gemm.h"

#pragma GCC visibility push(default)

typedef struct {
  int64_t buffer;
  int64_t offset;  // in bytes
} Place;

// Its places are the program's operands.
typedef struct {
  const Instruction *code;
  int64_t length;
  const Space *space;
  const Operand *operands;
} ProgramNode;

// Its places are the two factors, the result and, if there is one, the addend.
typedef struct {
  int64_t count;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  int64_t strides[4][3];  // for each place: of the batch, the rows and the columns
} ProductNode;

// Its places are an int64 index, the floats that are walked with it, and those that it picks from.
// A gather copies the picked values to the walked ones, and a scatter adds the other way.
typedef struct {
  int64_t is_scatter;
  int64_t sizes[4];
  int64_t strides[3][4];
  int64_t step;     // among the picked values, for each unit of the index
  int64_t limit;    // of the index
  int64_t wraps;    // whether a negative index counts from the limit
  int64_t ignored;  // an index that picks nothing, for which a gather gives 0
} IndexNode;

typedef struct {
  int64_t kind;  // 0, 1 or 2, in the order above
  const void *own;
  const Place *places;
  int64_t place_count;
  int64_t threads;
} PlanNode;

typedef struct {
  const PlanNode *nodes;
  int64_t count;
  void *const *buffers;
  void *scratch;
} Segment;

// In bytes.
int64_t KERNEL(segment_scratch)(const PlanNode *nodes, int64_t count);

// Runs the nodes in order. It stops, and gives 1, at an index that is out of range.
int64_t KERNEL(run_segment)(const Segment *segment);

#pragma GCC visibility pop
