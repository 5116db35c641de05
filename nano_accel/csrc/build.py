"""Builds the native library, with a variant of every kernel for each instruction set.

setup.py runs it, and so does `make install`. It needs only the standard library, and compiles only
what has changed. `CC` names the compiler, and `CFLAGS` adds to its flags.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SOURCES = Path(__file__).resolve().parent
LIBRARY = SOURCES / "libnano_accel.so"
_OBJECTS = SOURCES.parents[1] / "build" / "native"

_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"),
    "-Werror=implicit-function-declaration",
)


class Variant(NamedTuple):
    """arch/cpu.c says which CPUs can run it."""

    name: str
    flags: tuple[str, ...] = ()
    # Of a source that does not test this macro, it shares the code of the variant before it.
    macro: str | None = None


# Without -mtune, GCC avoids chains of FMAs, which the kernels are made of.
_AVX2 = ("-mavx2", "-mfma", "-mtune=skylake")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mtune=skylake-avx512")
# From the slowest to the fastest.
_VARIANTS = {
    "x86_64": (
        Variant("baseline"),
        Variant("avx2", _AVX2),
        Variant("avx_vnni", (*_AVX2, "-mavxvnni"), "__AVXVNNI__"),
        Variant("avx512", _AVX512),
        Variant("avx512_vnni", (*_AVX512, "-mavx512vnni"), "__AVX512VNNI__"),
        Variant("avx512_bf16", (*_AVX512, "-mavx512vnni", "-mavx512bf16"), "__AVX512BF16__"),
    ),
    "aarch64": (Variant("neon"),),
}


class BuildError(Exception):
    pass


def find_compiler() -> list[str] | None:
    """The first that can build a shared library for Linux. Some lack the C library's headers."""
    probe = "#include <link.h>\n#include <string.h>\nint probe;\n"
    for name in [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]:
        if _accepts([*shlex.split(name), "-shared", "-fPIC"], probe):
            return shlex.split(name)
    return None


def build(
    compiler: Sequence[str],
    output: Path = LIBRARY,
    *,
    flags: Sequence[str] = (),
    only: Sequence[str] = (),
    objects: Path = _OBJECTS,
) -> None:
    """Builds the variants that the compiler knows, or `only` those."""
    command = [*compiler, *_FLAGS, *flags]
    toolchain = _run([*compiler, "--version"])
    variants, code_of = _plan(command, only)
    shared = sorted(SOURCES.glob("arch/*.c"))
    kernels = sorted(set(SOURCES.glob("*/*.c")) - set(shared), key=lambda f: (-len(_text(f)), f))
    units, aliases = _units(kernels, variants)
    units += [(file, Variant("shared")) for file in shared]
    objects.mkdir(parents=True, exist_ok=True)

    def compile_unit(unit: tuple[Path, Variant]) -> Path:
        source, variant = unit
        words = [*command, *variant.flags, f"-DVARIANT={variant.name}"]
        built = objects / f"{source.stem}-{_digest(toolchain, *words, _text(source))}.o"
        if not built.exists():
            _produce(built, [*words, f"-I{SOURCES}", "-c", str(source)])
        return built

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = list(pool.map(compile_unit, units))
    manifest = {
        "version": _digest(*(file.name for file in compiled)),
        "sources": sources_digest(),
        "variants": code_of,
        **declarations(),
    }
    text = json.dumps(json.dumps(manifest))
    source = f'#include "api/arch.h"\nconst char *nano_manifest(void) {{ return {text}; }}\n'
    # Without -lm: `pow` would get a symbol version that is newer than PyTorch's oldest glibc.
    link = [*command, f"-I{SOURCES}", "-shared", *map(str, compiled), *aliases, "-x", "c", "-"]
    output.parent.mkdir(parents=True, exist_ok=True)
    _produce(output, link, source)


def sources_digest() -> str:
    return _digest(*map(_text, sorted(SOURCES.glob("*/*.c"))))


def declarations() -> dict[str, Any]:
    """The structs and functions of api/, with each field or parameter as [type, name]."""
    text = re.sub(r"//.*|#.*", "", "".join(f.read_text() for f in sorted(SOURCES.glob("api/*.h"))))

    def variables(listing: str, separator: str) -> list[tuple[str, str]]:
        pairs = (re.fullmatch(r"(.+[ *])(\w+)", each.strip()) for each in listing.split(separator))
        return [(pair[1].strip(), pair[2]) for pair in pairs if pair]

    structs = re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.DOTALL)
    prototype = r"^(\w[\w ]*[ *])(?:KERNEL\((\w+)\)|nano_(\w+))\(([^)]*)\);"
    prototypes = re.findall(prototype, text, re.MULTILINE)
    return {
        "structs": {name: variables(fields, ";") for fields, name in structs},
        "functions": {
            kernel or name: {
                "result": result.strip(),
                "parameters": variables(parameters, ","),
                "per_variant": bool(kernel),
            }
            for result, kernel, name, parameters in prototypes
        },
    }


def _plan(command: Sequence[str], only: Sequence[str]) -> tuple[list[Variant], dict[str, str]]:
    """The variants to compile, and for every variant the one whose code it runs."""
    architecture = _run([*command, "-dumpmachine"]).split("-")[0]
    everything = "".join(file.read_text() for file in SOURCES.glob("*/*.[ch]"))
    compiled: list[Variant] = []
    code_of = {}
    for variant in _VARIANTS.get(architecture, (Variant("baseline"),)):
        if only and variant.name not in only:
            continue
        if not compiled or variant.macro is None or variant.macro in everything:
            if variant.flags and not _accepts([*command, *variant.flags, "-c"], "int probe;\n"):
                print(f"The compiler is too old for the {variant.name} kernels.", file=sys.stderr)
                continue
            compiled.append(variant)
        code_of[variant.name] = compiled[-1].name
    return compiled, code_of


def _units(
    kernels: Sequence[Path], variants: Sequence[Variant]
) -> tuple[list[tuple[Path, Variant]], list[str]]:
    """What to compile, and the linker's flags that give shared code each variant's names."""
    units: list[tuple[Path, Variant]] = []
    aliases = []
    for file in kernels:
        text = _text(file)
        defined = re.findall(r"^\w[\w ]*[ *]KERNEL\((\w+)\)\([^;{]*\{", text, re.MULTILINE)
        for variant in variants:
            if variant is variants[0] or variant.macro is None or variant.macro in text:
                units.append((file, variant))
                continue
            own, shared = variant.name, units[-1][1].name
            aliases += [f"-Wl,--defsym=nano_{name}_{own}=nano_{name}_{shared}" for name in defined]
    return units, aliases


def _text(file: Path) -> str:
    """With our headers that it includes."""
    files = [file]
    for each in files:
        included = re.findall(r'^#include "(.+?)"', each.read_text(), re.M)
        files += [SOURCES / name for name in included if SOURCES / name not in files]
    return "".join(each.read_text() for each in files)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _accepts(command: Sequence[str], source: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        words = [*command, "-x", "c", "-", "-o", f"{folder}/probe"]
        if not shutil.which(words[0]):
            return False
        return not subprocess.run(words, input=source, text=True, capture_output=True).returncode


def _produce(output: Path, command: Sequence[str], source: str = "") -> None:
    """An interrupted build leaves no partial file, and a running program keeps its library."""
    with tempfile.TemporaryDirectory(prefix=".building-", dir=output.parent) as folder:
        draft = Path(folder, output.name)
        _run([*command, "-o", str(draft)], source)
        draft.replace(output)


def _run(command: Sequence[str], source: str = "") -> str:
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    if done.returncode:
        raise BuildError(
            f"nano_accel's native library did not compile:\n{shlex.join(command)}\n{done.stderr}\n"
            "Name another compiler in CC (GCC or Clang), or set CC=false to go without the library."
        )
    sys.stderr.write(done.stderr)
    return done.stdout


def install(output: Path = LIBRARY) -> bool:
    """The package's own build. False if there is no compiler, and so no library."""
    compiler = find_compiler()
    if compiler is None:
        output.unlink(missing_ok=True)
        print("No C compiler works, so nano_accel's native library is left out.", file=sys.stderr)
        return False
    build(compiler, output, flags=shlex.split(os.environ.get("CFLAGS", "")))
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--required", action="store_true", help="fail if there is no compiler")
    required = parser.parse_args().required
    try:
        if not install() and required:
            sys.exit("Install GCC or Clang, or name it in CC.")
    except BuildError as error:
        sys.exit(str(error))
