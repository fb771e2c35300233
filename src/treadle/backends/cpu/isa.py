"""The instruction sets that kernels are lowered for, and the choice among them."""

import os
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from treadle.errors import TreadleError

ISA_VARIABLE = "TREADLE_ISA"


class TileShape(NamedTuple):
    """The size of a tile, which is a grid of vectors held in registers."""

    rows: int  # tokens
    cols: int  # vectors of output features


@dataclass(frozen=True)
class Isa:
    """An instruction set, with the facts about it that kernels are specialized by."""

    name: str
    machine: str | None  # as in LLVM's target triples; None is any
    features: tuple[str, ...]  # in LLVM's spelling
    lanes: int  # 32-bit numbers in a vector
    registers: int

    @property
    def has_vnni(self) -> bool:
        return any("vnni" in feature for feature in self.features)

    @property
    def tile(self) -> TileShape:
        """The largest tile of sums that leaves registers for the operands."""
        return TileShape(6, 4) if self.registers == 32 else TileShape(6, 2)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# Fastest first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", "x86_64", _AVX512, lanes=16, registers=32),
        Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16),
        Isa("avx2", "x86_64", _AVX2, lanes=8, registers=16),
        Isa("neon-dot", "aarch64", ("dotprod",), lanes=4, registers=32),
        Isa("portable", None, (), lanes=4, registers=16),
    )
}


def host_machine() -> str:
    return str(llvm.get_process_triple()).split("-")[0].replace("arm64", "aarch64")


def host_processor() -> str:
    return str(llvm.get_host_cpu_name())


def has_spare_adders(isa: Isa) -> bool:
    """Whether Winograd's inner product pays. Zen has twice as many adders as multipliers."""
    return isa.lanes == 16 and host_processor().startswith("znver")


@cache
def runnable_isas() -> list[Isa]:
    """The instruction sets that this processor has, fastest first."""
    if llvm.get_process_triple().startswith(("arm64-apple", "aarch64-apple")):
        present = {"dotprod": True}  # LLVM cannot list features there, and every Apple chip has it
    else:
        present = llvm.get_host_cpu_features()
    return [
        isa
        for isa in ISAS.values()
        if isa.machine in (None, host_machine()) and all(map(present.get, isa.features))
    ]


def chosen_isa() -> Isa:
    """The instruction set that TREADLE_ISA names, or else the fastest."""
    runnable = runnable_isas()
    name = os.environ.get(ISA_VARIABLE) or runnable[0].name
    if ISAS.get(name) not in runnable:
        names = ", ".join(isa.name for isa in runnable)
        raise TreadleError(f"{ISA_VARIABLE} is {name!r}, but this processor runs only {names}")
    return ISAS[name]
