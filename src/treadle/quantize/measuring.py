"""Calibration: one pass over the float model that measures its Hessians and sensitivities.

That is all that is needed to quantize it at any rate. A noisy run is a copy of a short text in
which one unit's outputs carry the noise that rounding would give them. It goes through the rest of
the model beside a clean run, and the KL divergence between the two at the end is that unit's
sensitivity.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.backends.reference.experts import dispatch, row_experts
from treadle.errors import TreadleError
from treadle.graph.ops import Linear
from treadle.quantize.blocks import (
    Block,
    LinearSet,
    LoadedBlock,
    Noises,
    Tokens,
    Unit,
    Values,
    embedded,
    slabs,
)
from treadle.quantize.gpu import Gpu, fetched
from treadle.quantize.grouped import Encoder, input_scales
from treadle.quantize.hessians import Hessians
from treadle.quantize.output import Arrays, load_arrays, reporter, save_arrays
from treadle.weights.wrapped import Floats

SECONDS_BETWEEN_SAVES = 60.0  # of the activations, which are large
_VERSION = 1  # raise it when the numbers in a measurement's files change their meaning
_NOISY_TOKENS = 128
_VARIANCE = 0.01  # of the weights', as at about 4 bits
_RANK = 128  # each row's error is a random mixture of this many typical ones


class Measurement:
    """A model's Hessians and sensitivities. They are kept in a folder, and resume from it."""

    def __init__(self, folder: Path, blocks: Sequence[Block], sets: Sequence[LinearSet]) -> None:
        self._folder, self._blocks, self._sets = folder, blocks, sets
        self._result, self._progress = folder / "sensitivities", folder / "activations"
        self.disk_bytes = sum(Hessians.empty(linears).sums.nbytes for linears in sets)
        # Its files go by number, so they are of no use to a treadle that counts otherwise.
        shapes = [[[op.matrix.shape for op in unit] for unit in each.units] for each in sets]
        self.layout = [_VERSION, len(blocks), shapes]

    @property
    def is_done(self) -> bool:
        return self._result.exists()

    def hessians(self, linears: LinearSet) -> Hessians:
        return Hessians(linears.width, **load_arrays(self._path(linears)))

    def sensitivities(self) -> dict[Unit, float]:
        units = [unit for linears in self._sets for unit in linears.units]
        return dict(zip(units, load_arrays(self._result)["values"].tolist(), strict=True))

    def take(self, tokens: Tokens, gpu: Gpu) -> None:
        """Measure the model on windows of tokens. The last window is for the sensitivities."""
        saved = load_arrays(self._progress) if self._progress.exists() else {}
        first, count, costs = int(saved.pop("stages", 0)), len(tokens) - 1, self._costs(tokens.size)
        advance = reporter("Measuring", sum(costs), sum(costs[:first]))
        # The windows, then the clean run, then the noisy runs.
        runs = _resumed(self._blocks[first], saved) if saved else self._embedded(tokens)
        saved_at = time.monotonic()
        for index, block in list(enumerate(self._blocks))[first:]:
            if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                self._save(index, runs)
                saved_at = time.monotonic()
            self._through(block, runs, count, tokens.shape[1], gpu)
            advance(costs[index])
        self._progress.unlink(missing_ok=True)

    def _through(self, block: Block, runs: list[Values], count: int, length: int, gpu: Gpu) -> None:
        loaded = LoadedBlock(block, length, gpu)
        hessians = {linears: Hessians.empty(linears, gpu) for linears in self._in(block)}
        # The Hessians need only the linears' inputs, which spares the head's matmul.
        until = block.linears[-1] if block.is_last else None
        for index in range(count):
            values = loaded.run(runs[index], {}, until)
            for linears, own in hessians.items():
                own.add(linears, values)
            runs[index] = block.keep(values)

        clean, noisy = runs[count], [(run, Noises()) for run in runs[count:]]
        del runs[count:]
        for linears, summed in hessians.items():
            own = replace(summed, sums=fetched(summed.sums))
            if not np.isfinite(own.sums).all():
                raise TreadleError("the model's activations are not finite; download it again")
            save_arrays(self._path(linears), sums=own.sums, counts=own.counts)
            noisy += [(clean, noises) for noises in _noises_of(linears, own)]
        # Each is dropped once it has run. Logits are too large to keep, too.
        results = (block.keep(loaded.run(*noisy.pop(0))) for _ in range(len(noisy)))
        if not block.is_last:
            return runs.extend(results)
        logits = (result[block.kept[0]] for result in results)
        expected = next(logits)
        save_arrays(self._result, values=np.array([_sensitivity(expected, x) for x in logits]))

    def _costs(self, tokens: int) -> list[int]:
        """For each block, about how many multiplications it takes."""
        costs, noisy = [], 0
        for block in self._blocks:
            linear_sets = self._in(block)
            noisy += sum(len(linears.units) for linears in linear_sets)
            used = [(op, op.router.top_k if op.router else 1) for s in linear_sets for op in s.ops]
            weights = sum(op.matrix.size // op.experts * top_k for op, top_k in used)
            rows = noisy * _NOISY_TOKENS + (0 if block.is_last else tokens)
            costs.append(weights * rows + sum(s.width**2 // 2 * tokens for s in linear_sets))
        return costs

    def _path(self, linears: LinearSet) -> Path:
        return self._folder / f"moments-{linears.number}"

    def _in(self, block: Block) -> list[LinearSet]:
        return [linears for linears in self._sets if linears.block is block]

    def _embedded(self, tokens: Tokens) -> list[Values]:
        tables = {op: embedded(op, tokens) for op in self._blocks[0].given}
        runs = [{op: rows[index] for op, rows in tables.items()} for index in range(len(tokens))]
        return [*runs[:-1], {op: rows[:_NOISY_TOKENS] for op, rows in runs[-1].items()}]

    def _save(self, blocks: int, runs: Sequence[Values]) -> None:
        given = self._blocks[blocks].given
        arrays = {f"{n} {at}": run[op] for n, run in enumerate(runs) for at, op in enumerate(given)}
        save_arrays(self._progress, stages=np.array(blocks), **arrays)


def _resumed(block: Block, saved: Arrays) -> list[Values]:
    count = len(saved) // len(block.given)
    return [{op: saved.pop(f"{n} {at}") for at, op in enumerate(block.given)} for n in range(count)]


def _noises_of(linears: LinearSet, hessians: Hessians) -> Iterator[Noises]:
    """For each unit, what to add to its results."""
    rng, scales = np.random.default_rng(linears.number), input_scales(linears, hessians)
    # The busiest expert stands for all.
    encoder = Encoder(linears, hessians, int(hessians.counts.argmax()), scales)
    errors = encoder.typical_errors(_RANK, rng)

    def noise_of(op: Linear) -> Callable[[Values], Floats]:
        sizes = np.concatenate([np.square(slab / scales).mean(1) for slab in slabs(op.matrix)])
        sizes = np.sqrt(sizes * (_VARIANCE / _RANK)).reshape(op.experts, -1)
        mixtures = rng.standard_normal((_RANK, op.width // op.blocks), np.float32)

        def noise(values: Values) -> Floats:
            x, router = values[op.x], op.router
            x = dispatch(router, x, values[router]) if router else x
            own_sizes = sizes[row_experts(values[router])] if router else sizes
            mixed = x.reshape(-1, linears.width) @ errors.T @ mixtures
            return np.asarray(mixed.reshape(len(x), -1) * own_sizes)

        return noise

    for unit in linears.units:
        yield {op: noise_of(op) for op in unit}


def _sensitivity(clean: Floats, noisy: Floats) -> float:
    """The mean KL divergence between these logits, for each unit of relative variance."""
    probabilities = np.exp(clean - clean.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    # To second order, which loses nothing to cancellation.
    changes = noisy - clean
    changes -= np.vecdot(probabilities, changes)[:, None]
    return float(np.vecdot(probabilities, np.square(changes)).mean()) / 2 / _VARIANCE
