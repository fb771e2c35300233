"""The compiler process: reads kernel specs on stdin, and answers each with an object file."""

import inspect
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, get_args

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from treadle.backends.cpu.isa import host_machine
from treadle.backends.cpu.jit import Compiled, Spec
from treadle.backends.cpu.kernels.atomics import MACHINE
from treadle.backends.cpu.kernels.language import I32, I64, ISA

_SCALARS = {int: types.int64, float: types.float64}
# Loops of constant length are a kernel's way to write straight-line code; others stay as written.
_UNROLLING = ("threshold=4000", "full-max-count=8", "runtime=false", "allow-partial=false")


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_kernel(spec: Spec, symbol: str) -> Compiled:
    module_name, maker = spec.maker.split(".")
    kernel = getattr(import_module(f"{__package__}.{module_name}"), maker)(*spec.constants)
    parameters = inspect.signature(kernel).parameters
    kinds = [_SCALARS.get(p.annotation) or get_args(p.annotation)[1] for p in parameters.values()]

    flags = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    context = cpu_target.target_context.with_aot_codegen(symbol)
    library = context.codegen().create_library(symbol)
    result = compile_extra(
        cpu_target.typing_context, context, kernel, kinds, types.void, flags, {}, library
    )
    library.add_ir_module(_entry(context, result, library.create_ir_module("entry"), symbol))
    library.finalize()
    return Compiled(list(parameters)[2:], _object_file(library.get_llvm_str(), symbol))


def _entry(context: Any, kernel: Any, module: Any, symbol: str) -> Any:
    """Add `symbol(arguments, item, scratch)`, the one C signature that all kernels share."""
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I32.as_pointer()])
    entry = ir.Function(module, signature, symbol)
    b = ir.IRBuilder(entry.append_basic_block())
    cells, *values = entry.args
    for index, kind in enumerate(kernel.signature.args[2:]):
        cell = b.gep(cells, [I64(index)])
        values.append(b.load(b.bitcast(cell, context.get_value_type(kind).as_pointer())))
    context.call_internal_no_propagate(b, kernel.fndesc, kernel.signature, values)
    b.ret_void()
    return module


def _object_file(assembly: str, symbol: str) -> bytes:
    native = host_machine() == MACHINE
    triple = llvm.get_process_triple() if native else f"{MACHINE}-unknown-linux-gnu"
    features = [*ISA.features, *(["fast-dpwssd"] if ISA.has_vnni else [])]
    machine = llvm.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in features), opt=3, jit=True
    )
    module = llvm.parse_assembly(assembly)
    module.triple, module.data_layout = triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def main() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _UNROLLING:
        llvm.set_option("treadle", f"-unroll-{option}")
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(compile_kernel(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
