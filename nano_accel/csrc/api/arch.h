// What arch/ exports.
#pragma once

#include "api/export.h"

#pragma GCC visibility push(default)

// JSON: the library's version, its variants, and these declarations.
const char *nano_manifest(void);

bool nano_cpu_supports(const char *variant);

// Must be called before any kernel.
void nano_use_openmp(void *gomp_parallel, void *get_thread_num, void *get_num_threads);

// False if PyTorch's allocations can't be redirected, or are already.
bool nano_allocator_install(void);
void nano_allocator_uninstall(void);

// The file of a loaded extension that takes tensors from Python itself, or null. It passes over
// the files whose path begins with `trusted`, which may be null.
const char *nano_tensor_extension(const char *trusted);

// Grows whenever a shared object is loaded.
long nano_objects_loaded(void);

#pragma GCC visibility pop
