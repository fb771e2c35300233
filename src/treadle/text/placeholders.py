"""Placeholder tokens, which stand for an image's rows in a prompt.

Their ids come from a hash of the image and lie far past any vocabulary. So prefix caching tells
images apart as it does texts, and no text can be tokenized into one. Each also leads back to its
image, so a list of tokens is all that a prompt, a fork or a session has to hold.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple, Protocol

from treadle.errors import TreadleError
from treadle.graph.tower import ImageLayout
from treadle.util.images import ImageData

_LEAST_KEY = 1 << 128


class ImageFormat(Protocol):
    """How a model's prompts hold images."""

    @property
    def marker(self) -> str:
        """What its chat template writes for an image."""

    @property
    def token_id(self) -> int:
        """The token of its vocabulary that it reads in the place of each placeholder."""

    @property
    def identity(self) -> str:
        """Differs between towers, and between settings of one."""

    def layout(self, width: int, height: int) -> ImageLayout: ...


class PromptImage:
    """An image as one model reads it. Two that have the same `key` have the same rows."""

    def __init__(self, data: ImageData, format: ImageFormat) -> None:
        self.data, self.identity, self.token_id = data, format.identity, format.token_id
        self.layout = format.layout(*data.size)
        digest = hashlib.sha256(data.digest + format.identity.encode()).digest()
        self.key = _LEAST_KEY + int.from_bytes(digest[:16])

    def parts(self) -> Iterator["str | Placeholder"]:
        """What it becomes in a prompt: text, and a placeholder for each run of its rows."""
        first = 0
        for part in self.layout.parts:
            if isinstance(part, str):
                yield part
                continue
            token = Placeholder(self.key + first)
            token.image, token.rows = self, range(first, first := first + part)
            yield token


class Placeholder(int):
    """The id of all the tokens that take one run of an image's rows."""

    image: PromptImage
    rows: range


class ImageRun(NamedTuple):
    """Where a placeholder's tokens lie in a prompt."""

    start: int
    end: int
    token: Placeholder


def image_runs(tokens: Sequence[int]) -> list[ImageRun]:
    """The runs of placeholders among tokens, which must hold each of their images whole."""
    if max(tokens, default=0) < _LEAST_KEY:
        return []
    runs, start = [], 0
    awaited = None  # the id of the next run, if the last one's image has more
    for token, group in groupby(tokens):
        end = start + len(list(group))
        if isinstance(token, Placeholder):
            image, rows = token.image, token.rows
            if token != (awaited or image.key) or end - start != len(rows):
                raise _cut_image()
            awaited = image.key + rows.stop if rows.stop < image.layout.tokens else None
            runs.append(ImageRun(start, end, token))
        start = end
    if awaited or isinstance(tokens[-1], Placeholder):  # every family has a token to close one
        raise _cut_image()
    return runs


def vocabulary_ids(tokens: Sequence[int]) -> list[int]:
    """The tokens as the model reads them, with its image token for each placeholder."""
    return [each.image.token_id if isinstance(each, Placeholder) else each for each in tokens]


def before_images(tokens: Sequence[int]) -> list[int]:
    """The tokens up to the first placeholder."""
    return list(takewhile(_LEAST_KEY.__gt__, tokens))


def to_numbered(tokens: Sequence[int]) -> tuple[list[int], list[PromptImage]]:
    """The tokens for a file, with -1 - n for the placeholders of image n; and those images."""
    images = {run.token.image.key: run.token.image for run in image_runs(tokens)}
    ids = {key: -1 - number for number, key in enumerate(images)}
    numbered = [ids[each.image.key] if isinstance(each, Placeholder) else each for each in tokens]
    return numbered, list(images.values())


def from_numbered(numbered: Sequence[int], image: Callable[[int], PromptImage]) -> list[int]:
    """The reverse, given a function from each number to its image."""
    tokens: list[int] = []
    awaited: list[Placeholder] = []
    for number, group in groupby(numbered):
        if number >= 0:
            tokens += group
            continue
        token, *awaited = awaited or [
            part for part in image(-1 - number).parts() if isinstance(part, Placeholder)
        ]
        if len(list(group)) != len(token.rows):
            raise TreadleError(
                "an image was saved with another number of tokens; use the same --image-tokens"
            )
        tokens += [token] * len(token.rows)
    return tokens


def _cut_image() -> TreadleError:
    return TreadleError("the prompt has only part of an image's tokens; give all of them at once")
