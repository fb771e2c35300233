"""A sequence of tokens, and the memory that it holds."""

from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from treadle.backends.batch import ScheduledChunk
from treadle.backends.kv_cache import BLANK_STATE, NO_PAGE, PAGE_KINDS
from treadle.engine.images.spans import ImageSpans

_BLOCK = 512


@dataclass(eq=False)
class TokenSequence:
    """A list of tokens, with the pages of the KV cache and the recurrent state that hold them.

    It can be preempted at any time: its memory is taken away, and later recomputed.
    """

    adapter: int = 0
    is_temporary: bool = False  # nobody asks for it again once its job has ended
    tokens: list[int] = field(default_factory=list)
    pages: list[list[int]] = field(default_factory=lambda: [[] for _ in PAGE_KINDS])
    cached: int = 0  # how many of the tokens are in the pages and the state
    # Recurrent states: after the cached tokens, and for the coming step to write.
    state: int = BLANK_STATE
    next_state: int = BLANK_STATE
    draft_states: list[int] = field(default_factory=list)  # for it to write before each draft
    seeks_prefix: bool = True  # in other sequences, until it next runs
    marks: set[int] = field(default_factory=set)  # lengths at which a snapshot is wanted
    fallback: "TokenSequence | None" = None  # its own snapshot to go back to, which is evicted last
    fallback_mark: int = 0  # a length at which to replace that
    is_parked: bool = False  # it keeps its memory, but takes no step until a mask has come
    arrival: int = 0  # its place in the order of service
    logits_from: int | None = (
        None  # the first token whose logits are wanted, if not only the last's
    )
    images: ImageSpans | None = None  # among its tokens

    @property
    def states(self) -> list[int]:
        own = self.state, self.next_state, *self.draft_states
        return [state for state in own if state != BLANK_STATE]

    @property
    def uncached(self) -> int:
        """How many of its tokens have yet to be run."""
        return len(self.tokens) - self.cached

    @property
    def has_memory(self) -> bool:
        return self.cached > 0 or self.next_state != BLANK_STATE or any(self.pages)

    @property
    def first_wanted(self) -> int:
        """The first token whose logits are wanted. It and all later ones have to be run."""
        return max(0, len(self.tokens) - 1) if self.logits_from is None else self.logits_from

    def held(self, kind: int) -> list[int]:
        return [page for page in self.pages[kind] if page != NO_PAGE]

    def uncut(self, slot: int) -> range:
        """The slots that must run together if a chunk would end here; none, where it may."""
        return self.images.uncut(slot) if self.images else range(slot, slot)

    def position(self, slot: int) -> int:
        """The RoPE position of a text token."""
        return self.images.position(slot) if self.images else slot

    def chunk(self, count: int, drafts: list[int]) -> ScheduledChunk:
        """Its next `count` tokens, and any drafts after its last, as its share of a step."""
        end = self.cached + count
        outputs = max(0, end - max(self.cached, self.first_wanted)) + len(drafts)
        tokens, states = self.tokens[self.cached : end] + drafts, (self.state, self.next_state)
        snapshots = self.draft_states[: len(drafts)]
        chunk = ScheduledChunk(
            tokens, self.cached, self.pages, outputs, *states, self.adapter, snapshots=snapshots
        )
        return self.images.applied(chunk) if self.images else chunk


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens two lists start with in common."""
    shorter = min(len(first), len(second))
    for start in range(0, shorter, _BLOCK):
        if (ours := first[start : start + _BLOCK]) != (theirs := second[start : start + _BLOCK]):
            return next(compress(count(start), map(ne, ours, theirs)), shorter)
    return shorter
