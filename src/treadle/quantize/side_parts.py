"""What a conversion keeps besides the model: its draft head and its vision tower."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.formats import Checkpoint
from treadle.formats.hf.folder import VISION_TOWER
from treadle.formats.quant.treadle_format import DRAFT_HEAD
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.load.description import ModelDescription
from treadle.load.draft_head import find_draft_head
from treadle.load.vision import TOWER_BITS, find_tower
from treadle.options import LoadOptions
from treadle.quantize.blocks import names_of
from treadle.weights import StoredMatrix
from treadle.weights.rounding import group_for

_DRAFT_HEAD_BITS = 5  # its errors cost only speed


class SidePart(NamedTuple):
    """A draft head or a vision tower. It is stored beside the model, and is not calibrated."""

    name: str  # of the setting with its config, and the first of its tensors'
    bits: int
    checkpoint: Checkpoint
    graphs: Sequence[Op]  # which have been built from that

    def tensors(self) -> tuple[dict[str, StoredMatrix], dict[str, StoredMatrix]]:
        """Its own tensors: those to quantize, and those to keep as floats."""
        weights, users = self.checkpoint.weights, ops.matrix_users(*self.graphs)
        large = (
            ops.matrix_of(op) for op in users if isinstance(op, ops.Embed) or not op.keeps_floats
        )
        names = {name for m in large if group_for(m.shape[1]) for name in names_of(m, weights)}
        rounded: dict[str, StoredMatrix] = {}
        plain: dict[str, StoredMatrix] = {}
        for name, matrix in weights.taken.items():
            (rounded if name in names else plain)[f"{self.name}.{name}"] = matrix
        return rounded, plain


def side_parts(source: ModelDescription, options: LoadOptions) -> list[SidePart]:
    """The parts to keep. One that was not asked for by name may be left out."""
    parts = []
    for what, find, is_named in (
        ("draft head", _draft_head, options.draft != "auto"),
        ("vision tower", _tower, options.mmproj is not None),
    ):
        try:
            parts.append(find(source, options))
        except TreadleError as error:
            if is_named:
                raise
            print(f"The {what} is left out ({error})", file=sys.stderr)
    return list(filter(None, parts))


def _draft_head(source: ModelDescription, options: LoadOptions) -> SidePart | None:
    if not (found := find_draft_head(source)):
        return None
    graphs = list(found.head.network.outputs.values())
    return SidePart(DRAFT_HEAD, _DRAFT_HEAD_BITS, found.checkpoint, graphs)


def _tower(source: ModelDescription, options: LoadOptions) -> SidePart | None:
    if not (found := find_tower(source.checkpoint, source.path, source.model, options)):
        return None
    tower = found.build()
    graphs = tower.encoder, tower.projector
    return SidePart(VISION_TOWER, TOWER_BITS, found.checkpoint, graphs)
