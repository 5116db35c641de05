"""Builds the native library, with a variant of every kernel for each instruction set.

setup.py runs it, and so does `make install`. It needs only the standard library, and compiles only
what has changed. `CC` names the compiler, which may be for another system, and
`CFLAGS` adds to its flags.
"""

from __future__ import annotations

import argparse
import functools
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


# Without -mtune, GCC avoids chains of FMAs, which the kernels are made of. Clang needs none.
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


# By a macro that the compiler defines: the system, as the files in os/ name it.
_SYSTEMS = {"__linux__": "linux", "__APPLE__": "macos", "_WIN32": "windows"}
# On Windows, GCC does not align the stack for AVX.
_PROBE = """
#include <string.h>
#if defined(_WIN32) && !defined(__clang__)
#error
#elif defined(__linux__)
#include <link.h>
#endif
int probe;
"""


class Target(NamedTuple):
    system: str
    architecture: str
    is_clang: bool

    @classmethod
    def of(cls, compiler: Sequence[str]) -> Target:
        macros = _run([*compiler, "-dM", "-E", "-x", "c", "-"]).split()
        system = next((name for macro, name in _SYSTEMS.items() if macro in macros), "")
        architecture = next((name for name in _VARIANTS if f"__{name}__" in macros), "")
        return cls(system, architecture, "__clang__" in macros)


@functools.cache
def library_name() -> str:
    """For the system that the compiler builds for."""
    compiler = find_compiler()
    is_for_windows = compiler is not None and Target.of(compiler).system == "windows"
    return "libnano_accel.dll" if is_for_windows else "libnano_accel.so"


class BuildError(Exception):
    pass


def find_compiler() -> list[str] | None:
    """The first that can build a shared library. Some lack the C library's headers."""
    for name in [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]:
        if _accepts([*shlex.split(name), "-shared", "-fPIC"], _PROBE):
            return shlex.split(name)
    return None


def build(
    compiler: Sequence[str],
    output: Path,
    *,
    flags: Sequence[str] = (),
    only: Sequence[str] = (),
    objects: Path = _OBJECTS,
) -> None:
    """Builds the variants that the compiler knows, or `only` those."""
    command = [*compiler, *_FLAGS, *flags]
    toolchain = _run([*compiler, "--version"])
    target = Target.of(compiler)
    variants, code_of = _plan(command, target, only)
    shared = sorted([*SOURCES.glob("arch/*.c"), *SOURCES.glob(f"os/{target.system}_*.c")])
    kernels = [file for file in SOURCES.glob("*/*.c") if file.parent.name not in ("arch", "os")]
    units, aliases = _units(sorted(kernels, key=lambda f: (-len(_text(f)), f)), variants)
    units += [(file, Variant("shared")) for file in shared]
    objects.mkdir(parents=True, exist_ok=True)

    def compile_unit(unit: tuple[Path, Variant]) -> Path:
        source, variant = unit
        words = [*command, *variant.flags, f"-DVARIANT={variant.name}"]
        words += [f"-D{a}={b}" for a, b in aliases.items() if a.endswith(f"_{variant.name}")]
        built = objects / f"{source.stem}-{_digest(toolchain, *words, _text(source))}.o"
        if not built.exists():
            _produce(built, [*words, f"-I{SOURCES}", "-c", str(source)])
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = list(pool.map(compile_unit, units))
    declared = declarations()
    manifest = {
        "version": _digest(*(file.name for file in compiled)),
        "sources": sources_digest(),
        "variants": code_of,
        "aliases": aliases,
        **declared,
    }
    text = json.dumps(json.dumps(manifest))
    source = "".join(f'#include "api/{file.name}"\n' for file in sorted(SOURCES.glob("api/*.h")))
    source += f"const char *nano_manifest(void) {{ return {text}; }}\n"
    source += "#pragma GCC visibility push(default)\n" + _thunks(declared["functions"])
    # Without -lm: `pow` would get a symbol version that is newer than PyTorch's oldest glibc.
    link = [*command, f"-I{SOURCES}", "-shared", *map(str, compiled), "-x", "c", "-"]
    output.parent.mkdir(parents=True, exist_ok=True)
    _produce(output, link, source)


def sources_digest() -> str:
    return _digest(*map(_text, sorted(SOURCES.glob("*/*.c"))))


def declarations() -> dict[str, Any]:
    """The structs and functions of api/, with each field or parameter as [type, name]."""
    text = re.sub(
        r"//.*|#.*", "", "".join(f.read_text("utf-8") for f in sorted(SOURCES.glob("api/*.h")))
    )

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


def _thunks(functions: dict[str, Any]) -> str:
    """As `Thunk` in api/plan.h."""
    text, filled = "", ("workspace", "threads")
    for name, declared in functions.items():
        if not declared["per_variant"] or name.endswith("_workspace"):
            continue
        given = (f"{kind} {each};" for kind, each in declared["parameters"] if each not in filled)
        struct = f"struct {{ {' '.join(given)} }}"
        for function in filter(functions.__contains__, (name, f"{name}_workspace")):
            result, parameters = (functions[function][key] for key in ("result", "parameters"))
            kinds = ", ".join(kind for kind, _ in parameters)
            values = ", ".join(each if each in filled else f"a->{each}" for _, each in parameters)
            call = f"(({result} (*)({kinds}))f)({values})"
            text += (
                f"int64_t nano_thunk_{function}"
                "(const void *f, const void *given, void *workspace, int64_t threads) {\n"
                f"  const {struct} *a __attribute__((unused)) = given;\n"
                f"  return {call}{'' if result in ('bool', 'int64_t') else ', 0'};\n}}\n"
            )
    return text


def _plan(
    command: Sequence[str], target: Target, only: Sequence[str]
) -> tuple[list[Variant], dict[str, str]]:
    """The variants to compile, and for every variant the one whose code it runs."""
    everything = "".join(file.read_text("utf-8") for file in SOURCES.glob("*/*.[ch]"))
    compiled: list[Variant] = []
    code_of = {}
    for variant in _VARIANTS.get(target.architecture, (Variant("baseline"),)):
        if only and variant.name not in only:
            continue
        if target.is_clang:
            variant = variant._replace(flags=tuple(f for f in variant.flags if "-mtune" not in f))
        if not compiled or variant.macro is None or variant.macro in everything:
            if variant.flags and not _accepts([*command, *variant.flags, "-c"], "int probe;\n"):
                print(f"The compiler is too old for the {variant.name} kernels.", file=sys.stderr)
                continue
            compiled.append(variant)
        code_of[variant.name] = compiled[-1].name
    return compiled, code_of


def _units(
    kernels: Sequence[Path], variants: Sequence[Variant]
) -> tuple[list[tuple[Path, Variant]], dict[str, str]]:
    """What to compile, and for each function that a variant shares, the name that it has."""
    units: list[tuple[Path, Variant]] = []
    aliases: dict[str, str] = {}
    for file in kernels:
        text = _text(file)
        defined = re.findall(r"^\w[\w ]*[ *]KERNEL\((\w+)\)\([^;{]*\{", text, re.MULTILINE)
        for variant in variants:
            if variant is variants[0] or variant.macro is None or variant.macro in text:
                units.append((file, variant))
                continue
            own, shared = variant.name, units[-1][1].name
            aliases |= {f"nano_{name}_{own}": f"nano_{name}_{shared}" for name in defined}
    return units, aliases


def _text(file: Path) -> str:
    """With our headers that it includes."""
    files = [file]
    for each in files:
        included = re.findall(r'^#include "(.+?)"', each.read_text("utf-8"), re.M)
        files += [SOURCES / name for name in included if SOURCES / name not in files]
    return "".join(each.read_text("utf-8") for each in files)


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


def install(output: Path) -> bool:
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
        if not install(SOURCES / library_name()) and required:
            sys.exit("Install GCC or Clang, or name it in CC.")
    except BuildError as error:
        sys.exit(str(error))
