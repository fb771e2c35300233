"""Replies to logits that a test makes up, with no model."""

import json
from functools import lru_cache

import numpy as np

from treadle import Sampling
from treadle.backends.sampler import sample_token
from treadle.engine.generation_factory import GenerationFactory


@lru_cache(maxsize=2)
def generations(tokenizer, width, config="{}"):
    """Kept, as the first grammar of each starts a process."""
    return GenerationFactory(tokenizer, "there is no tokenizer", width, {}, json.loads(config))


def start(tokenizer, prompt, max_tokens=50, *, width=None, config=None, **settings):
    prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    shared = generations(tokenizer, width or tokenizer.size, json.dumps(config or {}))
    return shared.start(prompt, Sampling(**settings), max_tokens)


def accept(generation, logits):
    generation.accept_logits(logits)
    return generation.settle()


def finish(generation, model):
    """All of the pieces. Holds the generation to what the engine expects of it on the way."""
    pieces, first = [], len(generation.tokens)
    while not generation.finished:
        before, logits = generation.tokens.copy(), model(generation.tokens)
        logits.flags.writeable = False
        pieces += accept(generation, logits)
        after = generation.tokens
        assert after[:-1] == before or (len(after) < len(before) and after == before[: len(after)])
        assert [piece.token for piece in pieces] == after[first : first + len(pieces)]
    assert first + len(pieces) == len(generation.tokens)
    assert [piece.finish_reason is None for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    return pieces


def finish_on_a_device(generation, model):
    """The prompt's tokens and the reply's, each sampled by its spec if it has one."""
    while not generation.finished:
        logits = model(generation.tokens)
        if specs := generation.sample_specs():
            generation.accept_token(sample_token(logits, specs[0]))
        else:
            generation.accept_logits(logits)
        generation.settle()
    return generation.tokens


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def noise(size, favourites=(), boost=12):
    """A model whose random logits follow from the tokens so far."""

    def model(tokens):
        logits = np.random.default_rng(tokens).standard_normal(size, np.float32)
        logits[list(favourites)] += boost
        return logits

    return model


def reciting(size, prompt, *replies):
    """A model that wants to write the first of these that it still can."""

    def model(tokens):
        logits, written = noise(size)(tokens), tokens[len(prompt) :]
        for rank, reply in reversed(list(enumerate(replies))):
            if len(written) < len(reply) and reply[: len(written)] == written:
                logits[reply[len(written)]] = 100 - 20 * rank
        return logits

    return model
