"""Building a request's sampler and logits processors from its `Sampling`."""

import threading
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from treadle.engine.chat import ChatSampling
from treadle.engine.generation import Generation
from treadle.engine.infill import InfillSampling, SureTokens
from treadle.engine.sampling.banned_strings import BannedStrings
from treadle.engine.sampling.dry import Dry
from treadle.engine.sampling.logits_processors import (
    AllowedTokens,
    Bias,
    FirstToken,
    FrequencyPenalty,
    LogitsProcessor,
    MinimumLength,
    RepetitionPenalty,
)
from treadle.engine.sampling.params import Sampling, checked
from treadle.engine.sampling.reasoning_budget import ReasoningBudget
from treadle.engine.sampling.sampler import Sampler
from treadle.errors import TreadleError
from treadle.text.stops import StopAutomaton, automaton_for
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer
from treadle.util.checks import check_whole

if TYPE_CHECKING:
    from treadle.engine.sampling.constraint import Constraint
    from treadle.text.grammar import Grammars


class GenerationFactory:
    """Makes each request's `Generation` from its `Sampling`, and the model's own defaults."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        why_no_tokenizer: str,
        vocabulary: int,
        config: Mapping[str, Any],
        generation_config: Mapping[str, Any],
    ) -> None:
        self.optional_tokenizer, self._why_no_tokenizer = tokenizer, why_no_tokenizer
        self.vocabulary, self._defaults = vocabulary, generation_config
        self._end_ids = _end_ids(config) | _end_ids(generation_config)
        if self.optional_tokenizer:
            self.vocabulary = min(self.vocabulary, self.optional_tokenizer.size)
            self._end_ids |= set(self.optional_tokenizer.end_ids)
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        """End the sandboxes of grammars and chat templates."""
        if self._grammars:
            self._grammars.close()
        if self.optional_tokenizer:
            self.optional_tokenizer.chat.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if not self.optional_tokenizer:
            raise TreadleError(self._why_no_tokenizer)
        return self.optional_tokenizer

    def start(
        self,
        prompt: list[int],
        sampling: Sampling | None,
        max_tokens: int,
        choice: int = 0,
        choices: int = 1,
    ) -> Generation:
        sampling = checked(sampling).completed(self._defaults, choices)
        needs_text = sampling.stop or sampling.banned_strings or sampling.constraint
        tokenizer = (
            self.tokenizer if needs_text or sampling.token_healing else self.optional_tokenizer
        )
        healing = max_tokens > 0 and self._heals(prompt, sampling)
        text = sampling.text_stream(tokenizer, prompt, healing) if tokenizer else None
        kept = prompt[:-1] if healing else prompt
        end_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_ids)}
        for name in "logit_bias", "allowed_token_ids", "stop_token_ids":
            highest = max(getattr(sampling, name) or [0])
            check_whole(f"a token id in {name}", highest, 0, self.vocabulary - 1)
        if healing:
            self.tokenizer.sort_spellings()  # once, and not on the engine's thread
        constraint = None
        if text and sampling.constraint:
            text.reasoning = text.reasoning.under_constraint()
            constraint = self._constraint(sampling, text, end_ids)
        reasoning, budget = text.reasoning if text else None, sampling.reasoning_budget
        if constraint and budget is None:  # an answer is owed, so the reasoning must leave it room
            budget = max_tokens // 2

        def make_processors() -> Iterator[LogitsProcessor]:
            yield from self._processors(kept, prompt[-1] if healing else None, sampling, end_ids)
            if reasoning and reasoning.phase != "answer" and budget is not None:
                yield ReasoningBudget(budget, self.tokenizer, reasoning)

        def is_spared(token: int) -> bool:
            return token in end_ids or b"\n" in self._text_of(token)

        return Generation(
            kept,
            Sampler(sampling, self.vocabulary, choice, is_spared),
            max_tokens,
            end_ids,
            text,
            make_processors,
            constraint,
            BannedStrings(sampling.banned_strings) if any(sampling.banned_strings) else None,
            sampling.logprobs,
        )

    def _heals(self, prompt: list[int], sampling: Sampling) -> bool:
        """Whether token healing applies.

        A constraint starts where the prompt ends, and a lone token has none to follow.
        """
        if not sampling.token_healing or sampling.constraint or len(prompt) < 2:
            return False
        return prompt[-1] not in self._end_ids and bool(self._text_of(prompt[-1], special=False))

    def _processors(
        self, prompt: list[int], healed: int | None, sampling: Sampling, end_ids: Collection[int]
    ) -> Iterator[LogitsProcessor]:
        """The logits processors in use, in the order that they run. `healed` left the prompt."""
        size, window = self.vocabulary, sampling.penalty_range
        if (penalty := sampling.repetition_penalty) and penalty != 1:
            yield RepetitionPenalty(penalty, self._in_vocabulary(prompt), size, window)
        if sampling.frequency_penalty or sampling.presence_penalty:
            yield FrequencyPenalty(
                sampling.frequency_penalty, sampling.presence_penalty, size, window
            )
        if sampling.dry_multiplier:
            breakers = automaton_for(tuple(sampling.dry_sequence_breakers))
            yield Dry(
                sampling.dry_multiplier,
                sampling.dry_base,
                sampling.dry_allowed_length,
                cache(partial(self._is_breaker, breakers)),
                prompt,
                sampling.dry_range,
            )
        if sampling.logit_bias:
            yield Bias(sampling.logit_bias)
        if sampling.allowed_token_ids:
            yield AllowedTokens(list(sampling.allowed_token_ids))
        if isinstance(sampling, InfillSampling) and sampling.only_when_sure:
            spell = partial(self._text_of, special=False)
            yield SureTokens(sampling, self._in_vocabulary(end_ids), spell)
        if sampling.min_tokens and end_ids:
            yield MinimumLength(sampling.min_tokens, self._in_vocabulary(end_ids))
        if healed is not None:
            longer = self.tokenizer.starting_with(self.tokenizer.token_bytes(healed))
            yield FirstToken(self._in_vocabulary(longer))

    def _constraint(
        self, sampling: Sampling, text: TextStream, end_ids: Collection[int]
    ) -> "Constraint":
        # Only constraints pay for importing these.
        from treadle.engine.sampling.constraint import Constraint
        from treadle.text.grammar import Grammars

        with self._lock:
            self._grammars = grammars = self._grammars or Grammars(self.tokenizer)
        try:
            matcher = grammars.start(*sampling.constraint or ())
        except TreadleError:
            if not isinstance(sampling, ChatSampling) or not sampling.looser_grammar:
                raise
            matcher = grammars.start("grammar", sampling.looser_grammar())
        return Constraint(matcher, self.tokenizer, text.reasoning, self._in_vocabulary(end_ids))

    def _in_vocabulary(self, tokens: Collection[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self.vocabulary]

    def _is_breaker(self, breakers: StopAutomaton, token: int) -> bool:
        text = self._text_of(token).decode(errors="surrogateescape")
        return token >= self.vocabulary or breakers.occurs_in(text)

    def _text_of(self, token: int, special: bool = True) -> bytes:
        if not self.optional_tokenizer or token >= self.vocabulary:
            return b""
        return self.optional_tokenizer.token_bytes(token, special=special)


def _end_ids(config: Mapping[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    ids = ids if isinstance(ids, list) else [ids]
    for token in ids:  # one that is passed over could leave a reply with no end
        check_whole("eos_token_id in the model's config or generation config", token)
    return set(ids) - {None}
