"""File formats: bytes in, config and weights out."""

from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import as_path
from treadle.formats import gguf, safetensors
from treadle.formats.checkpoint import Checkpoint
from treadle.weights import StoredMatrix

__all__ = ["Checkpoint", "open_checkpoint", "read_matrix"]


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the headers of a model's folder or file."""
    if path.is_file():
        if path.suffix == ".safetensors" or path.name == "config.json":
            return safetensors.open_folder(path.parent)
        return gguf.open_model(path)
    ggufs = sorted(file for file in path.glob("*.gguf") if not file.name.startswith("."))
    if not ggufs or any(path.glob("*.safetensors")):
        return safetensors.open_folder(path)
    if len(ggufs) > 1:
        names = ", ".join(file.name for file in ggufs)
        raise TreadleError(f"{path} holds several GGUF files ({names}); give the path of one")
    return gguf.open_model(ggufs[0])


def read_matrix(file: str | Path, prefix: str) -> StoredMatrix:
    """The linear layer stored under `prefix`; `.dequantize()` gives it as float32 `[out, in]`."""
    path = as_path(file)
    is_safetensors = path.suffix == ".safetensors"
    tensors = safetensors.read_tensors(path) if is_safetensors else gguf.read_tensors(path)
    for name in (f"{prefix}.weight", prefix):
        if name in tensors:
            return tensors[name]
    raise TreadleError(f"{path} holds no layer named {prefix}; check the spelling")
