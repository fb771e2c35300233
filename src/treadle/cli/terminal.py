"""Reading a user's lines, and showing a model's replies."""

import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from treadle.util.files import as_text

if TYPE_CHECKING:
    from treadle.text.chat.reply import Reply

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    def __init__(self) -> None:
        self.answer, self._is_reasoning = "", False

    def show(self, new: "Reply") -> None:
        if new.reasoning:
            self._is_reasoning = True
            note(new.reasoning, end="")
        if new.content:
            if self._is_reasoning and not self.answer:
                note("\n")
            self.answer += new.content
            print(_harmless(new.content), end="", flush=True)


def lines(greeting: str) -> Iterator[str]:
    """Only a user at a terminal gets the greeting."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        with as_text(sys.stdin.buffer, "standard input") as text:
            yield from (line.rstrip("\n") for line in text)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    note(greeting)
    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def note(text: str, end: str = "\n") -> None:
    text = _harmless(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr)
    sys.stderr.flush()


def _harmless(text: str) -> str:
    """A model's control codes could retitle the terminal, set its clipboard or hide text."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))
