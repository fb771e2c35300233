"""Telling a model's reasoning from its answer, a token at a time."""

from typing import Literal, NamedTuple

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
REASONING_TAGS = frozenset(tag for pair in _TAGS for tag in pair)
# For gpt-oss, all is reasoning until the header of its final message.
_HARMONY = ("<|channel|>", "<|channel|>final<|message|>")
_GAPS = (b"\n", b"\n\n")  # what models write between the closing tag and the answer

Phase = Literal["may open", "open", "just closed", "answer"]


class Reasoning(NamedTuple):
    """Where a reply stands. Reasoning comes only at its start, and includes its tags."""

    phase: Phase = "answer"
    opener: bytes = b""
    closer: bytes = b""
    tail: bytes = b""  # the last bytes, which may begin the closer
    has_last_token: bool = False

    @classmethod
    def following(cls, template: str, prompt_end: bytes) -> "Reasoning":
        """Where a reply starts: the prompt may open the tag, close it, or let the model choose."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(b"<|start|>assistant"):
            return cls("may open", _HARMONY[0].encode(), _HARMONY[1].encode())
        for opener, closer in _TAGS:
            tags = opener.encode(), closer.encode()
            if prompt_end.endswith(tags):
                return cls("open", *tags) if prompt_end.endswith(tags[0]) else cls()
            if closer in template:
                return cls("may open", *tags)
        return cls()

    @property
    def is_open(self) -> bool:
        return self.phase == "open"

    @property
    def label(self) -> str:
        """What follows the opener, and is no part of the thoughts."""
        return "thought\n" if self.opener == b"<|channel>" else ""

    def after(self, spelled: bytes) -> "Reasoning":
        """Where it stands after a token with these bytes."""
        if self.is_open:
            seen = self.tail + spelled
            phase: Phase = "just closed" if self.closer in seen else "open"
            return Reasoning(phase, self.opener, self.closer, seen[1 - len(self.closer) :], True)
        if spelled not in self.extensions():
            return self if self.phase == "may open" and spelled.isspace() else _ANSWERING
        phase = "open" if self.phase == "may open" else "answer"
        return self._replace(phase=phase, has_last_token=True)

    def extensions(self) -> tuple[bytes, ...]:
        """While it is not open: what a token may spell and still be no part of the answer."""
        if self.phase == "may open":
            return (self.opener,)
        return _GAPS if self.phase == "just closed" else ()


_ANSWERING = Reasoning()
