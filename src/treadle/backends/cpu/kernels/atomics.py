"""Primitives for threads that share int64 cells, and for calling code by its address."""

from typing import Any

from llvmlite import ir
from numba import types

from treadle.backends.cpu.isa import host_machine
from treadle.backends.cpu.kernels.language import I32, ISA, call_llvm, primitive

MACHINE = ISA.machine or host_machine()


@primitive(types.int64)
def load_acquire(b: Any, _: Any, cell: Any) -> Any:
    return b.load_atomic(cell, "acquire", 8)


@primitive(types.void)
def store_release(b: Any, _: Any, cell: Any, value: Any) -> None:
    b.store_atomic(value, cell, "release", 8)


@primitive(types.void)
def atomic_add(b: Any, _: Any, cell: Any, amount: Any) -> None:
    b.atomic_rmw("add", cell, amount, "acq_rel")


@primitive(types.boolean)
def compare_exchange(b: Any, _: Any, cell: Any, expected: Any, value: Any) -> Any:
    """Set the cell if it still holds what is expected."""
    return b.extract_value(b.cmpxchg(cell, expected, value, "acq_rel", "acquire"), 1)


@primitive(types.void)
def pause(b: Any, _: Any) -> None:
    if MACHINE == "x86_64":
        call_llvm(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif MACHINE == "aarch64":
        call_llvm(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(types.void)
def call(b: Any, _: Any, address: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(address, signature.as_pointer()), arguments)
