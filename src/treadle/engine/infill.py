"""What code editors ask of a fill-in-the-middle reply: llama.cpp's limits and `infill` sampler."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import permutations
from time import monotonic
from typing import Any

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.engine.sampling.params import Sampling
from treadle.text.infill import InfillFormat
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer

_MAX_CANDIDATES = 64
_LEAST_PROBABILITY = 0.2  # of a token that is worth suggesting
_END_WEIGHT = 3  # an end token wins if it has 1/3 of the average candidate's probability


@dataclass(frozen=True, kw_only=True)
class InfillSampling(Sampling):
    """The sampling of a suggestion in an editor."""

    min_indent: int = 0  # a later line with less indentation ends the reply
    max_seconds: float = 0  # after so long, if above 0, the next line's end does
    only_when_sure: bool = False  # whether `SureTokens` applies

    def text_stream(self, tokenizer: Tokenizer, prompt: list[int], healing: bool) -> TextStream:
        return _BlockStream(tokenizer, prompt, healing, self)


def for_infill(sampling: Sampling, format: InfillFormat, **limits: Any) -> InfillSampling:
    """The sampling for a prompt in this format, which ends in no token that could be healed."""
    ends = [*sampling.stop_token_ids, *format.end_ids]
    changes: dict[str, Any] = {"stop_token_ids": ends, "token_healing": False, **limits}
    return InfillSampling(**vars(sampling) | changes)


class _BlockStream(TextStream):
    """Text that also stops where its block of code ends, or at a line's end once it is late."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], healing: bool, sampling: InfillSampling
    ) -> None:
        super().__init__(tokenizer, prompt, sampling.stop, healing, sampling.include_stop)
        self._sampling, self._began = sampling, 0.0
        self._indent: int | None = None  # of the present line, until its first word

    def _release(self, text: str, hidden: str = "") -> str:
        self._began = self._began or monotonic()
        end = self._end_in(text)
        released = super()._release(text[:end], hidden)
        self.stopped |= end is not None
        return released

    def _end_in(self, text: str) -> int | None:
        for place, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._sampling.min_indent:
                return place
            elif character != "\n":
                self._indent = None
            elif 0 < self._sampling.max_seconds < monotonic() - self._began:
                return place + 1
            else:
                self._indent = 0
        return None


class SureTokens(LogitsProcessor):
    """llama.cpp's `infill` sampler: a suggestion ends where the model grows unsure."""

    def __init__(
        self, sampling: Sampling, end_ids: Collection[int], spell: Callable[[int], bytes]
    ) -> None:
        self._top_k = min(sampling.top_k or _MAX_CANDIDATES, _MAX_CANDIDATES)
        self._top_p, self._end_ids, self._spell = sampling.top_p or 1, end_ids, spell

    def apply(self, logits: Floats) -> None:
        candidates = self._candidates(logits)
        ends = {token: p for token, p in candidates.items() if token in self._end_ids}
        texts = {token: p for token, p in candidates.items() if token not in ends}
        if _END_WEIGHT * len(candidates) * sum(ends.values()) > sum(texts.values()):
            texts = {}
        texts = {token: p for token, p in self._merged(texts).items() if p >= _LEAST_PROBABILITY}
        least = sum((texts | ends).values()) / (len(texts) + 1)
        kept = {token: p for token, p in texts.items() if p >= least} | ends
        if kept := kept or dict.fromkeys(self._end_ids, 1):
            logits.fill(-np.inf)
            logits[list(kept)] = np.log(list(kept.values()))

    def _candidates(self, logits: Floats) -> dict[int, float]:
        """The probabilities of what `top_k` and `top_p` leave."""
        tokens = np.argpartition(logits, -min(self._top_k, len(logits)))[-self._top_k :]
        tokens = tokens[np.argsort(-logits[tokens])]
        weights = np.exp(logits[tokens] - logits[tokens[0]])
        is_kept = (weights.cumsum() - weights < self._top_p * weights.sum()) & (weights > 0)
        probabilities = weights[is_kept] / weights[is_kept].sum()
        return dict(zip(tokens[is_kept].tolist(), probabilities.tolist(), strict=True))

    def _merged(self, texts: dict[int, float]) -> dict[int, float]:
        """Where one token begins another, the model is not unsure, so the likelier gets both."""
        merged, spelled = dict(texts), {token: self._spell(token) for token in texts}
        for short, long in permutations(texts, 2):
            is_start = spelled[short] and spelled[long].startswith(spelled[short])
            if is_start and short in merged and long in merged:
                loser, winner = sorted((long, short), key=merged.__getitem__)
                merged[winner] += merged.pop(loser)
        return merged
