// The loop that runs a plan: each node's kernel in turn, on the buffers of this step.
#include "api/plan.h"
#include "arch/base.h"

INLINE GemmShape shape_of(const PlanNode *node) {
  return (GemmShape){node->rows, node->depth, node->columns};
}

INLINE ProgramCall call_of(const PlanNode *node, void *const *addresses) {
  return (ProgramCall){node->code, node->length, node->space, node->operands, addresses};
}

long KERNEL(segment_scratch)(const PlanNode *nodes, long count) {
  long bytes = 0;
  for (const PlanNode *node = nodes; node < nodes + count; node++) {
    bytes = max(bytes, node->code ? KERNEL(run_program_workspace)(call_of(node, 0), node->threads)
                                  : KERNEL(gemm_workspace)(false, shape_of(node), node->threads));
  }
  return bytes;
}

void KERNEL(run_segment)(const Segment *segment) {
  for (const PlanNode *node = segment->nodes; node < segment->nodes + segment->count; node++) {
    void *addresses[node->place_count];
    for (long n = 0; n < node->place_count; n++) {
      addresses[n] = (char *)segment->buffers[node->places[n].buffer] + node->places[n].offset;
    }
    if (node->code) {
      KERNEL(run_program)(call_of(node, addresses), segment->scratch, node->threads);
      continue;
    }
    Matrix left = {addresses[0], node->strides[0], node->strides[1]};
    Matrix right = {addresses[1], node->strides[2], node->strides[3]};
    const float *bias = node->place_count > 3 ? addresses[3] : 0;
    KERNEL(gemm)(left, right, bias, addresses[2], false, node->rows, shape_of(node),
                 segment->scratch, node->threads);
  }
}
