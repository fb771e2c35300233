"""FP8 and MXFP4 layers in safetensors."""

import math
from dataclasses import replace

import numpy as np

from treadle.formats.quant.bit_packing import join_blocks
from treadle.formats.quant.gguf_types import MXFP4
from treadle.formats.quant.layer_reader import LayerReader
from treadle.formats.safetensors import FLOATS
from treadle.weights import Dense, Matrix, StoredMatrix, Wrapped
from treadle.weights.dense import F8, FLOAT8_GROUP
from treadle.weights.stored import divided, sliceable

_EXPONENTS = ["U8", "F8_E8M0"]


def read_fp8(layer: LayerReader) -> StoredMatrix:
    """An E4M3 layer, with one scale for the matrix, for each row, or for each 128 by 128 block."""
    values = layer.take(".weight", ["F8_E4M3"], None, None)
    rows, columns = values.shape
    groups = -(-columns // FLOAT8_GROUP)
    # Despite its name, the inverse multiplies too.
    suffix = ".weight_scale_inv" if ".weight_scale_inv" in layer else ".weight_scale"
    stored = layer.take(suffix, [*FLOATS, *_EXPONENTS])
    # By the shape of the scales: how many rows share one.
    heights = {(-(-rows // FLOAT8_GROUP), groups): FLOAT8_GROUP, (1, 1): rows, (rows, 1): 1}
    shape = (*stored.shape, 1, 1)[:2]
    if shape not in heights or math.prod(shape) != stored.size:
        raise stored.invalid()
    scales = stored.load().astype(np.float32).reshape(shape)
    scales = scales if stored.type in FLOATS else np.exp2(scales - 127)

    def part(outputs: range, inputs: range) -> StoredMatrix:
        unpadded = range(inputs.start, min(inputs.stop, columns))
        own_scales = np.broadcast_to(scales, (len(scales), groups))[
            :, divided(inputs, FLOAT8_GROUP)
        ]

        def read(start: int, stop: int) -> Dense:
            start, stop = outputs.start + start, outputs.start + stop
            data = values.rows(start, stop, unpadded).view(np.uint8)
            data = np.pad(data, ((0, 0), (0, len(inputs) - len(unpadded))))
            return Dense(data.view(F8.dtype), own_scales[np.arange(start, stop) // heights[shape]])

        return StoredMatrix((len(outputs), len(inputs)), F8, read, (values.span,))

    matrix = sliceable(part, (rows, groups * FLOAT8_GROUP), (1, FLOAT8_GROUP))
    return matrix if matrix.shape == values.shape else Wrapped((rows, columns), parts=[matrix])


def read_mxfp4(layer: LayerReader, codes_suffix: str, scales_suffix: str) -> StoredMatrix:
    """An MXFP4 layer: two codes in a byte, the low one first, and an exponent for each 32."""
    exponents, pairs = layer.take(scales_suffix, _EXPONENTS), layer.take(codes_suffix, ["U8", "I8"])
    if len(exponents.shape) < 2 or pairs.size != exponents.size * MXFP4.block // 2:
        raise pairs.invalid()
    rows, blocks = math.prod(exponents.shape[:-1]), exponents.shape[-1]
    exponents = replace(exponents, shape=(rows, blocks))
    pairs = replace(pairs, shape=(rows, pairs.size // rows))

    def part(outputs: range, inputs: range) -> StoredMatrix:
        own_pairs, own_blocks = (divided(inputs, size) for size in (2, MXFP4.block))

        def read(start: int, stop: int) -> Matrix:
            start, stop = outputs.start + start, outputs.start + stop
            codes = pairs.rows(start, stop, own_pairs)
            return join_blocks(MXFP4, codes, exponents.rows(start, stop, own_blocks))

        return StoredMatrix((len(outputs), len(inputs)), MXFP4, read, (pairs.span, exponents.span))

    return sliceable(part, (rows, blocks * MXFP4.block), (1, MXFP4.block))
