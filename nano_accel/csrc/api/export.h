// This folder is the library's whole interface. The build stores its declarations in the library,
// and Python takes its argument types from there. So keep to structs and prototypes, of `int64_t`,
// `double`, `bool`, structs by value, and pointers.
//
// - Python fills in a parameter named `threads`, and one named `workspace`. It gets the workspace's
//   size in bytes from <name>_workspace, whose parameters are some of the kernel's, by name.
// - A `void *` tensor is float32, or bf16 if the matching flag is set.
// - Images are NHWC. 16 divides channel counts and widths, unless a kernel says otherwise.
// - A bias may be null.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A kernel is compiled once for each variant: KERNEL(gemm) is nano_gemm_avx2, and so on.
#define KERNEL(name) KERNEL_OF(name, VARIANT)
#define KERNEL_OF(name, variant) KERNEL_SYMBOL(name, variant)
#define KERNEL_SYMBOL(name, variant) nano_##name##_##variant
