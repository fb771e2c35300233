"""The quantization formats of safetensors checkpoints. A layer's tensors tell its format.

To add a format, write a file beside this one with a function from a `LayerReader` to a
`StoredMatrix`, and give it a row in `FORMATS`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.formats.quant import exl2, exl3, gptq_awq, treadle_format
from treadle.formats.quant.fp8_mxfp4 import read_fp8, read_mxfp4
from treadle.formats.quant.layer_reader import LayerReader
from treadle.formats.safetensors import Tensor
from treadle.util.files import read_optional_json
from treadle.weights import StoredMatrix, Wrapped

# A setting of the folders that treadle writes, whose names and config need no translation.
VERSION_KEY = "treadle_format"
# A folder gets the lowest version that has all its parts, so older releases read what they can.
_VERSIONS = PLAIN_VERSION, SIDE_PARTS_VERSION = 1, 2  # 2 adds draft heads and vision towers
SETTINGS_FILES = "quant_config.json", "quantize_config.json"


class Format(NamedTuple):
    """A way to store a layer. A tensor of this dtype, whose name has this suffix, marks one."""

    methods: tuple[str, ...]  # the values of `quant_method` in its configs
    suffix: str
    dtype: str
    read: Callable[[LayerReader], StoredMatrix]
    ending: str = ".weight"  # replaces the suffix in the name of the matrix


def _mxfp4(codes: str, scales: str, ending: str = ".weight") -> Format:
    read = partial(read_mxfp4, codes_suffix=codes, scales_suffix=scales)
    return Format(("mxfp4", "compressed-tensors"), codes, "U8", read, ending)


FORMATS = [
    Format(("grouped",), treadle_format.GROUPS, "U8", treadle_format.read_layer, ending=""),
    Format(("exl3",), ".trellis", "I16", exl3.read_layer),
    Format(("exl2",), ".q_weight", "I32", exl2.read_layer),
    Format(("gptq", "awq"), ".qweight", "I32", gptq_awq.read_layer),
    Format(("fp8", "fbgemm_fp8", "compressed-tensors"), ".weight", "F8_E4M3", read_fp8),
    _mxfp4("_blocks", "_scales", ending=""),
    _mxfp4(".weight_packed", ".weight_scale"),
    _mxfp4(".weight", ".weight_scale"),
]
_METHODS = [method for each in FORMATS for method in each.methods]
# Scales for engines that quantize activations and the KV cache to FP8.
_UNNEEDED = tuple(
    f".{name}_scale" for name in ("input", "activation", "output", "q", "k", "v", "kv", "prob")
)


def quantization_settings(folder: Path) -> dict[str, Any]:
    """A folder's `quantization_config`, with its older files' settings, if it can be read."""
    settings: dict[str, Any] = {}
    for name in SETTINGS_FILES:
        settings |= read_optional_json(folder / name)
    section = read_optional_json(folder / "config.json").get("quantization_config") or {}
    section = section if isinstance(section, dict) else {"quant_method": [section]}
    if (version := section.get(VERSION_KEY, PLAIN_VERSION)) not in _VERSIONS:
        raise TreadleError(
            f"{folder} is in version {version!r:.20} of treadle's format, and this treadle reads "
            f"up to version {_VERSIONS[-1]}; upgrade treadle, or convert the model again"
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


def as_matrices(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> dict[str, StoredMatrix]:
    """The tensors as matrices. A quantized layer gets the name that its float weight would have."""
    left = dict(tensors)
    found: dict[str, StoredMatrix] = {}
    for name, tensor in tensors.items():
        for each in FORMATS:
            if tensor.type == each.dtype and name.endswith(each.suffix):
                layer = LayerReader(name.removesuffix(each.suffix), left, settings)
                found[layer.prefix + each.ending] = matrix = each.read(layer)
                if isinstance(matrix, Wrapped) and ".bias" in layer:
                    found[f"{layer.prefix}.bias"] = _bias(layer, matrix.granules[0])
    left = {name: tensor for name, tensor in left.items() if not name.endswith(_UNNEEDED)}
    if repeated := found.keys() & left.keys():
        raise left[min(repeated)].invalid("is there both as floats and quantized")
    return found | {name: tensor.as_matrix() for name, tensor in left.items()}


def _bias(layer: LayerReader, granule: int) -> StoredMatrix:
    """A layer's bias, which may or may not be padded as its outputs are."""
    bias = layer.tensors.pop(f"{layer.prefix}.bias").as_matrix()
    is_padded = bias.size % granule == 0
    return Wrapped(bias.shape, parts=[bias], granules=(1, granule)) if is_padded else bias
