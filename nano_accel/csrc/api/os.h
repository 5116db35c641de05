// What os/ exports. Each file there is for the system that its name begins with.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// The file of a loaded extension that takes tensors from Python itself, or null. It passes over
// the files whose path begins with `trusted`, which may be null.
const char *nano_tensor_extension(const char *trusted);

// Changes whenever a shared object is loaded.
int64_t nano_objects_loaded(void);

// The rest is only on Linux.

// C++'s, or nulls unless they are the ones that call `malloc` and `free`.
typedef struct {
  void *new_object;
  const void *delete_object;
  const void *delete_sized;
} Operators;

// False if PyTorch's allocations can't be redirected, or are already.
bool nano_allocator_install(Operators operators);
void nano_allocator_uninstall(void);

// In between, this thread keeps the small blocks that PyTorch frees. False if a thread does
// already.
bool nano_keep_small_blocks(void);
void nano_free_small_blocks(void);

// The functions of PyTorch's BLAS, and two of its OpenMP runtime. `sgemm_batch` may be null.
typedef struct {
  const void *sgemm;
  const void *sgemm_batch;
  const void *get_max_threads;
  const void *in_parallel;
} Blas;

// False if PyTorch's calls of `sgemm` can't be redirected, or are already.
bool nano_blas_install(Blas blas);
void nano_blas_uninstall(void);

// `kernel` is what `products_kernel` gives, or null for PyTorch's BLAS. `calls` counts its uses,
// until another thread ends them by making it negative.
typedef struct {
  const void *kernel;
  void *scratch;
  int64_t most_threads;
  int64_t *calls;
  double *seconds;  // it adds its time here
} BlasUse;

// For this thread.
void nano_blas_use(BlasUse use);

#pragma GCC visibility pop
