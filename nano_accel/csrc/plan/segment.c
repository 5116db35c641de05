// The loop that runs a plan: each node's kernel in turn, on the buffers of this step.
#include "api/plan.h"
#include "arch/base.h"
#include "gemm/products.h"
#include "plan/index.h"

enum {
  PROGRAM,
  PRODUCT,
  INDEX
};

INLINE ProgramCall call_of(const ProgramNode *node, void *const *addresses) {
  return (ProgramCall){node->code, node->length, node->space, node->operands, addresses};
}

INLINE Products products_of(const ProductNode *node, void *const *addresses, bool has_addend) {
  const int64_t (*strides)[3] = node->strides;
  return (Products){
      .a = {addresses[0], strides[0][1], strides[0][2]},
      .b = {addresses[1], strides[1][1], strides[1][2]},
      .out = {addresses[2], strides[2][1], 1},
      .addend = {has_addend ? addresses[3] : 0, strides[3][1], 1},
      .shape = {node->rows, node->depth, node->columns},
      .count = node->count,
      .steps = {strides[0][0], strides[1][0], strides[3][0], strides[2][0]},
  };
}

int64_t KERNEL(segment_scratch)(const PlanNode *nodes, int64_t count) {
  int64_t bytes = 0;
  for (const PlanNode *node = nodes; node < nodes + count; node++) {
    if (node->kind == PROGRAM) {
      bytes = max(bytes, KERNEL(run_program_workspace)(call_of(node->own, 0), node->threads));
    } else if (node->kind == PRODUCT) {
      bytes = max(bytes, KERNEL(products_workspace)(node->threads));
    }
  }
  return bytes;
}

int64_t KERNEL(run_segment)(const Segment *segment) {
  for (const PlanNode *node = segment->nodes; node < segment->nodes + segment->count; node++) {
    void *addresses[node->place_count];
    for (int64_t n = 0; n < node->place_count; n++) {
      addresses[n] = (char *)segment->buffers[node->places[n].buffer] + node->places[n].offset;
    }
    if (node->kind == PROGRAM) {
      KERNEL(run_program)(call_of(node->own, addresses), segment->scratch, node->threads);
    } else if (node->kind == PRODUCT) {
      Products products = products_of(node->own, addresses, node->place_count > 3);
      KERNEL(products)(&products, segment->scratch, node->threads);
    } else if (!run_index(node->own, addresses[0], addresses[1], addresses[2])) {
      return 1;
    }
  }
  return 0;
}
