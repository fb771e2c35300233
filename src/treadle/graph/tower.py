"""Vision models: how an image becomes rows, and how a language model takes those rows in.

image -> tiles           `ImageProcessor`, which also lays out the image's tokens
tile -> patches -> rows  `Tower`, a row for each of those tokens
rows -> the model        `ImageInputs`, in place of the tokens' embeddings
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle.graph import maths
from treadle.graph.model import Model
from treadle.graph.ops import Attention, InputRows, Op, Rope

if TYPE_CHECKING:
    from PIL.Image import Image

Tile = NDArray[np.uint8]  # `[height, width, 3]`
Rows = NDArray[np.float32]


@dataclass(frozen=True)
class ImageLayout:
    """What stands for an image in a prompt.

    A part is text, which may spell special tokens, or a run of so many tokens that take the image's
    next rows. Under M-RoPE there is one run, and all its tokens have the position of the first,
    plus their `offsets`.
    """

    parts: Sequence[str | int]
    offsets: NDArray[np.intp] | None = None  # each token's row and column in the image

    @property
    def tokens(self) -> int:
        """How many tokens take rows."""
        return sum(part for part in self.parts if isinstance(part, int))

    @property
    def positions(self) -> int:
        """How many RoPE positions those tokens use up."""
        return self.tokens if self.offsets is None else int(self.offsets.max()) + 1


class ImageProcessor(ABC):
    """A family's way to resize an image, cut it into tiles and write it in a prompt."""

    marker: str  # what the chat template writes for an image, and the layout replaces
    tile_tokens: int  # the most that one tile becomes

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """The layout of any image of this size."""

    @abstractmethod
    def tiles(self, image: "Image") -> list[Tile]:
        """An RGB image's tiles, which are of one size, in the order of their tokens."""


@dataclass(frozen=True)
class Tower:
    """A vision tower with its projector: two graphs, and what makes the `InputRows` of each."""

    encoder: Op  # a chunk is a tile, with a row for each patch
    projector: Op  # has a row for each token
    patches_per_token: int
    patch_rows: Callable[[Tile], Rows]
    token_rows: Callable[[Tile, Rows], Rows]  # given the encoder's result for that tile


@dataclass(frozen=True)
class ImageInputs:
    """How a language model takes in the rows of images."""

    hidden_size: int
    token_id: int = 0  # that the model is given with each row
    deepstack: int = 0  # so many of the first layers each have further columns added to the result
    rope_axes: NDArray[np.intp] | None = None  # of M-RoPE, as in `Rope`
    is_bidirectional: bool = False  # the tokens of a run all attend to each other
    causal_layers: Collection[str] = ()  # the names of the attention layers in which they do not

    @property
    def width(self) -> int:
        return self.hidden_size * (1 + self.deepstack)

    def added_to(self, model: Model) -> Model:
        """The model with `InputRows`. A token whose row is all zeros is text, as it was before."""
        rows, size = InputRows(self.width), self.hidden_size
        image, *added = (maths.columns(rows, n, n + size) for n in range(0, self.width, size))
        is_image = maths.minimum(maths.mean(maths.square(image)) * 1e30, 1)
        embedded, *layer_results = model.layer_inputs
        additions = dict(zip(layer_results, added, strict=False))

        @cache
        def with_axes(rope: Rope) -> Rope:
            return rope if self.rope_axes is None else replace(rope, axes=self.rope_axes)

        def rule(op: Op, old: Op) -> Op:
            if old is embedded:
                return op - op * is_image + image
            if isinstance(op, Attention):
                is_causal = self.is_bidirectional and op.name in self.causal_layers
                return replace(op, rope=with_axes(op.rope), is_causal=is_causal)
            return op + additions[old] if old in additions else op

        return model.rewrite(rule)
