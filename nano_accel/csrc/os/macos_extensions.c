// Finds native extensions that take tensors from Python, in the symbols of the loaded images.
#include <mach-o/dyld.h>
#include <mach-o/loader.h>
#include <mach-o/nlist.h>

#include "api/os.h"
#include "os/tensor_access.h"

static bool imports_tensor_access(const struct mach_header_64 *header, intptr_t slide) {
  const struct symtab_command *table = NULL;
  const char *file = NULL;  // where the file would begin, as its tables lie in memory
  bool links_to_bindings = false;
  const char *next = (const char *)(header + 1);
  for (uint32_t n = 0; n < header->ncmds; n++) {
    const struct load_command *command = (const void *)next;
    const struct segment_command_64 *segment = (const void *)next;
    if (command->cmd == LC_LOAD_DYLIB) {
      const char *name = next + ((const struct dylib_command *)next)->dylib.name.offset;
      links_to_bindings |= strstr(name, "libtorch_python") != NULL;
    } else if (command->cmd == LC_SYMTAB) {
      table = (const void *)next;
    } else if (command->cmd == LC_SEGMENT_64 && strcmp(segment->segname, SEG_LINKEDIT) == 0) {
      file = (const char *)(slide + segment->vmaddr - segment->fileoff);
    }
    next += command->cmdsize;
  }
  for (uint32_t n = 0; links_to_bindings && table && file && n < table->nsyms; n++) {
    const struct nlist_64 *symbol = (const struct nlist_64 *)(file + table->symoff) + n;
    bool is_imported = (symbol->n_type & (N_STAB | N_TYPE)) == N_UNDF;
    if (is_imported && is_tensor_access(file + table->stroff + symbol->n_un.n_strx)) {
      return true;
    }
  }
  return false;
}

int64_t nano_objects_loaded(void) {
  return _dyld_image_count();
}

const char *nano_tensor_extension(const char *trusted) {
  for (uint32_t n = 0; n < _dyld_image_count(); n++) {
    const void *header = _dyld_get_image_header(n);
    const char *path = _dyld_get_image_name(n);
    if (header && path && !is_trusted(path, trusted) &&
        imports_tensor_access(header, _dyld_get_image_vmaddr_slide(n))) {
      return path;
    }
  }
  return NULL;
}
