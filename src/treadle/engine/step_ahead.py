"""The step ahead: a GPU starts on the next decode step while the host deals with the last one."""

from collections.abc import Sequence

from treadle.backends.base import Backend
from treadle.backends.batch import ScheduledChunk, sampled_by
from treadle.backends.kv_cache import PAGE
from treadle.engine.job import Job
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence


class StepAhead:
    """Tells the back end which step is likely to follow, and keeps that work from being wasted.

    To the scheduler, a token that has yet to be sampled is a draft: it gets a slot past the end of
    its sequence, and a recurrent state of its own. So a wrong guess does no harm.
    """

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self._backend, self._scheduler = backend, scheduler
        self._expected: set[TokenSequence] = set()

    def underway(self, scheduled: dict[TokenSequence, int]) -> dict[TokenSequence, int]:
        """Those of the scheduled sequences whose step has been launched already. Call it first."""
        expected, self._expected, self._backend.following = self._expected, set(), ()
        if not self._backend.is_ahead:
            return {}
        return {each: 1 for each in scheduled if each in expected and each.uncached == 1}

    def expect(self, jobs: Sequence[Job], batch: Sequence[ScheduledChunk]) -> None:
        """Name the step after this batch, if it is likely to be one of decode."""
        if not self._backend.runs_ahead or any(chunk.outputs != 1 for chunk in batch):
            return
        following = {}
        for output, (job, chunk) in enumerate(zip(jobs, batch, strict=True)):
            if job.prompt_logits:
                return
            if job.generation and job.generation.room > 1:
                if not self._make_room(job.sequence):
                    return
                following[job.sequence] = _after(chunk, job.sequence, sampled_by(output))
        self._expected, self._backend.following = set(following), list(following.values())

    def _make_room(self, sequence: TokenSequence) -> bool:
        """Reserve memory for one more token. Its page would be evicted for in any case."""
        scheduler, end = self._scheduler, len(sequence.tokens) + 1
        if end % PAGE != 1 and not scheduler.cache.is_recurrent:  # it is in the last token's page
            return True
        while (kind := scheduler.cache.lacking(sequence, end)) is not None:
            if not scheduler.prefix_cache.evict(kind):
                return False
        return scheduler.room_for_drafts(sequence, 1) > 0


def _after(chunk: ScheduledChunk, sequence: TokenSequence, token: int) -> ScheduledChunk:
    """The chunk that goes on from this one by one slot and one position."""
    start, positions = chunk.start + len(chunk.tokens), chunk.rope_positions
    return ScheduledChunk(
        [token],
        start,
        sequence.pages,
        1,
        chunk.next_state,
        sequence.draft_states[0] if sequence.draft_states else chunk.next_state,
        chunk.adapter,
        None if positions is None else [positions[-1] + 1],
    )
