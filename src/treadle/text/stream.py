"""Generated tokens to text, as soon as it is safe to show."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.errors import TreadleError
from treadle.text.stops import StopScanner

if TYPE_CHECKING:
    from treadle.text.tokenizer import Tokenizer

# Enough tokens to get past the special ones that close a prompt and any unfinished character.
_CONTEXT_TAIL = 16


class TextStream:
    """The text that tokens add to `context`, less special tokens, up to the first stop string."""

    def __init__(
        self, tokenizer: "Tokenizer", context: Sequence[int], stop: Sequence[str] = ()
    ) -> None:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) for string in stops):
            raise TreadleError("stop has an entry that is not a string; pass a list of strings")
        self.stopped = False
        self._tokenizer = tokenizer
        self._held = ""
        # A stop string counts in the text as shown, and in the text with special tokens spelled.
        self._scanners = (StopScanner(stops), StopScanner(stops)) if any(stops) else None
        # A prompt of ids may use rows of the embedding that the tokenizer has no token for.
        known = (token for token in context[-_CONTEXT_TAIL:] if token < tokenizer.size)
        tail = b"".join(tokenizer.token_bytes(token, special=False) for token in known)
        self._drops_space = tokenizer.adds_space and not tail and len(context) <= _CONTEXT_TAIL
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(tail)

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        if self.stopped:
            return ""
        spelled = self._tokenizer.token_bytes(token)
        if token in self._tokenizer.special_ids:
            return self._release("", hidden=spelled.decode())
        if self._drops_space and spelled:
            spelled, self._drops_space = spelled.removeprefix(b" "), False
        return self._release(self._utf8.decode(spelled))

    def finish(self) -> str:
        """Return the text held back. An unfinished character is left to whatever continues it."""
        text, self._held = self._held, ""
        return text

    def _release(self, text: str, hidden: str = "") -> str:
        if self._scanners is None:
            return text
        shown, spelled = self._scanners
        shown.scan(text)
        spelled.scan(hidden or text, shown=not hidden)
        text = self._held + text
        if shown.found or spelled.found:
            self.stopped, self._held = True, ""
            reserved = max(scanner.reserved for scanner in self._scanners if scanner.found)
            return text[: len(text) - reserved]
        certain = len(text) - max(shown.reserved, spelled.reserved)
        self._held = text[certain:]
        return text[:certain]
