"""Perplexity on a text, and the KL divergence of a model's predictions from a reference's.

The text is cut into windows of equal length. Each is a sequence of its own, and only its second
half is scored, as in `llama-perplexity`.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.job import Job, PromptLogits
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.load.description import ModelSource
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.runtime import Runtime
from treadle.util.files import CACHE_VARIABLE, cache_folder
from treadle.util.progress import progress_bar

WINDOW = 512
_LOGITS_AT_ONCE = 256

Windows = list[list[int]]

# A logit is kept as its distance below the highest. Steps of this size add about 1e-8 to a KL
# divergence, and 16 bits of them reach a probability of 1e-14.
_STEP = np.float32(2**-11)
_FURTHEST = np.iinfo(np.uint16).max


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Predictions:
    """A reference model's logits for each scored token, read back as log-probabilities.

    They wait on disk, so that the reference runs once and never shares memory with another model.
    """

    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self.width = file, width

    def append(self, logits: Floats) -> None:
        logits = logits[: self.width]
        steps = np.ceil((logits.max() - logits) / _STEP)  # upwards, so that no other ties the top
        self._file.write(np.minimum(steps, _FURTHEST).astype(np.uint16).data)

    def __iter__(self) -> Iterator[Floats]:
        self._file.seek(0)
        while row := self._file.read(2 * self.width):
            yield log_softmax(np.frombuffer(row, np.uint16) * -_STEP)


@contextmanager
def temporary_predictions(count: int, width: int) -> Iterator[Predictions]:
    """Room for `count` predictions in the cache folder, as the temporary one may be memory."""
    folder, size = cache_folder(), 2 * count * width
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free, file = shutil.disk_usage(folder).free, TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise TreadleError(
            f"cannot write to {folder} ({error.strerror}); set {CACHE_VARIABLE} to another folder"
        ) from error
    with file:
        if size > free:
            raise TreadleError(
                f"the reference's predictions take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is "
                f"free in {folder}; lower --windows, or set {CACHE_VARIABLE} to another folder"
            )
        yield Predictions(file, width)


@dataclass(frozen=True)
class Quality:
    """One model's results. The last three need a reference."""

    stored_bytes: int
    bytes_per_token: int  # those that a decode step reads: the decoder's and the head's
    windows: int
    tokens: int  # that were scored
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    top_token_agreement: float | None = None


def evaluate(
    models: Sequence[ModelSource],
    text: str,
    options: LoadOptions,
    reference: ModelSource | None = None,
    max_windows: int | None = None,
) -> Iterator[Quality]:
    """The quality of each model, one at a time. All are checked before the first is loaded."""
    plans = [plan_for(model, options) for model in models]
    windows_by_model = [windows_of(plan, text, max_windows) for plan in plans]
    if reference is None:
        yield from map(quality_of, plans, windows_by_model)
        return
    # The flags that change a model are what is being judged, so the reference is spared them.
    plain = replace(options, quant=None, cache_bits=None, lora=None, experts_per_token=None)
    judge = plan_for(reference, plain)
    windows = windows_of(judge, text, max_windows)
    for model, own in zip(models, windows_by_model, strict=True):
        if own != windows:
            raise TreadleError(
                f"{model} and the reference split the text into different tokens; compare forms "
                "of one model, or give both one tokenizer with --tokenizer"
            )
    width = min(plan.model.vocabulary for plan in [judge, *plans])  # formats may pad it
    with temporary_predictions(scored_count(windows), width) as expected:
        _predict(judge, windows, "Running the reference", lambda logits, _: expected.append(logits))
        yield from (quality_of(plan, windows, expected) for plan in plans)


def plan_for(model: ModelSource, options: LoadOptions) -> LoadPlan:
    """A load plan with room for one window, and nothing that only generating needs."""
    options = replace(
        options,
        length=options.length or WINDOW,
        cache_size=options.length or WINDOW,
        max_batch=_LOGITS_AT_ONCE,
        prefix_cache=0,
        draft=None,
    )
    plan = LoadPlan(model, options)
    plan.check_generates()
    plan.check_fit()
    return plan


def windows_of(plan: LoadPlan, text: str, max_windows: int | None) -> Windows:
    """The text's tokens in whole windows. A BOS, if the model expects one, replaces each first."""
    tokenizer, why_not = plan.load_tokenizer()
    if not tokenizer:
        raise TreadleError(why_not)
    tokens, size = tokenizer.encode(text.removesuffix("\n")), plan.resources.length
    if size < 3:
        raise TreadleError(f"a window of {size} has no token to score; raise --length")
    if len(tokens) < size:
        raise TreadleError(
            f"the text has {len(tokens)} tokens, fewer than one window of {size}; "
            "use a longer text, or lower --length"
        )
    bos, starts = tokenizer.encode(""), range(0, len(tokens) - size + 1, size)
    return [bos + tokens[start + len(bos) : start + size] for start in starts[:max_windows]]


def scored_count(windows: Windows) -> int:
    """How many tokens are scored: those that the second half of each window predicts."""
    return sum((len(window) - 1) // 2 for window in windows)


def _predict(
    plan: LoadPlan, windows: Windows, description: str, take: Callable[[Floats, int], None]
) -> None:
    """Calls `take(logits, the token that follows)` along the second half of each window."""

    def watch(window: list[int], position: int, rows: Floats) -> None:
        for logits, token in zip(rows, window[position + 1 :], strict=False):
            take(logits, token)

    runtime = Runtime(plan)
    with closing(runtime), progress_bar(description, len(windows)) as advance:
        for window in map(runtime.tokens, windows):
            second_half = PromptLogits(len(window) // 2, partial(watch, window))
            runtime.engine.run([Job(runtime.sequence(), window[:-1], prompt_logits=second_half)])
            advance(1)


def quality_of(plan: LoadPlan, windows: Windows, expected: Predictions | None = None) -> Quality:
    """Load a model and score its predictions, against those that are expected if there are any."""
    sums: defaultdict[str, float] = defaultdict(float)
    references = iter(expected or ())

    def score(logits: Floats, token: int) -> None:
        ours = log_softmax(logits[: expected.width] if expected else logits)
        sums["loss"] -= float(ours[token])
        if expected:
            theirs = next(references)
            sums["reference loss"] -= float(theirs[token])
            sums["kl"] += float((np.exp(theirs) * (theirs - ours)).sum())
            if theirs.argmax() == ours.argmax():
                sums["agreements"] += 1

    _predict(plan, windows, "Evaluating", score)
    count = scored_count(windows)
    perplexity = np.exp(sums["loss"] / count).item()
    quality = Quality(_stored_bytes(plan), plan.bytes_read(1), len(windows), count, perplexity)
    if not expected:
        return quality
    return replace(
        quality,
        reference_perplexity=np.exp(sums["reference loss"] / count).item(),
        kl=max(sums["kl"] / count, 0.0),  # rounding can take a KL of 0 below it
        top_token_agreement=sums["agreements"] / count,
    )


def _stored_bytes(plan: LoadPlan) -> int:
    """The size of the weights in their files, or of those that `--quant` makes.

    The graph would overstate the first, as some types are widened when they are loaded.
    """
    if plan.options.quant:
        return sum(matrix.nbytes for matrix in ops.matrices(plan.graph))
    return sum(span.size for span in set(plan.checkpoint.weights.spans))
