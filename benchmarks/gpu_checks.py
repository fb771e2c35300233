"""The checks of `gpu.py`. Each gives an error, relative to the size of what it computes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from gpu_sampling import sampling_error
from numpy.typing import NDArray

from treadle.backends import PAGE, Backend, Resources, ScheduledChunk, backend_for
from treadle.backends.batch import sampled_by
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.check import measure_error
from treadle.backends.cuda.device import AutotuneConfig, CudaDevice, ErrorOf, current_device
from treadle.backends.cuda.runner import CudaRunner
from treadle.backends.sampler import SampleSpec, sample_step
from treadle.errors import DeviceError
from treadle.formats.quant.gguf_types import TYPES
from treadle.graph import maths, ops
from treadle.graph.passes import optimize
from treadle.measure.synthetic import PACKED_CODINGS, random_matrix, synthetic_checkpoint
from treadle.models import build_model
from treadle.models.config import Config
from treadle.quantize.trellis_cuda import cuda_search
from treadle.weights import Coding, Dense, StoredMatrix
from treadle.weights.dense import BF16, F8
from treadle.weights.rounding import WIDTHS, rotated_coding
from treadle.weights.stored import in_memory
from treadle.weights.trellis import HASHES, RING, RowTrellis, RowTrellisCoding, TrellisCoding

Check = Callable[[], float]

_RESOURCES = Resources(pages=(8, 8), length=512, rows=256, outputs=256, threads=2, states=16)
_TOKENS, _WIDTH = 64, 1024
_STEPS = (130, 5, 1, 1)  # tokens; cuBLAS may take the first, and the last replays a CUDA graph
_ALL_TILES = (130, 40, 20, 12, 5, 1, 1)
_Q4_0 = TYPES[2].coding


def all_checks() -> dict[str, Check]:
    """By name. The slowest come first, so that they do not run alone at the end."""
    return {
        "model": model_error,
        "model, -nfa": partial(model_error, flash=False),
        "graphs and the step ahead": decode_error,
        "the warm-up and mixed steps": mixed_steps_error,
        "closing": memory_kept,
        "positions and visible ends": positions_error,
        "positions and visible ends, -nfa": partial(positions_error, flash=False),
        "input rows": input_rows_error,
        **{name: partial(recurrence_error, op) for name, op in recurrence_cases()},
        **{name: partial(attention_error, op) for name, op in attention_cases()},
        **{name: partial(graph_error, op, _ALL_TILES) for name, op in tiling_cases()},
        **{name: partial(graph_error, op, _STEPS) for name, op in kernel_cases()},
        "sampling": sampling_error,
        **{f"Viterbi search in {bits} bits": partial(viterbi_error, bits) for bits in WIDTHS},
    }


def _floats(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _inputs(width: int, size: float = 1) -> ops.Op:
    return ops.Embed(in_memory(Dense(size * _floats(_TOKENS, width))))


def _error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """That of the worst row."""
    sizes = np.linalg.norm(expected, axis=-1) + 1e-30
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / sizes))


def attention_cases() -> Iterator[tuple[str, ops.Attention]]:
    def attention(heads: int, kv_heads: int, size: int, value_size: int = 0) -> ops.Attention:
        rope = ops.Rope(1e4 ** -np.linspace(0, 1, 32 if value_size else size // 2))
        widths = heads * size, kv_heads * size, kv_heads * (value_size or size)
        queries, keys, values = map(_inputs, widths)
        return ops.Attention(queries, keys, values, size, rope)

    for heads, kv_heads, size in [(32, 8, 128), (9, 3, 64), (4, 4, 256), (7, 1, 100), (8, 1, 512)]:
        yield f"attention {heads}/{kv_heads} x {size}", attention(heads, kv_heads, size)
    usual, latent = attention(8, 2, 128), attention(16, 1, 576, 512)
    yield "attention, latent", latent
    yield "attention, sliding and capped", replace(usual, window=50, cap=5.0)
    yield "attention with sinks", replace(usual, sinks=_floats(8))
    for bits in (8, 8), (6, 6), (4, 4), (16, 4):
        yield f"attention, cache of {bits} bits", replace(usual, cache_bits=bits)
    yield "attention, latent, cache of (6, 8) bits", replace(latent, cache_bits=(6, 8))


def tiling_cases() -> Iterator[tuple[str, ops.Op]]:
    x, ones = _inputs(_WIDTH), np.ones(_WIDTH, np.float32)
    normed, matrix = maths.rms_norm(x, 1e-5) * ones, random_matrix(_Q4_0, 330, _WIDTH)
    yield "matmul, fused", ops.Linear(normed, matrix, ones[:330], True, _inputs(165))

    router = ops.Router(_inputs(8), 2, True)
    gated = ops.Linear(x, random_matrix(_Q4_0, 8 * 256, _WIDTH), gated=True, router=router)
    down = ops.Linear(gated, random_matrix(_Q4_0, 8 * 200, 128), router=router)
    yield "experts", ops.Combine(down, router)


def kernel_cases() -> Iterator[tuple[str, ops.Op]]:
    x = _inputs(_WIDTH)
    codings: dict[str, Coding] = {f"ggml type {n}": kind.coding for n, kind in TYPES.items()}
    codings |= {str(coding): coding for coding in [*PACKED_CODINGS, TrellisCoding(4, "3inst")]}
    codings |= {f"treadle's {bits} bits": rotated_coding(bits, 128) for bits in WIDTHS}
    for name, coding in codings.items():
        if coding in (BF16, F8) and not find_spec("ml_dtypes"):
            print(f"skipped: {name}, as ml_dtypes is not installed", flush=True)
            continue
        matrix = random_matrix(coding, 256, _WIDTH)
        yield f"matmul in {name}", ops.Linear(x, matrix)
        if not isinstance(coding, TrellisCoding):
            yield f"embedding in {name}", ops.Embed(matrix)
    yield "embedding in a trellis", ops.Embed(_trellis_table())
    yield "matmul in blocks", ops.Linear(x, random_matrix(_Q4_0, 4 * 70, _WIDTH // 4), blocks=4)

    router = ops.Router(
        maths.sigmoid(_inputs(64)), 6, True, False, _floats(64) / np.float32(99), 8, 4
    )
    orders = np.argsort(_floats(64, _WIDTH))
    own = ops.Gather(ops.Dispatch(x, router), orders, router) * ops.ExpertLookup(
        router, _floats(64, _WIDTH)
    )
    yield "experts from groups", maths.rms_norm(x + ops.Combine(own, router), 1e-5)
    yield "rotation", maths.rotate(ops.Gather(x, orders[0]), 128)
    yield "formula", maths.silu(x) * maths.standardize(x, 1e-5, 64) + maths.tanh(x)
    yield "formula with exp", maths.exp(-maths.softplus(x)) * maths.square(maths.maximum(x, 0))
    rope = ops.Rope(1e4 ** -np.linspace(0, 1, 32))
    yield "encoder attention", ops.EncoderAttention(x, x * 0.2, x, 64, rope, window=40)
    yield "concatenation", ops.Concat(_inputs(37), x)
    for name in "attention 32/8 x 128", "attention 7/1 x 100":
        yield f"{name} among formulas", _among_formulas(dict(attention_cases())[name])
    yield "token shift", ops.TokenShift(x)


def recurrence_cases() -> Iterator[tuple[str, ops.Op]]:
    x, small = _inputs(256), _inputs(256, 0.05)  # or the state would grow without end
    decays = maths.exp(-maths.exp(x * 6 - 3))  # from exactly 0 to exactly 1
    yield "linear attention", ops.LinearAttention(x, small, x, decays, 4, reads_first=True)
    yield "delta rule", ops.LinearAttention(x, small, x, decays, 4, small, small)
    yield "RWKV-4's WKV", ops.Wkv4(x, x, x, x)
    checkpoint = synthetic_checkpoint("qwen3.5-9b")
    config = checkpoint.config | {"num_hidden_layers": 1, "vocab_size": 300, "hidden_size": 256}
    config |= {"intermediate_size": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    yield "gated delta layer", build_model(Config(config), checkpoint.weights).logits


def _among_formulas(op: ops.Attention) -> ops.Op:
    """With norms of queries and keys, and a gate and a rotation, as it is between two layers."""
    size = op.head_size
    queries, keys = (maths.rms_norm(x, 1e-5, size) * _floats(x.width) for x in op.inputs[:2])
    gated = replace(op, queries=queries, keys=keys) * maths.sigmoid(_inputs(op.width))
    return ops.TokenShift(maths.rotate(gated, size & -size))


def _trellis_table(bits: int = 3, rings: int = 2) -> StoredMatrix:
    coding, rng = RowTrellisCoding(bits), np.random.default_rng(0)
    records = rng.integers(1 << 16, size=(_TOKENS, rings, 1 + 16 * bits), dtype=np.uint16)
    records[..., 0] = np.float16(1).view(np.uint16)  # each ring's scale
    return StoredMatrix(
        (_TOKENS, rings * RING), coding, lambda start, stop: RowTrellis(coding, records[start:stop])
    )


class _StrictDevice(CudaDevice):
    """Fails if any tiling does. Autotuning would pass over it, and nobody would learn of it."""

    def _fastest(
        self, work: str, configs: Mapping[str, AutotuneConfig], rows: int, error_of: ErrorOf
    ) -> str:
        failures = []
        for name, config in configs.items():
            try:
                super()._fastest(work, {name: config}, rows, error_of)
            except DeviceError as error:
                failures.append(f"{name} on {rows} rows: {error}")
        if failures:
            raise AssertionError("\n".join(failures))
        return next(iter(configs))


def _batches(steps: Sequence[int]) -> Iterator[list[ScheduledChunk]]:
    """One sequence in steps of these sizes, over pages that are out of order."""
    rng, pages = np.random.default_rng(0), [range(_RESOURCES.pages[0])[::-1]] * 2
    for slot, (start, stop) in enumerate(pairwise(np.cumsum([0, *steps]).tolist())):
        tokens = rng.integers(_TOKENS, size=stop - start).tolist()
        yield [ScheduledChunk(tokens, start, pages, len(tokens), slot, slot + 1)]


def _largest_error(step: Any, judge: Any, batches: Iterator[list[ScheduledChunk]]) -> float:
    """Of two functions that run a batch. NumPy's maximum keeps a NaN."""
    return float(np.max([_error(step(batch), judge(batch)) for batch in batches]))


def graph_error(graph: ops.Op, steps: Sequence[int]) -> float:
    runner = CudaRunner(optimize(graph), _StrictDevice(**vars(current_device())), _RESOURCES)
    reference = backend_for("reference")(graph, _RESOURCES)
    return _largest_error(runner.step, reference.step, _batches(steps))


class _ChunkingDevice(_StrictDevice):
    """Takes the last config, which for a prompt is one of the chunked delta rule."""

    def _fastest(
        self, work: str, configs: Mapping[str, AutotuneConfig], rows: int, error_of: ErrorOf
    ) -> str:
        super()._fastest(work, configs, rows, error_of)
        return next(reversed(list(configs)))


def recurrence_error(graph: ops.Op) -> float:
    """Prompts, a decode token and drafts in one step, and then decode from each state of theirs."""
    runner = CudaRunner(optimize(graph), _ChunkingDevice(**vars(current_device())), _RESOURCES)
    reference, rng = backend_for("reference")(graph, _RESOURCES), np.random.default_rng(0)

    def chunk(count: int, state: int, next_state: int, *snapshots: int) -> ScheduledChunk:
        tokens = rng.integers(_TOKENS, size=count).tolist()
        return ScheduledChunk(tokens, 0, [[], []], count, state, next_state, snapshots=snapshots)

    batches = [
        [chunk(200, 0, 1)],
        [chunk(1, 1, 2), chunk(150, 1, 3), chunk(3, 1, 4, 5, 6), chunk(64, 0, 7)],
        [chunk(1, state, state + 6) for state in range(2, 8)],
    ]
    return _largest_error(runner.step, reference.step, iter(batches))


def attention_error(op: ops.Attention) -> float:
    """Against the reference, which allows for a cache's rounding, and -nfa, which need not."""
    device, resources = current_device(), replace(_RESOURCES, pages=(24, 24), length=24 * PAGE)
    flash, plain = (CudaRunner(op, device, replace(resources, flash=on)) for on in (True, False))
    rng, lengths = np.random.default_rng(0), [0, 0, 0]
    pages = [range(19)[::-1], range(19, 22), range(22, 24)]

    def batch_of(*counts: int) -> list[ScheduledChunk]:
        batch = []
        for n, count in enumerate(counts):
            tokens = rng.integers(_TOKENS, size=count).tolist()
            batch.append(ScheduledChunk(tokens, lengths[n], [pages[n]] * 2, count))
            lengths[n] += count
        return batch

    for _ in range(4):
        flash.step(batch_of(256))
    for source, target in zip(flash.caches, plain.caches, strict=True):
        target.copy_(source)
    # The long sequence is split in each: for prompts, for drafts across a page's end, and decode.
    steps = (100, 60, 1), (20, 1, 60), (11, 1, 2), (5,), (1, 1, 1), (1, 1, 1), (1,)
    from_plain = _largest_error(flash.step, plain.step, (batch_of(*counts) for counts in steps))
    return float(np.max([from_plain, measure_error(op, device, _RESOURCES)]))


def positions_error(**switches: Any) -> float:
    """Attention at scattered RoPE positions, with bidirectional spans that cross tiles."""
    op, resources = dict(attention_cases())["attention 9/3 x 64"], replace(_RESOURCES, **switches)
    rng = np.random.default_rng(0)

    def scattered(chunk: ScheduledChunk) -> ScheduledChunk:
        slots = chunk.start + np.arange(len(chunk.tokens))
        return chunk._replace(
            rope_positions=rng.integers(resources.length, size=len(slots)).tolist(),
            visible_ends=np.minimum(slots // 90 * 90 + 90, slots[-1] + 1).tolist(),
        )

    ours = CudaRunner(op, current_device(), resources)
    reference = backend_for("reference")(op, resources)
    batches = ([scattered(chunk)] for [chunk] in _batches((130, 5, 5, 1, 1)))
    return _largest_error(ours.step, reference.step, batches)


def input_rows_error() -> float:
    """Rows that come with some steps and not with others, which replay the same CUDA graph.

    As for a draft head, they also stand in for what precedes a chunk's first row.
    """
    x, given = _inputs(_WIDTH), ops.InputRows(_WIDTH)
    graph = x + given + ops.PreviousRow(x, given)
    chunks = [chunk for [chunk] in _batches((5, 1, 1, 1, 1))]
    for step in 0, 1, 2, 4:
        rows = (1 + step) * _floats(len(chunks[step].tokens), _WIDTH)
        chunks[step] = chunks[step]._replace(input_rows=rows)
    ours = CudaRunner(optimize(graph), current_device(), _RESOURCES)
    reference = backend_for("reference")(graph, _RESOURCES)
    return _largest_error(ours.step, reference.step, ([chunk] for chunk in chunks))


def _small_llama() -> ops.Op:
    checkpoint = synthetic_checkpoint("smollm2-135m")
    config = checkpoint.config | {"num_hidden_layers": 2, "vocab_size": 300}
    config |= {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3}
    config |= {"num_key_value_heads": 1}
    return build_model(Config(config), checkpoint.weights).logits


def model_error(**switches: Any) -> float:
    """A prompt, a mixed batch, decode of two sequences, and then the checking of drafts."""
    graph, resources = _small_llama(), replace(_RESOURCES, **switches)
    with torch.inference_mode():
        ours = CudaBackend(graph, resources)
    first, second = [3, 0, 1], [2]
    batches = [
        [ScheduledChunk(range(140), 0, [first], 140)],
        [ScheduledChunk([5], 140, [first], 1), ScheduledChunk(range(200, 209), 0, [second], 1)],
        *(
            [ScheduledChunk([n], 141 + n, [first], 1), ScheduledChunk([7], 9 + n, [second], 1)]
            for n in range(3)
        ),
        *([ScheduledChunk(range(n, n + 4), 12 + n, [second], 4)] for n in (0, 4)),
    ]
    reference = backend_for("reference")(graph, resources)
    return _largest_error(ours.step, reference.step, iter(batches))


def decode_error(steps: int = 6) -> float:
    """Three sequences sample on, and one of them enters a new page. A fault in that counts as 1."""
    graph, resources = _small_llama(), replace(_RESOURCES, outputs=4)
    lengths, pages = (PAGE - 3, 2, 9), ([[1, 0]], [[3]], [[2]])
    uniforms = np.random.default_rng(0).random(steps).tolist()

    def decode(backend: Backend) -> list[list[int]]:
        starts = zip(lengths, pages, strict=True)
        backend.step([ScheduledChunk(range(length), 0, own, 1) for length, own in starts])
        tokens: list[Any] = [[1, 2, 3]]
        for step, uniform in enumerate(uniforms):
            sample = SampleSpec(graph.width, 1.0, top_k=20, uniform=uniform)
            if backend.runs_ahead:
                backend.following = batch_of([sampled_by(n) for n in range(3)], step + 1)
            tokens.append(sample_step(backend, batch_of(tokens[-1], step), [sample] * len(lengths)))
        return tokens

    def batch_of(tokens: list[int], step: int) -> list[ScheduledChunk]:
        rows = zip(tokens, lengths, pages, strict=True)
        return [ScheduledChunk([token], length + step, own, 1) for token, length, own in rows]

    ours, plain = (CudaBackend(graph, replace(resources, graphs=on)) for on in (True, False))
    tokens, expected = decode(ours), decode(plain)
    assert ours.is_ahead, "no step was launched ahead"
    assert tokens == expected, f"sampled {tokens}, and with --no-graphs {expected}"
    # The step ahead has guessed other tokens than these, and must have done no harm.
    return _largest_error(ours.step, plain.step, iter([batch_of([4, 5, 6], steps)]))


def mixed_steps_error(steps: int = 12) -> float:
    """After the warm-up, prompts of any length join decoding sequences, and only graphs run."""
    shifted = ops.TokenShift(dict(attention_cases())["attention 9/3 x 64"])
    graph = ops.Linear(shifted, random_matrix(_Q4_0, 256, shifted.width))
    resources = replace(_RESOURCES, rows=32, outputs=4, states=1 + 2 * 4)
    ours, reference = CudaBackend(graph, resources), backend_for("reference")(graph, resources)
    ours.warmup()
    rng, lengths, errors = np.random.default_rng(0), [0] * 4, []
    with patch.object(CudaDevice, "_start", autospec=True, side_effect=CudaDevice._start) as start:
        for step in range(steps):
            batch = []
            for n in range(min(4, 1 + step)):
                tokens = rng.integers(_TOKENS, size=rng.choice([1, 1, 2, 7])).tolist()
                states = (1 + 2 * n + step % 2 if lengths[n] else 0), 2 + 2 * n - step % 2
                batch.append(ScheduledChunk(tokens, lengths[n], [[2 * n, 2 * n + 1]], 1, *states))
                lengths[n] += len(tokens)
            sample_step(ours, batch, [SampleSpec(graph.width)] * len(batch))
            errors.append(_error(ours.last_columns(len(batch), graph.width), reference.step(batch)))
    assert not (start.called and current_device().is_gpu), "a kernel was launched from Python"
    return float(np.max(errors))


def memory_kept() -> float:
    """The share of a model's memory that outlasts it, after its pages have been out and back."""
    graph = dict(attention_cases())["attention with sinks"]
    backend = CudaBackend(graph, replace(_RESOURCES, pages=(8192, 0)))
    for batch in _batches(_STEPS[1:]):
        backend.step(batch)
    backend.write_pages(0, [1], page := backend.random_page(0, np.random.default_rng(0))[None])
    backend.copy_page(0, 1, 2)
    assert np.array_equal(backend.read_pages(0, [2]), page), "a page came back changed"
    before = torch.cuda.memory_reserved()
    backend.close()
    return torch.cuda.memory_reserved() / max(1, before)


def viterbi_error(bits: int, rings: int = 2) -> float:
    """The search is given the levels of random rings, so it can meet them exactly."""

    def levels(symbols: NDArray[Any]) -> NDArray[np.int32]:
        states = sum(np.roll(symbols, age, 1) << age * bits for age in range(-(-16 // bits)))
        hashes = (np.asarray(states, np.uint32) & 0xFFFF) * np.uint32(HASHES["mul1"][0])
        sums = hashes.view(np.uint8).reshape(rings, RING, 4).sum(2, dtype=np.int32)
        return np.asarray(sums - 510)

    wanted = levels(np.random.default_rng(0).integers(1 << bits, size=(rings, RING)))
    return _error(levels(cuda_search(current_device(), bits, 32, 4 * wanted)), wanted)
