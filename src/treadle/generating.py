"""Putting a request's settings together with a model's tokenizer and defaults."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle.engine.generation import Generation
from treadle.engine.sampling import Sampler, Sampling, checked
from treadle.errors import TreadleError
from treadle.loading import Plan

if TYPE_CHECKING:
    from treadle.text import Tokenizer


class Generations:
    def __init__(self, plan: Plan) -> None:
        self._tokenizer, self._why_no_tokenizer = plan.load_tokenizer()
        self._defaults = plan.checkpoint.generation_config
        self._vocabulary = plan.graph.width
        self._end_ids = _end_ids(plan.checkpoint.config) | _end_ids(self._defaults)
        if self._tokenizer:
            self._vocabulary = min(self._vocabulary, self._tokenizer.size)
            self._end_ids |= set(self._tokenizer.end_ids)

    @property
    def tokenizer(self) -> "Tokenizer":
        if not self._tokenizer:
            raise TreadleError(self._why_no_tokenizer)
        return self._tokenizer

    def start(
        self,
        prompt: list[int],
        sampling: Sampling | None,
        max_tokens: int,
        choice: int = 0,
        choices: int = 1,
    ) -> Generation:
        sampling = checked(sampling).completed(self._defaults, choices)
        tokenizer = self.tokenizer if sampling.stop else self._tokenizer
        return Generation(
            prompt,
            Sampler(sampling, self._vocabulary, choice),
            max_tokens,
            end_ids=() if sampling.ignore_eos else self._end_ids,
            text=tokenizer.stream(prompt, sampling.stop) if tokenizer else None,
        )


def _end_ids(config: Mapping[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    return {n for n in (ids if isinstance(ids, list) else [ids]) if type(n) is int}
