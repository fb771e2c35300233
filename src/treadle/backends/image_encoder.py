"""Encoding images: a vision tower on back ends of its own, loaded when the first image comes."""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property
from threading import Lock
from typing import Protocol

import numpy as np

from treadle.backends.base import DeviceBackend, Resources
from treadle.backends.batch import ScheduledChunk
from treadle.errors import closed
from treadle.graph.ops import Op
from treadle.graph.tower import ImageInputs, ImageProcessor, Rows, Tile, Tower

Pieces = Generator[None, None, Rows]

_PIECE_SECONDS = 0.002


class TowerRunner:
    """A tower on one device. A step takes as many whole tiles as suit the device."""

    def __init__(
        self,
        tower: Tower,
        tile_tokens: int,
        backend: type[DeviceBackend],
        threads: int,
        gpu: int | None = None,
    ) -> None:
        self._tower, self._backend, self._threads, self._gpu = tower, backend, threads, gpu
        tile_patches = tile_tokens * tower.patches_per_token
        self._tiles_per_step = max(1, backend.default_rows // tile_patches)
        self._rows = {
            tower.encoder: self._tiles_per_step * tile_patches,
            tower.projector: self._tiles_per_step * tile_tokens,
        }
        self._loaded: dict[Op, DeviceBackend] = {}
        self._closing = ExitStack()

    @property
    def needed_bytes(self) -> int:
        """The memory for its weights, and for working on the largest tile."""
        footprints = (self._backend.footprint(graph, n, n, n) for graph, n in self._rows.items())
        return sum(footprint.weights + footprint.working for footprint in footprints)

    def load(self) -> None:
        with ExitStack() as closing:
            for graph, n in self._rows.items():
                resources = Resources((0, 0), n, n, n, self._threads, gpu=self._gpu, graphs=False)
                self._loaded[graph] = self._backend(graph, resources)
                closing.callback(self._loaded[graph].close)
            self._closing = closing.pop_all()

    def encode(self, tiles: Sequence[Tile]) -> Pieces:
        tower, results = self._tower, []
        for first in range(0, len(tiles), self._tiles_per_step):
            own = tiles[first : first + self._tiles_per_step]
            patches = yield from _aside(map(tower.patch_rows, own))
            encoded = yield from self._step(tower.encoder, patches)
            merged = yield from _aside(map(tower.token_rows, own, np.split(encoded, len(own))))
            results.append((yield from self._step(tower.projector, merged)).copy())
        return np.concatenate(results)

    def _step(self, graph: Op, inputs: Sequence[Rows]) -> Pieces:
        return self._loaded[graph].step_in_pieces([ScheduledChunk.of_rows(x) for x in inputs])

    def close(self) -> None:
        self._closing.close()
        self._loaded.clear()


def _aside(lazy_rows: Iterable[Rows]) -> Generator[None, None, list[Rows]]:
    """Work rows out on another thread, and yield meanwhile. A large tile's outlast a GPU's step."""
    pool = ThreadPoolExecutor(1, "treadle-tiles")
    rows = pool.submit(list, lazy_rows)
    pool.shutdown(wait=False)
    while not wait([rows], _PIECE_SECONDS).done:
        yield
    return rows.result()


class TowerSource(Protocol):
    """A tower in its files."""

    def identify(self) -> str:
        """A hash of all besides the image that its rows depend on."""

    def load(self) -> TowerRunner:
        """Read its weights into a device."""


class ImageEncoder:
    """All that an engine needs to take images. Until `load` is called, it holds no weights."""

    def __init__(self, processor: ImageProcessor, inputs: ImageInputs, source: TowerSource) -> None:
        self.marker, self.layout, self.tiles = processor.marker, processor.layout, processor.tiles
        self.token_id, self.width = inputs.token_id, inputs.width
        self.is_bidirectional = inputs.is_bidirectional
        self._source: TowerSource | None = source
        self._runner: TowerRunner | None = None
        self._lock = Lock()

    @cached_property
    def identity(self) -> str:
        return self._open_source().identify()

    def load(self) -> TowerRunner:
        """Read the tower's weights, unless that has been done. Any thread may call it."""
        with self._lock:
            self._runner = self._runner or self._open_source().load()
            return self._runner

    def encode(self, tiles: Sequence[Tile]) -> Pieces:
        """A generator that returns an image's rows, and yields between small pieces of the work.

        Only one may be under way at a time. It may be dropped at any point.
        """
        return self.load().encode(tiles)

    def close(self) -> None:
        """Stop the tower's threads, and let go of its memory and its files."""
        with self._lock:
            if self._runner:
                self._runner.close()
            self._source = self._runner = None

    def _open_source(self) -> TowerSource:
        if not self._source:
            raise closed()
        return self._source
