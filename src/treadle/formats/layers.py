"""From the tensors of safetensors files to matrices, each layer's format told by its names."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.files import read_json
from treadle.formats import exl2, exl3, gptq, grouped
from treadle.formats.layer import Layer
from treadle.formats.safetensors import Tensor
from treadle.formats.small_floats import read_fp8, read_mxfp4
from treadle.weights import StoredMatrix, Wrapped

# A setting of the folders that treadle writes, whose names and config need no translation.
VERSION_KEY, VERSION = "treadle_format", 1
SETTINGS_FILES = "quant_config.json", "quantize_config.json"
_METHODS = (
    *("grouped", "exl2", "exl3", "gptq", "awq"),
    *("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors"),
)
# By the end of a tensor's name and its type: how to read the layer, and the end of its new name.
_READERS: dict[tuple[str, str], tuple[Callable[[Layer], StoredMatrix], str]] = {
    (grouped.GROUPS, "U8"): (grouped.read_layer, ""),
    (".trellis", "I16"): (exl3.read_layer, ".weight"),
    (".q_weight", "I32"): (exl2.read_layer, ".weight"),
    (".qweight", "I32"): (gptq.read_layer, ".weight"),
    (".weight", "F8_E4M3"): (read_fp8, ".weight"),
    **{
        (codes, "U8"): (partial(read_mxfp4, codes_suffix=codes, scales_suffix=scales), ending)
        for codes, scales, ending in (
            ("_blocks", "_scales", ""),
            (".weight_packed", ".weight_scale", ".weight"),
            (".weight", ".weight_scale", ".weight"),
        )
    },
}
# For engines that round activations and the cache to 8-bit floats.
_UNNEEDED = tuple(f".{name}_scale" for name in ("input", "output", "q", "k", "v", "kv", "prob"))


def quantization_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in SETTINGS_FILES:
        settings |= read_json(folder / name) if (folder / name).exists() else {}
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    section = config.get("quantization_config") or {}
    section = section if isinstance(section, dict) else {"quant_method": [section]}
    method = section.get("quant_method", "gptq")
    if "nvfp4" in str(section.get("format")):
        method = "nvfp4"
    if method not in _METHODS or section.get("transform_config") or section.get("load_in_4bit"):
        raise TreadleError(
            f"{folder} is quantized by {method!r:.40} in a way that treadle does not read (see "
            "quantization_config in its config.json); use the float checkpoint or a GGUF file"
        )
    if (version := section.get(VERSION_KEY, VERSION)) != VERSION:
        raise TreadleError(
            f"{folder} is in version {version!r:.20} of treadle's format, and this treadle reads "
            f"version {VERSION}; upgrade treadle, or convert the model again"
        )
    return settings | section


def matrices(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, StoredMatrix]:
    """A quantized layer gets the name that its float weight would have."""
    left = dict(tensors)
    found: dict[str, StoredMatrix] = {}
    for name, tensor in tensors.items():
        for (suffix, type_name), (read, ending) in _READERS.items():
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
