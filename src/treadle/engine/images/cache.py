"""Encoding images between steps, and keeping their rows."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from treadle.backends.image_encoder import ImageEncoder
from treadle.backends.sampler import Floats
from treadle.engine.images.spans import ImageSpans
from treadle.errors import TreadleError
from treadle.text.placeholders import PromptImage, image_runs

MAX_ROW_BYTES, MAX_TILE_BYTES = 256 << 20, 128 << 20

_DECODERS = 2  # threads; a large photo takes hundreds of megabytes while it is resized
_MAX_SOUND = 1024  # images that are remembered to be undamaged

_Tiles = Sequence[NDArray[Any]]


class _Encoding(NamedTuple):
    """The image that the tower is working on, and the rest of that work."""

    key: int
    pieces: Iterator[bool | None]


class ImageCache:
    """The rows of the images that are about to be read, and of those that were read last.

    A prompt keeps only its images' files. Rows are made when a prefill comes near them, so a prefix
    hit needs none, and they are made again if a preempted sequence has lost them. So memory is
    bounded however many requests wait. All but `check` is for the engine's thread.
    """

    def __init__(self, encoder: ImageEncoder, budget: float) -> None:
        """It keeps at most `budget` bytes of rows that no sequence is about to read."""
        self.encoder, self._budget = encoder, min(budget, MAX_ROW_BYTES)
        self.rows: dict[int, Floats] = {}  # by the images' keys, least recently used first
        self._row_bytes = 0
        self._encoding: _Encoding | None = None
        self._decoders = ThreadPoolExecutor(_DECODERS, "treadle-images")
        # What `check` has made lasts until it is encoded, or until its request is gone.
        self._tiles: WeakKeyDictionary[PromptImage, _Tiles] = WeakKeyDictionary()
        self._sound: deque[int] = deque(maxlen=_MAX_SOUND if budget else 0)  # by their keys
        self._lock = threading.Lock()  # for those two

    def check(self, images: Iterable[PromptImage]) -> None:
        """Refuse a prompt's images if they cannot be read, and have the tower loaded."""
        for image in images:
            if image.identity != self.encoder.identity:
                raise TreadleError("the prompt has another model's image; use this one's tokenizer")
            self._decode(image)
        self.encoder.load()

    def spans(self, tokens: Sequence[int]) -> ImageSpans | None:
        runs = image_runs(tokens)
        return ImageSpans(runs, self.encoder, self.rows) if runs else None

    def encode(
        self, needs: Sequence[Sequence[PromptImage]], seconds: float, wake: Callable[[], object]
    ) -> bool:
        """Work for about so long on the images that sequences need next, the oldest's first.

        Says whether it did any. If it has to wait for another thread, that calls `wake`.
        """
        wanted = self._affordable(needs)
        self._evict(wanted)
        encoding, self._encoding = self._encoding, None  # so that one that fails is dropped
        if not encoding or all(image.key != encoding.key for each in needs for image in each):
            if not (missing := [image for key, image in wanted.items() if key not in self.rows]):
                return False
            encoding = _Encoding(missing[0].key, self._pieces(missing[0], wake))
        deadline = perf_counter() + seconds
        for is_waiting in encoding.pieces:
            if is_waiting or perf_counter() >= deadline:
                self._encoding = encoding
                return not is_waiting
        return True

    def close(self) -> None:
        self._encoding = None
        self.rows.clear()
        self._decoders.shutdown()
        self.encoder.close()

    def _decode(self, image: PromptImage) -> None:
        """Find out whether it is damaged, and keep its tiles if there is room."""
        with self._lock:
            if image.key in self._sound or image in self._tiles:
                return
        tiles = self._decoders.submit(self._tiles_of, image).result()
        with self._lock:
            self._sound.append(image.key)
            kept = sum(tile.nbytes for each in self._tiles.values() for tile in each)
            if kept < MAX_TILE_BYTES:
                self._tiles[image] = tiles

    def _tiles_of(self, image: PromptImage) -> _Tiles:
        return self.encoder.tiles(image.data.decoded())

    def _pieces(self, image: PromptImage, wake: Callable[[], object]) -> Iterator[bool | None]:
        """Encode an image, a little at a time. Yields True while it waits for the tiles."""
        with self._lock:
            tiles = self._tiles.pop(image, None)
        if tiles is None:
            future = self._decoders.submit(self._tiles_of, image)
            future.add_done_callback(lambda _: wake())
            while not future.done():
                yield True
            tiles = future.result()
        self.rows[image.key] = rows = yield from self.encoder.encode(tiles)
        self._row_bytes += rows.nbytes

    def _affordable(self, needs: Iterable[Sequence[PromptImage]]) -> dict[int, PromptImage]:
        """The images of the oldest sequences, whose rows may be in memory together."""
        wanted: dict[int, PromptImage] = {}
        size = 0
        for images in needs:
            new = {image.key: image for image in images if image.key not in wanted}
            size += sum(4 * self.encoder.width * image.layout.tokens for image in new.values())
            if wanted and size > MAX_ROW_BYTES:
                break
            wanted |= new
        return wanted

    def _evict(self, wanted: Collection[int]) -> None:
        """Drop the least recently used rows that are past the budget, and not wanted."""
        for key in filter(self.rows.__contains__, wanted):
            self.rows[key] = self.rows.pop(key)
        while self._row_bytes > self._budget and (oldest := next(iter(self.rows))) not in wanted:
            self._row_bytes -= self.rows.pop(oldest).nbytes
