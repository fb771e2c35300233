"""Model files, read into a `Checkpoint`: a config, and matrices that are loaded when asked for.

`hub` finds or downloads the files, and `file_selection` picks the model among them. `gguf`, `hf`
and `rwkv` each translate one kind of checkpoint, and `quant` decodes the quantized tensors.

To add
- a GGUF quantization type, give it a row in `TYPES` in `quant/gguf_types.py`;
- a GGUF architecture, in `ARCHITECTURES` in `gguf/architectures.py`;
- a safetensors quantization format, in `FORMATS` in `quant/safetensors_formats.py`;
- a kind of file that holds a whole model, in `_CONTAINERS` below.
"""

from pathlib import Path
from types import ModuleType

from treadle.errors import TreadleError
from treadle.formats import pytorch, safetensors
from treadle.formats.checkpoint import Checkpoint
from treadle.formats.file_selection import choose_local_files
from treadle.formats.gguf import header as gguf_header
from treadle.formats.gguf import model as gguf_model
from treadle.formats.hf.folder import open_draft_head as open_head_folder
from treadle.formats.hf.folder import open_folder, shards_beside, weight_files
from treadle.formats.quant.safetensors_formats import as_matrices, quantization_settings
from treadle.formats.rwkv import rwkv_cpp
from treadle.util.files import as_path, open_file
from treadle.weights import StoredMatrix

__all__ = ["Checkpoint", "open_checkpoint", "open_draft_head", "read_matrix"]

# The readers of one-file models, by the first four bytes. Each has `open_model` and `read_tensors`.
_CONTAINERS = {gguf_header.MAGIC: gguf_model, pytorch.MAGIC: pytorch, rwkv_cpp.MAGIC: rwkv_cpp}


def open_checkpoint(path: Path) -> Checkpoint:
    """The model in a folder or file. Its weights are read later, as they are needed."""
    path, shards = _resolved(path)
    if path.is_dir():
        return open_folder(path, shards)
    model: Checkpoint = _container(path).open_model(path)
    return model


def open_draft_head(path: Path) -> Checkpoint | None:
    """The draft head that a folder or file is. None if it is something else, such as a model."""
    path, shards = _resolved(path)
    if path.is_dir():
        return open_head_folder(path, shards)
    return gguf_model.open_draft_head(path) if _container(path) is gguf_model else None


def _resolved(path: Path) -> tuple[Path, list[str]]:
    """The one file or the folder that a path means, and the folder's shards if it names some."""
    if path.is_dir():
        chosen = choose_local_files(path)
        return _resolved(path / chosen[0]) if chosen else (path, [])
    if path.name == "config.json":
        return path.parent, []
    return (path.parent, shards_beside(path)) if weight_files([path.name]) else (path, [])


def read_matrix(file: str | Path, prefix: str) -> StoredMatrix:
    """The linear layer stored under `prefix`; `.dequantize()` gives it as float32 `[out, in]`."""
    path = as_path(file)
    if path.suffix == ".safetensors":
        metadata, raw = safetensors.read_header(path)
        stem = prefix.removesuffix(".weight")
        own = {n: t for n, t in raw.items() if f"{n}.".startswith((f"{stem}.", f"{stem}_"))}
        tensors = as_matrices(own, metadata | quantization_settings(path.parent))
    else:
        tensors = _container(path).read_tensors(path)
    for name in (f"{prefix}.weight", prefix):
        if name in tensors:
            return tensors[name]
    raise TreadleError(f"{path} holds no layer named {prefix}; check the spelling")


def _container(path: Path) -> ModuleType:
    with open_file(path) as file:
        if (magic := file.read(4)) in _CONTAINERS:
            return _CONTAINERS[magic]
    raise TreadleError(
        f"{path} is not a GGUF file, an rwkv.cpp file or a zipped PyTorch checkpoint; give one of "
        "those, a model's folder or a hub id"
    )
