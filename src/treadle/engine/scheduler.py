"""The scheduler: continuous batching, chunked prefill and preemption. It knows no device."""

import math
from collections.abc import Collection
from itertools import chain, count, takewhile
from operator import attrgetter

from treadle.backends.kv_cache import NO_PAGE, PAGE, WINDOWED
from treadle.engine.cache.manager import STATES, CacheManager
from treadle.engine.cache.prefix_cache import WORTH_A_STEP, PrefixCache
from treadle.engine.images.cache import ImageCache
from treadle.engine.sequence import TokenSequence, common_length
from treadle.text.placeholders import PromptImage

_MAX_PARKED = 256  # sequences that wait for a mask, and leave their place in the batch to others


class Scheduler:
    """Chooses which tokens of which sequences run in each step, and finds memory for them.

    It admits the oldest first, and shares each step among them (see `_share_step`). When memory is
    short, it evicts from the prefix cache, and then preempts idle sequences and the youngest.
    """

    def __init__(
        self,
        cache: CacheManager,
        prefix_cache: PrefixCache,
        token_budget: int,
        max_batch: int,
        turn_ends: Collection[int] = (),
        images: ImageCache | None = None,
    ) -> None:
        """A step has at most `token_budget` tokens, and `max_batch` sequences and outputs."""
        self.cache, self.prefix_cache, self.images = cache, prefix_cache, images
        self.image_needs: list[list[PromptImage]] = []  # of the last step's sequences, oldest first
        self._token_budget, self._max_batch, self._turn_ends = token_budget, max_batch, turn_ends
        # Ordered sets, oldest first.
        self.active: dict[TokenSequence, None] = {}
        self._idle: dict[TokenSequence, None] = {}
        self._arrivals = count()
        self._blocked: TokenSequence | None = None  # by a lack of memory, in the last step

    def assign(self, sequence: TokenSequence, tokens: list[int]) -> None:
        """Change a sequence's tokens, and keep what memory is of use for the new ones."""
        common = common_length(sequence.tokens, tokens)
        sequence.tokens = tokens.copy()
        sequence.images = self.images.spans(tokens) if self.images else None
        self._rewind(sequence, min(common, sequence.first_wanted))

    def start(self, sequence: TokenSequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.active[sequence] = None
        self._idle.pop(sequence, None)

    def pause(self, sequence: TokenSequence) -> None:
        """Stop scheduling a sequence. It keeps its memory until that is needed."""
        self.cache.shorten(sequence, sequence.cached)
        self._idle[sequence] = None
        self.active.pop(sequence, None)

    def resume(self, sequence: TokenSequence) -> None:
        """Schedule a paused sequence again, in the place that it had."""
        self.active = dict.fromkeys(sorted([*self.active, sequence], key=attrgetter("arrival")))
        self._idle.pop(sequence, None)

    def finish(self, sequence: TokenSequence) -> None:
        """Its job has ended. Unless a session holds it, it goes to the prefix cache."""
        sequence.logits_from = None
        self.pause(sequence)
        if sequence.is_temporary:
            del self._idle[sequence]
            self._drop_fallback(sequence)
            self.prefix_cache.insert(sequence)
        if not self.active:
            self.prefix_cache.trim()

    def forget(self, sequence: TokenSequence) -> None:
        """Free all of a sequence's memory."""
        self._preempt(sequence)
        self._drop_fallback(sequence)
        self.active.pop(sequence, None)

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        """An idle copy of a sequence's cached tokens, which shares their memory."""
        self._idle[twin := self._twin(sequence)] = None
        return twin

    def keep_fallback(self, sequence: TokenSequence, slack: int = 0) -> None:
        """Take a snapshot to rewind to, unless the last one is within `slack` tokens."""
        old = sequence.fallback
        reach = self.cache.usable(old, common_length(old.tokens, sequence.tokens)) if old else 0
        if self.cache.needs_snapshots and sequence.cached > reach + slack:
            self._drop_fallback(sequence)
            sequence.fallback = self.fork(sequence)

    def plan_snapshots(self, sequence: TokenSequence) -> None:
        """Snapshot a session's sequence now, and again just before its prompt's end.

        Its job may be given up, and the next one may take the last token back to heal it.
        """
        self.keep_fallback(sequence, WORTH_A_STEP)
        if self.cache.needs_snapshots and sequence.first_wanted > sequence.cached + WORTH_A_STEP:
            sequence.fallback_mark = sequence.first_wanted - 1

    def schedule(self) -> dict[TokenSequence, int]:
        """The sequences of the next step, each with how many of its tokens to run."""
        ready, self._blocked = self._ready(), None
        chunks = dict.fromkeys(ready, 1)
        if any(sequence.uncached > 1 for sequence in ready):
            # Even those that get no rows take their pages, or a younger one could take them first.
            admitted = takewhile(lambda sequence: self._admit(sequence, 0), ready)
            chunks = self._share_step({sequence: ready[sequence] for sequence in admitted})
        scheduled = {}
        for sequence, size in chunks.items():
            if not size:
                continue
            if not self._admit(sequence, size):
                break
            sequence.seeks_prefix = False
            scheduled[sequence] = size
        return scheduled

    def room_for_drafts(self, sequence: TokenSequence, wanted: int) -> int:
        """Reserve memory for draft tokens after a scheduled sequence. Gives how many fit.

        They preempt nothing, but the prefix cache cannot keep them from half of the states.
        """
        length, states = len(sequence.tokens), self.cache.states
        if self.cache.lacking(sequence, length + wanted) is None:
            self.cache.reserve(sequence, length + wanted)
        else:
            wanted = min(wanted, -length % PAGE)
        if not self.cache.is_recurrent:
            return wanted
        while (fitting := self.cache.reserve_draft_states(sequence, wanted)) < wanted:
            is_crowded = 2 * len(self.prefix_cache.entries) > states.count
            if not (is_crowded and self.prefix_cache.evict(STATES)):
                break
        return fitting

    def advance(self, sequence: TokenSequence, end: int, tokens: list[int] | None = None) -> None:
        """Record a step that ran to `end`, drafts included, and any tokens that came of it.

        Those are the sequence's own, either cut short or extended by the right drafts and one more.
        """
        right = end if tokens is None else min(end, len(tokens) - 1)
        if tokens is not None:
            del sequence.tokens[len(tokens) :]
            sequence.tokens += tokens[len(sequence.tokens) :]
        if right < sequence.cached:
            self._rewind(sequence, right)
            if self.cache.needs_snapshots:
                sequence.fallback_mark = right  # it may well be rewound here again
        elif self.cache.can_advance(sequence, right, end):  # not if a ban cut into a prefill
            self.cache.advance(sequence, right, has_wrong_draft=right < end)
            if right == sequence.fallback_mark:
                self.keep_fallback(sequence)
            if right in sequence.marks:
                sequence.marks.remove(right)
                self.prefix_cache.insert(self._twin(sequence))

    def make_room(self, sequence: TokenSequence, cached: int) -> bool:
        """Get a new sequence its first tokens' memory, for the caller to fill and advance."""
        sequence.pages[WINDOWED] = [NO_PAGE] * self.cache.first_page(WINDOWED, cached)
        return self._reserve(sequence, cached)

    def _twin(self, sequence: TokenSequence) -> TokenSequence:
        twin = TokenSequence(sequence.adapter, tokens=sequence.tokens[: sequence.cached])
        twin.images = sequence.images
        self.cache.share(sequence, twin, sequence.cached)
        return twin

    def _rewind(self, sequence: TokenSequence, length: int) -> None:
        self.cache.shorten(sequence, length)
        sequence.seeks_prefix, sequence.marks, sequence.fallback_mark = True, set(), 0

    def _drop_fallback(self, sequence: TokenSequence) -> None:
        if sequence.fallback:
            self._preempt(sequence.fallback)
            sequence.fallback = None

    def _ready(self) -> dict[TokenSequence, int]:
        """The oldest that can run, each with the fewest tokens that lead to a reply through it.

        That is the rest of its own prompt, or of another's that waits to share its start.
        """
        oldest: list[TokenSequence] = []
        parked: list[TokenSequence] = []
        for sequence in self.active:
            (parked if sequence.is_parked else oldest).append(sequence)
            if len(oldest) == self._max_batch or len(parked) > _MAX_PARKED:
                break
        ready: dict[TokenSequence, int] = {}
        self.image_needs = []
        for sequence in oldest:
            if sequence.seeks_prefix:
                self.prefix_cache.adopt(sequence, chain(oldest, parked, self._idle))
                if leader := self.prefix_cache.leader(sequence, ready):
                    ready[leader] = min(ready[leader], sequence.uncached)
                    continue
            if not self._awaits_image(sequence):
                ready[sequence] = sequence.uncached
            if sequence is self._blocked:  # looking further would most likely be in vain
                break
        return ready

    def _awaits_image(self, sequence: TokenSequence) -> bool:
        """Whether an image that its next chunk may reach has no rows yet. Notes all that it may."""
        if not (self.images and sequence.images):
            return False
        if needed := sequence.images.between(sequence.cached, sequence.cached + self._token_budget):
            self.image_needs.append(needed)
        return any(image.key not in self.images.rows for image in needed)

    def _share_step(self, remaining: dict[TokenSequence, int]) -> dict[TokenSequence, int]:
        """How many tokens each runs, when there are prompts to prefill in chunks.

        Decoding comes first. The oldest prompt then has half of the rest, so it cannot starve, and
        the other half goes to the shortest, so a newcomer need not wait for a long one. No chunk
        ends within a bidirectional image: at one, the oldest prompt takes its rows before all else.
        """
        chunks = dict.fromkeys(remaining, 0)
        prompts = [sequence for sequence in remaining if sequence.uncached != 1]
        # The fewest tokens that take the oldest any further, if it stands at such an image.
        least = len(prompts[0].uncut(prompts[0].cached + 1)) if prompts else 0
        decoders = [each for each in remaining if each.uncached == 1][: self._token_budget - least]
        chunks |= dict.fromkeys(decoders, 1)
        decoding = len(decoders)
        rows, outputs = self._token_budget - decoding, self._max_batch - decoding

        def extend(sequence: TokenSequence, most_rows: int, most_outputs: int) -> None:
            nonlocal rows, outputs
            if not chunks[sequence] and sequence.seeks_prefix and sequence.is_temporary:
                self.prefix_cache.mark_prompt(sequence, self._turn_ends)
            start = sequence.cached + chunks[sequence]
            first_output = max(start, sequence.first_wanted)
            marks = (n for n in (*sequence.marks, sequence.fallback_mark) if n > sequence.cached)
            stops = [mark for mark in marks if not sequence.uncut(mark)]
            end = min(start + most_rows, first_output + most_outputs, len(sequence.tokens), *stops)
            end = max(start, sequence.uncut(end).start)
            chunks[sequence] = end - sequence.cached
            rows -= end - start
            outputs -= max(0, end - first_output)

        for sequence in prompts[:1]:
            extend(sequence, max(least, math.ceil(rows / 2)), math.ceil(outputs / 2))
        for sequence in sorted(prompts, key=remaining.__getitem__):
            if rows:
                extend(sequence, rows, outputs)
        return chunks

    def _admit(self, sequence: TokenSequence, size: int) -> bool:
        """Get it the memory to run so many tokens, or note that it is blocked."""
        if not (fits := self._reserve(sequence, sequence.cached + size)):
            self._blocked = sequence
        return fits

    def _reserve(self, sequence: TokenSequence, end: int) -> bool:
        while (kind := self.cache.lacking(sequence, end)) is not None:
            if not (self.prefix_cache.evict(kind) or self._preempt_for(sequence, kind)):
                return False
        self.cache.reserve(sequence, end)
        return True

    def _preempt_for(self, needy: TokenSequence, kind: int) -> bool:
        younger = takewhile(lambda sequence: sequence is not needy, reversed(self.active))
        others = filter(attrgetter("has_memory"), chain(self._idle, younger))
        holders = [each for each in others if self.cache.held(each, kind)]
        # Preempting a sharer frees nothing until the last one goes; only the oldest cannot wait.
        sharer = holders[0] if holders and needy is next(iter(self.active)) else None
        if victim := next(iter(self.cache.owners(holders, kind)), sharer):
            self._preempt(victim)
        return victim is not None

    def _preempt(self, sequence: TokenSequence) -> None:
        """Take a sequence's memory. Its tokens are recomputed when it next runs."""
        self.cache.shorten(sequence, 0)
        sequence.seeks_prefix = True
        self._idle.pop(sequence, None)
