// Redirects a function that one of PyTorch's libraries imports, in its global offset table (GOT).
#pragma once

#include "arch/base.h"

typedef struct {
  const char *library;  // the end of its path
  const char *name;
  void *replacement;
  void **slot;  // once it has been found
  void *original;
  bool is_read_only;
  bool is_redirected;
} Import;

// `usual` is the function that the dynamic linker would bind. False if the import is missing, or is
// redirected already, by us or by a profiler.
bool redirect_import(Import *import, const void *usual);
void restore_import(Import *import);
