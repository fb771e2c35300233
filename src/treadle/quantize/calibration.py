"""The calibration data: windows of tokens from a text, or of the model's own writing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np

from treadle.engine.sampling.params import Sampling
from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.load.description import ModelDescription
from treadle.load.plan import LoadPlan
from treadle.quantize.blocks import Tokens
from treadle.quantize.output import reporter

_WINDOW = 512
_MOST_SEQUENCES = 11  # written at once
_ROAMING_EVERY = 4
_PLAIN = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1)


# Starts for a model's own text. Left alone, a chat model writes only exercises.
_OPENINGS = (
    "The kingdom was founded in",
    "The species was first described by",
    '"Where were you last night?" she',
    "Early life.\nShe was born in",
    "The town lies on the left bank of the",
    "The government said on Tuesday",
    "The band's second album was released",
    "In physics, the",
    "The battle began on the morning of",
    "Die Geschichte der Stadt beginnt",
    "The club finished the season",
    "The language is spoken by about",
    "The company was acquired in",
    "import os\nimport sys\n\n\ndef",
    "The film was directed by",
    "The disease is caused by",
    "The court held that the",
    "I have been meaning to write about",
    "The engine was designed in",
    "The philosopher argued that",
    "The temple was built during the",
    "The election was held on",
    "在过去的几十年里",
    "The protocol was developed by",
)


def source(described: ModelDescription, text: str | None, count: int) -> Callable[[], Tokens]:
    """A function that gives up to `count` windows. If it could not, that is refused now."""
    length = min(_WINDOW, described.config.length)
    if length < 8:
        raise TreadleError(f"{length} tokens are too few to measure a model on; raise --length")
    if text is None:
        return partial(_self_written, _quick_copy(described, length), count)
    tokens = _from_text(described, text, length, count)
    return lambda: tokens


def _from_text(described: ModelDescription, text: str, length: int, count: int) -> Tokens:
    """Windows that are spread over all of a text."""
    tokenizer, reason = described.load_tokenizer()
    if not tokenizer:
        raise TreadleError(reason)
    start, tokens = tokenizer.encode(""), np.array(tokenizer.encode(text, add_bos=False), np.int64)
    length -= len(start)
    if (whole := len(tokens) // length) < 2:
        raise TreadleError(
            f"the calibration text has {len(tokens)} tokens; give one of {2 * length} or more"
        )
    if tokens.max() >= described.model.vocabulary:
        raise TreadleError("the text has tokens that the model lacks; use the model's tokenizer")
    chosen = np.linspace(0, whole - 1, min(whole, count)).round().astype(int)
    return np.array([[*start, *tokens[n * length :][:length]] for n in chosen])


def _quick_copy(described: ModelDescription, length: int) -> LoadPlan:
    """The plan of a quantized copy of the model that fits in memory, to write with."""
    options = replace(
        described.options,
        length=length,
        cache_size=_MOST_SEQUENCES * length,
        max_batch=_MOST_SEQUENCES,
        prefix_cache=0,
        draft=None,
    )
    for quant in "q8", "q4":
        if (copy := LoadPlan(described.path, replace(options, quant=quant))).fits:
            return copy
    raise TreadleError(
        "even at 4 bits the model does not fit in memory, so it cannot write its own calibration "
        "text; give a text file with --calibration, or more devices with -gs auto or --offload"
    )


def _self_written(plan: LoadPlan, count: int) -> Tokens:
    """Windows that the model writes. Most go on from an opening, the rest from a random token."""
    tokenizer, rng = plan.load_tokenizer()[0], np.random.default_rng(0)
    size = min(plan.model.vocabulary, tokenizer.size) if tokenizer else plan.model.vocabulary
    start, length = tokenizer.encode("") if tokenizer else [], plan.config.length
    openings, jobs = cycle(_OPENINGS), []
    for seed, token in enumerate(rng.integers(size, size=count).tolist()):
        if tokenizer and seed % _ROAMING_EVERY != 1:
            opening = [each for each in tokenizer.encode(next(openings)) if each < size]
            sampling = replace(_PLAIN, seed=seed, min_tokens=length)
            jobs.append((opening[: length // 2] or [token], sampling))
        else:
            jobs.append(([*start, token], replace(_PLAIN, seed=seed, ignore_eos=True)))
    windows = []
    with LLM(plan.path or plan.checkpoint, **vars(plan.options)) as llm:
        advance = reporter("Writing calibration text", count)
        requests = [llm.submit(*job) for job in jobs]
        for (prompt, _), request in zip(jobs, requests, strict=True):
            windows.append([*prompt, *request.result().tokens])
            advance(1)
    return np.array(windows)
