"""Loading what a plan names, and putting an engine together from it."""

from typing import TYPE_CHECKING

from treadle.backends import Backend
from treadle.engine.batcher import Batcher
from treadle.engine.cache.manager import Cache
from treadle.engine.cache.prefix_cache import Prefixes
from treadle.engine.engine import Engine
from treadle.engine.scheduler import Scheduler
from treadle.engine.speculative.draft_model import ModelDrafter
from treadle.engine.speculative.drafter import Drafter
from treadle.engine.speculative.ngrams import NgramDrafter
from treadle.engine.speculative.speculation import MOST_DRAFTING_JOBS, Speculation
from treadle.errors import TreadleError
from treadle.load.plan import Plan

if TYPE_CHECKING:
    from treadle.text import Tokenizer

_PROBE = "The 3 looms' treadles,\n  naïvely: 织布机 weave()"


def start_engine(plan: Plan, tokenizer: "Tokenizer | None", speculates: bool) -> Engine:
    if plan.draft:
        _check_vocabularies(tokenizer, plan.draft.load_tokenizer()[0])
    backend = plan.load_backend()
    try:
        drafter = _drafter(plan) if speculates else None
    except BaseException:
        backend.close()
        raise
    scheduler = _scheduler(plan, backend, tokenizer.end_ids if tokenizer else frozenset())
    # Unasked, drafts must cost next to nothing, and in a small model's batch they may not.
    most_jobs = 1 if plan.options.draft == "auto" else MOST_DRAFTING_JOBS
    speculation = Speculation(drafter, scheduler.cache.is_recurrent, most_jobs) if drafter else None
    return Engine(Batcher(backend, scheduler, speculation))


def _drafter(plan: Plan) -> Drafter | None:
    if not plan.draft:
        return NgramDrafter() if plan.drafts_ngrams else None
    small = plan.draft.load_backend()
    vocabulary = min(small.vocabulary, plan.graph.width)
    return ModelDrafter(small, _scheduler(plan.draft, small), vocabulary)


def _scheduler(plan: Plan, backend: Backend, turn_ends: frozenset[int] = frozenset()) -> Scheduler:
    resources, footprint = plan.resources, plan.footprint
    cache = Cache(resources.pages, backend.window, resources.states, backend.copy_page)
    prefixes = Prefixes(cache, plan.prefix_bytes, [*footprint.pages, footprint.state])
    return Scheduler(cache, prefixes, resources.rows, resources.outputs, turn_ends)


def _check_vocabularies(ours: "Tokenizer | None", theirs: "Tokenizer | None") -> None:
    if ours and theirs and ours.encode(_PROBE, False) != theirs.encode(_PROBE, False):
        raise TreadleError(
            "the draft model has another vocabulary; use one of the same family, or --draft ngram"
        )
