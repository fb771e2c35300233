"""Getting a kernel's machine code: from the disk cache, or from a compiler process.

Compiling elsewhere uses several cores, and keeps Numba's start-up time and memory out of the
process that runs the model.
"""

import hashlib
import json
import os
import pickle
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from treadle.backends.cpu.isa import ISA_VARIABLE, Isa
from treadle.errors import TreadleError
from treadle.util.files import cache_folder, replacing
from treadle.util.machine import child_environment, start_module
from treadle.util.progress import progress_bar

_MAX_COMPILERS = 4


@dataclass(frozen=True)
class Spec:
    """A kernel: the function in `kernels` that makes it, and the constants to make it with."""

    maker: str
    constants: tuple[Any, ...] = ()


class Compiled(NamedTuple):
    """A kernel's machine code, and the names of its parameters."""

    parameters: list[str]
    code: bytes  # an object file


class Kernel(NamedTuple):
    """A kernel that is loaded into this process."""

    parameters: list[str]
    address: int


_loaded: dict[str, Kernel] = {}
_loading = Lock()


def load_kernels(specs: Iterable[Spec], isa: Isa, cores: int = 1) -> dict[Spec, Kernel]:
    """Load the kernels into this process, compiling any that the disk cache lacks."""
    symbols = {spec: _symbol(spec, isa) for spec in specs}
    with _loading:
        missing = [spec for spec, symbol in symbols.items() if symbol not in _loaded]
        for spec, compiled in compile_kernels(missing, isa, cores).items():
            _linker().add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
            _linker().finalize_object()
            address = _linker().get_function_address(symbols[spec])
            _loaded[symbols[spec]] = Kernel(compiled.parameters, address)
    return {spec: _loaded[symbol] for spec, symbol in symbols.items()}


def compile_kernels(
    specs: Iterable[Spec], isa: Isa, cores: int = _MAX_COMPILERS
) -> dict[Spec, Compiled]:
    """Machine code for any instruction set, whether or not this processor has it."""
    cached = {spec: _read_cached(_symbol(spec, isa)) for spec in specs}
    done = {spec: compiled for spec, compiled in cached.items() if compiled}
    if missing := [spec for spec in cached if spec not in done]:
        with progress_bar("Compiling kernels, only this once", len(missing)) as advance:
            done |= _compile_in_processes(missing, isa, cores, advance)
    return done


@cache
def _linker() -> Any:
    """The linker, which holds the loaded code for the life of the process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@cache
def _toolchain() -> bytes:
    """All that machine code depends on, besides its spec and instruction set."""
    here = Path(__file__).parent
    sources = [here / "layouts.py", here / "isa.py", *sorted((here / "kernels").rglob("*.py"))]
    sources += [here.parent / name for name in ("batch.py", "kv_cache.py", "packing.py")]
    sources += sorted((here.parents[1] / "weights").glob("*.py"))
    tools = f"{version('numba')} {version('llvmlite')} {llvm.get_process_triple()}"
    return hashlib.sha256(b"".join([tools.encode(), *map(Path.read_bytes, sources)])).digest()


def _symbol(spec: Spec, isa: Isa) -> str:
    digest = hashlib.sha256(_toolchain() + repr((spec, isa)).encode()).hexdigest()
    return f"{spec.maker.replace('.', '_')}_{digest[:24]}"


def _cached_path(symbol: str) -> Path:
    return cache_folder() / "cpu" / symbol


def _read_cached(symbol: str) -> Compiled | None:
    with suppress(OSError, ValueError):
        digest, content = _cached_path(symbol).read_bytes().split(b"\n", 1)
        if digest == _checksum(content):
            parameters, code = content.split(b"\n", 1)
            return Compiled(json.loads(parameters), code)
    return None


def _write_cached(symbol: str, compiled: Compiled) -> None:
    content = json.dumps(compiled.parameters).encode() + b"\n" + compiled.code
    with suppress(OSError):  # without a cache, the next start compiles again
        _cached_path(symbol).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_cached_path(symbol)) as draft:
            draft.write_bytes(_checksum(content) + b"\n" + content)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _compile_in_processes(
    specs: list[Spec], isa: Isa, cores: int, advance: Callable[[int], None]
) -> dict[Spec, Compiled]:
    idle: SimpleQueue[Any] = SimpleQueue()

    def compile_one(spec: Spec) -> Compiled:
        process, symbol = idle.get(), _symbol(spec, isa)
        try:
            os.write(process.stdin.fileno(), pickle.dumps((spec, symbol)))
            compiled: Compiled = pickle.load(process.stdout)
        except (EOFError, OSError) as error:
            raise TreadleError(
                f"compiling the kernel {spec.maker} for {isa.name} failed; reinstall numba, or "
                f"set {ISA_VARIABLE}=portable"
            ) from error
        finally:
            idle.put(process)
        _write_cached(symbol, compiled)
        advance(1)
        return compiled

    count = min(len(specs), cores, os.cpu_count() or 1, _MAX_COMPILERS)
    with ThreadPoolExecutor(count) as pool, ExitStack() as processes:
        for _ in range(count):
            process = processes.enter_context(_start_compiler(isa))
            processes.callback(process.kill)
            idle.put(process)
        return dict(zip(specs, pool.map(compile_one, specs), strict=True))


def _start_compiler(isa: Isa) -> "subprocess.Popen[bytes]":
    # The user's Numba settings are for their own code, and would go into the cache unnoticed.
    environment = {name: each for name, each in child_environment().items() if "NUMBA_" not in name}
    environment |= {ISA_VARIABLE: isa.name, "NUMBA_LOOP_VECTORIZE": "0"}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # or importing NumPy starts one for each core
    return start_module("treadle.backends.cpu.kernels.compiler", environment, subprocess.PIPE)
