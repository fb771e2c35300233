"""The first-use check: a model's kernels against the reference back end, once for each GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from treadle.backends.base import Resources, SampleSpec
from treadle.backends.batch import ScheduledChunk
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.runner import CudaRunner
from treadle.backends.edits import Allow, Scale, Shift, mask_of
from treadle.backends.kv_cache import pages_for
from treadle.backends.reference.backend import ReferenceBackend
from treadle.backends.sampler import Floats, sample_token
from treadle.graph import maths, ops
from treadle.graph.ops import Op
from treadle.graph.passes import optimize
from treadle.util.progress import progress_bar
from treadle.weights import Dense, stack
from treadle.weights.stored import in_memory, row_range

_STEPS = (256, 5, 1, 1)  # tokens; the last replays a CUDA graph
_TOKENS = 64
_AT_ONCE = 16  # ops in memory, whose kernels compile together
_EXPERTS = 4  # of a stack
_COPIES = ops.Columns | ops.Concat | ops.Constant | ops.InputRows | ops.OutputRows | ops.AllGather
_ROUTING = ops.Router | ops.Dispatch | ops.ExpertLookup | ops.Combine  # run with experts' matmuls
_ROUNDING_STEPS = 3.0  # random inputs are off by about half of this
_COMPARED = 64  # of a matmul's last outputs; the reference would take long over them all


def check_kernels(graph: Op, device: CudaDevice, resources: Resources) -> None:
    """Run one op of each sort and size in the graph, on random inputs.

    Each runs in its first autotune config. The autotuner compares the others with that one.
    """
    sorts = {
        _describe(op): op
        for op in ops.in_order(graph)
        if not isinstance(op, _COPIES | _ROUTING) and not (isinstance(op, ops.Gather) and op.router)
        if not isinstance(op, ops.Attention) or op.attends
    }
    prefix = f"check {resources.flash} {resources.graphs} "
    unchecked = [name for name in sorts if not device.cached_result(prefix + name)]
    if not unchecked:
        return
    linears = [op for op in sorts.values() if isinstance(op, ops.Linear)]
    linears = [op for op in linears if not (op.gated or op.router)]
    head, untuned = (
        max(linears, key=attrgetter("width"), default=None),
        replace(device, tunes=False),
    )
    with progress_bar("Checking GPU kernels, only this once", len(unchecked)) as advance:
        for first in range(0, len(unchecked), _AT_ONCE):
            trials = {
                name: _Trial(sorts[name], untuned, resources, samples=sorts[name] is head)
                for name in unchecked[first : first + _AT_ONCE]
            }
            with untuned.dry_run() as needed:
                for trial in trials.values():
                    trial.rehearse()
            device.compile(needed)
            for name in list(trials):
                device.require_close(name, trials.pop(name).error())
                device.cache_result(prefix + name, "passed")
                advance(1)


def _describe(op: Op) -> str:
    """An op's sort and size in words. Ops that are described alike use the same kernels."""
    if isinstance(op, ops.Attention):
        manner = f"{2 * len(op.rope.frequencies)} rotary features, window {op.window}, cap {op.cap}"
        manner += "" if op.sinks is None else ", with sinks"
        sizes = f"{op.head_size} and {op.value_size} in {op.cache_bits} bits"
        return f"attention of {op.kv_heads} x {op.group} heads of {sizes}, {manner}"
    if isinstance(op, ops.EncoderAttention):
        sizes = f"{op.heads} and {op.kv_heads} heads of {op.head_size}"
        return f"encoder attention of {sizes}, {op.rotary_pairs} rotary pairs, window {op.window}"
    if isinstance(op, ops.Embed):
        return f"embedding {op.table.shape} in {op.table.coding}"
    if isinstance(op, ops.Elementwise):
        return f"formula {op.formula} over {op.width} features in groups of {op.group}"
    if not isinstance(op, ops.Linear):
        return f"{type(op).__name__} from the widths {[x.width for x in op.inputs]}"
    extras = {
        "gate": op.gated,
        "experts": op.router,
        "blocks": op.blocks > 1,
        "residual": op.residual,
        "bias": op.bias is not None,
    }
    fused = "".join(f", {name}" for name, is_there in extras.items() if is_there)
    return f"matmul {op.matrix.shape} in {op.matrix.coding}{fused}"


def measure_error(op: Op, device: CudaDevice, resources: Resources) -> float:
    """An op's largest relative error in a step."""
    return _Trial(op, device, resources).error()


class _Trial:
    """An op on random inputs, with the steps that it is tried in."""

    def __init__(
        self, op: Op, device: CudaDevice, resources: Resources, samples: bool = False
    ) -> None:
        """If it `samples`, the op's result is taken for logits too."""
        is_plain = isinstance(op, ops.Linear) and not op.router
        steps = _STEPS[1:] if is_plain else _STEPS  # its kernels for many rows are all autotuned
        length, rows = sum(steps), max(steps)
        resources = replace(resources, pages=[pages_for(length)] * 2, states=1 + len(steps))
        self._resources = replace(resources, length=length, rows=rows, outputs=rows)
        self._op, self._samples = op, samples
        alone, self._judged = _isolate(op)
        self._runner = CudaRunner(optimize(alone), device, self._resources)
        vocabulary = op.table.shape[0] if isinstance(op, ops.Embed) else _TOKENS
        self._batches = list(_batches(steps, vocabulary))

    def rehearse(self) -> None:
        for batch in self._batches:
            self._runner.rehearse(batch, self._samples and batch is self._batches[-1])

    def error(self) -> float:
        """The largest relative error in a step. A wrongly sampled token counts as 1."""
        runner = self._runner
        reference = ReferenceBackend(self._judged, self._resources)
        errors: list[Any] = []
        for batch in self._batches:
            result, expected = runner.step(batch), reference.step(batch)
            if np.isfinite(expected).all():  # or the weights are damaged, which generating reports
                difference = result[:, -self._judged.width :] - expected
                errors.append(np.linalg.norm(difference) / (np.linalg.norm(expected) + 1e-30))
        if errors and self._samples:
            logits = result[0].copy()
            for spec in _sample_specs(logits):
                is_right = runner.sample(batch, [spec]) == [sample_token(logits, spec)]
                errors.append(0 if is_right else 1)
        return float(np.max(errors, initial=0)) - _cache_rounding(self._op)


def _sample_specs(logits: Floats) -> Iterator[SampleSpec]:
    """Greedy, all filters, and all edits, each of which rules out one of the likeliest tokens."""
    width, ranked = len(logits), np.argsort(-logits)
    yield SampleSpec(width)
    yield SampleSpec(width, 0.5, top_k=20, top_p=0.9, min_p=0.01, uniform=0.6)
    first, rest = mask_of(ranked[:1], width), mask_of(np.delete(ranked, slice(1, 2)), width)
    yield SampleSpec(width, edits=[Scale(first, 99), Allow(rest), Shift(ranked[2:3], -np.inf)])


def _cache_rounding(op: Op) -> float:
    """A bound on the error of a quantized KV cache, as the reference's is exact."""
    widths = op.cache_bits if isinstance(op, ops.Attention) else ()
    return sum(_ROUNDING_STEPS / 2**bits for bits in widths if bits < 16)


def _batches(steps: Sequence[int], vocabulary: int) -> Iterator[list[ScheduledChunk]]:
    rng, pages = np.random.default_rng(0), pages_for(sum(steps))
    for step, (count, end) in enumerate(zip(steps, accumulate(steps), strict=True)):
        tokens = rng.integers(min(vocabulary, _TOKENS), size=count).tolist()
        yield [ScheduledChunk(tokens, end - count, [range(pages)[::-1]] * 2, count, step, step + 1)]


def _isolate(op: Op) -> tuple[Op, Op]:
    """The op on random inputs, and a cheap graph that gives its last columns."""
    if isinstance(op, ops.Embed):
        first_rows = ops.Embed(row_range(op.table, 0, min(_TOKENS, op.table.shape[0])))
        return first_rows, first_rows
    rng = np.random.default_rng(0)
    if isinstance(op, ops.Attention):  # a family's own scale suits only its normalized inputs
        op = replace(op, scale=0, writes=True)
    if isinstance(op, ops.EncoderAttention):  # and a random reach would be negative
        op = replace(op, scale=0, reach=None)
    size = 0.05 if isinstance(op, ops.LinearAttention) else 1  # or its state would grow without end

    def random_rows(x: Op) -> Op:
        return ops.Embed(in_memory(Dense(size * rng.standard_normal((_TOKENS, x.width), "f4"))))

    if isinstance(op, ops.Linear) and op.router:  # with routing, and so without a residual
        experts = min(_EXPERTS, op.experts)
        router = ops.Router(random_rows(ops.Columns(op.x, 0, experts)), min(2, experts), True)
        matrix = row_range(op.matrix, 0, op.matrix.shape[0] // op.experts * experts)
        routed = ops.Linear(random_rows(op.x), matrix, gated=op.gated, router=router)
        mixed = ops.Combine(routed, router)
        return mixed, mixed
    alone = op.with_inputs(random_rows)
    if isinstance(alone, ops.LinearAttention):
        alone = replace(alone, decays=maths.sigmoid(alone.decays * 20 + 2))
    if not isinstance(alone, ops.Linear) or op.width <= _COMPARED or alone.blocks > 1:
        return alone, alone
    ends = range(op.width, alone.matrix.shape[0] + 1, op.width)  # of the gate and of the rest
    matrix = stack([row_range(alone.matrix, end - _COMPARED, end) for end in ends])
    bias = None if alone.bias is None else alone.bias.reshape(len(ends), -1)[:, -_COMPARED:].ravel()
    residual = alone.residual and ops.Columns(alone.residual, op.width - _COMPARED, op.width)
    return alone, replace(alone, matrix=matrix, bias=bias, residual=residual)
