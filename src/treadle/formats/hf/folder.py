"""Hugging Face folders: `config.json` beside one or several files of weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from treadle.errors import TreadleError
from treadle.formats import pytorch, safetensors
from treadle.formats.checkpoint import Checkpoint, spans_of
from treadle.formats.hf import architectures
from treadle.formats.quant import safetensors_formats
from treadle.formats.quant.treadle_format import restacked
from treadle.formats.rwkv import translate as rwkv
from treadle.formats.transforms import renamed
from treadle.util.files import read_json, read_optional_json
from treadle.weights import Dense, StoredMatrix, Weights

GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
GGUF_TOKENIZER = "gguf_tokenizer.json"  # in a folder that was converted from such a file

_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,5})(?P<suffix>\.\w+)")
# Files that publishers put beside a model's weights.
_OTHER_WEIGHTS = ("consolidated", "adapter_model", "cal_data", "hidden_states", ".")
_T = TypeVar("_T")


def open_folder(folder: Path, names: Sequence[str] = ()) -> Checkpoint:
    """With these files of weights, or with the folder's own."""
    config, settings = (
        read_json(folder / "config.json"),
        safetensors_formats.quantization_settings(folder),
    )
    shards = [folder / name for name in names] or _shards(folder)
    if shards[0].suffix == ".bin":
        stored = spans_of(floats := _joined(shards, pytorch.read_tensors))
        config = architectures.text_config(config)
        model = _translated(folder, config, architectures.text_tensors(config, floats))
    else:
        # A layer's tensors may lie in two shards.
        raw = _joined(shards, lambda shard: safetensors.read_header(shard)[1])
        stored = [tensor.span for tensor in raw.values()]
        model = _from_safetensors(folder, config, settings, raw)
    return replace(
        model,
        generation_config=read_optional_json(folder / GENERATION_CONFIG),
        vocabulary=_gguf_vocabulary(folder, config) or folder,
        stored=stored,
        quantization=settings,
    )


def _gguf_vocabulary(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The metadata kept from a converted GGUF. Phi-3's tokenizer is told by its architecture."""
    metadata = read_optional_json(folder / GGUF_TOKENIZER)
    return metadata and {"general.architecture": config.get("model_type")} | metadata


def _from_safetensors(
    folder: Path,
    config: dict[str, Any],
    settings: dict[str, Any],
    raw: dict[str, safetensors.Tensor],
) -> Checkpoint:
    if safetensors_formats.VERSION_KEY in settings:
        return Checkpoint(config, Weights(restacked(safetensors_formats.matrices(raw, settings))))
    config = architectures.text_config(config)
    raw = architectures.text_tensors(config, raw)
    return _translated(folder, config, safetensors_formats.matrices(raw, settings))


def _translated(
    folder: Path, config: dict[str, Any], tensors: dict[str, StoredMatrix]
) -> Checkpoint:
    if config.get("model_type") in rwkv.FOLDER_TYPES:
        own = renamed(tensors, rwkv.FOLDER_NAMES)
        config = untied_if_different(config, own.get("head.weight"), own.get("emb.weight"))
        return rwkv.from_folder(folder, config, tensors)
    tensors = with_embedding(config, tensors)
    config = untied_if_different(config, tensors.get(HEAD), tensors.get(EMBEDDING))
    return Checkpoint(config, Weights(architectures.turned(config, tensors)))


def _joined(shards: list[Path], read: Callable[[Path], dict[str, _T]]) -> dict[str, _T]:
    tensors: dict[str, _T] = {}
    for shard in shards:
        found = read(shard)
        if repeated := found.keys() & tensors.keys():
            raise TreadleError(
                f"{shard} repeats the tensor {min(repeated)}; keep one set of weights in the folder"
            )
        tensors |= found
    return tensors


def weight_files(names: list[str]) -> set[str]:
    """Among a folder's files, its safetensors or, failing those, its PyTorch files."""
    own = {name for name in names if "/" not in name and not name.startswith(_OTHER_WEIGHTS)}
    return {name for name in own if name.endswith(".safetensors")} or {
        name for name in own if re.fullmatch(r"pytorch_model.*\.bin", name)
    }


def siblings(name: str) -> list[str]:
    """All the parts of a file that was split, which may be just itself."""
    if not (shard := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, digits, count = shard["stem"], len(shard["number"]), shard["count"]
    numbers = range(1, int(count) + 1)
    return [f"{stem}-{number:0{digits}}-of-{count}{shard['suffix']}" for number in numbers]


def _shards(folder: Path) -> list[Path]:
    """The weight files. Their names say which belong together; an index may be stale."""
    present = weight_files([path.name for path in folder.iterdir()])
    weight_map = read_optional_json(folder / INDEX).get("weight_map")
    indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if "model.safetensors" in present:
        names = {"model.safetensors"}
    elif indexed and (indexed <= present or present <= indexed):
        names = {Path(name).name for name in indexed}
    else:
        names = present.union(*map(siblings, present))
    if not names:
        raise TreadleError(f"{folder} holds no model's weights; download them there")
    return [folder / name for name in sorted(names)]


HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_TIED = "tie_word_embeddings"
_SLAB_WEIGHTS = 1 << 18  # few enough to be compared within the processor's cache


def untied_if_different(
    config: dict[str, Any], head: StoredMatrix | None, embedding: StoredMatrix | None
) -> dict[str, Any]:
    """The config, corrected where a merge or a quantizer gave a tied model a head of its own."""
    if head and embedding and _may_be_tied(config) and not _are_equal_floats(head, embedding):
        return config | {_TIED: False}
    return config


def with_embedding(
    config: Mapping[str, Any], tensors: dict[str, StoredMatrix]
) -> dict[str, StoredMatrix]:
    """The tensors, with a tied matrix that was saved under the head's name alone renamed."""
    if EMBEDDING in tensors or not _may_be_tied(config):
        return tensors
    return {EMBEDDING if name == HEAD else name: tensor for name, tensor in tensors.items()}


def _may_be_tied(config: Mapping[str, Any]) -> bool:
    """Where the config is silent, the family's default decides later."""
    return config.get(_TIED) in (None, True)


def _are_equal_floats(first: StoredMatrix, second: StoredMatrix) -> bool:
    """Whether all weights are equal. A fine-tune may have changed only a few tokens' rows."""
    if first.shape != second.shape or not (first.float_coding and second.float_coding):
        return False
    rows, columns = first.shape
    step = max(1, _SLAB_WEIGHTS // columns)
    for start in range(0, rows, step):
        ours, theirs = (each.read(start, min(start + step, rows)) for each in (first, second))
        assert isinstance(ours, Dense) and isinstance(theirs, Dense)
        if first.coding == second.coding:  # then the bits tell, and much faster
            is_equal = np.array_equal(ours.values.view(np.uint16), theirs.values.view(np.uint16))
        else:
            is_equal = np.array_equal(ours.dequantize(), theirs.dequantize())
        if not is_equal:
            return False
    return True
