// What scatter/ exports: gather, scale and scatter as one sparse product, in float32.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// A caller's indices: one end of each edge.
typedef struct {
  const void *data;
  int64_t stride;
  bool int64;
} Indices;

// False if one is outside [0, nodes). The other kernels take only copies that passed.
bool KERNEL(copy_indices)(Indices indices, int32_t *copy, int64_t edges, int64_t nodes,
                          int64_t threads);
bool KERNEL(same_indices)(Indices indices, const int32_t *copy, int64_t edges, int64_t threads);

// Node i has the edges from order[starts[i]] to before order[starts[i + 1]], in their own order.
typedef struct {
  int32_t *starts;
  int32_t *order;
} EdgeCsr;

void KERNEL(sort_edges)(const int32_t *ends, EdgeCsr csr, int64_t edges, int64_t nodes,
                        void *workspace, int64_t threads);
int64_t KERNEL(sort_edges_workspace)(int64_t edges, int64_t nodes, int64_t threads);

// [edges][heads]. Null stands for ones.
typedef struct {
  const float *data;
  int64_t edge_stride;
  int64_t head_stride;
} EdgeWeights;

// Of any size but 0. `heads` divides `columns`.
typedef struct {
  int64_t sources;  // rows of `x`
  int64_t targets;  // rows of `out`
  int64_t edges;
  int64_t columns;
  int64_t heads;
} AggregateShape;

// out[i] = base[i] + the sum of weights[e] x[source[e]] over node i's edges. `base` may be null.
void KERNEL(aggregate)(const float *x, const int32_t *source, EdgeWeights weights, EdgeCsr csr,
                       const float *base, float *out, AggregateShape shape, int64_t threads);

// dots[e][h] = x[source[e]] . y[target[e]], over the columns of head h.
void KERNEL(edge_dots)(const float *x, const int32_t *source, const float *y, const int32_t *target,
                       float *dots, AggregateShape shape, int64_t threads);

#pragma GCC visibility pop
