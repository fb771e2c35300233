"""Telling a model's reasoning from its answer, a token at a time."""

import re
from typing import Literal, NamedTuple


class Tags(NamedTuple):
    """What a model writes around its reasoning."""

    opener: str  # "" if only the closer shows that there was any
    closer: str
    label: str = ""  # follows the opener, and is no part of the thoughts
    is_generic: bool = False  # the closer ends any message, so a prompt may end in it regardless


# A reply that starts with one of these reasons, even if its template never mentions them.
_USUAL = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>", "<channel|>", "thought\n"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("◁think▷", "◁/think▷"),
)
# For templates that mention their tags, but render no reasoning to derive them from.
_KNOWN = (
    *_USUAL,
    Tags("<|inner_prefix|>", "<|inner_suffix|>"),
    Tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Tags("<thought>", "</thought>"),
)
REASONING_TAGS = frozenset(tag for each in _KNOWN for tag in (each.opener, each.closer))
_LIKELY_CLOSER = re.compile(r"</[\w:|]{0,20}(?:think|thought|reason)[\w:|]{0,20}>", re.IGNORECASE)
_FIELD = re.compile(r"reasoning_content|[.'\"](?:thinking|reasoning)\b")
# For gpt-oss, all is reasoning until the header of its final message.
_HARMONY = Tags("<|channel|>", "<|channel|>final<|message|>")
_ANALYSIS, _END, _NEXT = b"analysis<|message|>", b"<|end|>", "<|start|>assistant"
_GAPS = (b"\n", b"\n\n")  # what models write between the closing tag and the answer

Phase = Literal["may open", "open", "just closed", "answer"]


def tags_named_in(template: str) -> Tags | None:
    """The known tags that a template's source mentions."""
    if "<|channel|>" in template and "<|message|>" in template:
        return _HARMONY
    return next((tags for tags in _KNOWN if tags.closer in template), None)


def may_have_other_tags(template: str) -> bool:
    """Whether a template may render reasoning between tags that are not known."""
    named = tags_named_in(template)
    if named is _HARMONY or not _FIELD.search(template):
        return False
    return named is None or not REASONING_TAGS.issuperset(_LIKELY_CLOSER.findall(template))


class Reasoning(NamedTuple):
    """Where a reply stands. Reasoning comes only at its start, and includes its tags."""

    phase: Phase = "answer"
    tags: Tags = Tags("", "")  # those in use, or else the template's
    guesses: tuple[Tags, ...] = ()  # others with which it may open
    tail: bytes = b""  # the last bytes, which may begin the next tag
    has_last_token: bool = False
    is_constrained: bool = False
    may_cut: bool = True  # not within a header or a call of gpt-oss's
    analyses: int = 0  # the messages of reasoning that gpt-oss has begun

    @classmethod
    def following(cls, tags: Tags | None, prompt_end: bytes) -> "Reasoning":
        """Where a reply starts: the prompt may open the tag, close it, or let the model choose."""
        end = prompt_end.decode(errors="replace").rstrip()
        if end.endswith(_NEXT) and tags in (None, _HARMONY):
            return cls("may open", _HARMONY, may_cut=False)
        tags = None if tags is _HARMONY else tags
        if tags and not tags.opener:
            return cls("answer", tags)
        for each in (tags, *_USUAL) if tags else _USUAL:
            if end.endswith(each.closer) and not each.is_generic:
                return cls("answer", each)
            if end.endswith((each.opener, each.opener + each.label.rstrip())):
                return cls("open", each)
        # A variant of its own tag, such as <think_fast> for less effort.
        if tags and (match := re.search(rf"{re.escape(tags.opener[:-1])}_\w+>$", end)):
            return cls("open", Tags(match[0], "</" + match[0][1:]))
        return cls("may open", tags or Tags("", ""), _USUAL)

    def under_constraint(self) -> "Reasoning":
        """A grammar binds all of the reply, unless one token opens the template's own tag."""
        if self.phase == "may open" and not self.opener:
            return _ANSWERING
        return self._replace(guesses=(), is_constrained=True)

    @property
    def is_open(self) -> bool:
        return self.phase == "open"

    @property
    def opener(self) -> bytes:
        return self.tags.opener.encode()

    @property
    def closer(self) -> bytes:
        return self.tags.closer.encode()

    @property
    def candidates(self) -> list[Tags]:
        """The tags with which it may open."""
        return [tags for tags in (self.tags, *self.guesses) if tags.opener]

    @property
    def ending(self) -> str:
        """What to force now to end the reasoning; "" if it is not open, or must not be cut here."""
        if not (self.is_open and self.may_cut):
            return ""
        if self.tags is not _HARMONY:
            return self.tags.closer
        # Once it may go on to a call. If it only reasons again, it has to answer.
        must_answer = self.is_constrained or self.analyses > 1
        return _END.decode() + _NEXT + (self.tags.closer if must_answer else "")

    @property
    def reopener(self) -> str:
        """What would begin a further piece of reasoning here; "" if nothing would."""
        if self.tags is _HARMONY:  # gpt-oss chooses a channel for each message
            return "analysis" if self.tail.endswith(self.opener) else ""
        return self.tags.opener if self.phase == "just closed" else ""

    def after(self, spelled: bytes) -> "Reasoning":
        """Where it stands after a token with these bytes."""
        if self.is_open:
            return self._within(self.tail + spelled)
        if self.phase == "just closed" and not self.is_constrained:
            return self._between((self.tail + spelled).lstrip(), spelled)
        if self.phase == "may open":
            return self._before((self.tail + spelled).lstrip())
        return _AFTER_GAP if spelled in self.extensions() else _ANSWERING

    def extensions(self) -> tuple[bytes, ...]:
        """While it is not open: what a token may spell and still be no part of the answer."""
        if self.phase == "may open":
            return (self.opener,)
        return _GAPS if self.phase == "just closed" else ()

    def _before(self, seen: bytes) -> "Reasoning":
        if not seen:
            return self
        for tags in self.candidates:
            opener = tags.opener.encode()
            if seen == opener or (seen.startswith(opener) and not self.is_constrained):
                return self._replace(tags=tags)._within(seen)
            if opener.startswith(seen) and not self.is_constrained:
                return self._replace(tail=seen)
        return _ANSWERING

    def _between(self, seen: bytes, spelled: bytes) -> "Reasoning":
        """Before the answer's first word, a model may close its reasoning again, or reopen it."""
        if seen == self.closer or not seen:
            return self._replace(tail=b"", has_last_token=bool(seen) or spelled in _GAPS)
        return self._replace(has_last_token=False)._before(seen)

    def _within(self, seen: bytes) -> "Reasoning":
        _, closer, rest = seen.partition(self.closer)
        if closer:
            return self._replace(phase="just closed", tail=rest, has_last_token=True)
        after = self._replace(phase="open", tail=seen[-len(self.closer) :], has_last_token=True)
        if self.tags is _HARMONY and seen.endswith((_ANALYSIS, _END)):
            has_begun = seen.endswith(_ANALYSIS)
            return after._replace(may_cut=has_begun, analyses=self.analyses + has_begun)
        return after


_ANSWERING, _AFTER_GAP = Reasoning(), Reasoning(has_last_token=True)
