// Finds native extensions that take tensors from Python, past all of PyTorch's hooks.
#define _GNU_SOURCE
#include "api/os.h"
#include "os/linux_elf.h"
#include "os/tensor_access.h"

static bool links_to_python_bindings(const Object *object, const char *names) {
  const Elf64_Phdr *segment = find_segment(object, PT_DYNAMIC, NULL);
  const Elf64_Dyn *entry = (const Elf64_Dyn *)(object->dlpi_addr + segment->p_vaddr);
  for (; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_NEEDED && strstr(names + entry->d_un.d_val, "libtorch_python")) {
      return true;
    }
  }
  return false;
}

static bool imports_tensor_access(const Object *object, Elf64_Sxword table, Elf64_Sxword size) {
  const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
  const char *names = dynamic_table(object, DT_STRTAB);
  const Elf64_Rela *relocations = dynamic_table(object, table);
  for (size_t i = 0; i < dynamic_value(object, size) / sizeof(Elf64_Rela); i++) {
    const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
    if (is_tensor_access(name)) {
      return true;
    }
  }
  return false;
}

typedef struct {
  const char *trusted;
  const char *found;
} Search;

static int check(Object *object, size_t size, void *data) {
  Search *search = data;
  if (is_trusted(object->dlpi_name, search->trusted) || !find_segment(object, PT_DYNAMIC, NULL) ||
      !links_to_python_bindings(object, dynamic_table(object, DT_STRTAB))) {
    return 0;
  }
  if (imports_tensor_access(object, DT_JMPREL, DT_PLTRELSZ) ||
      imports_tensor_access(object, DT_RELA, DT_RELASZ)) {
    search->found = object->dlpi_name;
  }
  return search->found != NULL;
}

const char *nano_tensor_extension(const char *trusted) {
  Search search = {trusted, NULL};
  dl_iterate_phdr(check, &search);
  return search.found;
}

static int read_count(Object *object, size_t size, void *count) {
  *(int64_t *)count = object->dlpi_adds;
  return 1;
}

int64_t nano_objects_loaded(void) {
  int64_t count = 0;
  dl_iterate_phdr(read_count, &count);
  return count;
}
