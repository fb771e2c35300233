"""The tower builder: the layers that the definitions of vision towers are composed of."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.graph.ops import EncoderAttention, InputRows, Linear, Op, Vector
from treadle.graph.tower import Rows, Tile, Tower
from treadle.models.attention import Heads, self_attention
from treadle.models.builder import ModelBuilder, split
from treadle.models.config import Config, invalid
from treadle.models.rope import NO_ROPE
from treadle.models.vision import patches
from treadle.models.vision.patches import Patches, PatchInput
from treadle.models.vision.processors import Processor
from treadle.weights import Dense, Weights
from treadle.weights.stored import in_memory

Layer = Callable[[str, Op], Op]  # given its name and its input


class TowerBuilder(ModelBuilder):
    """Makes a tower's layers. Their names are those of `formats/hf/towers.py`.

    A definition starts from `inputs`, and ends with `with_projector`.
    """

    def __init__(
        self, config: Config, weights: Weights, processor: Processor, text_width: int
    ) -> None:
        super().__init__(config, weights)
        self.processor, self.text_width = processor, text_width
        self.width = config.count("hidden_size")

    def inputs(self, *others: PatchInput) -> list[Op]:
        """Each patch's normalized pixels, and then these other inputs."""
        size, channels_last = self.processor.patch, self.config.flag("channels_last", False)
        self._inputs = [*others, patches.pixels(size, channels_last)]
        widths = [each.width for each in self._inputs]
        *rest, pixels = split(InputRows(sum(widths)), *widths)
        channels = np.arange(pixels.width) // (1 if channels_last else size**2) % 3
        mean, std = (self._by_colour(name)[channels] for name in ("image_mean", "image_std"))
        if not std.all():
            raise invalid("image_std", self.config.get("image_std"), "numbers that are not zero")
        return [pixels * (self.config.number("rescale_factor", 1 / 255) / std) - mean / std, *rest]

    def _by_colour(self, name: str) -> Vector:
        given = self.config.get(name)
        values = given if isinstance(given, list) else [given] * 3
        if len(values) != 3 or not all(type(n) in (int, float) and abs(n) < 1e9 for n in values):
            raise invalid(name, given, "a number for each of red, green and blue")
        return np.array(values, np.float32)

    def patch_embedding(self, pixels: Op) -> Op:
        """A matmul, which may be stored as a convolution.

        Qwen's spans two frames of a video, and an image is the same in both. GGUF has them apart.
        """
        name, bias = "patch_embedding.weight", "patch_embedding.bias"
        if self.weights.shape(name)[1] != self.processor.patch:
            return self.linear("patch_embedding", pixels, self.width)
        size = self.width * pixels.width
        frames = max(1, math.prod(self.weights.shape(name)) // size)
        kernel = self.flat(name, frames * size).reshape(3 * self.width, frames, -1).sum(1).ravel()
        if f"{name}.1" in self.weights:
            kernel += self.flat(f"{name}.1", size)
        matrix = in_memory(Dense(kernel.reshape(self.width, -1)))
        return Linear(pixels, matrix, self.flat(bias, self.width) if bias in self.weights else None)

    def position_table(self) -> Rows:
        """The position embeddings, which are looked up on the host."""
        name = "position_embedding.weight"
        return self.weights.matrix(name, self.weights.shape(name)[0], self.width).dequantize()

    def rope_frequencies(self, count: int) -> NDArray[np.float64]:
        return self.config.number("rope_theta", 1e4) ** -(np.arange(count) / count)

    @property
    def heads(self) -> Heads:
        return Heads.from_config(self.config)

    def attention(self, name: str, x: Op, rope: Op | None = None, reach: Op | None = None) -> Op:
        """Attention among a tile's patches, with its projections."""

        def attend(queries: Op, keys: Op, values: Op, size: int, *_: object) -> Op:
            return EncoderAttention(queries, keys, values, size, rope, reach=reach)

        return self_attention(self, name, x, NO_ROPE, attend=attend)

    def layer(self, index: int, x: Op, norm: Layer, attention: Layer) -> Op:
        """A transformer layer with a norm before each block. Its MLP is gated if it has a gate."""
        name = f"layers.{index}"
        x = x + attention(f"{name}.self_attn", norm(f"{name}.input_layernorm", x))
        mlp = self.gated_mlp if f"{name}.mlp.gate_proj.weight" in self.weights else self.mlp
        normed = norm(f"{name}.post_attention_layernorm", x)
        return x + mlp(f"{name}.mlp", normed, self.config.count("intermediate_size"))

    @property
    def depth(self) -> int:
        return self.config.count("num_hidden_layers")

    def with_projector(
        self, encoded: Op, project: Callable[[Op], Op], pools: bool = False, window: int = 0
    ) -> Tower:
        """The finished tower.

        The projector is given a token's patches side by side or, if it `pools`, their mean.
        `window` is the side of the attention windows, in tokens.
        """
        inputs, count = self._inputs, self.processor.merge**2
        cut = partial(Patches, size=self.processor.patch, merge=self.processor.merge, window=window)

        def patch_rows(tile: Tile) -> Rows:
            own = cut(tile)
            return np.concatenate([each.values(own) for each in inputs], 1, dtype=np.float32)

        def token_rows(tile: Tile, rows: Rows) -> Rows:
            tokens = rows.reshape(-1, count, encoded.width)[np.argsort(cut(tile).token_order)]
            return tokens.mean(1) if pools else tokens.reshape(len(tokens), -1)

        projector = project(InputRows(encoded.width * (1 if pools else count)))
        return Tower(encoded, projector, count, patch_rows, token_rows)
