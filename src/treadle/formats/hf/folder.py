"""Hugging Face folders: `config.json` beside one or several files of weights."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from treadle.errors import TreadleError
from treadle.formats import pytorch, safetensors
from treadle.formats.checkpoint import Checkpoint, shard_names, spans_of
from treadle.formats.hf import architectures, towers
from treadle.formats.hf.sentence_transformers import read_pooling
from treadle.formats.quant.safetensors_formats import (
    VERSION_KEY,
    as_matrices,
    quantization_settings,
)
from treadle.formats.quant.treadle_format import DRAFT_HEAD, restacked
from treadle.formats.rwkv import translate as rwkv
from treadle.formats.transforms import renamed
from treadle.util.files import read_json, read_optional_json
from treadle.weights import Dense, StoredMatrix, Weights
from treadle.weights.spans import Span

GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
VISION_TOWER = "vision_tower"  # in a converted folder, as `DRAFT_HEAD` is
GGUF_TOKENIZER = "gguf_tokenizer.json"  # in a folder that was converted from such a file

# Files that publishers put beside a model's weights.
_OTHER_WEIGHTS = ("consolidated", "adapter_model", "cal_data", "hidden_states", ".")
_UNSHARDED = "model.safetensors"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_SLAB_WEIGHTS = 1 << 18  # few enough to be compared within the processor's cache
_MTP_PROJECTION = re.compile(r"(\bmtp\.fc|\.eh_proj)\.")
_T = TypeVar("_T")
_Decode = Callable[[dict[str, Any]], dict[str, StoredMatrix]]


def open_folder(folder: Path, names: Sequence[str] = ()) -> Checkpoint:
    """The model in a folder, from the weight files with these names or else from all its own."""
    config, settings = read_json(folder / "config.json"), quantization_settings(folder)
    if architectures.draft_head_config(config):
        raise TreadleError(f"{folder} is a draft head, not a language model; give it as --draft")
    raw, stored, decode = _read(folder, names, settings)
    if VERSION_KEY in settings:
        model = _converted(config, raw, decode)
    else:
        whole, config = config, architectures.text_config(config)
        model = _translated(folder, config, decode(architectures.text_tensors(config, raw)))
        model = replace(model, open_draft_head=_mtp_opener(config, raw, decode))
        if whole.get("vision_config"):
            model = replace(model, open_tower=partial(_open_tower, folder, whole, raw, decode))
    pooling, of_modules = read_pooling(folder, config)
    return replace(
        model,
        weights=model.weights.replacing(of_modules) if of_modules else model.weights,
        pooling=pooling,
        generation_config=read_optional_json(folder / GENERATION_CONFIG),
        vocabulary=_gguf_vocabulary(folder, config) or folder,
        stored=stored,
        quantization=settings,
    )


def open_draft_head(folder: Path, names: Sequence[str] = ()) -> Checkpoint | None:
    """The draft head that a folder is, or that these files in it are. None if it is a model."""
    config = read_json(folder / "config.json")
    own = architectures.draft_head_config(config)
    if not own and not names:
        return None
    raw, _, decode = _read(folder, names, quantization_settings(folder))
    if own:
        return Checkpoint(own, Weights(decode(architectures.text_tensors(own, raw))))
    config = architectures.text_config(config)
    is_model = any(".layers.0." in name for name in architectures.text_tensors(config, raw))
    opener = None if is_model else _mtp_opener(config, raw, decode)
    return opener() if opener else None


def _read(
    folder: Path, names: Sequence[str], settings: dict[str, Any]
) -> tuple[dict[str, Any], list[Span], _Decode]:
    """The files' tensors, their bytes, and the function that makes matrices of some of them."""
    shards = [folder / name for name in names] or _shards(folder)
    if shards[0].suffix == ".bin":
        floats = _joined(shards, pytorch.read_tensors)
        return floats, spans_of(floats), dict
    # A layer's tensors may lie in two shards.
    raw = _joined(shards, lambda shard: safetensors.read_header(shard)[1])
    return raw, [tensor.span for tensor in raw.values()], partial(as_matrices, settings=settings)


def _gguf_vocabulary(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The metadata kept from a converted GGUF. Phi-3's tokenizer is told by its architecture."""
    metadata = read_optional_json(folder / GGUF_TOKENIZER)
    return metadata and {"general.architecture": config.get("model_type")} | metadata


def _converted(config: dict[str, Any], raw: dict[str, Any], decode: _Decode) -> Checkpoint:
    """A model that treadle wrote, and so needs no translation."""
    prefixes = f"{DRAFT_HEAD}.", f"{VISION_TOWER}."

    def opener(part: str) -> Callable[[], Checkpoint] | None:
        if not isinstance(settings := config.pop(part, None), dict):
            return None
        own = {n.removeprefix(f"{part}."): raw[n] for n in raw if n.startswith(f"{part}.")}
        return lambda: _part(settings, decode(own))

    head, tower = opener(DRAFT_HEAD), opener(VISION_TOWER)
    own = {name: tensor for name, tensor in raw.items() if not name.startswith(prefixes)}
    return Checkpoint(
        config, Weights(restacked(decode(own))), open_draft_head=head, open_tower=tower
    )


def _open_tower(
    folder: Path, config: dict[str, Any], raw: dict[str, Any], decode: _Decode
) -> Checkpoint:
    """The vision tower among a multimodal model's tensors."""
    older, newer = (read_optional_json(folder / name) for name in towers.PROCESSOR_FILES)
    processor = older | architectures.section(newer, "image_processor")
    own = towers.tower_config(config, architectures.text_config(config), processor)
    if not (tensors := decode(towers.tower_tensors(raw))):
        raise TreadleError(f"{folder} lacks the weights of the vision tower that its config names")
    return _part(own, towers.standard_layout(own, tensors))


def _part(config: dict[str, Any], tensors: dict[str, StoredMatrix]) -> Checkpoint:
    return Checkpoint(config, Weights(tensors), stored=spans_of(tensors))


def _mtp_opener(
    config: dict[str, Any], raw: dict[str, Any], decode: _Decode
) -> Callable[[], Checkpoint] | None:
    """What opens the MTP layer among these tensors, if there is one."""

    def open_mtp() -> Checkpoint:
        tensors = decode(architectures.mtp_tensors(config, raw))
        return Checkpoint(config, Weights(architectures.standard_layout(config, tensors)))

    return open_mtp if any(map(_MTP_PROJECTION.search, raw)) else None


def _translated(
    folder: Path, config: dict[str, Any], tensors: dict[str, StoredMatrix]
) -> Checkpoint:
    if config.get("model_type") in rwkv.FOLDER_TYPES:
        own = renamed(tensors, rwkv.FOLDER_NAMES)
        config = _untied_if_different(config, own.get("head.weight"), own.get("emb.weight"))
        return rwkv.from_folder(folder, config, tensors)
    if _EMBEDDING not in tensors and _may_be_tied(config):  # it was saved as the head alone
        tensors = {_EMBEDDING if name == _HEAD else name: each for name, each in tensors.items()}
    config = _untied_if_different(config, tensors.get(_HEAD), tensors.get(_EMBEDDING))
    return Checkpoint(config, Weights(architectures.standard_layout(config, tensors)))


def _joined(shards: list[Path], read: Callable[[Path], dict[str, _T]]) -> dict[str, _T]:
    """The tensors of all the shards."""
    tensors: dict[str, _T] = {}
    for shard in shards:
        found = read(shard)
        if repeated := found.keys() & tensors.keys():
            raise TreadleError(
                f"{shard} repeats the tensor {min(repeated)}; keep one set of weights in the folder"
            )
        tensors |= found
    return tensors


def weight_files(names: Iterable[str]) -> set[str]:
    """Among a folder's files, its safetensors or, failing those, its PyTorch files."""
    own = {name for name in names if "/" not in name and not name.startswith(_OTHER_WEIGHTS)}
    if _UNSHARDED in own:
        return {_UNSHARDED}
    preferred = {name for name in own if name.endswith(".safetensors")}
    return preferred or {name for name in own if re.fullmatch(r"pytorch_model.*\.bin", name)}


def shards_beside(path: Path) -> list[str]:
    """The names of all the shards that this is one of. gpt-oss has a shard 0 too."""
    names = shard_names(path.name)
    present = (other.name for other in path.parent.glob("*-of-*"))
    return sorted({*names, *(name for name in present if shard_names(name) == names)})


def _shards(folder: Path) -> list[Path]:
    """The weight files. Their names say which belong together; an index may be stale."""
    present = weight_files(path.name for path in folder.iterdir())
    weight_map = read_optional_json(folder / INDEX).get("weight_map")
    indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if indexed and _UNSHARDED not in present and (indexed <= present or present <= indexed):
        names = {Path(name).name for name in indexed}
    else:
        names = present.union(*map(shard_names, present))
    if not names:
        raise TreadleError(f"{folder} holds no model's weights; download them there")
    return [folder / name for name in sorted(names)]


def _untied_if_different(
    config: dict[str, Any], head: StoredMatrix | None, embedding: StoredMatrix | None
) -> dict[str, Any]:
    """The config, corrected where a merge or a quantizer gave a tied model a head of its own.

    As in transformers, the tensors overrule `tie_word_embeddings`.
    """
    if head and embedding and _may_be_tied(config) and not _are_equal_floats(head, embedding):
        return config | {"tie_word_embeddings": False}
    return config


def _may_be_tied(config: dict[str, Any]) -> bool:
    """Whether the config ties the head, or leaves that to the architecture's default."""
    return config.get("tie_word_embeddings") in (None, True)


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
