// Lets a tensor take the very block that another of its size has freed.
//
// PyTorch allocates with posix_memalign, and glibc looks for an aligned block only among the holes
// that are larger than the request. So a training loop's holes never fit again, and the heap grows
// to twice what it holds. A plain malloc does find such a hole, which is still aligned.
//
// A c10::Allocator would tie the library to one version of PyTorch's C++ ABI. Instead this
// redirects the entry for posix_memalign in libc10's global offset table (GOT). Every block stays
// one that `free` takes, and a PyTorch with an allocator of its own is not affected.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/arch.h"
#include "arch/elf.h"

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

static void **find_import(const Object *object, const char *name, Elf64_Sxword table_tag,
                          Elf64_Sxword size_tag) {
  const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
  const char *names = dynamic_table(object, DT_STRTAB);
  const Elf64_Rela *relocations = dynamic_table(object, table_tag);
  for (size_t i = 0; i < dynamic_value(object, size_tag) / sizeof(Elf64_Rela); i++) {
    if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name) == 0) {
      return (void **)(object->dlpi_addr + relocations[i].r_offset);
    }
  }
  return NULL;
}

static struct {
  void **slot;
  void *original;
  bool is_read_only;
} got;

static uintptr_t page_of(uintptr_t address) {
  return address & -(uintptr_t)sysconf(_SC_PAGESIZE);
}

static int find_slot(Object *object, size_t size, void *unused) {
  const char *file = strrchr(object->dlpi_name, '/');
  if (!file || strcmp(file, "/libc10.so") != 0) {
    return 0;
  }
  void **slot = find_import(object, "posix_memalign", DT_JMPREL, DT_PLTRELSZ);
  if (!slot) {
    slot = find_import(object, "posix_memalign", DT_RELA, DT_RELASZ);  // -fno-plt
  }
  // Before its first use the entry points into libc10 itself. Anything else is a memory profiler's
  // hook, which stays.
  if (slot && (*slot == (void *)posix_memalign || find_segment(object, PT_LOAD, *slot))) {
    const Elf64_Phdr *relro = find_segment(object, PT_GNU_RELRO, slot);
    got.slot = slot;
    got.original = *slot;
    // Only that segment's whole pages are protected.
    got.is_read_only =
        relro && (uintptr_t)slot < page_of(object->dlpi_addr + relro->p_vaddr + relro->p_memsz);
  }
  return 1;
}

static bool write_slot(void *function) {
  void *page = (void *)page_of((uintptr_t)got.slot);
  if (got.is_read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) {
    return false;
  }
  __atomic_store_n(got.slot, function, __ATOMIC_RELEASE);
  if (got.is_read_only) {
    mprotect(page, 1, PROT_READ);
  }
  return true;
}

bool nano_allocator_install(void) {
  if (got.slot) {
    return false;
  }
  dl_iterate_phdr(find_slot, NULL);
  return got.slot && write_slot(reusing_memalign);
}

void nano_allocator_uninstall(void) {
  if (got.slot && *got.slot == (void *)reusing_memalign) {
    write_slot(got.original);
  }
  got.slot = NULL;
}
