"""FP8 and MXFP4 layers in safetensors."""

import math
from dataclasses import replace

import numpy as np

from treadle.formats.quant.bit_packing import joined
from treadle.formats.quant.gguf_types import MXFP4
from treadle.formats.quant.layer_reader import Layer, LayerReader
from treadle.formats.safetensors import FLOATS
from treadle.weights import Dense, Matrix, StoredMatrix, Wrapped
from treadle.weights.dense import F8, FLOAT8_GROUP

_EXPONENTS = ["U8", "F8_E8M0"]


def read_fp8(layer: Layer) -> StoredMatrix:
    """One scale for the matrix, for each row, or for each block of 128 by 128."""
    values = layer.take(".weight", ["F8_E4M3"], None, None)
    rows, columns = values.shape
    groups = -(-columns // FLOAT8_GROUP)
    # Despite its name, the inverse multiplies too.
    suffix = ".weight_scale_inv" if ".weight_scale_inv" in layer else ".weight_scale"
    stored = layer.take(suffix, [*FLOATS, *_EXPONENTS])
    heights = {(-(-rows // FLOAT8_GROUP), groups): FLOAT8_GROUP, (1, 1): rows, (rows, 1): 1}
    shape = (*stored.shape, 1, 1)[:2]
    if shape not in heights or math.prod(shape) != stored.size:
        raise stored.invalid()
    scales = stored.load().astype(np.float32).reshape(shape)
    scales = scales if stored.type in FLOATS else np.exp2(scales - 127)

    def read(start: int, stop: int) -> Dense:
        data = np.pad(
            values.rows(start, stop).view(np.uint8), ((0, 0), (0, -columns % FLOAT8_GROUP))
        )
        own = scales[np.arange(start, stop) // heights[shape]]
        return Dense(data.view(F8.dtype), np.broadcast_to(own, (stop - start, groups)))

    matrix = StoredMatrix((rows, groups * FLOAT8_GROUP), F8, read, (values.span,))
    return matrix if matrix.shape == values.shape else Wrapped((rows, columns), parts=[matrix])


def read_mxfp4(layer: Layer, codes_suffix: str, scales_suffix: str) -> StoredMatrix:
    """Two codes in a byte, the low one first, and an exponent for each 32."""
    exponents, pairs = layer.take(scales_suffix, _EXPONENTS), layer.take(codes_suffix, ["U8", "I8"])
    if len(exponents.shape) < 2 or pairs.size != exponents.size * MXFP4.block // 2:
        raise pairs.invalid()
    rows, blocks = math.prod(exponents.shape[:-1]), exponents.shape[-1]
    exponents = replace(exponents, shape=(rows, blocks))
    pairs = replace(pairs, shape=(rows, pairs.size // rows))

    def read(start: int, stop: int) -> Matrix:
        return joined(MXFP4, pairs.rows(start, stop), exponents.rows(start, stop))

    return StoredMatrix((rows, blocks * MXFP4.block), MXFP4, read, (pairs.span, exponents.span))


def _mxfp4(codes: str, scales: str, ending: str = ".weight") -> LayerReader:
    return LayerReader(codes, "U8", lambda layer: read_mxfp4(layer, codes, scales), ending)


METHODS = ["fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors"]
READERS = [
    LayerReader(".weight", "F8_E4M3", read_fp8),
    _mxfp4("_blocks", "_scales", ending=""),
    _mxfp4(".weight_packed", ".weight_scale"),
    _mxfp4(".weight", ".weight_scale"),
]
