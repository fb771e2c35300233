"""One step of continuous batching: schedule the jobs, run the model, and record the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import perf_counter

from treadle.backends.base import Backend, Outcomes, SampleSpec
from treadle.backends.batch import ScheduledChunk
from treadle.backends.sampler import sample_step
from treadle.engine.job import Job
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative.draft_head import HeadDrafter
from treadle.engine.speculative.speculation import Speculation
from treadle.engine.step_ahead import StepAhead
from treadle.errors import TreadleError, closed
from treadle.text.placeholders import before_images

# The next step waits for masks this long, or this share of the last one, and goes without the rest.
_MASK_SECONDS, _MASK_SHARE = 0.002, 0.1
_LONE_ENCODING_SECONDS = 0.02  # with no batch to run, between looks for new requests


@dataclass(frozen=True)
class Status:
    """How busy the engine is."""

    running: int
    waiting: int  # for memory or for a place in the batch
    pages: int
    pages_in_use: int
    pages_remembered: int  # of those, in the prefix cache; they are evicted when needed
    is_healthy: bool  # the last step did not fail, and no worker is lost


class _UnwantedError(Exception):
    """Cuts a step short."""


class EngineCore:
    """Holds the running jobs, and takes them a step further. It is for the engine's thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        speculation: Speculation | None = None,
        head: HeadDrafter | None = None,
    ) -> None:
        self.backend, self.scheduler, self._speculation = backend, scheduler, speculation
        self._head = head  # it needs the features that each of the model's steps gives
        self._ahead = StepAhead(backend, scheduler)
        self._jobs: dict[TokenSequence, Job] = {}
        self._parked: dict[Job, None] = {}  # an ordered set of those that wait for a mask
        self.has_failed = False
        self.wake: Callable[[], object] = lambda: None  # asks for a step, from any thread

    def add_all(self, jobs: Sequence[Job]) -> None:
        """Add jobs. One that cannot be added fails alone."""
        for job in jobs:
            try:
                self.add(job)
            except BaseException as error:
                self.remove(job, error)
                job.end(error)

    def add(self, job: Job) -> None:
        """Hand a job's sequence to the scheduler, or end the job if it needs no step."""
        sequence = job.sequence
        if sequence in self._jobs:
            return job.end(still_generating())
        if job.logits is not None and not job.is_complete:
            job.cached_tokens = len(job.tokens)
            job.accept(job.logits[None])
        if job.is_complete:
            return job.end()
        self._jobs[sequence] = job
        sequence.logits_from = job.logits_from
        self.scheduler.assign(sequence, job.tokens)
        if not sequence.is_temporary:
            self.scheduler.plan_snapshots(sequence)
        self.scheduler.start(sequence)
        self._report(job)

    def resume(self, job: Job) -> None:
        if job.is_paused and not job.finished:
            job.is_paused = False
            self.scheduler.resume(job.sequence)

    def remove(self, job: Job, error: BaseException | None = None) -> None:
        """End a job that is complete, cancelled or failed."""
        if self._jobs.get(job.sequence) is job:
            del self._jobs[job.sequence]
            self._unpark(job)
            if error or job.error:
                self.scheduler.forget(job.sequence)
            else:
                self.scheduler.finish(job.sequence)
            if self._speculation:
                self._speculation.forget(job)
            job.end(error)

    def fail_all(self, error: BaseException) -> None:
        self.has_failed = True
        for job in list(self._jobs.values()):
            self.remove(job, error)

    def status(self) -> Status:
        """How busy the engine is. Any thread may ask, as it reads sizes and copies at once."""
        pools, jobs = self.scheduler.cache.pools, list(self._jobs.values())
        entries = list(self.scheduler.prefix_cache.entries)
        waiting = sum(job.sequence.seeks_prefix for job in jobs)
        kept = [{page for each in entries for page in each.held(kind)} for kind in pools]
        return Status(
            running=len(jobs) - waiting,
            waiting=waiting,
            pages=sum(pool.count for pool in pools.values()),
            pages_in_use=sum(len(pool.users) for pool in pools.values()),
            pages_remembered=sum(map(len, kept)),
            is_healthy=not self.has_failed and self.backend.is_intact,
        )

    def warmup(self) -> None:
        self.backend.warmup()
        if self._speculation:
            self._speculation.warmup()

    def close(self) -> None:
        self.fail_all(closed())
        self.backend.close()
        if self.scheduler.images:
            self.scheduler.images.close()
        if self._speculation:
            self._speculation.close()

    def step(self) -> bool:
        """Run a batch, and then work on any images for as long. False if there was no work."""
        started = perf_counter()
        has_run = self._step_model()
        if not (images := self.scheduler.images):
            return has_run
        seconds = perf_counter() - started if has_run else _LONE_ENCODING_SECONDS
        return images.encode(self.scheduler.image_needs, seconds, self.wake) or has_run

    def _step_model(self) -> bool:
        """Schedule a batch, run the model on it and record the outcome. False if none could run."""
        for job in [job for job in self._parked if job.settle(deadline=0)]:
            self._unpark(job)
            self._report(job)
        if not (scheduled := self.scheduler.schedule()):
            return False
        # A step that is under way is finished first. Newcomers and drafts wait for the next.
        underway = self._ahead.underway(scheduled)
        others_wait, scheduled = 0 < len(underway) < len(scheduled), underway or scheduled
        jobs = [self._jobs[sequence] for sequence in scheduled]
        is_decode = all(job.sequence.uncached == 1 and not job.prompt_logits for job in jobs)
        speculation = self._speculation if is_decode else None
        drafts = self._drafts(speculation, jobs, is_underway=bool(underway))
        if underway and any(drafts):
            others_wait, drafts = True, [[] for _ in jobs]
        batch = [
            sequence.chunk(size, own)
            for (sequence, size), own in zip(scheduled.items(), drafts, strict=True)
        ]
        if not others_wait:
            self._ahead.expect(jobs, batch)
        started = perf_counter()
        try:
            outcomes = self._run(jobs, batch)
        except _UnwantedError:  # it has written nothing that counts yet
            return True
        seconds = perf_counter() - started
        if speculation:
            speculation.record(len(jobs), sum(map(len, drafts)), seconds)

        deadline = perf_counter() + max(_MASK_SECONDS, _MASK_SHARE * seconds)
        for job, chunk, own in zip(jobs, batch, drafts, strict=True):
            self._record(job, chunk, outcomes[: chunk.outputs], own, deadline)
            outcomes = outcomes[chunk.outputs :]
        self.has_failed = False
        for job in sorted(jobs, key=attrgetter("is_settled"), reverse=True):
            if not job.is_settled and job.settle(deadline):  # while masks keep coming, wait on
                deadline = max(deadline, perf_counter() + _MASK_SECONDS)
            self._report(job)
        return True

    def _record(
        self,
        job: Job,
        chunk: ScheduledChunk,
        outcomes: Outcomes,
        drafts: list[int],
        deadline: float,
    ) -> None:
        if job.cached_tokens is None:
            job.cached_tokens = chunk.start
        sequence, end = job.sequence, chunk.start + len(chunk.tokens)
        if chunk.outputs:
            job.accept(outcomes, drafts, deadline)
            sequence.logits_from = job.logits_from
        has_sampled = job.generation and end >= len(sequence.tokens)
        self.scheduler.advance(sequence, end, job.tokens if has_sampled else None)

    def _drafts(
        self, speculation: Speculation | None, jobs: Sequence[Job], is_underway: bool
    ) -> list[list[int]]:
        if not speculation:
            return [[] for _ in jobs]
        drafts = speculation.propose(jobs, self.backend.resources.outputs - len(jobs), is_underway)
        # An n-gram may quote an image's placeholders, which no back end can read as tokens.
        drafts = [before_images(own) for own in drafts]
        return [
            own and own[: self.scheduler.room_for_drafts(job.sequence, len(own))]
            for job, own in zip(jobs, drafts, strict=True)
        ]

    def _run(self, jobs: Sequence[Job], batch: Sequence[ScheduledChunk]) -> Outcomes:
        def check_in() -> None:
            if all(job.is_cancelled for job in jobs):
                raise _UnwantedError

        self.backend.check_in = check_in
        specs: list[SampleSpec | None] = []
        for job, chunk in zip(jobs, batch, strict=True):
            if self.backend.has_sampler:
                drafts = chunk.tokens[job.sequence.uncached :]
                specs += job.sample_specs(chunk.outputs, drafts)
            else:
                specs += [None] * chunk.outputs
        if self._head:
            return self._head.run_model(jobs, batch, specs)
        return sample_step(self.backend, batch, specs)

    def _report(self, job: Job) -> None:
        """End the job, or park or pause it if it has to wait, and tell its readers."""
        if job.is_complete:
            return self.remove(job)
        if not job.is_settled:
            self._parked[job] = None
            job.sequence.is_parked = True
            if pending := job.pending:
                pending.add_done_callback(lambda _: self.wake())
        elif job.is_far_ahead:
            job.is_paused = True
            self.scheduler.pause(job.sequence)
        if job.pieces or job.is_paused:  # its reader may have just taken them all
            job.notify()

    def _unpark(self, job: Job) -> None:
        self._parked.pop(job, None)
        job.sequence.is_parked = False


def still_generating() -> TreadleError:
    return TreadleError("the session is still generating; finish or close that stream first")
