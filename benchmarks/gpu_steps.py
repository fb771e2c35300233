"""Count what Python does in a GPU's steps, with no GPU: launches, compilations and its own time.

    python benchmarks/gpu_steps.py

The whole engine runs a small Llama on a stand-in for an H100, which starts no kernel. It needs a
process of its own, without Triton's interpreter.
"""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import thread_time
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import tokenizers
import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cuda_assembly import GPUS, AbsentDriver

from treadle.backends.cuda import backend
from treadle.backends.cuda.capture import Launches
from treadle.backends.cuda.compilation import DryRun, variant
from treadle.backends.cuda.device import HOPPER, CudaDevice
from treadle.backends.cuda.launcher import MOST_CAPTURED_ROWS
from treadle.engine.core import EngineCore
from treadle.engine.job import Job
from treadle.engine.sampling.params import Sampling
from treadle.load.plan import LoadPlan
from treadle.measure.synthetic import SHAPES, synthetic_checkpoint
from treadle.options import LoadOptions
from treadle.runtime import Runtime

_SMALL_LLAMA = SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 2, "vocab_size": 256, "head_dim": 64}
_SMALL_LLAMA |= {"hidden_size": 256, "intermediate_size": 512}
_SMALL_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 1}
_PLAIN = Sampling(temperature=0.8, top_p=0.95, repetition_penalty=1, ignore_eos=True)
_SAMPLINGS = (
    _PLAIN,
    replace(_PLAIN, temperature=0, logprobs=3),
    replace(_PLAIN, repetition_penalty=1.1, frequency_penalty=0.2, logit_bias={5: 2.0}),
    replace(_PLAIN, typical_p=0.9),  # whose logits come to the host
    Sampling(regex="!+"),  # the stand-in always samples this character, which is token 0
)


class AbsentGpu(CudaDevice):
    """Counts what it is asked to do, and does none of it. Its autotuning is by lot."""

    def __init__(self) -> None:
        multiprocessors, shared_bytes = GPUS[HOPPER]
        super().__init__("absent H100", HOPPER, multiprocessors, shared_bytes, torch.device("cpu"))
        self.counts: Counter[str] = Counter()
        self._compiled: set[Hashable] = set()
        self._autotune_cache = {}

    def _start(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        self.counts["launches"] += 1
        self._note({variant(kernel, arguments, constants)})

    def compile(self, dry_run: DryRun, advance: Callable[[int], None] = lambda _: None) -> None:
        self._note(set(dry_run.kernels))

    def _note(self, kernels: set[Hashable]) -> None:
        self.counts["compilations"] += len(kernels - self._compiled)
        self._compiled |= kernels

    def matmul(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        self.counts["launches"] += not self.is_dry

    def _fastest(self, work: str, configs: Any, rows: int, error_of: Any) -> str:
        self.counts["tunings"] += 1
        return str(random.Random(work).choice(list(configs)))

    def cache_result(self, key: str, result: str) -> None:
        self._autotune_cache = (self._autotune_cache or {}) | {key: result}

    def graph_pool(self) -> Any:
        return object()

    def capture(self, run: Launches, pool: Any = None) -> Any:
        run()
        self.counts["captures"] += 1
        return SimpleNamespace(replay=lambda: self.counts.update(["replays"]))

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)


class StepCounts(NamedTuple):
    """What a mixed load cost after the warm-up."""

    mixed_steps: int  # of up to `MOST_CAPTURED_ROWS` tokens; the next two are the most in any one
    launches: int  # of kernels, from Python
    graphs: int  # replayed
    compilations: int  # in the whole load, as are the next two
    tunings: int
    captures: int


@contextmanager
def warm_runtime(model: str | None = None, **flags: Any) -> Iterator[tuple[Runtime, AbsentGpu]]:
    """A model after its warm-up: by default, the small Llama, with a token for each byte."""
    triton.runtime.driver.set_active(AbsentDriver(HOPPER))
    device, alphabet = AbsentGpu(), sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: token for token, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(SHAPES, small=_SMALL_LLAMA),
        patch.object(backend, "current_device", lambda index=None: device),
    ):
        tokenizer.save(f"{folder}/tokenizer.json")
        options = LoadOptions(device="cuda", tokenizer=None if model else folder, **flags)
        runtime = Runtime(LoadPlan(model or synthetic_checkpoint("small"), options))
    try:
        runtime.warmup()
        yield runtime, device
    finally:
        runtime.close()


def _job(runtime: Runtime, length: int, sampling: Sampling, tokens: int) -> Job:
    prompt = random.Random(length).choices(range(runtime.vocabulary), k=length)
    return runtime.job(runtime.sequence(), prompt, sampling, tokens)


def step_counts(model: str | None = None, requests: int = 200, **flags: Any) -> StepCounts:
    """Requests of all lengths arrive among others that decode, with penalties and grammars."""
    rng, mixed = random.Random(0), []
    samplings = _SAMPLINGS[:-1] if model else _SAMPLINGS
    with warm_runtime(model, cache_size=1 << 18, **flags) as (runtime, device):
        longest = min(6000, runtime.length - 1)
        lengths = [int(longest ** rng.random()) for _ in range(requests)]
        jobs = [_job(runtime, n, rng.choice(samplings), rng.randint(1, 200)) for n in lengths]

        def serve(core: EngineCore) -> None:
            run, waiting = core._run, jobs.copy()

            def counted(running: Any, batch: Any) -> Any:
                before, outcomes = device.counts.copy(), run(running, batch)
                if len(batch) < sum(len(chunk.tokens) for chunk in batch) <= MOST_CAPTURED_ROWS:
                    before["replays"] += core.backend.is_ahead  # the next step's
                    mixed.append(device.counts - before)
                return outcomes

            with patch.object(core, "_run", counted):
                while not all(job.finished for job in jobs):
                    if waiting and rng.random() < 0.3:
                        core.add(waiting.pop())
                    core.step()

        warm = device.counts.copy()
        runtime.engine.call(serve)
        for job in jobs:
            job.result()  # raises its error
    after = device.counts - warm
    launches, graphs = (max(step[name] for step in mixed) for name in ("launches", "replays"))
    late = after["compilations"], after["tunings"], after["captures"]
    return StepCounts(len(mixed), launches, graphs, *late)


def host_microseconds(runtime: Runtime, sequences: int, length: int, sampling: Sampling) -> float:
    """The engine's time for a decode step: the mean of 32 steps, in the best of 8 rounds."""
    jobs = [_job(runtime, length + n, sampling, 300) for n in range(sequences)]

    def decode(core: EngineCore) -> float:
        core.add_all(jobs)
        while not all(job.pieces for job in jobs):
            core.step()
        rounds = []
        for _ in range(8):
            started = thread_time()
            for _ in range(32):
                core.step()
            rounds.append((thread_time() - started) / 32)
        for job in jobs:
            core.remove(job)
        return 1e6 * min(rounds)

    return runtime.engine.call(decode)


def main() -> None:
    counts = step_counts()
    print(
        f"after the warm-up, each of {counts.mixed_steps} mixed steps of up to "
        f"{MOST_CAPTURED_ROWS} tokens took at most {counts.graphs} graph and {counts.launches} "
        f"other launches\nafter the warm-up, a mixed load with penalties and grammars compiled "
        f"{counts.compilations} kernels, tuned {counts.tunings} and captured {counts.captures}"
    )
    with warm_runtime(length=33_280, cache_size=1 << 17, draft="none") as (runtime, _):
        for sequences, length in (1, 32), (16, 32), (64, 32), (1, 32_768):
            plain, penalized = (
                host_microseconds(runtime, sequences, length, sampling)
                for sampling in (_PLAIN, replace(_PLAIN, repetition_penalty=1.1))
            )
            print(
                f"the host's time for a decode step of {sequences} x {length} tokens: "
                f"{plain:.0f} microseconds, and {penalized:.0f} with a penalty"
            )


if __name__ == "__main__":
    main()
