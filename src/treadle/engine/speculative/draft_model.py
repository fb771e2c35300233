"""Drafting with a small model of the same vocabulary."""

from collections.abc import Sequence
from time import perf_counter

from treadle.backends.base import Backend
from treadle.backends.sampler import Floats
from treadle.engine.job import Job
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence, common_length
from treadle.engine.speculative.chain import ChainDrafter
from treadle.engine.speculative.costs import MAX_ROWS, Timing
from treadle.engine.speculative.drafter import Drafts, Prices

MAX_CONTEXT = 2048  # tokens that the draft model sees
_LEAST_CONTEXT = 8
_FEW_ROWS = 4  # are read in the step for the first draft, whose time they hardly change
# Reading may take these shares of the spare time, and of the time that the reply is likely to take.
_SPARE_SHARE, _REPLY_SHARE = 0.4, 0.03
_USUAL_REPLY = 128  # tokens


class _Context:
    """What the draft model sees of one reply: its first token, and its last ones."""

    def __init__(self) -> None:
        self.sequence = TokenSequence()
        self.skipped = 0

    def tokens(self, chain: Drafts) -> list[int]:
        tokens = chain.job.tokens
        return tokens[:1] + tokens[1 + self.skipped :] + chain.tokens


class ModelDrafter(ChainDrafter):
    """Drafts with a small model, which has a scheduler and a KV cache of its own.

    The last tokens tell most about the next, so of a long prompt it reads only as many as are
    worth their time.
    """

    def __init__(self, backend: Backend, scheduler: Scheduler, vocabulary: int) -> None:
        """Ids from `vocabulary` up are padding in one of the two models."""
        super().__init__()
        self._backend, self._scheduler, self._vocabulary = backend, scheduler, vocabulary
        self._reach = min(MAX_CONTEXT, backend.resources.length) - MAX_ROWS
        self._contexts: dict[Job, _Context] = {}
        self._row = Timing()  # of each token that it reads
        if self._reach >= _LEAST_CONTEXT:
            self._time_steps()

    def prepare(self, chains: list[Drafts], prices: Prices) -> list[Drafts]:
        """Catch up with each reply, or start again from its last tokens if that takes too long."""
        self._row.fade()
        ready, behind = [], {}
        for chain in chains:
            context = self._contexts.setdefault(chain.job, _Context())
            tokens, affordable = context.tokens(chain), self._affordable(chain, prices, len(chains))
            unread = self._unread(context.sequence, tokens)
            if unread > max(affordable, _LEAST_CONTEXT) or len(tokens) > self._reach:
                if affordable < _LEAST_CONTEXT:
                    continue
                context.skipped = max(0, len(chain.job.tokens) - affordable)
                unread = len(tokens := context.tokens(chain))
            if unread > _FEW_ROWS:
                behind[context.sequence] = tokens[:-1]
            ready.append(chain)
        if behind:
            self._read(behind)
        return ready

    def next_logits(self, chains: Sequence[Drafts]) -> list[Floats | None]:
        contexts = [self._contexts[chain.job] for chain in chains]
        pairs = zip(contexts, chains, strict=True)
        texts = {context.sequence: context.tokens(chain) for context, chain in pairs}
        # With one draft, the model is about to read a token that may be wrong.
        logits = self._run(texts, keeps_fallback=len(chains[0].tokens) == 1)
        return [logits.get(sequence) for sequence in texts]

    def forget(self, job: Job) -> None:
        super().forget(job)
        if context := self._contexts.pop(job, None):
            self._scheduler.forget(context.sequence)

    def warmup(self) -> None:
        self._backend.warmup()

    def close(self) -> None:
        self._backend.close()

    def _time_steps(self) -> None:
        """Time the model while it loads, so that no reply pays to find out that it is too slow."""
        for _ in range(Timing.RUNS):
            sequence = TokenSequence()
            self._read({sequence: [0] * _LEAST_CONTEXT})
            started = perf_counter()
            self._run({sequence: [*sequence.tokens, 0]})
            self._step.record(perf_counter() - started)
            self._scheduler.forget(sequence)

    def _affordable(self, chain: Drafts, prices: Prices, sharers: int) -> int:
        """How many tokens it may read for one reply."""
        reply_seconds = min(chain.generation.room, _USUAL_REPLY) * prices.token
        seconds = min(_SPARE_SHARE * prices.spare / sharers, _REPLY_SHARE * reply_seconds)
        return int(min(seconds / max(self._row.seconds, 1e-9), self._reach // 2))

    def _unread(self, sequence: TokenSequence, tokens: list[int]) -> int:
        """How many of the tokens would have to be run."""
        donors = filter(None, [sequence, sequence.fallback])
        usable = self._scheduler.cache.usable
        return len(tokens) - max(usable(own, common_length(own.tokens, tokens)) for own in donors)

    def _read(self, texts: dict[TokenSequence, list[int]]) -> None:
        """Catch up with many tokens, and time that."""
        started, rows = perf_counter(), sum(self._unread(*pair) for pair in texts.items())
        self._run(texts)
        self._row.record((perf_counter() - started) / max(rows, 1))

    def _run(
        self, texts: dict[TokenSequence, list[int]], keeps_fallback: bool = False
    ) -> dict[TokenSequence, Floats]:
        """Bring each sequence to its tokens. Gives the logits after them."""
        scheduler, logits = self._scheduler, {}
        for sequence, tokens in texts.items():
            scheduler.assign(sequence, tokens)
            if keeps_fallback:
                scheduler.keep_fallback(sequence)
            scheduler.start(sequence)
        while scheduled := scheduler.schedule():
            batch = [sequence.chunk(count, []) for sequence, count in scheduled.items()]
            known = [chunk._replace(tokens=self._known(chunk.tokens)) for chunk in batch]
            rows = iter(self._backend.step(known))
            for (sequence, count), chunk in zip(scheduled.items(), batch, strict=True):
                scheduler.advance(sequence, sequence.cached + count)
                if chunk.outputs:
                    scheduler.pause(sequence)
                    logits[sequence] = next(rows)[: self._vocabulary].copy()
        return logits

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [min(token, self._vocabulary - 1) for token in tokens]
