// Finds native extensions that take tensors from Python, in the import tables of the loaded DLLs.
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// It needs the one above.
#include <psapi.h>

#include "api/os.h"
#include "os/tensor_access.h"

static bool imports_tensor_access(const char *base) {
  const IMAGE_NT_HEADERS *headers = (const void *)(base + ((IMAGE_DOS_HEADER *)base)->e_lfanew);
  DWORD table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  for (const IMAGE_IMPORT_DESCRIPTOR *dll = (const void *)(base + table); table && dll->Name;
       dll++) {
    if (_stricmp(base + dll->Name, "torch_python.dll") != 0) {
      continue;
    }
    const IMAGE_THUNK_DATA *entry = (const void *)(base + dll->OriginalFirstThunk);
    for (; dll->OriginalFirstThunk && entry->u1.AddressOfData; entry++) {
      const IMAGE_IMPORT_BY_NAME *name = (const void *)(base + entry->u1.AddressOfData);
      if (!IMAGE_SNAP_BY_ORDINAL(entry->u1.Ordinal) && is_tensor_access((const char *)name->Name)) {
        return true;
      }
    }
  }
  return false;
}

int64_t nano_objects_loaded(void) {
  HMODULE first;
  DWORD bytes = 0;
  EnumProcessModules(GetCurrentProcess(), &first, sizeof first, &bytes);
  return bytes / sizeof first;
}

const char *nano_tensor_extension(const char *trusted) {
  static char path[4 * MAX_PATH];
  HMODULE modules[nano_objects_loaded() + 1];
  DWORD bytes = 0;
  EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &bytes);
  for (size_t n = 0; n < min(bytes, sizeof modules) / sizeof *modules; n++) {
    WCHAR wide[MAX_PATH] = {0};
    if (imports_tensor_access((const char *)modules[n])) {
      GetModuleFileNameW(modules[n], wide, MAX_PATH - 1);
      WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, sizeof path, NULL, NULL);
      if (!is_trusted(path, trusted)) {
        return path;
      }
    }
  }
  return NULL;
}
