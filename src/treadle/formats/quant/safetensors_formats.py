"""From the tensors of safetensors files to matrices, each layer's format told by its names."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.formats.quant.layer_reader import Layer, LayerReader
from treadle.formats.safetensors import Tensor
from treadle.util.files import read_optional_json
from treadle.weights import StoredMatrix, Wrapped

# A setting of the folders that treadle writes, whose names and config need no translation.
VERSION_KEY, VERSION = "treadle_format", 1
SETTINGS_FILES = "quant_config.json", "quantize_config.json"
# Each file has `METHODS`, its values of `quant_method`, and `READERS`.
_FORMATS = [
    import_module(f"treadle.formats.quant.{name}")
    for name in ("treadle_format", "exl3", "exl2", "gptq_awq", "fp8_mxfp4")
]
_METHODS = [method for each in _FORMATS for method in each.METHODS]
_READERS: list[LayerReader] = [reader for each in _FORMATS for reader in each.READERS]
# For engines that round activations and the cache to 8-bit floats.
_UNNEEDED = tuple(
    f".{name}_scale" for name in ("input", "activation", "output", "q", "k", "v", "kv", "prob")
)


def quantization_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in SETTINGS_FILES:
        settings |= read_optional_json(folder / name)
    section = read_optional_json(folder / "config.json").get("quantization_config") or {}
    section = section if isinstance(section, dict) else {"quant_method": [section]}
    if (version := section.get(VERSION_KEY, VERSION)) != VERSION:
        raise TreadleError(
            f"{folder} is in version {version!r:.20} of treadle's format, and this treadle reads "
            f"version {VERSION}; upgrade treadle, or convert the model again"
        )
    method = section.get("quant_method", "gptq")
    if "nvfp4" in str(section.get("format")):
        method = "nvfp4"
    if method not in _METHODS or section.get("transform_config") or section.get("load_in_4bit"):
        raise TreadleError(
            f"{folder} is quantized by {method!r:.40} in a way that treadle does not read (see "
            "quantization_config in its config.json); use the float checkpoint or a GGUF file"
        )
    return settings | section


def matrices(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, StoredMatrix]:
    """A quantized layer gets the name that its float weight would have."""
    left = dict(tensors)
    found: dict[str, StoredMatrix] = {}
    for name, tensor in tensors.items():
        for suffix, type_name, read, ending in _READERS:
            if tensor.type == type_name and name.endswith(suffix):
                layer = Layer(name.removesuffix(suffix), left, settings)
                found[layer.prefix + ending] = matrix = read(layer)
                if isinstance(matrix, Wrapped) and ".bias" in layer:
                    found[f"{layer.prefix}.bias"] = _bias(layer, matrix.granules[0])
    left = {name: tensor for name, tensor in left.items() if not name.endswith(_UNNEEDED)}
    if repeated := found.keys() & left.keys():
        raise left[min(repeated)].invalid("is there both as floats and quantized")
    return found | {name: tensor.as_matrix() for name, tensor in left.items()}


def _bias(layer: Layer, granule: int) -> StoredMatrix:
    """It may or may not be padded as its layer's outputs are."""
    bias = layer.tensors.pop(f"{layer.prefix}.bias").as_matrix()
    is_padded = bias.size % granule == 0
    return Wrapped(bias.shape, parts=[bias], granules=(1, granule)) if is_padded else bias
