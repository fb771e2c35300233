"""Image processors: each family's resizing and tiling, and the tokens that stand for an image.

Sizes are rounded exactly as transformers rounds them, since the number of tokens follows.
"""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from treadle.graph.tower import ImageLayout, ImageProcessor, Tile
from treadle.models.config import Config, invalid

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # a width and a height

USUAL_IMAGE_TOKENS = 4096  # the most, unless asked: a tower's time grows with their square
_MOST_GEMMA4_TOKENS = 1120  # that it was trained with
_MOST_IDEFICS_EDGE, _MOST_IDEFICS_TILES = 4096, 6  # it has tokens for six rows and columns
_MOST_TOKEN_SIDE, _MOST_TILE_SIDE = 128, 4096  # in pixels; far above those of any model
_FILTERS = range(6)  # Pillow's


class Processor(ImageProcessor):
    """What the families share. A token stands for a square of `merge` by `merge` patches.

    `limit` is the most tokens that the user wants an image to become, if they said.
    """

    def __init__(self, config: Config, limit: int | None) -> None:
        self.patch = config.count("patch_size")
        self.merge = self._merge_size(config)
        self._token_side, self._filter = self.patch * self.merge, config.get("resample")
        if self._token_side > _MOST_TOKEN_SIDE:
            raise invalid(
                "patch_size", self.patch, f"a size that merges to {_MOST_TOKEN_SIDE} or less"
            )
        if type(self._filter) is not int or self._filter not in _FILTERS:
            raise invalid("resample", self._filter, "one of Pillow's filters, from 0 to 5")

    @property
    def token(self) -> str:
        """The token that transformers puts in the place of each of an image's rows."""
        return self.marker

    def _merge_size(self, config: Config) -> int:
        return config.count("merge_size")

    def _resized(self, image: "Image", size: Size) -> "Image":
        return image.resize(size, self._filter)

    def _square_tokens(self, config: Config) -> int:
        """The tokens of a square tile of the tower's own size."""
        side = config.count("image_size")
        if not (patches := side // self.patch) or patches % self.merge or side > _MOST_TILE_SIDE:
            raise invalid("image_size", side, f"the side of whole tokens, up to {_MOST_TILE_SIDE}")
        return (patches // self.merge) ** 2


class Idefics3(Processor):
    """Cuts an image into square tiles, which a small copy of the whole follows."""

    marker = "<image>"
    _FENCE = "<fake_token_around_image>"

    def __init__(self, config: Config, limit: int | None) -> None:
        super().__init__(config, limit)
        self._side, self.tile_tokens = config.count("image_size"), self._square_tokens(config)
        tiles = (limit or USUAL_IMAGE_TOKENS) // self.tile_tokens
        across = min(_MOST_IDEFICS_TILES, math.isqrt(max(1, tiles - 1)))
        edge = config.count("longest_edge", 4 * self._side)
        self._edge = min(edge, across * self._side, _MOST_IDEFICS_EDGE)
        self._splits = config.flag("do_image_splitting", True)

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(*self._scaled(width, height))
        parts: list[str | int] = []
        text = ""
        if rows * columns > 1:
            for row, column in np.ndindex(rows, columns):
                parts += f"{text}{self._FENCE}<row_{row + 1}_col_{column + 1}>", self.tile_tokens
                text = "\n" if column == columns - 1 else ""
            text += "\n"
        whole = f"{text}{self._FENCE}<global-img>", self.tile_tokens, self._FENCE
        return ImageLayout([*parts, *whole])

    def tiles(self, image: "Image") -> list[Tile]:
        image, side = self._resized(image, self._scaled(*image.size)), self._side
        columns, rows = self._grid(*image.size)
        image = self._resized(image, (columns * side, rows * side))
        whole = np.asarray(self._resized(image, (side, side)))
        if rows * columns == 1:
            return [whole]
        strips = np.vsplit(np.asarray(image), rows)
        return [*(tile for strip in strips for tile in np.hsplit(strip, columns)), whole]

    def _scaled(self, width: int, height: int) -> Size:
        """The size with the longer side at its set length, and the shorter one even."""
        shorter = _shorter_side(width, height, self._edge)
        shorter = max(1, shorter + shorter % 2)
        return (self._edge, shorter) if width >= height else (shorter, self._edge)

    def _grid(self, width: int, height: int) -> Size:
        """How many tiles across and down an image of a scaled size is stretched to."""
        if not self._splits:
            return 1, 1
        longer = math.ceil(max(width, height) / self._side)
        shorter = max(1, math.ceil(_shorter_side(width, height, longer * self._side) / self._side))
        return (longer, shorter) if width >= height else (shorter, longer)


def _shorter_side(width: int, height: int, longer: int) -> int:
    """The shorter side of an image, once it is scaled so that the other has this length."""
    aspect = width / height
    return int(longer / aspect if width >= height else longer * aspect)


class Gemma3(Processor):
    """Stretches every image to one square."""

    marker, token = "<start_of_image>", "<image_soft_token>"

    def __init__(self, config: Config, limit: int | None) -> None:
        super().__init__(config, limit)
        self._side, self.tile_tokens = config.count("image_size"), self._square_tokens(config)

    def _merge_size(self, config: Config) -> int:
        across = math.isqrt(config.count("mm_tokens_per_image", 256))
        return config.count("merge_size", config.count("image_size") // self.patch // across)

    def layout(self, width: int, height: int) -> ImageLayout:
        return ImageLayout([f"\n\n{self.marker}", self.tile_tokens, "<end_of_image>\n\n"])

    def tiles(self, image: "Image") -> list[Tile]:
        return [np.asarray(self._resized(image, (self._side, self._side)))]


class NativeResolution(Processor):
    """Keeps an image in one tile and near its own shape, a whole number of tokens each way."""

    @abstractmethod
    def _usual_grid(self, width: int, height: int) -> Size:
        """How many tokens across and down the family's rule gives."""

    def _grid(self, width: int, height: int) -> Size:
        """The same within bounds, which the rules can miss for very thin images."""
        columns, rows = (max(1, count) for count in self._usual_grid(width, height))
        scale = min(1, math.sqrt(self.tile_tokens / (columns * rows)))
        columns, rows = (min(self.tile_tokens, max(1, int(n * scale))) for n in (columns, rows))
        return columns, rows

    def tiles(self, image: "Image") -> list[Tile]:
        columns, rows = self._grid(*image.size)
        size = columns * self._token_side, rows * self._token_side
        return [np.asarray(self._resized(image, size))]


class Qwen(NativeResolution):
    """Scales an image only if its area is out of bounds."""

    marker = "<|image_pad|>"

    def __init__(self, config: Config, limit: int | None) -> None:
        super().__init__(config, limit)
        area = self._token_side**2
        usual = min(config.count("max_pixels"), USUAL_IMAGE_TOKENS * area)
        self._most_pixels = limit * area if limit else usual
        self._least_pixels = min(config.count("min_pixels"), self._most_pixels)
        self.tile_tokens = max(1, self._most_pixels // area)

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(width, height)
        return ImageLayout([rows * columns], np.indices((rows, columns)).reshape(2, -1).T)

    def _usual_grid(self, width: int, height: int) -> Size:
        side = self._token_side
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > self._most_pixels:
            shrink = math.sqrt(height * width / self._most_pixels)
            return math.floor(width / shrink / side), math.floor(height / shrink / side)
        if columns * rows * side**2 < self._least_pixels:
            grow = math.sqrt(self._least_pixels / (height * width))
            return math.ceil(width * grow / side), math.ceil(height * grow / side)
        return columns, rows


class Gemma4(NativeResolution):
    """Scales every image up or down to about one number of tokens."""

    marker = "<|image|>"

    def __init__(self, config: Config, limit: int | None) -> None:
        super().__init__(config, limit)
        self.tile_tokens = min(limit or config.count("max_soft_tokens", 280), _MOST_GEMMA4_TOKENS)

    def layout(self, width: int, height: int) -> ImageLayout:
        return ImageLayout(["<|image>", math.prod(self._grid(width, height)), "<image|>"])

    def _usual_grid(self, width: int, height: int) -> Size:
        side = self._token_side
        scale = math.sqrt(self.tile_tokens * side**2 / (height * width))
        columns, rows = math.floor(scale * width / side), math.floor(scale * height / side)
        return columns, rows


class Pixtral(NativeResolution):
    """Scales an image down if a side is too long, and ends each row of it with a token."""

    marker = "[IMG]"

    def __init__(self, config: Config, limit: int | None) -> None:
        super().__init__(config, limit)
        self._edge = config.count("longest_edge", config.count("image_size"))
        across = math.ceil(self._edge / self._token_side)
        self.tile_tokens = min(across**2, limit or USUAL_IMAGE_TOKENS)

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(width, height)
        line: list[str | int] = [columns, "[IMG_BREAK]"]
        return ImageLayout([*line * (rows - 1), columns, "[IMG_END]"])

    def _usual_grid(self, width: int, height: int) -> Size:
        shrink = max(1, width / self._edge, height / self._edge)
        columns, rows = (math.ceil(int(n / shrink) / self._token_side) for n in (width, height))
        return columns, rows
