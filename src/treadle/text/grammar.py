"""Which tokens a JSON schema, a regular expression or a grammar allows, as llguidance finds."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from treadle.errors import TreadleError
from treadle.text.vocabulary import refusing

if TYPE_CHECKING:
    from treadle.text.tokenizer import Tokenizer

# Given free whitespace, a model that is at a loss writes it without end.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_MESSAGE = 300
_HEAD_BYTES = 128
_HEAD_TOKENS = 16  # so that neither the cut nor llguidance's trimming of the end moves the first


class Matcher:
    """Follows one text through a grammar."""

    def __init__(self, matcher: LLMatcher, kind: str) -> None:
        self._matcher, self._kind = matcher, kind

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self) -> bytes:
        """A bit for each token, set if it may come next."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def pop(self) -> None:
        self._matcher.rollback(1)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._kind, self._matcher.get_error())


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the last few."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        with refusing("llguidance cannot use this tokenizer", "generate without a constraint"):
            self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
        self._compiled = lru_cache(maxsize=8)(self._compile)

    def start(self, kind: str, source: str) -> Matcher:
        """`kind` is "json_schema", "regex" or "grammar"."""
        return Matcher(self._compiled(kind, source).deep_copy(), kind)

    def _compile(self, kind: str, source: str) -> LLMatcher:
        try:
            matcher = LLMatcher(
                self._vocabulary, _translated(kind, source), log_level=0, limits=_LIMITS
            )
        except ValueError as error:
            raise _unusable(kind, str(error)) from error
        Matcher(matcher, kind).mask()  # some faults show only now, and copies inherit the work
        return matcher


def _translated(kind: str, source: str) -> str:
    if kind != "json_schema":
        return grammar_from("regex" if kind == "regex" else "gbnf", source)  # which takes Lark too
    return LLMatcher.grammar_from_json_schema(source, JSON_SPACING)


def _unusable(kind: str, message: str) -> TreadleError:
    reason = " ".join(message.split())[:_MAX_MESSAGE]
    return TreadleError(f"the {kind} cannot be used ({reason}); correct or simplify it")


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        # It needs one end token, where a model has any number. So it gets one that no model has.
        self.eos_token_id = tokenizer.size
        self.tokens = [*tokenizer.spellings, b"<|end of grammar|>"]
        self.special_token_ids = [*tokenizer.special_ids, self.eos_token_id]
        self._bytes = {
            spelled[0]: token
            for token, spelled in enumerate(tokenizer.spellings)
            if len(spelled) == 1 and token not in tokenizer.special_ids
        }

    def __call__(self, text: bytes) -> list[int]:
        """The first tokens of text that a grammar forces.

        For each mask, llguidance passes all that is still forced, and uses one token of it.
        """
        size = _HEAD_BYTES
        while len(ids := self._spell(_head(text, size))) < _HEAD_TOKENS and size < len(text):
            size *= 4
        return ids

    def _spell(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text.decode(), continues=True)
        if b"".join(tokenizer.token_bytes(token, special=False) for token in ids) == text:
            return ids
        # The tokenizer normalized it, or took a part of it for a special token.
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _head(text: bytes, size: int) -> bytes:
    """Its start, in whole characters."""
    return text[:size].decode(errors="ignore").encode()
