"""treadle's timed sections of `gpu.py`."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
import triton

from treadle.backends import backend_for
from treadle.engine.sampling.params import Sampling
from treadle.formats.quant.exl3 import ROTATION
from treadle.formats.quant.gguf_types import TYPES
from treadle.load.plan import LoadPlan
from treadle.measure.speed import Benchmark
from treadle.measure.synthetic import random_matrix, synthetic_checkpoint
from treadle.options import LoadOptions
from treadle.runtime import Runtime
from treadle.weights import StoredMatrix, Weights, Wrapped
from treadle.weights.rounding import behind_rotation, group_for, rotated_coding, signs
from treadle.weights.trellis import TrellisCoding

PREFILL, LONG_SEQUENCE, BATCH = 4096, 32768, 16
_GREEDY = Sampling(temperature=0, repetition_penalty=1, ignore_eos=True)
_SAMPLINGS = {
    "greedy": _GREEDY,
    "top-p": replace(_GREEDY, temperature=0.8, top_p=0.95, seed=0),
    "with a penalty": replace(_GREEDY, temperature=0.8, repetition_penalty=1.1, seed=0),
}


def _own_q4(rows: int, columns: int) -> StoredMatrix:
    part = random_matrix(rotated_coding(4, group_for(columns)), rows, columns)
    return behind_rotation(part, signs(columns))


def _exl3(rows: int, columns: int) -> StoredMatrix:
    return Wrapped(
        (rows, columns),
        input_scales=signs(columns),
        input_rotation=ROTATION,
        parts=[random_matrix(TrellisCoding(8, "mul1"), rows, columns)],
        output_rotation=ROTATION,
        output_scales=signs(rows) / np.float32(columns**0.5),
    )


# Each makes a random matrix of a given shape. All cost more to decode than Q4_0.
CODINGS: dict[str, Callable[[int, int], StoredMatrix]] = {
    "Q4_K": lambda *shape: random_matrix(TYPES[12].coding, *shape),
    "IQ4_XS": lambda *shape: random_matrix(TYPES[23].coding, *shape),
    "q4": _own_q4,
    "EXL3": _exl3,
}


class _IdsPlan(LoadPlan):
    """A plan for token ids only, as the machine may lack the tokenizers' packages."""

    def load_tokenizer(self) -> tuple[None, str]:
        return None, "the benchmark has no tokenizer"


class _Recoded(Weights):
    """Synthetic weights whose layers are in another coding."""

    def __init__(self, usual: Weights, coding: str) -> None:
        super().__init__({})
        self._usual, self._make = usual, CODINGS[coding]

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        if name.endswith("_proj.weight"):
            return self._make(rows, columns)
        return self._usual.matrix(name, rows, columns)


def measure_limits() -> None:
    print(f"copy: {backend_for('cuda').read_bandwidth(1) / 1e9:.0f} GB/s, read and written")
    x = torch.randn(8192, 8192, dtype=torch.half, device="cuda")
    milliseconds = triton.testing.do_bench(lambda: x @ x.T, return_mode="median")
    print(f"float16 matmul: {2 * 8192**3 / milliseconds / 1e9:.0f} TFLOP/s")


def time_model(shape: str) -> None:
    """Through the engine: once to compile and autotune, and then the median of three."""
    longest = LONG_SEQUENCE + 128
    options = LoadOptions(device="cuda", length=longest, cache_size=longest, threads=8)
    bandwidth = backend_for("cuda").read_bandwidth(1) / 1e9
    benchmark = Benchmark(_IdsPlan(synthetic_checkpoint(shape), options))
    print(f"loaded in {benchmark.load_seconds:.1f} s")
    for length, batch in [(0, 1), (0, BATCH), (LONG_SEQUENCE, 1)]:
        runs = [benchmark.decode(length, batch) for _ in range(4)][1:]
        rate = sorted(runs, key=lambda run: run.tokens_per_second)[1]
        print(
            f"decode at {length}, batch {batch}: {rate.tokens_per_second:.0f} tokens/s, "
            f"{rate.gb_per_second:.0f} GB/s, {rate.gb_per_second / bandwidth:.0%} of copy"
        )
    rates = [run.tokens_per_second for _ in range(4) for run in benchmark.prefill([PREFILL])]
    print(f"prefill of {PREFILL}: {np.median(rates[1:]):.0f} tokens/s")
    benchmark.close()


def time_coding(shape: str, coding: str, tokens: int = 100) -> None:
    """Decode from one-token prompts: once to compile and autotune, then the median of three."""
    checkpoint = synthetic_checkpoint(shape)
    checkpoint = replace(checkpoint, weights=_Recoded(checkpoint.weights, coding))
    options = LoadOptions(device="cuda", length=256, cache_size=256 * BATCH, threads=8)
    runtime = Runtime(_IdsPlan(checkpoint, options), speculates=False)

    def rate(batch: int, sampling: Sampling) -> float:
        jobs = [runtime.job(runtime.sequence(), [n], sampling, tokens) for n in range(batch)]
        started = perf_counter()
        runtime.engine.run(jobs)
        return batch * tokens / (perf_counter() - started)

    for batch in 1, BATCH:
        for name, sampling in _SAMPLINGS.items():
            rates = [rate(batch, sampling) for _ in range(4)][1:]
            print(f"decode, batch {batch}, {name}: {np.median(rates):.0f} tokens/s")
    runtime.engine.close()
