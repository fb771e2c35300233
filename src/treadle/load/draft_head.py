"""Finding a model's draft head, in its files or beside them, and building it for that model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.formats import Checkpoint, open_draft_head
from treadle.formats.file_selection import draft_heads_beside
from treadle.formats.hub import locate
from treadle.graph import ops
from treadle.graph.draft_head import DraftHead
from treadle.load.description import ModelDescription
from treadle.load.quantization import quantized_model
from treadle.models import WITH_DRAFT_HEADS, build_draft_head
from treadle.models.config import Config
from treadle.weights.rounding import QUANTS

_KINDS = {"eagle3": "EAGLE-3", "gemma4_assistant": "Gemma 4 assistant"}


class FoundHead(NamedTuple):
    """A draft head that fits a model, as it is stored."""

    checkpoint: Checkpoint
    head: DraftHead

    @property
    def kind(self) -> str:
        return _KINDS.get(self.checkpoint.config["model_type"], "MTP")


def find_draft_head(source: ModelDescription) -> FoundHead | None:
    """The head that the option `draft` means, if any. One that does not fit the model raises."""
    draft = source.options.draft
    if draft is None or draft in ("none", "ngram"):
        return None
    if draft not in ("auto", "mtp"):
        checkpoint = open_draft_head(locate(draft))
        return _built(checkpoint, source) if checkpoint else None
    errors = []
    for open_candidate in _candidates(source):
        try:
            if checkpoint := open_candidate():
                return _built(checkpoint, source)
        except TreadleError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    if draft == "mtp":
        raise TreadleError(
            "the model has no MTP layers or other draft head, in its files or beside them; give a "
            "head's file, folder or hub id with --draft, or use --draft auto"
        )
    return None


def prepared(head: DraftHead, source: ModelDescription) -> DraftHead:
    """The head as it is run. Its precision cannot change the output, so it is always quantized."""
    bits, shared = QUANTS[source.options.quant or "q8"], ops.matrices(source.graph)
    network = quantized_model(head.network, *bits, kept=shared)
    return replace(head, network=source.with_cache_bits(network))


def _candidates(source: ModelDescription) -> Iterator[Callable[[], Checkpoint | None]]:
    if source.checkpoint.open_draft_head:
        yield source.checkpoint.open_draft_head
    if source.path and source.config.get("model_type") in WITH_DRAFT_HEADS:
        yield from (partial(open_draft_head, path) for path in draft_heads_beside(source.path))


def _built(checkpoint: Checkpoint, source: ModelDescription) -> FoundHead:
    config = Config(checkpoint.config, source.config.overrides)
    try:
        return FoundHead(checkpoint, build_draft_head(config, checkpoint.weights, source.model))
    except TreadleError as error:
        raise TreadleError(f"the draft head does not fit the model: {error}") from error
