"""A loaded model: turns requests, once they are checked, into jobs for its engine."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, DeviceBackend
from treadle.backends.draft_head import warm_up_head
from treadle.engine.cache.manager import CacheManager
from treadle.engine.cache.prefix_cache import PrefixCache
from treadle.engine.core import EngineCore
from treadle.engine.encoder import EncoderScheduler
from treadle.engine.engine import Engine
from treadle.engine.generation_factory import GenerationFactory
from treadle.engine.images.cache import ImageCache
from treadle.engine.job import Job, PromptLogits
from treadle.engine.sampling.logprobs import Logprobs, logprobs_of
from treadle.engine.sampling.params import Sampling, checked
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative.draft_head import HeadDrafter
from treadle.engine.speculative.draft_model import ModelDrafter
from treadle.engine.speculative.drafter import Drafter
from treadle.engine.speculative.ngrams import NgramDrafter
from treadle.engine.speculative.speculation import MAX_DRAFTING_JOBS, Speculation
from treadle.errors import TooLongError, TreadleError
from treadle.formats.identity import ModelFiles
from treadle.load import torchrun
from treadle.load.description import ModelSource
from treadle.load.plan import LoadPlan
from treadle.options import USUAL_ADAPTER, LoadOptions
from treadle.text.placeholders import Placeholder, image_runs
from treadle.text.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer
from treadle.util.checks import check_whole

Prompt = str | Sequence[int]
Lora = str | Literal[False] | None  # an adapter's name, none, or the usual one

_log = logging.getLogger("treadle")

_WARMUP_TOKENS = 64
_PROBE = "The 3 looms' treadles,\n  naïvely: 织布机 weave()"  # to compare two vocabularies by


class Runtime:
    """What `LLM` and its sessions share: the engine, the tokenizer, and the checks of requests."""

    def __init__(self, plan: LoadPlan, speculates: bool = True) -> None:
        self.length, self.vocabulary = plan.resources.length, plan.model.vocabulary
        self._limiting_flag = (
            "--cache-size" if self.length == plan.options.cache_size else "--length"
        )
        self.generations = GenerationFactory(
            *plan.load_tokenizer(),
            plan.model.vocabulary,
            plan.checkpoint.config,
            plan.checkpoint.generation_config,
        )
        self.model_files = ModelFiles(plan.identity, plan.resources.threads)
        self._state_settings, self._adapter_prints = plan.state_settings, plan.adapter_prints
        self.adapters = {name: number for number, name in enumerate(plan.adapter_names, 1)}
        self._images = ImageCache(plan.vision, plan.prefix_bytes) if plan.vision else None
        self._why_no_images = plan.vision_status
        if tokenizer := self.generations.optional_tokenizer:
            tokenizer.use_images(plan.vision, plan.vision_status)
        self.engine = start_engine(plan, tokenizer, speculates, self._images)

    @property
    def images(self) -> ImageCache:
        if not self._images:
            raise TreadleError(self._why_no_images)
        return self._images

    def state_settings(self, sequence: TokenSequence, tokens: list[int]) -> str:
        """All besides the model's weights that a sequence's memory of these tokens depends on."""
        tower = self.images.encoder.identity if image_runs(tokens) else ""
        return self._state_settings + self._adapter_prints[sequence.adapter] + tower

    def sequence(self, lora: Lora = None, is_temporary: bool = True) -> TokenSequence:
        """A new sequence under an adapter."""
        if lora is False:
            return TokenSequence(0, is_temporary)
        if lora is None:
            return TokenSequence(self.adapters.get(USUAL_ADAPTER, 0), is_temporary)
        if not isinstance(lora, str) or lora not in self.adapters:
            remedy = f"use {', '.join(self.adapters)}" if self.adapters else "load it with --lora"
            raise TreadleError(f"there is no LoRA adapter called {lora!r:.60}; {remedy}")
        return TokenSequence(self.adapters[lora], is_temporary)

    def check_size(self, characters: int = 0, tokens: int = 0) -> None:
        """Refuse a prompt that cannot fit."""
        if characters > self.length * CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters} characters")
        if tokens > self.length:
            raise self._too_long(f"{tokens} tokens")

    def tokens(self, prompt: Any, add_bos: bool | None = None, after: int = 0) -> list[int]:
        """The ids of a prompt that is to follow `after` tokens. Kernels trust them."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise TreadleError(f"a prompt is text or a list of token ids, not {prompt!r:.60}")
        if not prompt:
            raise TreadleError("the prompt is empty; give some text or at least one token id")
        if isinstance(prompt, str):
            self.check_size(len(prompt))
            prompt = self.generations.tokenizer.encode(prompt, add_bos, continues=after > 0)
            return self.tokens(prompt, after=after)
        self.check_size(tokens=after + len(prompt))
        for token in prompt:
            is_known = isinstance(token, int | Integral) and 0 <= int(token) < self.vocabulary
            if not (is_known or isinstance(token, Placeholder)):
                raise TreadleError(
                    f"{token!r:.60} is not a token id of this model; "
                    f"use whole numbers from 0 to {self.vocabulary - 1}"
                )
        tokens = [token if isinstance(token, Placeholder) else int(token) for token in prompt]
        if runs := image_runs(tokens):
            self.engine.check()  # before a photo is decoded
            self.images.check(dict.fromkeys(run.token.image for run in runs))
        return tokens

    def job(
        self,
        sequence: TokenSequence,
        prompt: list[int],
        sampling: Sampling | None,
        max_tokens: int | None,
        choice: int = 0,
        choices: int = 1,
    ) -> Job:
        """A job that continues a prompt, with its settings checked."""
        self.engine.check()  # before a grammar's processes are started
        check_whole("max_tokens", max_tokens, 0)
        room = self.length - len(prompt)
        if not room:
            raise self._too_long(f"{self.length} tokens, with no room for a reply")
        max_tokens = room if max_tokens is None else min(int(max_tokens), room)
        generation = self.generations.start(prompt, sampling, max_tokens, choice, choices)
        return Job(sequence, prompt, generation)

    def score_prompt(self, job: Job, prompt: list[int], sampling: Sampling | None) -> None:
        """Have the job work out each token's log-probability, even one that healing took off."""
        if image_runs(prompt):
            raise TreadleError("an image's tokens have no probability; leave out prompt_logprobs")
        scores: list[Logprobs] = []
        alternatives = checked(sampling).logprobs or 0

        def score(first: int, rows: NDArray[np.float32]) -> None:
            for logits, token in zip(rows, prompt[first + 1 : first + 1 + len(rows)], strict=False):
                size = max(self.generations.vocabulary, token + 1)
                scores.append(logprobs_of(logits[:size], token, alternatives))

        job.prompt_logits, job.prompt_logprobs = PromptLogits(0, score), scores

    def warmup(self) -> None:
        self.engine.call(EngineCore.warmup)
        if prompt := [0] * min(_WARMUP_TOKENS, self.length - 1):
            sequence, sampling = TokenSequence(), Sampling(temperature=1, ignore_eos=True)
            self.engine.run([self.job(sequence, prompt, sampling, 2)])
            self.engine.abandon(sequence)
        if tokenizer := self.generations.optional_tokenizer:
            with suppress(TreadleError):  # each chat will be told why
                tokenizer.encode_chat([{"role": "user", "content": "Hello"}])

    def close(self) -> None:
        if self.engine.close():
            self.generations.close()
            self.model_files.close()

    def _too_long(self, size: str) -> TreadleError:
        return TooLongError(
            f"the prompt is too long ({size}) for the limit of {self.length} tokens; "
            f"shorten it, or raise {self._limiting_flag}"
        )


def follow_if_asked(model: ModelSource | None, options: LoadOptions) -> None:
    """Under torchrun, all ranks but the first become its workers here, and never return."""
    if torchrun.is_follower(options):
        from treadle.parallel.worker import follow_torchrun

        follow_torchrun(model, options)


def load_backend(plan: LoadPlan, with_head: bool = False) -> Backend:
    """Read the weights into the device's back end, or into those of several processes."""
    plan.check_fit()
    backend: Backend
    first, *others = plan.device_map.shares
    if with_head:
        backend = plan.backend(first.graph, plan.resources, heads=first.heads)
    elif not others:
        backend = plan.backend(plan.graph, plan.resources)
    else:
        from treadle.parallel.backend import ParallelBackend

        backend = ParallelBackend(plan, plan.device_map, plan.resources)
    try:
        plan.sources.check()
        if with_head and isinstance(backend, DeviceBackend):
            warm_up_head(backend, len(first.heads))
    except BaseException:
        backend.close()
        raise
    return backend


def start_engine(
    plan: LoadPlan, tokenizer: Tokenizer | None, speculates: bool, images: ImageCache | None = None
) -> Engine:
    """Load the model and any draft model or head, and start the engine's thread."""
    if plan.draft:
        _check_vocabularies(tokenizer, plan.draft.load_tokenizer()[0])
    with_head = _load_with_head(plan) if speculates else None
    backend, head = with_head or load_backend(plan), None
    scheduler = _scheduler(plan, backend, tokenizer.end_ids if tokenizer else frozenset(), images)
    if plan.head and isinstance(with_head, DeviceBackend):
        head = HeadDrafter(with_head, scheduler, plan.head, plan.model.vocabulary)
    try:
        drafter = head or (_drafter(plan) if speculates else None)
    except BaseException:
        backend.close()
        raise
    # Unasked, drafts must cost next to nothing, and in a small model's batch they may not.
    most_jobs = 1 if plan.options.draft == "auto" and not head else MAX_DRAFTING_JOBS
    speculation = Speculation(drafter, most_jobs) if drafter else None
    return Engine(EngineCore(backend, scheduler, speculation, head))


def _load_with_head(plan: LoadPlan) -> Backend | None:
    """The model with its draft head. None if it has none, or one fails that was not asked for."""
    if plan.head_status:
        _log.info("Draft head: %s", plan.head_status)
    try:
        return load_backend(plan, with_head=True) if plan.head else None
    except TreadleError as error:
        if plan.options.draft != "auto":
            raise
        _log.warning("The draft head failed to load, so it is left out: %s", error)
        return None


def _drafter(plan: LoadPlan) -> Drafter | None:
    if not plan.draft:
        return NgramDrafter(remembers=plan.prefix_bytes > 0) if plan.drafts_ngrams else None
    small = load_backend(plan.draft)
    vocabulary = min(plan.draft.model.vocabulary, plan.model.vocabulary)
    return ModelDrafter(small, _scheduler(plan.draft, small), vocabulary)


def _scheduler(
    plan: LoadPlan,
    backend: Backend,
    turn_ends: frozenset[int] = frozenset(),
    images: ImageCache | None = None,
) -> Scheduler:
    resources, footprint = plan.resources, plan.footprint
    cache = CacheManager(resources.pages, backend.window, resources.states, backend.copy_page)
    prefix_cache = PrefixCache(cache, plan.prefix_bytes, [*footprint.pages, footprint.state])
    if plan.is_encoder:
        return EncoderScheduler(cache, prefix_cache, plan.step_tokens, resources.outputs)
    return Scheduler(cache, prefix_cache, resources.rows, resources.outputs, turn_ends, images)


def _check_vocabularies(ours: Tokenizer | None, theirs: Tokenizer | None) -> None:
    if ours and theirs and ours.encode(_PROBE, False) != theirs.encode(_PROBE, False):
        raise TreadleError(
            "the draft model has another vocabulary; use one of the same family, or --draft ngram"
        )
