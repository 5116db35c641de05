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

// The build writes a thunk for each kernel and for its workspace's size, as nano_thunk_<name>. It
// takes the kernel's other parameters from a struct, and gives an integer result or 0.
typedef int64_t Thunk(const void *function, const void *arguments, void *workspace,
                      int64_t threads);

// The word at a place among a call's arguments becomes an entry of the table, plus an offset.
typedef struct {
  int64_t place;  // in bytes
  int64_t slot;   // or -1 for the address of the arguments themselves
  int64_t offset;
} Patch;

typedef struct {
  const void *thunk;
  const void *kernel;
  const void *size_thunk;  // null if it takes no workspace
  const void *size_of;
  const void *arguments;
  int64_t bytes;
  const Patch *patches;
  int64_t patch_count;
  int64_t slot;  // of the table, which gets the result. That must lie from `low` to `high`.
  int64_t low;
  int64_t high;
} KernelCall;

// Gives how many ran. It stops after a result that is out of its range, which does not count, or
// before a call that needs more scratch memory: `table[0]` then has the bytes, and otherwise 0.
int64_t KERNEL(run_calls)(const KernelCall *calls, int64_t count, int64_t *table, void *scratch,
                          int64_t scratch_bytes, int64_t threads);

#pragma GCC visibility pop
