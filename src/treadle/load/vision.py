"""Finding a model's vision tower, in its files or beside them, and loading it when it is needed."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.backends.image_encoder import ImageEncoder, TowerRunner
from treadle.errors import TreadleError
from treadle.formats import Checkpoint
from treadle.formats.file_selection import projectors_beside
from treadle.formats.gguf import mmproj
from treadle.formats.identity import Identity
from treadle.graph.model import Model
from treadle.graph.passes import map_matrices
from treadle.graph.tower import Tower
from treadle.load.devices import Device
from treadle.load.quantization import quantized
from treadle.models.vision import VisionModel
from treadle.options import LoadOptions
from treadle.util.files import as_path

TOWER_BITS = 8  # whenever a tower is quantized: it is small, and suffers more than its model

_log = logging.getLogger("treadle")


class FoundTower(NamedTuple):
    """A vision tower that fits a model, as it is stored."""

    checkpoint: Checkpoint
    vision: VisionModel

    def build(self) -> Tower:
        return self.vision.build_tower(self.checkpoint.weights)


def find_tower(
    checkpoint: Checkpoint, path: Path | None, model: Model, options: LoadOptions
) -> FoundTower | None:
    """The model's tower, if it has one and images are wanted. If none is of use, this raises."""
    if options.image_tokens == 0:
        return None
    tokens, errors = _listed_tokens(checkpoint), []
    for open_candidate in _candidates(checkpoint, path, options):
        try:
            tower = open_candidate()
            return FoundTower(tower, VisionModel(tower.config, model, options.image_tokens, tokens))
        except TreadleError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _candidates(
    checkpoint: Checkpoint, path: Path | None, options: LoadOptions
) -> Iterator[Callable[[], Checkpoint]]:
    if options.mmproj is not None:
        yield partial(mmproj.open_tower, as_path(options.mmproj), checkpoint)
    elif checkpoint.open_tower:
        yield checkpoint.open_tower
    elif path and checkpoint.config.get("model_type") in mmproj.SEEING_TYPES:
        for file in projectors_beside(path):
            yield partial(mmproj.open_tower, file, checkpoint)


def _listed_tokens(checkpoint: Checkpoint) -> list[str]:
    """The vocabulary, if it came with the model's header."""
    source = checkpoint.vocabulary
    tokens = source.get("tokenizer.ggml.tokens") if isinstance(source, dict) else None
    return tokens if isinstance(tokens, list) else []


def image_encoder(found: FoundTower, device: Device, options: LoadOptions) -> ImageEncoder:
    """What encodes a model's images on the first of its devices."""
    return ImageEncoder(
        found.vision.processor, found.vision.inputs, _Source(found, device, options)
    )


class _Source(NamedTuple):
    found: FoundTower
    device: Device
    options: LoadOptions

    def identify(self) -> str:
        checkpoint, options = self.found.checkpoint, self.options
        sample = Identity(checkpoint.stored).sample()
        facts = [sample, checkpoint.config, options.image_tokens, bool(options.quant)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def load(self) -> TowerRunner:
        """The tower in what memory the model has left, or if a GPU has too little, on the CPU."""
        found, device, options = self
        for span in found.checkpoint.stored:
            span.is_direct = options.fast_safetensors
        tower = _quantized(found.build()) if options.quant else found.build()
        places = (
            [device, device._replace(kind="cpu", gpu=None)] if device.backend.is_gpu else [device]
        )
        tokens = found.vision.processor.tile_tokens
        for place in places:
            runner = TowerRunner(tower, tokens, place.backend, place.threads, place.gpu)
            needed, free = runner.needed_bytes, place.backend.free_memory(place.gpu)
            if needed <= free:
                break
        else:
            raise TreadleError(
                f"the vision tower needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
                "is free; lower --image-tokens or --cache-size"
            )
        if place is not device:
            _log.warning("The GPU has no room for the vision tower, so it runs on the CPU")
        runner.load()
        return runner


def _quantized(tower: Tower) -> Tower:
    encoder, projector = (
        map_matrices(graph, partial(quantized, bits=TOWER_BITS))
        for graph in (tower.encoder, tower.projector)
    )
    return replace(tower, encoder=encoder, projector=projector)
