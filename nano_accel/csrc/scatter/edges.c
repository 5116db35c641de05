// Copies a graph's edges, compares them with a copy, and sorts them into CSR form.
#include "api/scatter.h"
#include "arch/threads.h"

enum {
  FEWEST_EDGES = 1 << 13,  // to share among threads
  COUNTERS_PER_EDGE = 8,   // bounds the sort's workspace, whatever the number of threads
};

INLINE int64_t threads_for(int64_t edges, int64_t threads) {
  return edges > FEWEST_EDGES ? threads : 1;
}

INLINE int64_t index_at(Indices indices, int64_t edge) {
  int64_t at = edge * indices.stride;
  return indices.int64 ? ((const int64_t *)indices.data)[at] : ((const int32_t *)indices.data)[at];
}

typedef struct {
  Indices indices;
  int32_t *copy;
  int64_t edges;
  int64_t nodes;
  bool *passed;
  int64_t threads;
} Scan;

static void copy_thread(const void *args, int64_t thread) {
  Scan s = *(const Scan *)args;
  Range own = split(s.edges, thread, s.threads);
  bool is_outside = false;
  for (int64_t edge = own.begin; edge < own.end; edge++) {
    int64_t index = index_at(s.indices, edge);
    is_outside |= (uint64_t)index >= (uint64_t)s.nodes;
    s.copy[edge] = index;
  }
  if (is_outside) {
    __atomic_store_n(s.passed, false, __ATOMIC_RELAXED);
  }
}

bool KERNEL(copy_indices)(Indices indices, int32_t *copy, int64_t edges, int64_t nodes,
                          int64_t threads) {
  bool passed = true;
  Scan s = {indices, copy, edges, nodes, &passed, threads_for(edges, threads)};
  parallel_threads(copy_thread, &s, s.threads);
  return passed;
}

INLINE bool differs(Indices indices, const int32_t *copy, Range edges) {
  int64_t bits = 0;
#pragma omp simd reduction(| : bits)
  for (int64_t edge = edges.begin; edge < edges.end; edge++) {
    bits |= index_at(indices, edge) ^ copy[edge];
  }
  return bits != 0;
}

static void compare_thread(const void *args, int64_t thread) {
  Scan s = *(const Scan *)args;
  Range own = split(s.edges, thread, s.threads);
  bool is_usual = s.indices.int64 && s.indices.stride == 1;
  Indices usual = {s.indices.data, 1, true};
  for (int64_t first = own.begin; first < own.end; first += FEWEST_EDGES) {
    Range block = {first, min(first + FEWEST_EDGES, own.end)};
    if (is_usual ? differs(usual, s.copy, block) : differs(s.indices, s.copy, block)) {
      __atomic_store_n(s.passed, false, __ATOMIC_RELAXED);
      return;
    }
  }
}

bool KERNEL(same_indices)(Indices indices, const int32_t *copy, int64_t edges, int64_t threads) {
  bool passed = true;
  Scan s = {indices, (int32_t *)copy, edges, 0, &passed, threads_for(edges, threads)};
  parallel_threads(compare_thread, &s, s.threads);
  return passed;
}

// A stable counting sort. Each part of the edges has its own counter for every node.
typedef struct {
  const int32_t *ends;
  EdgeCsr csr;
  int64_t edges;
  int64_t nodes;
  int32_t *counters;
  int64_t parts;
} Sort;

static int64_t sort_parts(int64_t edges, int64_t nodes, int64_t threads) {
  return min(threads_for(edges, threads), ceil_div(COUNTERS_PER_EDGE * edges, nodes));
}

static void count_thread(const void *args, int64_t part) {
  Sort s = *(const Sort *)args;
  Range own = split(s.edges, part, s.parts);
  int32_t *counters = s.counters + part * s.nodes;
  memset(counters, 0, s.nodes * sizeof(int32_t));
  for (int64_t edge = own.begin; edge < own.end; edge++) {
    counters[s.ends[edge]]++;
  }
}

// Each counter becomes the count of the parts before it, and `starts` gets the nodes' degrees.
static void offset_thread(const void *args, int64_t thread) {
  Sort s = *(const Sort *)args;
  Range own = split(s.nodes, thread, s.parts);
  int32_t *degrees = s.csr.starts + 1;
  memset(degrees + own.begin, 0, length(own) * sizeof(int32_t));
  for (int64_t part = 0; part < s.parts; part++) {
    int32_t *counters = s.counters + part * s.nodes;
    for (int64_t node = own.begin; node < own.end; node++) {
      int32_t count = counters[node];
      counters[node] = degrees[node];
      degrees[node] += count;
    }
  }
}

static void place_thread(const void *args, int64_t part) {
  Sort s = *(const Sort *)args;
  Range own = split(s.edges, part, s.parts);
  int32_t *counters = s.counters + part * s.nodes;
  for (int64_t edge = own.begin; edge < own.end; edge++) {
    int64_t node = s.ends[edge];
    s.csr.order[s.csr.starts[node] + counters[node]++] = edge;
  }
}

int64_t KERNEL(sort_edges_workspace)(int64_t edges, int64_t nodes, int64_t threads) {
  return sort_parts(edges, nodes, threads) * nodes * sizeof(int32_t);
}

void KERNEL(sort_edges)(const int32_t *ends, EdgeCsr csr, int64_t edges, int64_t nodes,
                        void *workspace, int64_t threads) {
  Sort s = {ends, csr, edges, nodes, workspace, sort_parts(edges, nodes, threads)};
  parallel_threads(count_thread, &s, s.parts);
  parallel_threads(offset_thread, &s, s.parts);
  csr.starts[0] = 0;
  for (int64_t node = 0; node < nodes; node++) {
    csr.starts[node + 1] += csr.starts[node];
  }
  parallel_threads(place_thread, &s, s.parts);
}
