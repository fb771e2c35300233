"""Telling by tags alone whether a reply is within a call, without parsing it."""

from typing import NamedTuple

_TAIL = 64  # characters, more than any tag has


class CallTracker(NamedTuple):
    """Where a reply stands between the tags of calls. In a format with none, it is never open."""

    openers: tuple[str, ...] = ()
    closer: str = ""  # without one, calls last to the end of the reply
    is_open: bool = False
    tail: str = ""  # the last characters, which may begin the next tag

    def after(self, text: str) -> "CallTracker":
        """Where it stands after more text."""
        seen = self.tail + text
        stays_open = self.is_open and not self.has_closer(seen)
        return self._replace(is_open=stays_open or bool(self.open_call(seen)), tail=seen[-_TAIL:])

    def open_call(self, text: str) -> str:
        """The call within which a text ends, from its first tag on; or "" if there is none."""
        rest = text.rpartition(self.closer)[2] if self.closer else text
        starts = [rest.index(opener) for opener in self.openers if opener in rest]
        return rest[min(starts) :] if starts else ""

    def has_closer(self, text: str) -> bool:
        return bool(self.closer) and self.closer in text

    def has_tag(self, text: str) -> bool:
        return self.has_closer(text) or any(opener in text for opener in self.openers)
