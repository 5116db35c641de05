"""Runs an aarch64 build of the library under qemu-user, behind the interface of `Library`.

For each call, the memory that it points to is copied to a small server in the emulator, and back.
"""

import array
import ctypes
import json
import struct
import subprocess

from nano_accel.csrc import build
from nano_accel.system import torch_private
from nano_accel.system.native_library import PATH, Library

# It leaves memory copy-on-write, and is not the one that the tests replace.
_storage_address = torch_private.storage_address
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# A request is a function's number, a size, and that much of the arena. The arena holds the result,
# then the arguments as a struct, then what they point to.
SERVER = """
#include <omp.h>
#include <stdio.h>
#include <string.h>
HEADERS

void GOMP_parallel(void);
static _Alignas(64) char arena[1 << 27];

int main(void) {
  long request[2], base = (long)arena;
  nano_use_openmp((OpenMp){GOMP_parallel, 0, 0, 0, omp_get_thread_num, omp_get_num_threads});
  puts(nano_manifest());
  fwrite(&base, sizeof base, 1, stdout);
  while (!fflush(stdout) && fread(request, sizeof request, 1, stdin)) {
    if (!fread(arena, request[1], 1, stdin)) return 1;
    switch (request[0]) { CASES }
    fwrite(arena, request[1], 1, stdout);
  }
}
"""


class Emulated(Library):
    """It must be shown every tensor whose address is taken, with `note`."""

    def note(self, tensor):
        storage = tensor.untyped_storage()
        self._blocks[_storage_address(tensor)] = storage.nbytes(), storage

    def forget(self):
        self._blocks = {}

    def close(self):
        self._server.communicate()

    def _open(self):
        self._symbols, cases = [], []
        for name, declared in build.declarations()["functions"].items():
            if declared["per_variant"]:
                cases.append(_case(len(cases), f"nano_{name}_neon", declared))
                self._symbols.append(f"nano_{name}_neon")
        supports = {"result": "bool", "parameters": [("const char *", "variant")]}
        cases.append(_case(len(cases), "nano_cpu_supports", supports))
        self._symbols.append("nano_cpu_supports")
        program = self.path.with_name("server")
        flags = "-fopenmp", "-DVARIANT=neon", "-Werror=implicit-function-declaration"
        command = [COMPILER, *flags, f"-I{build.SOURCES}", "-o", program, "-x", "c", "-"]
        headers = (f'#include "api/{file.name}"' for file in build.SOURCES.glob("api/*.h"))
        source = SERVER.replace("CASES", "\n".join(cases)).replace("HEADERS", "\n".join(headers))
        subprocess.run(
            [*command, "-x", "none", self.path, "-lm"], input=source.encode(), check=True
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(
            [EMULATOR, "-L", "/usr/aarch64-linux-gnu", program], **pipes
        )
        manifest = self._server.stdout.readline()
        assert json.loads(manifest)["variants"] == {"neon": "neon"}
        (self._base,) = struct.unpack("q", self._server.stdout.read(8))
        self.forget()
        return manifest

    def _bind(self, name):
        """What looks at this process is not for the emulator."""
        if name in ("objects_loaded", "tensor_extension"):
            return Library(PATH)._bind(name)
        return super()._bind(name)

    def _use_openmp(self):
        """The server has."""

    def _address(self, given):
        if isinstance(given, array.array):
            self._blocks[given.buffer_info()[0]] = len(given) * given.itemsize, given
        return super()._address(given)

    def _function(self, symbol, result, types):
        types = [ctypes.c_void_p if kind is ctypes.c_char_p else kind for kind in types]
        fields = [(f"argument_{place}", kind) for place, kind in enumerate(types)]
        arguments = type("Arguments", (ctypes.Structure,), {"_fields_": fields})

        def call(*values):
            arena, offsets = bytearray(1024), {}
            values = [self._from_bytes(each) if type(each) is bytes else each for each in values]
            given = arguments(*values)
            self._relocate_fields(given, arena, offsets)
            arena[8 : 8 + ctypes.sizeof(given)] = bytes(given)
            self._server.stdin.write(struct.pack("qq", self._symbols.index(symbol), len(arena)))
            self._server.stdin.write(arena)
            self._server.stdin.flush()
            answer = self._server.stdout.read(len(arena))
            assert len(answer) == len(arena), f"{symbol} crashed"
            for start, offset in offsets.items():
                size, owner = self._blocks[start]
                if not _is_table(owner):
                    ctypes.memmove(start, answer[offset : offset + size], size)
            return result and result.from_buffer_copy(answer).value

        return call

    def _from_bytes(self, data):
        return self._address(array.array("B", [*data, 0]))

    def _relocate_fields(self, structure, arena, offsets):
        for name, kind in structure._fields_:
            value = getattr(structure, name)
            if kind is ctypes.c_void_p and value:
                setattr(structure, name, self._relocated(value, arena, offsets))
            elif issubclass(kind, ctypes.Structure):
                self._relocate_fields(value, arena, offsets)

    def _relocated(self, word, arena, offsets):
        """The server's address for ours. A word that is no address stays."""
        for start, (size, owner) in self._blocks.items():
            if not start <= word < start + size:
                continue
            if start not in offsets:
                data = ctypes.string_at(start, size)
                if _is_table(owner):
                    words = [self._relocated(each, arena, offsets) for each in owner]
                    data = array.array("q", words).tobytes()
                offsets[start] = len(arena)
                arena += data + bytes(-size % 64)
            return self._base + offsets[start] + word - start
        return word


def _is_table(owner):
    """Of addresses and counts, as Adam's tensors are given."""
    return isinstance(owner, array.array) and owner.typecode == "q"


def _case(number, symbol, declared):
    fields = "".join(f"{kind} {name}; " for kind, name in declared["parameters"])
    call = f"{symbol}({', '.join(f'given->{name}' for _, name in declared['parameters'])})"
    if declared["result"] != "void":
        call = f"*({declared['result']} *)arena = {call}"
    return f"case {number}: {{ struct {{ {fields}}} *given = (void *)(arena + 8); {call}; break; }}"
