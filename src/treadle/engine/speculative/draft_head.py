"""Drafting with a draft head, which runs on the model's own back end and pages."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from treadle.backends.base import UNUSED_SPEC, DeviceBackend, Outcomes
from treadle.backends.batch import ScheduledChunk
from treadle.backends.sampler import Floats, SampleSpec, sample_step
from treadle.engine.job import Job
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative.chain import ChainDrafter
from treadle.engine.speculative.drafter import Drafts
from treadle.graph.draft_head import DraftHead

# The shortlist is scored while at most this share of the latest tokens are not on it.
_LATEST_TOKENS, _MOST_UNLISTED = 64, 0.125


class _Features(NamedTuple):
    """The model's features of a sequence's tokens, from the slot `first` on."""

    first: int
    rows: Floats


class HeadDrafter(ChainDrafter):
    """Drafts from the features that the model's last step gave beside its logits.

    That step also writes the head's keys and values, so the head never has to catch up.
    """

    def __init__(
        self, backend: DeviceBackend, scheduler: Scheduler, head: DraftHead, vocabulary: int
    ) -> None:
        super().__init__()
        self._backend, self._scheduler, self._vocabulary = backend, scheduler, vocabulary
        self._token_ids, self._has_cache = head.token_ids, head.own_layer is not None
        self._width = head.network.outputs["hidden"].width
        self._shortlist, self._image_width = head.shortlist, head.image_width
        self._features: WeakKeyDictionary[TokenSequence, _Features] = WeakKeyDictionary()
        self._hidden: WeakKeyDictionary[TokenSequence, Floats] = WeakKeyDictionary()

    def run_model(
        self,
        jobs: Sequence[Job],
        batch: Sequence[ScheduledChunk],
        specs: Sequence[SampleSpec | None],
    ) -> Outcomes:
        """As `sample_step`, and keep the features that the step gives."""
        sequences = [job.sequence for job in jobs]
        chunks, is_wanted = self._with_features(sequences, batch)
        given, unused = iter(specs), UNUSED_SPEC if any(specs) else None
        padded = [next(given) if wanted else unused for wanted in is_wanted]
        outcomes = [
            each[: self._vocabulary] if isinstance(each, np.ndarray) else each
            for each in compress(sample_step(self._backend, chunks, padded), is_wanted)
        ]
        rows = self._backend.last_columns(len(is_wanted), self._width)
        for sequence, chunk in zip(sequences, chunks, strict=True):
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            first = chunk.start + len(chunk.tokens) - chunk.outputs
            self._features[sequence] = _Features(first, own.copy())
        return outcomes

    def next_logits(self, chains: Sequence[Drafts]) -> Sequence[Floats | None]:
        chunks = {chain: chunk for chain in chains if (chunk := self._draft_chunk(chain))}
        logits: dict[Drafts, Floats] = {}
        if chunks:
            graph = 1 if all(map(self._suits_shortlist, chunks)) else 0
            rows = self._backend.step_head(graph, list(chunks.values()))
            for chain, row in zip(chunks, rows, strict=True):
                self._hidden[chain.job.sequence] = row[None, -self._width :].copy()
                logits[chain] = self._by_token_id(row[: -self._width])
        return [logits.get(chain) for chain in chains]

    def _with_features(
        self, sequences: Sequence[TokenSequence], batch: Sequence[ScheduledChunk]
    ) -> tuple[list[ScheduledChunk], list[bool]]:
        """The chunks, with the features of the token before each; and which outputs were asked for.

        Features come only with an output, so a chunk in mid-prompt gets one while there is room.
        """
        if not self._has_cache:
            return list(batch), [True] * sum(chunk.outputs for chunk in batch)
        spare = self._backend.resources.outputs - sum(chunk.outputs for chunk in batch)
        chunks, is_wanted = [], []
        for sequence, chunk in zip(sequences, batch, strict=True):
            extra = 1 if spare and not chunk.outputs else 0
            spare -= extra
            rows = self._input_rows(chunk.input_rows, self._features_before(sequence, chunk.start))
            chunks.append(chunk._replace(outputs=chunk.outputs + extra, input_rows=rows))
            is_wanted += [True] * chunk.outputs + [False] * extra
        return chunks, is_wanted

    def _input_rows(self, image_rows: Floats | None, features: Floats | None) -> Floats:
        """The two side by side, with zeros for either that there is none of."""
        count = 1 if image_rows is None else len(image_rows)
        rows = np.zeros((count, self._image_width + self._width), np.float32)
        if image_rows is not None:
            rows[:, : self._image_width] = image_rows
        if features is not None:
            rows[:, self._image_width :] = features
        return rows

    def _features_before(self, sequence: TokenSequence, slot: int) -> Floats | None:
        """One row. There is none for a sequence's first token, or the first after a prefix hit."""
        if (kept := self._features.get(sequence)) and 0 < slot - kept.first <= len(kept.rows):
            return kept.rows[None, slot - kept.first - 1]
        return None

    def _draft_chunk(self, chain: Drafts) -> ScheduledChunk | None:
        """The head's step on the chain's last token, if there are features and a slot for it."""
        sequence, depth = chain.job.sequence, len(chain.tokens)
        slot, token = sequence.cached, (chain.tokens or sequence.tokens)[-1]
        rows = self._hidden[sequence] if depth else self._features_before(sequence, slot)
        if rows is None or self._scheduler.room_for_drafts(sequence, depth + 1) <= depth:
            return None
        # A head that only reads the model's cache stays at its end.
        start, place = (slot + depth, slot + depth) if self._has_cache else (slot - 1, slot)
        chunk = ScheduledChunk([token], start, sequence.pages, 1, input_rows=rows)
        position = sequence.position(place)
        return chunk if position == start else chunk._replace(rope_positions=[position])

    def _suits_shortlist(self, chain: Drafts) -> bool:
        """Whether there is a shortlist, and it covers the text. In other languages it may not."""
        latest = chain.generation.tokens[-_LATEST_TOKENS:]
        unlisted = sum(token >= self._shortlist for token in latest)
        return self._shortlist > 0 and unlisted <= _MOST_UNLISTED * len(latest)

    def _by_token_id(self, logits: Floats) -> Floats:
        if self._token_ids is None:
            return logits
        spread = np.full(self._vocabulary, -np.inf, np.float32)
        spread[self._token_ids] = logits
        return spread
