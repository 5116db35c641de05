// How an extension that takes tensors from Python itself is known by what it imports.
#pragma once

#include "arch/base.h"

// The last two are pybind11's converter, as each C++ ABI spells it.
INLINE bool is_tensor_access(const char *symbol) {
  return strstr(symbol, "THPVariable") || strstr(symbol, "type_casterIN2at6Tensor") ||
         strstr(symbol, "type_caster@VTensor@at");
}

INLINE bool is_trusted(const char *path, const char *trusted) {
  return trusted && strncmp(path, trusted, strlen(trusted)) == 0;
}
