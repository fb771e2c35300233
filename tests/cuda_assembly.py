"""Compile a model's launches for a GPU that need not be there, and describe the machine code.

    python tests/cuda_assembly.py 90 [--keep FOLDER] [--families]

Prints one JSON object for each kernel. It needs a process of its own, without the interpreter.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.backends import Resources
from treadle.backends.cuda.attention import layer_halves
from treadle.backends.cuda.batch import Shape
from treadle.backends.cuda.device import Device
from treadle.backends.cuda.program import Program
from treadle.backends.cuda.runner import packed_matrices
from treadle.backends.kv_cache import page_layout, state_layout
from treadle.formats.quant.gguf_types import TYPES
from treadle.graph import maths, ops
from treadle.graph.passes import optimize
from treadle.load.description import ModelDescription
from treadle.measure.synthetic import PACKED_CODINGS, synthetic_checkpoint
from treadle.models import build_graph
from treadle.models.config import Config
from treadle.options import LoadOptions
from treadle.quantize.trellis_cuda import launch_search
from treadle.weights import StoredMatrix
from treadle.weights.rounding import WIDTHS, rotated_coding
from treadle.weights.trellis import RING, RowTrellisCoding

# Processors, and the shared memory that a block may have.
GPUS = {75: (40, 64 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}
DECODE, BATCH, PROMPT = Shape(1, 1, 1, 0, 1), Shape(16, 16, 16, 0, 16), Shape(2048, 1, 0, 64, 1)


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiler(Device):
    """Compiles what it is asked to launch, in every way tuning could choose, or the first."""

    def __init__(self, capability, tries_all=True):
        super().__init__("none", capability, *GPUS[capability], torch.device("meta"))
        self.compiled, self._most_ways = {}, None if tries_all else 1

    def _start(self, kernel, grid, arguments, constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        self.compiled[compiled.hash] = compiled, constants

    def fastest(self, work, ways, rows, error_of):
        return lambda rows: [way(rows) for way in [*ways.values()][: self._most_ways]]


def graphs():
    for shape, layers, with_prompts in (("llama-3.1-8b", 1, True), ("rwkv7-7.2b", 2, False)):
        checkpoint = synthetic_checkpoint(shape)
        config = Config(checkpoint.config | {"num_hidden_layers": layers})
        yield build_graph(config, checkpoint.weights), with_prompts
    x = ops.Embed(StoredMatrix((4096, 4096), TYPES[0].coding, None))
    for coding in [
        *(kind.coding for kind in TYPES.values()),
        *PACKED_CODINGS,
        rotated_coding(4, 128),
    ]:
        yield ops.Linear(x, replace(x.table, coding=coding)), False
    yield maths.rotate(ops.Gather(x, np.arange(4096)), 128), False
    yield maths.rotate(ops.Embed(replace(x.table, coding=RowTrellisCoding(3))), 256), False
    router = ops.Router(ops.Columns(x, 0, 256), 8, True, False, np.zeros(256, "f4"), 8, 4)
    stack = replace(x.table, shape=(256 * 512, 4096), coding=TYPES[2].coding)
    yield ops.Combine(ops.Linear(x, stack, gated=True, router=router), router), True
    yield ops.Wkv4(x, x, x, x), False
    yield ops.LinearAttention(x, x, x, x, 32, reads_first=True), False
    yield attention(64, 16, 64, sinks=np.ones(64, "f4")), True
    yield attention(16, 16, 256, window=50, cap=30.0), True
    yield attention(8, 1, 512), True
    yield attention(128, 1, 576, 512), True
    yield attention(32, 8, 128, cache_bits=(8, 4)), True
    yield attention(16, 1, 576, 512, cache_bits=(6, 8)), True


def family_graphs():
    """Each family's small model, and the graphs of the kernels' tests, which have odd sizes."""
    from support.cases import CASES  # these import transformers, which takes a while
    from support.families import FAMILIES, model_of

    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model_of(family).save_pretrained(folder)
            yield ModelDescription(folder, LoadOptions(quant="q4")).graph, False
    for name, (graph, _) in CASES.items():
        yield graph, not name.startswith("product")


def attention(heads, kv_heads, size, value_size=0, **manner):
    widths = heads * size, kv_heads * size, kv_heads * (value_size or size)
    inputs = [ops.Embed(StoredMatrix((4096, n), TYPES[0].coding, None)) for n in widths]
    return ops.Attention(*inputs, size, ops.Rope(np.ones(32)), **manner)


def describe(compiled, constants, folder, disassembles=True):
    """Disassembling is slow, and only the report's `loop` needs it."""
    cubin = folder / f"{compiled.name}-{compiled.hash[:8]}.cubin"
    cubin.write_bytes(compiled.asm["cubin"])

    def dump(what):
        return subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, what, cubin],
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    usage, assembly = dump("-res-usage"), dump("-sass") if disassembles else ""
    cubin.with_suffix(".sass").write_text(assembly)
    cubin.with_suffix(".ttgir").write_text(compiled.asm["ttgir"])
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+)(.*?);", assembly)
    loops = [
        [name for place, name, _ in code if int(target[1], 16) <= int(place, 16) <= int(end, 16)]
        for end, name, operands in code
        if name.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    return {
        "kernel": compiled.name,
        "file": cubin.stem,
        "constants": {name: str(value) for name, value in constants.items()},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loop": Counter(
            max(loops, key=lambda loop: ("MMA" in "".join(loop), len(loop)), default=[])
        ),
    }


def compile_graph(device, graph, shapes):
    graph = optimize(graph)
    weights = {matrix: matrix.allocate(device) for matrix in packed_matrices(graph)}
    caches = [device.zeros(1, n, dtype=torch.half) for n in page_layout(graph, layer_halves)[1]]
    states = device.zeros(1, state_layout(graph)[1])
    program = Program(graph, device, Resources([1, 1], 64, 2048, 16, 1), weights, caches, states)
    for shape in shapes:
        for launch in program.launches:
            launch(shape)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=GPUS)
    parser.add_argument("--keep", type=Path, help="write the assembly here")
    parser.add_argument("--families", action="store_true", help="small models of all families")
    args = parser.parse_args()
    triton.runtime.driver.set_active(AbsentDriver(args.capability))
    device = Compiler(args.capability, tries_all=not args.families)
    for graph, with_prompts in family_graphs() if args.families else graphs():
        compile_graph(device, graph, (DECODE, BATCH, PROMPT) if with_prompts else (DECODE,))
    for bits in WIDTHS if args.families else [4]:
        launch_search(device, bits, 32, device.zeros(1, RING, dtype=torch.int32))
    with tempfile.TemporaryDirectory() as folder:
        for compiled, constants in device.compiled.values():
            place, disassembles = args.keep or Path(folder), args.keep or not args.families
            print(json.dumps(describe(compiled, constants, place, disassembles)))


if __name__ == "__main__":
    main()
