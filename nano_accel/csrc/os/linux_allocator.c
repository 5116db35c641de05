// Lets a tensor take the very block that another of its size has freed.
//
// PyTorch allocates with posix_memalign, and glibc looks for an aligned block only among the holes
// that are larger than the request. So a training loop's holes never fit again, and the heap grows
// to twice what it holds. A plain malloc does find such a hole, which is still aligned.
//
// Small blocks have another cost. A step frees thousands at once, of which glibc keeps only seven
// of each size at hand, and no aligned one. So one thread, which has begun the call, keeps its own.
//
// A c10::Allocator would tie the library to one version of PyTorch's C++ ABI. Instead this
// redirects entries in the global offset tables (GOT) of PyTorch's libraries. Every block stays
// one that `free` takes, and a PyTorch with an allocator of its own is not affected.
#include <malloc.h>
#include <stdlib.h>

#include "api/os.h"
#include "os/linux_imports.h"

enum {
  ALIGNMENT = 64,
  CHUNK_HEADER = sizeof(size_t),
  CHUNK_STEP = 16,
  SMALL_TENSOR = 32 << 10,
  SMALL_OBJECT = 1 << 10,
  MOST_KEPT_BYTES = 8 << 20,
};

typedef struct Block {
  struct Block *next;
  size_t bytes;
} Block;

// Lists of free blocks, by their size in steps of ALIGNMENT and of CHUNK_STEP.
static Block *tensors[SMALL_TENSOR / ALIGNMENT + 1], *objects[SMALL_OBJECT / CHUNK_STEP + 2];
static size_t kept_bytes;
// The only thread that uses them.
static void *keeper;
static void *(*plain_new)(size_t);

static bool is_keeper(void) {
  return __atomic_load_n(&keeper, __ATOMIC_RELAXED) == __builtin_thread_pointer();
}

static void *take(Block **list) {
  Block *block = *list;
  *list = block->next;
  kept_bytes -= block->bytes;
  return block;
}

static void free_lists(Block **lists, size_t count) {
  for (size_t size = 0; size < count; size++) {
    while (lists[size]) {
      free(take(&lists[size]));
    }
  }
}

static void free_all(void) {
  free_lists(tensors, sizeof tensors / sizeof *tensors);
  free_lists(objects, sizeof objects / sizeof *objects);
}

static void keep(Block **list, Block *block, size_t bytes) {
  if ((kept_bytes += bytes) > MOST_KEPT_BYTES) {  // they may be of sizes that have gone out of use
    free_all();
  }
  *block = (Block){*list, bytes};
  *list = block;
}

static int new_tensor(void **result, size_t alignment, size_t bytes) {
  if (alignment != ALIGNMENT || bytes > PTRDIFF_MAX / 2) {
    return posix_memalign(result, alignment, bytes);
  }
  if (bytes < SMALL_TENSOR) {
    size_t steps = (bytes + ALIGNMENT - 1) / ALIGNMENT;
    if (!is_keeper() || !tensors[steps]) {
      return posix_memalign(result, alignment, steps * ALIGNMENT);
    }
    *result = take(&tensors[steps]);
    return 0;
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

static void free_tensor(void *block) {
  size_t bytes = is_keeper() && (uintptr_t)block % ALIGNMENT == 0 ? malloc_usable_size(block) : 0;
  if (bytes >= ALIGNMENT && bytes < SMALL_TENSOR + ALIGNMENT) {
    keep(&tensors[bytes / ALIGNMENT], block, bytes);
  } else {
    free(block);
  }
}

static void *new_object(size_t bytes) {
  if (bytes <= SMALL_OBJECT && is_keeper()) {
    Block **list = &objects[(bytes + CHUNK_HEADER + CHUNK_STEP - 1) / CHUNK_STEP];
    list += list == objects + 1;  // the smallest chunk has two steps
    if (*list) {
      return take(list);
    }
  }
  return plain_new(bytes);
}

static void delete_object(void *block) {
  size_t bytes = is_keeper() ? malloc_usable_size(block) : 0;
  if (bytes >= sizeof(Block) && bytes <= SMALL_OBJECT) {
    keep(&objects[(bytes + CHUNK_HEADER) / CHUNK_STEP], block, bytes);
  } else {
    free(block);
  }
}

static Import of_tensors[] = {{"/libc10.so", "posix_memalign", new_tensor},
                              {"/libc10.so", "free", free_tensor}};
#define OPERATORS_OF(library)                                             \
  {                                                                       \
    {library, "_Znwm", new_object}, {library, "_ZdlPv", delete_object}, { \
      library, "_ZdlPvm", delete_object                                   \
    }                                                                     \
  }
static Import of_objects[3][3] = {OPERATORS_OF("/libc10.so"), OPERATORS_OF("/libtorch_cpu.so"),
                                  OPERATORS_OF("/libtorch_python.so")};

bool nano_allocator_install(Operators operators) {
  if (!redirect_import(&of_tensors[0], posix_memalign)) {
    return false;
  }
  redirect_import(&of_tensors[1], free);
  const void *usual[] = {operators.new_object, operators.delete_object, operators.delete_sized};
  plain_new = operators.new_object;
  for (int place = 0; plain_new && place < 9; place++) {
    redirect_import(&of_objects[place / 3][place % 3], usual[place % 3]);
  }
  return true;
}

void nano_allocator_uninstall(void) {
  restore_import(&of_tensors[0]);
  restore_import(&of_tensors[1]);
  for (int place = 0; place < 9; place++) {
    restore_import(&of_objects[place / 3][place % 3]);
  }
}

bool nano_keep_small_blocks(void) {
  void *none = NULL;
  return __atomic_compare_exchange_n(&keeper, &none, __builtin_thread_pointer(), false,
                                     __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

void nano_free_small_blocks(void) {
  if (is_keeper()) {
    free_all();
    __atomic_store_n(&keeper, NULL, __ATOMIC_RELEASE);
  }
}
