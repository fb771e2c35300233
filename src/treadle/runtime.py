"""A loaded model: turns requests, once they are checked, into jobs for its engine."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from treadle.checks import check_whole
from treadle.engine.engine import Engine
from treadle.engine.job import Job
from treadle.engine.sampling import Sampling
from treadle.engine.scheduler import Context
from treadle.errors import TreadleError
from treadle.generating import Generations
from treadle.loading import Plan

Prompt = str | Sequence[int]

_WARMUP_TOKENS = 64
_CHARACTERS_PER_TOKEN = 64  # a text with more than this for each place is not even tokenized


class Runtime:
    def __init__(self, plan: Plan) -> None:
        self.length, self.vocabulary = plan.resources.length, plan.graph.width
        self._limiting_flag = (
            "--cache-size" if self.length == plan.options.cache_size else "--length"
        )
        self.generations = Generations(plan)
        self.fingerprint = plan.checkpoint.weights.fingerprint()
        self.state_settings = plan.state_settings
        self.engine = Engine(plan.load_backend())

    def tokens(self, prompt: Any, add_bos: bool | None = None, after: int = 0) -> list[int]:
        """The ids of a prompt that is to follow `after` tokens. Kernels trust them."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise TreadleError(f"a prompt is text or a list of token ids, not {prompt!r:.60}")
        if not prompt:
            raise TreadleError("the prompt is empty; give some text or at least one token id")
        if isinstance(prompt, str):
            if len(prompt) > self.length * _CHARACTERS_PER_TOKEN:
                raise self._too_long(f"{len(prompt)} characters")
            prompt = self.generations.tokenizer.encode(prompt, add_bos, continues=after > 0)
            return self.tokens(prompt, after=after)
        if after + len(prompt) > self.length:
            raise self._too_long(f"{after + len(prompt)} tokens")
        for token in prompt:
            if not isinstance(token, int | Integral) or not 0 <= int(token) < self.vocabulary:
                raise TreadleError(
                    f"{token!r:.60} is not a token id of this model; "
                    f"use whole numbers from 0 to {self.vocabulary - 1}"
                )
        return list(map(int, prompt))

    def job(
        self,
        context: Context,
        sampling: Sampling | None,
        max_tokens: int | None,
        choice: int = 0,
        choices: int = 1,
    ) -> Job:
        check_whole("max_tokens", max_tokens, 0)
        room = self.length - len(context.tokens)
        if not room:
            raise self._too_long(f"{self.length} tokens, with no room for a reply")
        max_tokens = room if max_tokens is None else min(max_tokens, room)
        return Job(
            context, self.generations.start(context.tokens, sampling, max_tokens, choice, choices)
        )

    def warmup(self) -> None:
        context = Context([0] * min(_WARMUP_TOKENS, self.length - 1), is_temporary=True)
        if context.tokens:
            self.engine.run([self.job(context, Sampling(temperature=1, ignore_eos=True), 2)])

    def _too_long(self, size: str) -> TreadleError:
        return TreadleError(
            f"the prompt is too long ({size}) for the limit of {self.length} tokens; "
            f"shorten it, or raise {self._limiting_flag}"
        )
