"""treadle's timed sections of `gpu.py`."""

from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
import triton
from gpu_formats import checkpoint_in

from treadle.backends import backend_for
from treadle.engine.sampling.params import Sampling
from treadle.load.plan import LoadPlan
from treadle.measure.speed import Benchmark
from treadle.options import LoadOptions
from treadle.runtime import Runtime

PREFILL, LONG_SEQUENCE, BATCH = 4096, 32768, 16
_GREEDY = Sampling(temperature=0, repetition_penalty=1, ignore_eos=True)
_SAMPLINGS = {
    "greedy": _GREEDY,
    "top-p": replace(_GREEDY, temperature=0.8, top_p=0.95, seed=0),
    "with a penalty": replace(_GREEDY, temperature=0.8, repetition_penalty=1.1, seed=0),
}


class _IdsPlan(LoadPlan):
    """A plan for token ids only, as the machine may lack the tokenizers' packages."""

    def load_tokenizer(self) -> tuple[None, str]:
        return None, "the benchmark has no tokenizer"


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
    benchmark = Benchmark(_IdsPlan(checkpoint_in("Q4_0", shape), options))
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


def time_format(shape: str, format_name: str, tokens: int = 100) -> None:
    """Decode from one-token prompts: once to compile and autotune, then the median of three."""
    checkpoint = checkpoint_in(format_name, shape)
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
