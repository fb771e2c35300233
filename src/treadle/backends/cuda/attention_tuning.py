"""Autotuning attention, on made-up sequences: those of a warm-up have no keys to read."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from treadle.backends.base import Resources
from treadle.backends.batch import FlatBatch, ScheduledChunk
from treadle.backends.cuda.attention_launches import AttentionKernels
from treadle.backends.cuda.attention_tasks import AttentionPlanner, list_name
from treadle.backends.cuda.attention_tiling import AttentionTiling, Phase, tilings_for
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import AutotuneConfig
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.kv_cache import cache_layouts, layer_halves
from treadle.backends.cuda.lowering import rerun_error
from treadle.backends.kv_cache import PAGE, kind_of, pages_for
from treadle.graph.ops import Attention

_SHORT_DECODES = 3  # for each long one, so that latency counts about as much as bandwidth
_SHORT_TOKENS, _PROMPT_TOKENS = 120, 2048
_DISTINCT_PAGES = 3


class AttentionTuner:
    """Chooses each layer's tilings. Layers of one size share the choice."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._chosen: dict[tuple[Attention, Phase], AttentionTiling] = {}

    def tiling(self, layer: AttentionKernels, phase: Phase) -> AttentionTiling:
        """The fastest that is right. Until a real run has found it, the first stands in."""
        op, device = layer.op, layer.device
        if (op, phase) in self._chosen:
            return self._chosen[op, phase]
        tilings = {str(tiling): tiling for tiling in tilings_for(op, device, phase)}
        first = next(iter(tilings.values()))
        if len(tilings) > 1 and device.tunes:
            trial = _Trial(layer, phase, self._resources)
            sizes = op.kv_heads, op.group, op.head_size, op.value_size, op.cache_bits, op.window
            work = f"attention {phase} {sizes} x {trial.rows}"
            configs = {name: partial(trial.run, tiling) for name, tiling in tilings.items()}
            error_of = partial(trial.error, configs[str(first)])
            winner = device.autotune(work, configs, trial.rows, error_of)
            if device.cached_result(work) not in tilings:
                winner(trial.rows)  # a dry run notes every config's kernel
                return first
            self._chosen[op, phase] = tilings[device.cached_result(work)]
        return self._chosen.setdefault((op, phase), first)


class _Trial:
    """A layer's work in one phase, on pages and queries of its own.

    It does write the layer's results, and in decode it reads the first row of its inputs.
    """

    def __init__(self, layer: AttentionKernels, phase: Phase, resources: Resources) -> None:
        self._layer, self._phase, self._resources = layer, phase, resources
        self.rows = 1 if phase == Phase.DECODE else min(resources.rows, _PROMPT_TOKENS)

    def run(self, tiling: AttentionTiling, rows: int) -> None:
        for layer, splits, count in self._launches:
            layer.attend(self._phase, tiling, splits, count)

    def error(self, first: AutotuneConfig, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the first, which the first-use check has passed."""
        if config is first:
            return 0.0
        self._layer.partials.arrivals.zero_()  # a faulty config may have left a count
        first(rows)
        results = [target.data[:rows] for target in self._layer.memory.out.targets]
        return rerun_error(results, partial(config, rows))

    @cached_property
    def _launches(self) -> list[tuple[AttentionKernels, torch.Tensor, int]]:
        """For a prompt, or for short and long decodes. The one whose result stays is the long."""
        layer, rng = self._layer, np.random.default_rng(0)
        op, device = layer.op, layer.device
        longest = device.multiprocessors * PAGE
        starts = [_SHORT_TOKENS] * _SHORT_DECODES + [longest]
        if self._phase == Phase.PREFILL:
            starts = [_PROMPT_TOKENS - self.rows]
        pages = range(pages_for(max(starts) + self.rows))

        contents = rng.standard_normal((_DISTINCT_PAGES, layer_halves(op)), "f4").astype("f2")
        for layout in cache_layouts(op):
            contents[:, layout.scales_at : layout.end] = 1.875  # as pairs, about 1 in float32
        cache = device.upload(contents).repeat(len(pages) // _DISTINCT_PAGES + 1, 1)
        queries = (
            device.upload(rng.standard_normal(op.queries.width, "f4")).half().repeat(self.rows)
        )
        memory = layer.memory._replace(cache=strided(cache), queries=queries)

        planner, kind, launches = AttentionPlanner([op], device, self._resources), kind_of(op), []
        shape = StepShape(self.rows, 1, is_decode=self._phase == Phase.DECODE)
        for start in starts:
            batch = [ScheduledChunk([0] * self.rows, start, [pages] * 2, 1)]
            flat, arrays = FlatBatch.of(batch), planner.arrays(batch, shape)
            tables = {
                "slots": flat.slots,
                "visible_ends": flat.visible_ends,
                "row_pages": arrays[f"row_pages {kind}"],
                "page_tables": arrays[f"pages {kind}"],
            }
            own: dict[str, Any] = {
                name: device.upload(np.array(each, np.int32)) for name, each in tables.items()
            }
            splits = device.upload(arrays[list_name(kind, self._phase)])
            count = planner.most_splits(kind, self._phase, shape)
            launches.append((layer._replace(memory=memory._replace(**own)), splits, count))
        return launches
