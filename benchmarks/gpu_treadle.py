"""treadle's sections of `gpu.py`."""

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import triton

from treadle.backends import Resources, Segment, backend_for
from treadle.backends.cuda.check import measure_error
from treadle.backends.cuda.device import TOLERANCE, current_device
from treadle.formats.ggml_blocks import TYPES
from treadle.graph import maths, ops
from treadle.loading import Plan
from treadle.measure.speed import Benchmark
from treadle.measure.synthetic import PACKED_CODINGS, random_matrix, synthetic_checkpoint
from treadle.models import build_graph
from treadle.models.config import Config
from treadle.options import LoadOptions
from treadle.weights.dense import BF16, F8, F32

PREFILL, LONG_CONTEXT, BATCH = 4096, 32768, 16
_RESOURCES = Resources(pages=(4, 4), length=256, rows=256, outputs=256, threads=4)


def kernel_cases() -> Iterator[tuple[str, ops.Op]]:
    def inputs(width: int) -> ops.Op:
        return ops.Embed(random_matrix(F32, 64, width))

    for heads, kv_heads, size in [(32, 8, 128), (9, 3, 64), (4, 4, 256), (7, 1, 100)]:
        rope, kv = ops.Rope(1e4 ** -np.linspace(0, 1, size // 2)), inputs(kv_heads * size)
        attention = ops.Attention(inputs(heads * size), kv, kv, size, rope)
        yield f"attention {heads}/{kv_heads} x {size}", attention
    yield "sliding, capped attention", replace(attention, window=50, cap=5.0)
    x, ones = inputs(2048), np.ones(2048, np.float32)
    for coding in [*(kind.coding for kind in TYPES.values()), *PACKED_CODINGS]:
        if coding in (BF16, F8) and not find_spec("ml_dtypes"):
            print(f"skipped: {coding}, as ml_dtypes is not installed")
            continue
        yield f"product in {coding}", ops.Linear(x, random_matrix(coding, 384, 2048))
    yield "rotation", maths.rotate(ops.Gather(x, np.arange(2048)[::-1]), 128)
    matrix = random_matrix(TYPES[2].coding, 330, 2048)
    yield (
        "fused product",
        ops.Linear(maths.rms_norm(x, 1e-5) * ones, matrix, ones[:330], True, inputs(165)),
    )
    yield "formula", maths.silu(x) * maths.standardize(x, 1e-5, 64) + maths.tanh(x)
    yield "shift", ops.Shift(x)
    yield "recurrence", ops.Recurrence(x, x, x, x, 32, x, x)
    yield "fading mean", ops.FadingMean(x, x, x, x)


def model_error(**switches: Any) -> float:
    """A prompt, then a mixed batch, then decode of two sequences, against the reference."""
    checkpoint = synthetic_checkpoint("smollm2-135m")
    config = checkpoint.config | {"num_hidden_layers": 2, "vocab_size": 300}
    config |= {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3}
    config |= {"num_key_value_heads": 1}
    graph = build_graph(Config(config), checkpoint.weights)
    resources = replace(_RESOURCES, **switches)
    ours, reference = (backend_for(device)(graph, resources) for device in ("cuda", "reference"))
    first, second = [3, 0, 1], [2]
    batches = [
        [Segment(range(140), 0, [first], 140)],
        [Segment([5], 140, [first], 1), Segment(range(200, 209), 0, [second], 1)],
        *([Segment([n], 141 + n, [first], 1), Segment([7], 9 + n, [second], 1)] for n in range(3)),
    ]
    pairs = [(ours.step(batch).copy(), reference.step(batch)) for batch in batches]
    ours.close()
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def check_everything() -> None:
    device = current_device()
    print(f"{device.name}, torch {torch.__version__}, Triton {triton.__version__}")
    checks: dict[str, Callable[[], float]] = {
        "model": model_error,
        "model, -nfa": partial(model_error, flash=False),
        **{name: partial(measure_error, op, device, _RESOURCES) for name, op in kernel_cases()},
    }
    failures = 0
    for name, measure in checks.items():
        try:
            error = measure()
        except Exception:
            traceback.print_exc(limit=-3)
            error = float("nan")
        failures += not error <= TOLERANCE
        print(f"{'ok  ' if error <= TOLERANCE else 'FAIL'} {error:.1e} {name}")
    sys.exit(bool(failures))


def measure_limits() -> None:
    print(f"copy: {backend_for('cuda').read_bandwidth(1) / 1e9:.0f} GB/s, read and written")
    x = torch.randn(8192, 8192, dtype=torch.half, device="cuda")
    milliseconds = triton.testing.do_bench(lambda: x @ x.T, return_mode="median")
    print(f"float16 product: {2 * 8192**3 / milliseconds / 1e9:.0f} TFLOP/s")


def time_model(shape: str) -> None:
    """Through the engine: once to compile and tune, and then the median of three."""
    length = LONG_CONTEXT + 128
    options = LoadOptions(device="cuda", length=length, cache_size=length, threads=8)
    bandwidth = backend_for("cuda").read_bandwidth(1) / 1e9
    benchmark = Benchmark(Plan(synthetic_checkpoint(shape), options))
    print(f"loaded in {benchmark.load_seconds:.1f} s")
    for context, batch in [(0, 1), (0, BATCH), (LONG_CONTEXT, 1)]:
        runs = [benchmark.decode(context, batch) for _ in range(4)][1:]
        rate = sorted(runs, key=lambda run: run.tokens_per_second)[1]
        print(
            f"decode at {context}, batch {batch}: {rate.tokens_per_second:.0f} tokens/s, "
            f"{rate.gb_per_second:.0f} GB/s, {rate.gb_per_second / bandwidth:.0%} of copy"
        )
    rates = [run.tokens_per_second for _ in range(4) for run in benchmark.prefill([PREFILL])]
    print(f"prefill of {PREFILL}: {np.median(rates[1:]):.0f} tokens/s")
    benchmark.close()
