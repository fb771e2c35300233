"""Which tokens a JSON schema, a regular expression or a grammar allows, as llguidance finds.

Each grammar has a sandbox, and a thread that waits on it, so a slow one holds up no other.
"""

import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

from treadle.errors import SandboxError, TreadleError, closed
from treadle.sandbox.fork_server import Call, CrashError, ForkServer, RefusedError, Sandbox
from treadle.sandbox.limits import POLL_SECONDS, check_cancelled, is_cancelled
from treadle.text.chat.tools.schemas import JSON_SPACING
from treadle.text.tokenizer import Tokenizer

_MAX_MESSAGE = 300
_HEAD_BYTES = 128
_HEAD_TOKENS = 16  # so that neither the cut nor llguidance's trimming of the end moves the first
_CACHED_GRAMMARS = 8
_MAX_KEPT = 64  # with more grammars in use, a new one has no process until its reply begins
_CACHED_BYTES = 64_000_000  # a grammar that has taken more is compiled again when next used
_WARMUP: Call = "compile", ("json_schema", '{"properties": {"a": {"type": "string"}}}')


class MatcherState(NamedTuple):
    """What a grammar allows after the tokens so far."""

    is_complete: bool  # nothing can follow
    may_end: bool
    mask: bytes  # a bit for each token, set if it may come next


class Matcher:
    """Follows one reply through a grammar."""

    _numbers = count()

    def __init__(self, grammar: "_Grammar") -> None:
        self._grammar = grammar  # which keeps its worker going
        self._number, self._tokens = next(self._numbers), array("i")
        self._state = grammar.worker.open(self._number)
        self._release = weakref.finalize(self, grammar.worker.release, self._number)

    @property
    def state(self) -> Future[MatcherState]:
        """The state after the tokens so far. Asking for it starts the work, in the background."""
        self._state = self._state or self._grammar.worker.follow(self._number, self._tokens[:])
        return self._state

    def push(self, token: int) -> None:
        self._tokens.append(token)
        self._state = None

    def pop(self) -> None:
        self._tokens.pop()
        self._state = None

    def close(self) -> None:
        """Stop any work on its behalf, and free its memory."""
        if self._state:
            self._state.cancel()
        self._release()


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the last few."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sandboxes = sandboxes = _Sandboxes(tokenizer)

        def new_grammar(kind: str, source: str) -> _Grammar:
            sandboxes.workers.add(worker := _Worker(sandboxes, kind, source))
            return _Grammar(worker)

        self._grammar = lru_cache(_CACHED_GRAMMARS)(new_grammar)

    def start(self, kind: str, source: str) -> Matcher:
        """A matcher, once it is compiled. `kind` is "json_schema", "regex" or "grammar"."""
        matcher = Matcher(self._grammar(kind, source))
        try:
            while not wait([matcher.state], POLL_SECONDS).done:
                check_cancelled()
            matcher.state.result()
        except BaseException:
            matcher.close()
            raise
        return matcher

    def close(self) -> None:
        self._grammar.cache_clear()
        for worker in list(self._sandboxes.workers):
            worker.close()
        self._sandboxes.server.close()


class _Grammar:
    """A share in a worker, which stops when neither the cache nor a matcher has one."""

    def __init__(self, worker: "_Worker") -> None:
        self.worker = worker
        weakref.finalize(self, worker.stop)


class _Sandboxes:
    """Hands out sandboxes that know the vocabulary. A spare saves a new grammar some 5 ms."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.server = ForkServer(
            "treadle.sandbox.matchers:Matchers",
            lambda: (tokenizer.spellings, list(tokenizer.special_ids), JSON_SPACING),
            _ForcedText(tokenizer).first_tokens,
        )
        self.workers = weakref.WeakSet[_Worker]()
        self._spares: deque[Sandbox] = deque()

    def take(self) -> Sandbox:
        with suppress(IndexError):
            return self._spares.pop()
        return Sandbox(self.server)

    def restock(self) -> None:
        if not self._spares:
            spare = Sandbox(self.server)
            spare.prepare(_WARMUP)
            self._spares.append(spare)


class _Worker:
    """The thread that calls one grammar's sandbox, for each of its replies in turn."""

    def __init__(self, sandboxes: _Sandboxes, kind: str, source: str) -> None:
        self._sandboxes, self._sandbox = sandboxes, sandboxes.take()
        self._kind = kind
        self._compile: Call = "compile", (kind, source)
        self._start: Future[MatcherState] | None = None  # before any token, once that is known
        self._open: set[int] = set()  # the numbers of the replies
        self._followed: set[int] = set()  # of those, the ones that the sandbox has a matcher for
        self._is_closed = False
        # A queue is safe to use from a finalizer.
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="treadle-grammar", daemon=True)
        self._thread.start()

    def open(self, reply: int) -> Future[MatcherState] | None:
        self._open.add(reply)
        return self._start

    def follow(self, reply: int, tokens: "array[int]") -> Future[MatcherState]:
        """Cancelling the future stops the work, even in the middle."""
        future: Future[MatcherState] = Future()
        self._tasks.put(partial(self._fulfil, future, reply, tokens))
        if self._is_closed:
            with suppress(InvalidStateError):
                future.set_exception(closed())
        return future

    def release(self, reply: int) -> None:
        self._open.discard(reply)
        self._tasks.put(partial(self._forget, reply))

    def stop(self) -> None:
        self._tasks.put(None)

    def close(self) -> None:
        self._is_closed = True
        self.stop()
        self._thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
        self._sandbox.close()

    def _fulfil(self, future: Future[MatcherState], reply: int, tokens: "array[int]") -> None:
        is_cancelled.set(lambda: self._is_closed or future.cancelled())
        with suppress(InvalidStateError):  # it was cancelled
            try:
                state = self._state_after(reply, tokens)
            except (RefusedError, SandboxError) as error:
                future.set_exception(_unusable(self._kind, str(error)))
            except Exception as error:
                future.set_exception(error)
            else:
                if not self._start and len(self._sandboxes.workers) > _MAX_KEPT:
                    self._sandbox.close()  # its reply may wait for long, and compiles it again
                future.set_result(state)
                self._start = self._start or future

    def _state_after(self, reply: int, tokens: "array[int]") -> MatcherState:
        is_shared = bool(self._followed - {reply})
        self._followed.add(reply)
        try:
            self._sandbox.prepare(self._compile)
            return MatcherState(*self._sandbox.call("follow", reply, tokens))
        except CrashError:
            self._followed.clear()
            if not is_shared:
                raise
        return self._state_after(reply, tokens)  # other replies may have taken the memory

    def _forget(self, reply: int) -> None:
        is_cancelled.set(lambda: self._is_closed)
        with suppress(TreadleError, RefusedError):  # the next request will meet that itself
            if reply in self._followed:
                self._followed.remove(reply)
                if self._sandbox.is_running:
                    self._sandbox.call("forget", reply)
            if not self._open and self._tasks.empty():
                if not self._start or self._sandbox.private_bytes > _CACHED_BYTES:
                    self._sandbox.close()
                self._sandboxes.restock()


def _unusable(kind: str, message: str) -> TreadleError:
    reason = " ".join(message.split())[:_MAX_MESSAGE]
    return TreadleError(f"the {kind} cannot be used ({reason}); correct or simplify it")


class _ForcedText:
    """Tokenizes text that a grammar forces, for a sandbox, which has no tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def first_tokens(self, text: bytes) -> list[int]:
        """For each mask, llguidance passes all that is still forced, and uses one token of it."""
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
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {
            spelled[0]: token
            for token, spelled in enumerate(self._tokenizer.spellings)
            if len(spelled) == 1 and token not in self._tokenizer.special_ids
        }


def _head(text: bytes, size: int) -> bytes:
    """Its start, in whole characters."""
    return text[:size].decode(errors="ignore").encode()
