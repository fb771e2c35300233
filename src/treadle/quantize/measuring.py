"""One pass over the float model, which finds all that is needed to quantize it at any rate."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treadle.errors import TreadleError
from treadle.quantize.blocks import LoadedStage, Stage, Tokens, Values, embedded
from treadle.quantize.gpu import Gpu
from treadle.quantize.hessians import Moments
from treadle.quantize.layers import Family, Unit
from treadle.quantize.reporting import reporter
from treadle.quantize.sensitivity import PROBE_TOKENS, Noises, noises_of, sensitivity
from treadle.quantize.work import Arrays, load_arrays, save_arrays

SECONDS_BETWEEN_SAVES = 60.0  # of the activations, which are large
_VERSION = 1  # raise it when the numbers in a measurement's files change their meaning


class Measurement:
    """It lives in a folder, and goes on from what is there."""

    def __init__(self, folder: Path, stages: Sequence[Stage], families: Sequence[Family]) -> None:
        self._folder, self._stages, self._families = folder, stages, families
        self._result, self._progress = folder / "sensitivities", folder / "activations"

    @property
    def is_done(self) -> bool:
        return self._result.exists()

    @property
    def disk_bytes(self) -> int:
        return sum(Moments.empty(family).sums.nbytes for family in self._families)

    @property
    def layout(self) -> list[object]:
        """Its files go by number, so they are of no use to a treadle that counts otherwise."""
        shapes = [[[op.matrix.shape for op in unit] for unit in f.units] for f in self._families]
        return [_VERSION, len(self._stages), shapes]

    def moments(self, family: Family) -> Moments:
        return Moments(family.width, **load_arrays(self._folder / f"moments-{family.number}"))

    def sensitivities(self) -> dict[Unit, float]:
        units = [unit for family in self._families for unit in family.units]
        return dict(zip(units, load_arrays(self._result)["values"].tolist(), strict=True))

    def take(self, tokens: Tokens, gpu: Gpu) -> None:
        """The last window is for the probes."""
        saved = load_arrays(self._progress) if self._progress.exists() else {}
        first, count, costs = int(saved.pop("stages", 0)), len(tokens) - 1, self._costs(tokens.size)
        advance = reporter("Measuring", sum(costs), sum(costs[:first]))
        # The windows, then the probes' clean copy, then the probes.
        runs = _resumed(self._stages[first], saved) if saved else self._embedded(tokens)
        saved_at = time.monotonic()
        for index, stage in list(enumerate(self._stages))[first:]:
            if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                self._save(index, runs)
                saved_at = time.monotonic()
            self._through(stage, runs, count, tokens.shape[1], gpu)
            advance(costs[index])
        self._progress.unlink(missing_ok=True)

    def _through(self, stage: Stage, runs: list[Values], count: int, length: int, gpu: Gpu) -> None:
        loaded = LoadedStage(stage, length, gpu)
        moments = {family: Moments.empty(family, gpu) for family in self._in(stage)}
        for index in range(count):
            values = loaded.run(runs[index], until=stage.head)
            for family, own in moments.items():
                own.add(family, values)
            runs[index] = stage.keep(values)

        clean, probes = runs[count], [(run, Noises()) for run in runs[count:]]
        del runs[count:]
        for family in moments:
            own = moments[family].fetched()
            if not np.isfinite(own.sums).all():
                raise TreadleError("the model's activations are not finite; download it again")
            save_arrays(self._folder / f"moments-{family.number}", sums=own.sums, counts=own.counts)
            probes += [(clean, noises) for noises in noises_of(family, own)]
        # Each is dropped once it has run. Logits are too large to keep, too.
        results = (stage.keep(loaded.run(*probes.pop(0))) for _ in range(len(probes)))
        if not stage.head:
            return runs.extend(results)
        logits = (result[stage.kept[0]] for result in results)
        expected = next(logits)
        save_arrays(self._result, values=np.array([sensitivity(expected, x) for x in logits]))

    def _costs(self, tokens: int) -> list[int]:
        """For each stage, about how many multiplications it takes."""
        costs, probes = [], 0
        for stage in self._stages:
            families = self._in(stage)
            probes += sum(len(family.units) for family in families)
            products = [op for family in families for op in family.products]
            weights = sum(
                op.matrix.size // op.experts * (op.router.top_k if op.router else 1)
                for op in products
            )
            rows = probes * PROBE_TOKENS + tokens * (not stage.head)
            costs.append(weights * rows + sum(f.width**2 // 2 * tokens for f in families))
        return costs

    def _in(self, stage: Stage) -> list[Family]:
        return [family for family in self._families if family.stage is stage]

    def _embedded(self, tokens: Tokens) -> list[Values]:
        tables = {op: embedded(op, tokens) for op in self._stages[0].given}
        runs = [{op: rows[index] for op, rows in tables.items()} for index in range(len(tokens))]
        return [*runs[:-1], {op: rows[:PROBE_TOKENS] for op, rows in runs[-1].items()}]

    def _save(self, stages: int, runs: Sequence[Values]) -> None:
        given = self._stages[stages].given
        arrays = {f"{n} {at}": run[op] for n, run in enumerate(runs) for at, op in enumerate(given)}
        save_arrays(self._progress, stages=np.array(stages), **arrays)


def _resumed(stage: Stage, saved: Arrays) -> list[Values]:
    count = len(saved) // len(stage.given)
    return [{op: saved.pop(f"{n} {at}") for at, op in enumerate(stage.given)} for n in range(count)]
