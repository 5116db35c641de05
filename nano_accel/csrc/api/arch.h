// What arch/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// JSON: the library's version, its variants, and these declarations.
const char *nano_manifest(void);

bool nano_cpu_supports(const char *variant);

// The entry points of PyTorch's OpenMP runtime. It has GCC's, or else the next three, which are
// Intel's and LLVM's.
typedef struct {
  void *gomp_parallel;
  void *fork_call;
  void *push_num_threads;
  void *global_thread_num;
  void *get_thread_num;
  void *get_num_threads;
} OpenMp;

// Must be called before any kernel.
void nano_use_openmp(OpenMp functions);

#pragma GCC visibility pop
