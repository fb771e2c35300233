"""The incremental detokenizer: generated tokens to text, as soon as it is safe to show."""

import codecs
from collections.abc import Sequence
from copy import copy

from treadle.errors import TreadleError
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.tools.tracking import CallTracker
from treadle.text.stops import StopScanner
from treadle.text.tokenizer import Tokenizer

# Enough tokens to get past the special ones that close a prompt and any unfinished character.
_CONTEXT_TAIL = 16
_OPENER_TAIL = 64  # enough for any tag that opens or closes reasoning


class TextStream:
    """The text that tokens add to `context`, less special tokens, up to the first stop string.

    Under `healing`, the first token spells the context's last one again, and adds only the rest.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        stop: Sequence[str] = (),
        healing: bool = False,
        includes_stop: bool = False,
    ) -> None:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) for string in stops):
            raise TreadleError("stop has an entry that is not a string; pass a list of strings")
        self.stopped = False
        self.stop_string: str | None = None  # the one that stopped it
        self.latest = ""  # what the last token added, held back or not
        self._tokenizer = tokenizer
        self._stops, self._includes_stop, self._held = stops, includes_stop, ""
        self._scanners = self._new_scanners()
        # A prompt of ids may use rows of the embedding that the tokenizer has no token for.
        known = [token for token in context[-_CONTEXT_TAIL:] if token < tokenizer.size]
        tail = b"".join(tokenizer.token_bytes(token, special=False) for token in known)
        self._drops_space = tokenizer.adds_space and not tail and len(context) <= _CONTEXT_TAIL
        self._repeated = tokenizer.token_bytes(context[-1]) if healing else b""
        self.unfinished = b""  # the first bytes of a character
        self._decode(tail)
        last = (token for token in context[-_OPENER_TAIL:] if token < tokenizer.size)
        prompt_end = b"".join(map(tokenizer.token_bytes, last))
        self.reasoning = Reasoning.following(tokenizer.chat.reasoning_tags, prompt_end)

    def fork(self) -> "TextStream":
        twin = copy(self)
        if self._scanners:
            twin._scanners = copy(self._scanners[0]), copy(self._scanners[1])
        return twin

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        if self.stopped:
            return ""
        spelled = self._tokenizer.token_bytes(token).removeprefix(self._repeated)
        self._repeated = b""
        self.reasoning = self.reasoning.after(spelled)
        if token in self._tokenizer.special_ids:
            self.latest = ""
            return self._release("", hidden=spelled.decode())
        if self._drops_space and spelled:
            spelled, self._drops_space = spelled.removeprefix(b" "), False
        self.latest = self._decode(spelled)
        return self._release(self.latest)

    def finish(self) -> str:
        """Return the text held back. An unfinished character is left to whatever continues it."""
        text, self._held = self._held, ""
        return text

    def _new_scanners(self) -> tuple[StopScanner, StopScanner] | None:
        """A stop string counts in the text as shown, and with its special tokens spelled."""
        return (StopScanner(self._stops), StopScanner(self._stops)) if any(self._stops) else None

    def _decode(self, spelled: bytes) -> str:
        spelled = self.unfinished + spelled
        text, used = codecs.utf_8_decode(spelled, "replace", False)
        self.unfinished = spelled[used:]
        return text

    def _release(self, text: str, hidden: str = "") -> str:
        if self._scanners is None:
            return text
        shown, spelled = self._scanners
        shown.scan(text)
        spelled.scan(hidden or text, shown=not hidden)
        text = self._held + text
        if shown.found or spelled.found:
            first = max(self._scanners, key=lambda each: (bool(each.found), each.reserved))
            self.stopped, self.stop_string, self._held = True, first.found, ""
            return text[: len(text) - first.reserved] + (first.found if self._includes_stop else "")
        certain = len(text) - max(shown.reserved, spelled.reserved)
        self._held = text[certain:]
        return text[:certain]


class ReplyStream(TextStream):
    """The text of a chat's reply, whose stop strings bind neither its reasoning nor its calls."""

    calls = CallTracker()
    _is_exempt = False  # the last token was of those, or space after them

    def _release(self, text: str, hidden: str = "") -> str:
        if self._scanners is None:
            return text
        is_reasoning, was_in_call = self.reasoning.has_last_token, self.calls.is_open
        if self.calls.openers and not is_reasoning:
            self.calls = self.calls.after(hidden or text)
        is_gap = self._is_exempt and text.isspace()
        self._is_exempt = is_reasoning or was_in_call or self.calls.is_open or is_gap
        if not self._is_exempt:
            return super()._release(text, hidden)
        if self._held:  # it can no longer begin a stop string
            self._scanners = self._new_scanners()
        return self.finish() + text
