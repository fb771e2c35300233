"""Drafting with a small model of the same vocabulary."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.kv_cache import FULL, pages_for
from treadle.backends.sampler import NOT_FINITE, Floats, SampleSpec, sample_token
from treadle.engine.generation import Generation
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative.drafter import Drafter, Drafts
from treadle.engine.speculative.speculation import USUAL_ROW_COST

_ODDS = (0.3, 0.5, 0.65, 0.8, 0.93)  # a draft is graded by the small model's own confidence
_SMOOTHING, _RECOVERY = 0.1, 0.002


class _Track(Drafts):
    """One reply's drafts, and its sequence in the draft model."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation, _ODDS)
        self.sequence = TokenSequence()
        self.hit_rate = 0.7

    def restart(self) -> None:
        self.hit_rate += _RECOVERY * (1 - self.hit_rate)  # so that it is tried again some time
        for is_right in self.clear():
            self.hit_rate += (is_right - self.hit_rate) * _SMOOTHING


class ModelDrafter(Drafter):
    """Drafts with a small model, which has a scheduler and a KV cache of its own."""

    def __init__(self, backend: Backend, scheduler: Scheduler, vocabulary: int) -> None:
        """Ids from `vocabulary` up are padding in one of the two models."""
        self._backend, self._scheduler, self._vocabulary = backend, scheduler, vocabulary
        self._tracks: dict[Generation, _Track] = {}
        self._step_seconds = 0.0

    def propose(
        self, replies: Sequence[Generation], most: int, step_seconds: float
    ) -> list[Drafts]:
        self._tracks |= {reply: _Track(reply) for reply in replies if reply not in self._tracks}
        going = tracks = [self._tracks[reply] for reply in replies]
        for track in tracks:
            track.restart()
        pages = sum(pages_for(len(reply.tokens) + most) for reply in replies)
        if 0 < self._backend.resources.pages[FULL] < pages:  # they would evict each other
            return list(tracks)
        cost = USUAL_ROW_COST + self._step_seconds / step_seconds
        self._step_seconds *= 1 - _RECOVERY
        while going := [track for track in going if self._is_worth_more(track, most, cost)]:
            self._extend(going)
        return list(tracks)

    def forget(self, reply: Generation) -> None:
        if track := self._tracks.pop(reply, None):
            track.sequence.is_temporary = True
            self._scheduler.finish(track.sequence)

    def close(self) -> None:
        self._backend.close()

    def _is_worth_more(self, track: _Track, most: int, cost: float) -> bool:
        fits = len(track.generation.tokens) + len(track.tokens) <= self._backend.resources.length
        return fits and track.has_room(most) and track.chance * track.hit_rate > cost

    def _extend(self, tracks: Sequence[_Track]) -> None:
        """Add one draft token to each."""
        scheduler, by_sequence = self._scheduler, {track.sequence: track for track in tracks}
        for sequence, track in by_sequence.items():
            scheduler.assign(sequence, track.generation.tokens + track.tokens)
            if len(track.tokens) == 1:  # it is about to read a token that may be wrong
                scheduler.keep_fallback(sequence)
            scheduler.start(sequence)
        while scheduled := scheduler.schedule().items():
            batch = [sequence.chunk(count, []) for sequence, count in scheduled]
            started = perf_counter()
            rows = iter(
                self._backend.step([s._replace(tokens=self._known(s.tokens)) for s in batch])
            )
            if all(count <= 2 for _, count in scheduled):
                self._step_seconds += (perf_counter() - started - self._step_seconds) * _SMOOTHING
            for (sequence, count), chunk in zip(scheduled, batch, strict=True):
                scheduler.advance(sequence, sequence.cached + count)
                if chunk.outputs:
                    scheduler.pause(sequence)
                    self._add_draft(by_sequence[sequence], next(rows)[: self._vocabulary])

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [min(token, self._vocabulary - 1) for token in tokens]

    def _add_draft(self, track: _Track, logits: Floats) -> None:
        # With the reply's own random number, the two models agree more often than by chance.
        spec = track.generation.sample_spec(len(track.tokens)) or SampleSpec(len(logits))
        if (token := sample_token(logits, spec)) == NOT_FINITE:
            return track.add(0, 0)
        confidence = 1 / np.exp(np.minimum(logits - logits[token], 30)).sum()
        track.add(token, min(int(confidence * len(_ODDS)), len(_ODDS) - 1))
