"""Chat with a model in the terminal."""

import argparse
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from treadle.cli.sampling_flags import add_sampling_flags, sampling_from
from treadle.engine.chat import Chat
from treadle.engine.sampling.params import Sampling
from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.models.pooling import check_task
from treadle.options import spellings
from treadle.text.chat.history import Message
from treadle.text.chat.reply import Reply
from treadle.util.checks import check_whole
from treadle.util.files import as_path, as_text, replacing
from treadle.util.images import ImageData

_COMMANDS = "The commands are /image FILE, /clear, /retry, /save FILE and /quit."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add(*spellings("max_tokens"), type=int, metavar="N", help="in a reply (default: what fits)")
    add_sampling_flags(parser)


def run(args: argparse.Namespace) -> None:
    sampling = sampling_from(args)
    check_whole("--max-tokens", args.max_tokens, 1)
    if sampling.logprobs is not None:
        raise TreadleError("a chat does not show --logprobs; use `treadle generate --json`")
    with LLM.from_args(args) as llm:
        check_task(llm.task, "generate")
        _Conversation(llm, sampling, args.system, args.max_tokens).run()


class _Conversation:
    """The messages so far, and the commands that change them."""

    def __init__(
        self, llm: LLM, sampling: Sampling, system: str | None, max_tokens: int | None
    ) -> None:
        self._llm, self._max_tokens = llm, max_tokens
        self._sampling = sampling
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._messages: list[Message] = []  # the user's and the assistant's in turn
        self._images: list[Message] = []  # the parts that the next message starts with
        self._dropped = 0  # how many of them the model no longer sees
        self._saved: set[Path] = set()
        self._chat([{"role": "user", "content": "Hello"}])  # refuses a model that cannot chat

    def run(self) -> None:
        for line in lines(f"Ctrl-C stops a reply, and Ctrl-D leaves. {_COMMANDS}"):
            try:
                match line.split(maxsplit=1):
                    case ["/quit" | "/exit"]:
                        return
                    case [word, *rest] if word in ("/image", "/save") or (
                        not rest and re.fullmatch(r"/[a-z]+", word)
                    ):
                        self._obey(word, *rest)
                    case [_, *_]:
                        self._say(line)
            except TreadleError as error:
                note(str(error))
            except KeyboardInterrupt:
                note("Stopped.")

    def _say(self, text: str) -> None:
        images, self._images = self._images, []  # if they are refused, they would be again
        content = [*images, {"type": "text", "text": text}] if images else text
        self._answer([*self._messages, {"role": "user", "content": content}])

    def _obey(self, command: str, argument: str = "") -> None:
        if command == "/clear":
            self._messages, self._images, self._dropped = [], [], 0
            note("The conversation is cleared.")
        elif command == "/image" and argument.strip():
            self._attach(argument.strip())
        elif command == "/retry":
            self._retry()
        elif command == "/save":
            self._save(argument.strip() or "chat.json")
        else:
            note(_COMMANDS)

    def _attach(self, name: str) -> None:
        with suppress(ValueError):  # a terminal quotes the name of a file that is dropped on it
            [name] = [name] if os.path.exists(as_path(name)) else shlex.split(name)  # noqa: PTH110
        part = {"type": "image", "image": (image := ImageData.of(name))}
        self._chat([{"role": "user", "content": [part]}])  # refuses a model that takes none
        image.decoded()  # and a damaged file, before a question is typed
        self._images.append(part)
        note("The image goes with your next message.")

    def _retry(self) -> None:
        if not self._messages:
            raise TreadleError("there is nothing to retry; write a message first")
        if self._sampling.seed is not None:  # the same one would give the same reply
            self._sampling = replace(self._sampling, seed=self._sampling.seed + 1)
        self._answer(self._messages[:-1])

    def _save(self, name: str) -> None:
        try:
            path = as_path(name)
            if path.exists() and path not in self._saved:
                raise FileExistsError(f"{path} exists already")
            with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
                messages, path_of = self._system + self._messages, attrgetter("name")  # an image's
                json.dump(messages, file, ensure_ascii=False, indent=2, default=path_of)
        except (OSError, ValueError) as error:
            raise TreadleError(f"cannot save ({error}); give another name") from error
        self._saved.add(path)
        note(f"Saved to {path}.")

    def _chat(self, messages: list[Message]) -> Chat:
        return Chat(self._llm.tokenizer, self._system + messages, self._sampling)

    def _fitted(self, messages: list[Message]) -> tuple[Chat, int]:
        """The chat without its oldest turns, so that a reply fits; and how many were dropped."""
        length = self._llm.length
        reserve = min(self._max_tokens or length, length // 4)
        for first in range(self._dropped, len(messages), 2):
            if len((chat := self._chat(messages[first:])).turn.prompt) + reserve <= length:
                break
        return chat, first

    def _answer(self, messages: list[Message]) -> None:
        chat, first = self._fitted(messages)
        reader, printer = chat.turn.reader(), ReplyPrinter()
        with self._llm.submit(
            chat.turn.prompt, chat.sampling, max_tokens=self._max_tokens
        ) as request:
            if first > self._dropped:
                note(f"The context is full, so the oldest turns are dropped: {first} so far.")
            try:
                for piece in request:
                    printer.show(reader.read([piece], is_last=piece.finish_reason is not None))
            finally:
                print(flush=True)
                self._messages = [*messages, {"role": "assistant", "content": printer.answer}]
                self._dropped = first
        result = request.result()
        cut = ", cut off at the limit" if result.finish_reason == "length" else ""
        note(f"{len(result.tokens)} tokens, {result.tokens_per_second:.1f} tokens/s{cut}")


_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    """Shows the reasoning on stderr, and the answer on stdout."""

    def __init__(self) -> None:
        self.answer, self._is_reasoning = "", False

    def show(self, new: Reply) -> None:
        if new.reasoning:
            self._is_reasoning = True
            note(new.reasoning, end="")
        if new.text:
            if self._is_reasoning and not self.answer:
                note("\n")
            self.answer += new.text
            print(_harmless(new.text), end="", flush=True)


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
