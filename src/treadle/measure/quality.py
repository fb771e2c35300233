"""How well a model predicts a text, and how far its predictions are from a reference's."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.job import Job, Watch
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.load.description import ModelSource
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.runtime import Runtime
from treadle.util.files import CACHE_VARIABLE, cache_folder
from treadle.util.progress import progress_bar

# A logit is kept as its distance below the highest. Steps of this size add about 1e-8 to a KL
# divergence, and 16 bits of them reach a probability of 1e-14.
_STEP = np.float32(2**-11)
_FURTHEST = np.iinfo(np.uint16).max


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Predictions:
    """On disk, so that the reference runs once and never shares memory with another model."""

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
    """In the cache folder, because the system's temporary one may be memory."""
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


WINDOW = 512
_LOGITS_AT_ONCE = 256

Windows = list[list[int]]


@dataclass(frozen=True)
class Quality:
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
    most_windows: int | None = None,
) -> Iterator[Quality]:
    """For each model in turn. All are checked before the first is loaded."""
    plans = [plan_for(model, options) for model in models]
    cuts = [windows_of(plan, text, most_windows) for plan in plans]
    if reference is None:
        yield from map(quality_of, plans, cuts)
        return
    # The flags that change a model are what is being judged, so the reference is spared them.
    plain = replace(options, quant=None, cache_bits=None, lora=None, experts_per_token=None)
    judge = plan_for(reference, plain)
    windows = windows_of(judge, text, most_windows)
    for model, cut in zip(models, cuts, strict=True):
        if cut != windows:
            raise TreadleError(
                f"{model} and the reference split the text into different tokens; compare forms "
                "of one model, or give both one tokenizer with --tokenizer"
            )
    width = min(plan.graph.width for plan in [judge, *plans])  # formats pad a vocabulary
    with temporary_predictions(scored_count(windows), width) as expected:
        _predict(judge, windows, "Running the reference", lambda logits, _: expected.append(logits))
        yield from (quality_of(plan, windows, expected) for plan in plans)


def plan_for(model: ModelSource, options: LoadOptions) -> LoadPlan:
    """With room for one window, and nothing that only generating needs."""
    options = replace(
        options,
        length=options.length or WINDOW,
        cache_size=options.length or WINDOW,
        max_batch=_LOGITS_AT_ONCE,
        prefix_cache=0,
        draft=None,
    )
    plan = LoadPlan(model, options)
    plan.check_fit()
    return plan


def windows_of(plan: LoadPlan, text: str, most: int | None) -> Windows:
    """Whole ones. Where the model expects a BOS, it takes the place of each first token."""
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
    return [bos + tokens[start + len(bos) : start + size] for start in starts[:most]]


def scored_count(windows: Windows) -> int:
    return sum((len(window) - 1) // 2 for window in windows)


def _predict(
    plan: LoadPlan, windows: Windows, description: str, take: Callable[[Floats, int], None]
) -> None:
    """Calls `take(logits, the token that follows)` along the second half of each window."""

    def watch(window: list[int], position: int, rows: Floats) -> None:
        for logits, token in zip(rows, window[position + 1 :], strict=False):
            take(logits, token)

    runtime = Runtime(plan)
    with closing(runtime.engine), progress_bar(description, len(windows)) as advance:
        for window in map(runtime.tokens, windows):
            second_half = Watch(len(window) // 2, partial(watch, window))
            runtime.engine.run([Job(runtime.sequence(), window[:-1], watch=second_half)])
            advance(1)


def quality_of(plan: LoadPlan, windows: Windows, expected: Predictions | None = None) -> Quality:
    sums, references = np.zeros(4), iter(expected or ())

    def score(logits: Floats, token: int) -> None:
        ours = log_softmax(logits[: expected.width] if expected else logits)
        sums[0] -= ours[token]
        if expected:
            theirs = next(references)
            kl = (np.exp(theirs) * (theirs - ours)).sum()
            sums[1:] += -theirs[token], kl, theirs.argmax() == ours.argmax()

    _predict(plan, windows, "Evaluating", score)
    count = scored_count(windows)
    means = sums / count
    perplexity, reference_perplexity = np.exp(means[:2]).tolist()
    kl, agreement = np.maximum(means[2:], 0).tolist()  # rounding can take a KL of 0 below it
    compared = (reference_perplexity, kl, agreement) if expected else ()
    sizes = _stored_bytes(plan), plan.bytes_read(1)
    return Quality(*sizes, len(windows), count, perplexity, *compared)


def _stored_bytes(plan: LoadPlan) -> int:
    """As the files have them, if they do: some types are widened when they are loaded."""
    if plan.options.quant:
        return sum(matrix.nbytes for matrix in ops.matrices(plan.graph))
    return sum(span.size for span in set(plan.checkpoint.weights.spans))
