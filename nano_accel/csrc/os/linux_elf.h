// Reads the tables of the shared objects that are loaded. Define _GNU_SOURCE before any include.
#pragma once

#include <link.h>

#include "arch/base.h"

typedef struct dl_phdr_info Object;

// The segment of this type that holds `address`, or the first of the type if that is null.
INLINE const Elf64_Phdr *find_segment(const Object *object, Elf64_Word type, const void *address) {
  for (int i = 0; i < object->dlpi_phnum; i++) {
    const Elf64_Phdr *segment = (const Elf64_Phdr *)object->dlpi_phdr + i;
    uintptr_t offset = (uintptr_t)address - object->dlpi_addr - segment->p_vaddr;
    if (segment->p_type == type && (!address || offset < segment->p_memsz)) {
      return segment;
    }
  }
  return NULL;
}

INLINE uintptr_t dynamic_value(const Object *object, Elf64_Sxword tag) {
  const Elf64_Phdr *segment = find_segment(object, PT_DYNAMIC, NULL);
  const Elf64_Dyn *entry = (const Elf64_Dyn *)(object->dlpi_addr + segment->p_vaddr);
  while (entry->d_tag != DT_NULL && entry->d_tag != tag) {
    entry++;
  }
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

// The dynamic linker has made the address absolute on most architectures, but not on all.
INLINE const void *dynamic_table(const Object *object, Elf64_Sxword tag) {
  uintptr_t address = dynamic_value(object, tag);
  return (const void *)(address < object->dlpi_addr ? object->dlpi_addr + address : address);
}
