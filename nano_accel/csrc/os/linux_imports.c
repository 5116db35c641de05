#define _GNU_SOURCE
#include "os/linux_imports.h"

#include <sys/mman.h>
#include <unistd.h>

#include "os/linux_elf.h"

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

static uintptr_t page_of(uintptr_t address) {
  return address & -(uintptr_t)sysconf(_SC_PAGESIZE);
}

typedef struct {
  Import *import;
  bool is_unbound;  // before its first use, an entry points into the library itself
} Search;

static int find_slot(Object *object, size_t size, void *data) {
  Search *search = data;
  Import *import = search->import;
  const char *file = strrchr(object->dlpi_name, '/');
  if (!file || strcmp(file, import->library) != 0) {
    return 0;
  }
  if (!import->slot) {
    import->slot = find_import(object, import->name, DT_JMPREL, DT_PLTRELSZ);
  }
  if (!import->slot) {
    import->slot = find_import(object, import->name, DT_RELA, DT_RELASZ);  // -fno-plt
  }
  if (import->slot) {
    const Elf64_Phdr *relro = find_segment(object, PT_GNU_RELRO, import->slot);
    // Only that segment's whole pages are protected.
    import->is_read_only =
        relro &&
        (uintptr_t)import->slot < page_of(object->dlpi_addr + relro->p_vaddr + relro->p_memsz);
    search->is_unbound = find_segment(object, PT_LOAD, *import->slot);
  }
  return 1;
}

static bool write_slot(const Import *import, void *function) {
  void *page = (void *)page_of((uintptr_t)import->slot);
  if (import->is_read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) {
    return false;
  }
  __atomic_store_n(import->slot, function, __ATOMIC_RELEASE);
  if (import->is_read_only) {
    mprotect(page, 1, PROT_READ);
  }
  return true;
}

bool redirect_import(Import *import, const void *usual) {
  Search search = {import};
  if (import->is_redirected) {
    return false;
  }
  dl_iterate_phdr(find_slot, &search);
  if (import->slot && (search.is_unbound || *import->slot == usual)) {
    import->original = *import->slot;
    import->is_redirected = write_slot(import, import->replacement);
  }
  return import->is_redirected;
}

void restore_import(Import *import) {
  if (import->is_redirected && *import->slot == import->replacement) {
    write_slot(import, import->original);
  }
  import->is_redirected = false;
}
