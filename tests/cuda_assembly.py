"""Compile a model's launches for a GPU that need not be there, and describe the machine code.

    python tests/cuda_assembly.py 90 [--keep FOLDER] [--quick | --families] [--no-loops]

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
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kv_cache import layer_halves
from treadle.backends.cuda.program import CudaProgram
from treadle.backends.cuda.runner import packed_matrices
from treadle.backends.kv_cache import page_layout, state_layout
from treadle.formats.quant.gguf_types import TYPES
from treadle.graph import maths, ops
from treadle.graph.passes import optimize, rewritten
from treadle.load.description import ModelDescription
from treadle.measure.synthetic import PACKED_CODINGS, synthetic_checkpoint
from treadle.models import build_model
from treadle.models.config import Config
from treadle.options import LoadOptions
from treadle.quantize.trellis_cuda import launch_search
from treadle.weights import StoredMatrix
from treadle.weights.rounding import WIDTHS, rotated_coding
from treadle.weights.trellis import RING, RowTrellisCoding

# Multiprocessors, and the shared memory that a program may have.
GPUS = {75: (40, 64 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}
DECODE = StepShape(rows=1, outputs=1, is_decode=True)
BATCH = StepShape(rows=16, outputs=16, is_decode=True)
PREFILL = StepShape(rows=2048, outputs=16, is_decode=False)
ALL_STEPS = DECODE, BATCH, PREFILL
DRAFTS = StepShape(rows=8, outputs=8, is_decode=False)
X = ops.Embed(StoredMatrix((4096, 4096), TYPES[0].coding, None))
ROUTER = ops.Router(ops.Columns(X, 0, 256), 8, True, False, np.zeros(256, "f4"), 8, 4)
HOT_KERNELS = "matmul", "paged_attention", "decode_attention"


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiler(CudaDevice):
    """Compiles what it is asked to launch: in every autotune config, or the first of each kind."""

    def __init__(self, capability, tries_all=True):
        super().__init__("none", capability, *GPUS[capability], torch.device("meta"))
        self.compiled, self.tries_all = {}, tries_all

    def _start(self, kernel, grid, arguments, constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        self.compiled[compiled.hash] = compiled, constants

    def autotune(self, work, configs, rows, error_of):
        assert configs, f"no tiling of the {work} fits"
        firsts = {name.partition("(")[0]: name for name in reversed(configs)}
        names = configs if self.tries_all else firsts.values()
        return lambda rows: [configs[name](rows) for name in names]


def model(shape, layers):
    checkpoint = synthetic_checkpoint(shape)
    config = Config(checkpoint.config | {"num_hidden_layers": layers})
    return build_model(config, checkpoint.weights).logits


def first_recurrence(shape):
    """A model up to its first linear attention, with embeddings in place of its matmuls."""

    def rule(op, _):
        is_matmul = isinstance(op, ops.Linear)
        return ops.Embed(replace(X.table, shape=(4096, op.width))) if is_matmul else op

    layer = next(op for op in ops.in_order(model(shape, 1)) if isinstance(op, ops.LinearAttention))
    return rewritten(rule, layer)[layer]


def quick_graphs():
    """Few graphs that between them launch every kernel, each with the shapes of its steps."""
    yield model("llama-3.1-8b", 1), [DECODE, PREFILL]
    yield ops.Gather(X, np.arange(4096)), [DECODE]
    yield ops.PreviousRow(X, ops.InputRows(4096)), [DECODE]
    yield ops.Embed(replace(X.table, coding=RowTrellisCoding(3))), [DECODE]
    yield ops.EncoderAttention(X, X, X, 64, ops.Rope(np.ones(32)), 64), [PREFILL]
    yield ops.Wkv4(ops.TokenShift(X), X, X, X), [DECODE]
    yield ops.LinearAttention(X, X, X, X, 64, reads_first=True), [DECODE, PREFILL]
    yield ops.Combine(ops.Dispatch(X, ROUTER), ROUTER), [PREFILL._replace(outputs=256)]


def graphs():
    """Those, and every manner of attention."""
    yield from quick_graphs()
    yield model("llama-3.1-8b", 1), [BATCH]
    for shape in "rwkv7-7.2b", "qwen3.5-9b":
        yield first_recurrence(shape), [DECODE, PREFILL]
    orders = np.zeros((ROUTER.experts, 4096), np.int64)
    yield ops.Combine(ops.Gather(ops.Dispatch(X, ROUTER), orders, ROUTER), ROUTER), [DECODE]
    yield maths.rotate(X, 128), [DECODE]
    yield maths.rotate(X, 256), [DECODE]
    stack = replace(X.table, shape=(256 * 512, 4096), coding=TYPES[2].coding)
    yield ops.Combine(ops.Linear(X, stack, gated=True, router=ROUTER), ROUTER), ALL_STEPS
    yield attention(64, 16, 64, sinks=np.ones(64, "f4")), ALL_STEPS
    yield attention(16, 16, 256, window=50, cap=30.0), ALL_STEPS
    yield attention(8, 1, 512), ALL_STEPS
    for size in 72, 256:
        heads = ops.Columns(X, 0, 12 * size)
        yield ops.EncoderAttention(heads, heads, heads, size, reach=ops.InputRows(2)), [PREFILL]
    yield attention(128, 1, 576, 512), ALL_STEPS
    yield attention(32, 8, 128, cache_bits=(8, 4)), [*ALL_STEPS, DRAFTS]
    yield attention(32, 4, 128), [DRAFTS]
    yield attention(16, 1, 576, 512, cache_bits=(6, 8)), ALL_STEPS


def coding_graphs():
    """Matmuls in every coding, and many side by side. One tiling of each is enough."""
    for coding in (
        *(kind.coding for kind in TYPES.values()),
        *PACKED_CODINGS,
        rotated_coding(4, 128),
    ):
        yield ops.Linear(X, replace(X.table, coding=coding)), [DECODE]
    yield ops.Linear(X, X.table), [BATCH, PREFILL]
    yield model("rwkv7-7.2b", 1), [DECODE]


def family_graphs():
    """Each family's small model, and the graphs of the kernels' tests, which have odd sizes."""
    from support.cases import CASES  # these import transformers, which takes a while
    from support.families import FAMILIES, model_of

    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model_of(family).save_pretrained(folder)
            yield ModelDescription(folder, LoadOptions(quant="q4")).graph, [DECODE]
    for name, (graph, _) in CASES.items():
        yield graph, [DECODE] if name.startswith("matmul") else ALL_STEPS


def attention(heads, kv_heads, size, value_size=0, **manner):
    widths = heads * size, kv_heads * size, kv_heads * (value_size or size)
    inputs = [ops.Embed(StoredMatrix((4096, n), TYPES[0].coding, None)) for n in widths]
    return ops.Attention(*inputs, size, ops.Rope(np.ones(32)), **manner)


def heat(loop):
    """The inner loop has the tensor cores' work. Else it is the longest that merges no splits."""
    names = "".join(loop)
    return "MMA" in names, "STRONG.GPU" not in names, len(loop)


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
        "loop": Counter(max(loops, key=heat, default=[])),
    }


def compile_graph(device, graph, shapes):
    graph = optimize(graph)
    weights = {matrix: matrix.allocate(device) for matrix in packed_matrices(graph)}
    caches = [device.zeros(1, n, dtype=torch.half) for n in page_layout(graph, layer_halves)[1]]
    states = device.zeros(1, state_layout(graph)[1])
    program = CudaProgram(
        graph, device, Resources([1, 1], 64, 2048, 256, 1), weights, caches, states
    )
    for shape in shapes:
        for launch in program.launches:
            launch(shape)
        if program.sampler:
            program.sampler.launch(shape)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=GPUS)
    parser.add_argument("--keep", type=Path, help="write the assembly here")
    parser.add_argument("--quick", action="store_true", help="each kernel in few of its forms")
    parser.add_argument("--families", action="store_true", help="small models of all families")
    parser.add_argument("--no-loops", action="store_true", help="skip the slow disassembly")
    args = parser.parse_args()
    triton.runtime.driver.set_active(AbsentDriver(args.capability))
    device = Compiler(args.capability, tries_all=not (args.quick or args.families))
    chosen = family_graphs if args.families else quick_graphs if args.quick else graphs
    for graph, shapes in chosen():
        compile_graph(device, graph, shapes)
    device.tries_all = False
    for graph, shapes in coding_graphs() if chosen is graphs else ():
        compile_graph(device, graph, shapes)
    for bits in WIDTHS if args.families else [4]:
        launch_search(device, bits, 32, device.zeros(1, RING, dtype=torch.int32))
    with tempfile.TemporaryDirectory() as folder:
        for compiled, constants in device.compiled.values():
            disassembles = args.keep or (compiled.name in HOT_KERNELS and not args.no_loops)
            print(
                json.dumps(describe(compiled, constants, args.keep or Path(folder), disassembles))
            )


if __name__ == "__main__":
    main()
