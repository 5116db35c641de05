// Lets a tensor take the very block that another of its size has freed.
//
// PyTorch allocates with posix_memalign, and glibc looks for an aligned block only among the holes
// that are larger than the request. So a training loop's holes never fit again, and the heap grows
// to twice what it holds. A plain malloc does find such a hole, which is still aligned.
//
// A c10::Allocator would tie the library to one version of PyTorch's C++ ABI. Instead this
// redirects the entry for posix_memalign in libc10's global offset table (GOT). Every block stays
// one that `free` takes, and a PyTorch with an allocator of its own is not affected.
#include <stdlib.h>

#include "api/arch.h"
#include "arch/imports.h"

enum {
  ALIGNMENT = 64,
  CHUNK_HEADER = sizeof(size_t),
  SMALLEST = 32 << 10,
};

static int reusing_memalign(void **result, size_t alignment, size_t bytes) {
  if (alignment != ALIGNMENT || bytes < SMALLEST || bytes > PTRDIFF_MAX / 2) {
    return posix_memalign(result, alignment, bytes);
  }
  // With its header a block is whole cache lines, so what is left of a larger hole is aligned too.
  size_t padded = round_up(bytes + CHUNK_HEADER, ALIGNMENT) - CHUNK_HEADER;
  void *block = malloc(padded);
  if (block && (uintptr_t)block % ALIGNMENT == 0) {
    *result = block;
    return 0;
  }
  free(block);
  return posix_memalign(result, alignment, padded);
}

static Import memalign = {"/libc10.so", "posix_memalign", reusing_memalign};

bool nano_allocator_install(void) {
  return redirect_import(&memalign, posix_memalign);
}

void nano_allocator_uninstall(void) {
  restore_import(&memalign);
}
