"""The tokens that a model is measured on: from a text, or of its own writing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.engine.sampling import Sampling
from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.loading import Plan
from treadle.quantize.reporting import reporter
from treadle.quantize.stages import Tokens

_WINDOW = 512
_MOST_SEQUENCES = 11  # written at once
_PLAIN = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, ignore_eos=True)


def source(plan: Plan, text: str | None, count: int) -> Callable[[], Tokens]:
    """A function that gives up to `count` windows. If it could not, that is refused now."""
    length = min(_WINDOW, plan.config.length)
    if length < 8:
        raise TreadleError(f"{length} tokens are too few to measure a model on; raise --length")
    if text is None:
        return partial(_self_written, _quick_copy(plan, length), count)
    tokens = _from_text(plan, text, length, count)
    return lambda: tokens


def _from_text(plan: Plan, text: str, length: int, count: int) -> Tokens:
    """The windows are spread over all of it."""
    tokenizer, reason = plan.load_tokenizer()
    if not tokenizer:
        raise TreadleError(reason)
    start, tokens = tokenizer.encode(""), np.array(tokenizer.encode(text, add_bos=False), np.int64)
    length -= len(start)
    if (whole := len(tokens) // length) < 2:
        raise TreadleError(
            f"the calibration text has {len(tokens)} tokens; give one of {2 * length} or more"
        )
    if tokens.max() >= plan.graph.width:
        raise TreadleError("the text has tokens that the model lacks; use the model's tokenizer")
    chosen = np.linspace(0, whole - 1, min(whole, count)).round().astype(int)
    return np.array([[*start, *tokens[n * length :][:length]] for n in chosen])


def _quick_copy(plan: Plan, length: int) -> Plan:
    # Building a graph notes what it took, and the conversion goes by the notes of its own.
    checkpoint = replace(plan.checkpoint, weights=plan.checkpoint.weights.replacing({}))
    options = replace(
        plan.options,
        length=length,
        cache_size=_MOST_SEQUENCES * length,
        max_batch=_MOST_SEQUENCES,
        prefix_cache=0,
        draft=None,
    )
    for quant in "q8", "q4":
        if (copy := Plan(checkpoint, replace(options, quant=quant))).fits:
            return copy
    raise TreadleError(
        "even at 4 bits the model does not fit in memory, so it cannot write its own calibration "
        "text; give a text file with --calibration"
    )


def _self_written(plan: Plan, count: int) -> Tokens:
    """Each window goes on from a random token, which is what makes them varied."""
    tokenizer, rng = plan.load_tokenizer()[0], np.random.default_rng(0)
    size = min(plan.graph.width, tokenizer.size) if tokenizer else plan.graph.width
    start = tokenizer.encode("") if tokenizer else []
    prompts = [[*start, token] for token in rng.integers(size, size=count).tolist()]
    more = plan.config.length - len(prompts[0])
    windows: list[list[int]] = []
    with LLM(plan.checkpoint, **vars(plan.options)) as llm:
        advance = reporter("Writing calibration text", count)
        for first in range(0, count, _MOST_SEQUENCES):
            batch = prompts[first : first + _MOST_SEQUENCES]
            results = llm.generate(batch, replace(_PLAIN, seed=first), max_tokens=more)
            windows += [[*p, *result.tokens] for p, result in zip(batch, results, strict=True)]
            advance(len(batch))
    return np.array(windows)
