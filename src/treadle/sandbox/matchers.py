"""The service that compiles one grammar with llguidance, and computes token masks under it."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

_LIMITS = LLParserLimits(verbose_errors=False)
_CACHED_TEXTS, _SHORT_TEXT = 4096, 256


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(
        self, spell: Callable[[bytes], list[int]], spellings: list[bytes], special_ids: list[int]
    ) -> None:
        # Asking the parent takes longer than a mask, and a schema forces the same keys again.
        self._spell, self._cached_spell = spell, lru_cache(_CACHED_TEXTS)(spell)
        # It needs one end token, where a model has any number. So it gets one that no model has.
        self.eos_token_id = len(spellings)
        self.tokens = [*spellings, b"<|end of grammar|>"]
        self.special_token_ids = [*special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return self._cached_spell(text) if len(text) <= _SHORT_TEXT else self._spell(text)


class Matchers:
    """One compiled grammar, and a matcher for each reply that follows it."""

    def __init__(
        self,
        spell: Callable[[bytes], list[int]],
        spellings: list[bytes],
        special_ids: list[int],
        json_options: Any,
    ) -> None:
        """`spell` tokenizes text that the grammar forces."""
        self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(spell, spellings, special_ids)))
        self._json_options = json_options
        self._followed: dict[int, tuple[LLMatcher, array[int]]] = {}

    def compile(self, kind: str, source: str) -> None:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, self._json_options)
        else:
            grammar = grammar_from("regex" if kind == "regex" else "gbnf", source)  # or Lark
        self._start = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # some faults show only now, and copies inherit the work

    def follow(self, reply: int, tokens: Sequence[int]) -> tuple[bool, bool, bytes]:
        """Given all of a reply's tokens: whether it is complete, whether it may end, the mask."""
        if reply not in self._followed:
            self._followed[reply] = self._start.deep_copy(), array("i")
        matcher, known = self._followed[reply]
        while tokens[: len(known)] != known:
            matcher.rollback(1)
            known.pop()
        for token in tokens[len(known) :]:
            matcher.consume_token(token)
            known.append(token)
        state = matcher.is_stopped(), matcher.is_accepting(), matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return state

    def forget(self, reply: int) -> None:
        self._followed.pop(reply, None)
