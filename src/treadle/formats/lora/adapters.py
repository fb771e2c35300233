"""LoRA adapters: finding each tensor's place in a model's graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from treadle.formats.checkpoint import Checkpoint
from treadle.formats.hf import architectures
from treadle.formats.lora.files import MERGE, AdapterFile, open_adapter
from treadle.formats.rwkv import translate as rwkv
from treadle.formats.transforms import renamed
from treadle.graph.adapters import Change, LowRank, adapted, differences
from treadle.graph.model import Model
from treadle.graph.ops import Columns, Embed, Linear, Op, matrix_of, matrix_users, readers
from treadle.weights import Dense, StoredMatrix, Weights
from treadle.weights.stored import in_memory, row_range

_T = TypeVar("_T")
_Build = Callable[[Weights], Model]

# A model's files may hold these as one matrix or as several, whichever way it was trained.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv_z": ("in_proj_qkv", "in_proj_z"),
    "in_proj_b_a": ("in_proj_b", "in_proj_a"),
}
_SLAB_ROWS = 256


def with_adapters(
    model: Model, checkpoint: Checkpoint, paths: Sequence[str | Path], build: _Build
) -> tuple[Model, list[str]]:
    """The model with these adapters, numbered from 1, and a fingerprint of each.

    `build` is what has just made the model from the checkpoint's weights. It runs again for an
    adapter that replaces tensors.
    """
    files = [open_adapter(path) for path in paths]
    if not files:
        return model, []
    base = _BaseModel(model, checkpoint, build)
    changes = [list(base.changes(file)) for file in files]
    return adapted(model, changes), [file.fingerprint for file in files]


class _Rows(NamedTuple):
    """A run of a layer's outputs."""

    layer: Embed | Linear
    start: int
    width: int

    def padded(self, up: StoredMatrix) -> StoredMatrix:
        """With rows of zeros for the layer's other outputs."""
        if self.width == self.layer.width:
            return up
        padding = self.start, self.layer.width - self.start - self.width
        return in_memory(Dense(np.pad(up.dequantize(), (padding, (0, 0)))))


def _places(graph: Op, layers: Mapping[str, Embed | Linear]) -> dict[str, list[_Rows]]:
    """For each matrix that an adapter may name, where its rows are, in order."""
    places = {name: [_Rows(layer, 0, layer.width)] for name, layer in layers.items()}
    read_by = readers(graph)
    for name, layer in layers.items():
        for fused, parts in _FUSED.items():
            if f".{fused}." in name:
                runs = sorted((x.start, x.width) for x in read_by[layer] if isinstance(x, Columns))
                for part, run in zip(parts, runs, strict=False):
                    places[name.replace(fused, part)] = [_Rows(layer, *run)]
            elif f".{parts[0]}." in name:
                names = [name.replace(parts[0], part) for part in parts]
                if all(each in layers for each in names):
                    places[name.replace(parts[0], fused)] = [places[each][0] for each in names]
    return places


class _BaseModel:
    """The model that adapters apply to, with its layers by the names that adapters use."""

    def __init__(self, model: Model, checkpoint: Checkpoint, build: _Build) -> None:
        self._model, self._build = model, build
        self._config, self._weights = checkpoint.config, checkpoint.weights
        self._is_rwkv = self._config["model_type"].startswith("rwkv")
        users = [
            op for op in matrix_users(model.logits) if isinstance(op, Embed) or op.stacked == 1
        ]
        # A tied matrix is the embedding's by its name, and the head may have none in the files.
        first_users = {matrix_of(op): op for op in reversed(users)}
        taken = self._weights.taken
        self._layers = {name: first_users[m] for name, m in taken.items() if m in first_users}
        self._layers["head.weight" if self._is_rwkv else "lm_head.weight"] = model.head
        self._places = _places(model.logits, self._layers)

    def changes(self, file: AdapterFile) -> Iterator[Change]:
        """What an adapter adds to the model's ops."""
        updates, whole = self._named(file.updates), self._named(file.whole)
        if not updates:
            raise file.unfit("has no lora_A and lora_B for a text model", "give a LoRA adapter")
        for name, update in updates.items():
            yield from self._placed(file, name, update)
        if self._is_rwkv:
            whole = rwkv.replacements(self._config, whole)
        if replaced := {n: t for n, t in whole.items() if self._is_replacement(file, n, t)}:
            yield from differences(self._model, self._build(self._weights.replacing(replaced)))

    def _named(self, tensors: Mapping[str, _T]) -> dict[str, _T]:
        if self._is_rwkv:
            return renamed(tensors, rwkv.FOLDER_NAMES)
        return architectures.text_tensors(self._config, tensors)

    def _placed(self, file: AdapterFile, name: str, update: LowRank) -> Iterator[Change]:
        if ".experts." in name:
            raise file.unfit(f"adapts the routed experts ({name}), which is not supported", MERGE)
        if not (places := self._places.get(name)):
            if name in self._weights and name not in self._weights.taken:
                return  # the model has no use for it, as in Gemma 4's layers that borrow their keys
            remedy = f"use the model that it was made for, or {MERGE}"
            raise file.unfit(f"adapts {name}, which is no linear layer of this model", remedy)
        first, rank, width = places[0].layer, update.rank, sum(place.width for place in places)
        down = (first.table.shape[0], rank) if isinstance(first, Embed) else (rank, first.x.width)
        if (shapes := (update.down.shape, update.up.shape)) != (fitting := (down, (width, rank))):
            raise file.unfit(f"has the shapes {shapes} for {name}, where {fitting} would fit")
        if ".linear_attn." in name and self._config.get("value_heads_in_turn"):
            update = self._in_gguf_order(name.split(".")[-2], update)
        for place, end in zip(places, accumulate(each.width for each in places), strict=True):
            up = place.padded(row_range(update.up, end - place.width, end))
            yield place.layer, replace(update, up=up)

    def _in_gguf_order(self, module: str, update: LowRank) -> LowRank:
        """The update with its value heads, which end each matrix, as GGUF orders them."""
        heads = self._config["linear_num_value_heads"]
        size = 1 if module in ("in_proj_a", "in_proj_b") else self._config["linear_value_head_dim"]
        key_heads = self._config["linear_num_key_heads"]
        order = np.arange(heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()
        if module == "out_proj":
            return replace(update, down=in_memory(Dense(update.down.dequantize()[:, order])))
        others, values = np.split(update.up.dequantize(), [-len(order)])
        return replace(update, up=in_memory(Dense(np.vstack([others, values[order]]))))

    def _is_replacement(self, file: AdapterFile, name: str, tensor: StoredMatrix) -> bool:
        """Whether a whole tensor replaces the model's own. PEFT also saves mere copies."""
        layer = self._layers.get(name)
        own = matrix_of(layer) if layer else self._weights.taken.get(name)
        if name.endswith(".bias") and not self._is_rwkv:
            raise file.unfit(f"has a trained bias ({name}), which is not supported", MERGE)
        if own is None:
            raise file.unfit(f"has the tensor {name}, for which this model has no place")
        if tensor.shape != own.shape:
            raise file.unfit(f"has the shape {tensor.shape} for {name}, and the model {own.shape}")
        if self._is_rwkv and (layer is None or (isinstance(layer, Linear) and layer.keeps_floats)):
            return True
        if not _is_copy(tensor, own):
            raise file.unfit(f"replaces all of {name}, which is not supported", MERGE)
        return False


def _is_copy(tensor: StoredMatrix, own: StoredMatrix) -> bool:
    """Whether they differ only by rounding, in every slab: a few tokens may have been trained."""
    bits = 9 if own.float_coding else min(6, 8 * own.nbytes / own.size)
    tolerance = 2.0 ** (2 - bits)  # a few times what rounding to so many bits changes
    rows = own.shape[0]
    for start in range(0, rows, _SLAB_ROWS):
        span = max(0, min(start, rows - _SLAB_ROWS)), min(start + _SLAB_ROWS, rows)
        theirs, ours = (matrix.read(*span).dequantize() for matrix in (tensor, own))
        if np.linalg.norm(theirs - ours) > tolerance * np.linalg.norm(ours):
            return False
    return True
