"""File formats: bytes in, config and weights out."""

from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import as_path, open_file
from treadle.formats import gguf, gguf_header, layers, pytorch, rwkv, rwkv_cpp, safetensors
from treadle.formats.checkpoint import Checkpoint
from treadle.formats.choice import choose_files
from treadle.formats.folder import open_folder, siblings, weight_files
from treadle.weights import StoredMatrix

__all__ = ["Checkpoint", "open_checkpoint", "read_matrix"]

_READERS = {
    gguf_header.MAGIC: gguf.read_tensors,
    pytorch.MAGIC: pytorch.read_tensors,
    rwkv_cpp.MAGIC: rwkv_cpp.read_tensors,
}


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the headers of a model's folder or file."""
    if path.is_dir():
        names = [file.name for file in path.glob("*")]
        chosen = choose_files(str(path), names)
        return open_checkpoint(path / chosen[0]) if chosen else open_folder(path)
    if path.name == "config.json":
        return open_folder(path.parent)
    if weight_files([path.name]):
        return open_folder(path.parent, siblings(path.name))
    match _magic(path):
        case gguf_header.MAGIC:
            return gguf.open_model(path)
        case rwkv_cpp.MAGIC:
            return rwkv_cpp.open_model(path)
    return rwkv.from_authors(path, pytorch.read_tensors(path))


def read_matrix(file: str | Path, prefix: str) -> StoredMatrix:
    """The linear layer stored under `prefix`; `.dequantize()` gives it as float32 `[out, in]`."""
    path = as_path(file)
    if path.suffix == ".safetensors":
        metadata, raw = safetensors.read_header(path)
        stem = prefix.removesuffix(".weight")
        own = {n: t for n, t in raw.items() if f"{n}.".startswith((f"{stem}.", f"{stem}_"))}
        tensors = layers.matrices(own, metadata | layers.quantization_settings(path.parent))
    else:
        tensors = _READERS[_magic(path)](path)
    for name in (f"{prefix}.weight", prefix):
        if name in tensors:
            return tensors[name]
    raise TreadleError(f"{path} holds no layer named {prefix}; check the spelling")


def _magic(path: Path) -> bytes:
    with open_file(path) as file:
        if (magic := file.read(4)) in _READERS:
            return magic
    raise TreadleError(
        f"{path} is not a GGUF file, an rwkv.cpp file or a zipped PyTorch checkpoint; give one of "
        "those, a model's folder or a hub id"
    )
