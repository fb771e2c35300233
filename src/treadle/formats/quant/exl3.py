"""EXL3 layers: a trellis between two Hadamard rotations, with a scale for each input and output.

`treadle.weights.trellis` defines the trellis, and its tiles and rings.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.formats.quant.layer_reader import LayerReader
from treadle.formats.safetensors import FLOATS, Tensor
from treadle.weights import StoredMatrix, Wrapped
from treadle.weights.stored import divided, sliceable
from treadle.weights.trellis import (
    HASHES,
    RING,
    TILE,
    RowTrellis,
    RowTrellisCoding,
    Trellis,
    TrellisCoding,
)

ROTATION = 128  # the size of the Hadamard matrices; both sides are padded to it
_HALF_RATES = (3, 5, 7)  # in halves of a bit; only the mul1 codebook has these
_MARKED = ("mcg", "mul1")  # a layer with neither marker has the oldest codebook


def read_layer(layer: LayerReader) -> StoredMatrix:
    """A linear layer, or an embedding table."""
    rings = layer.take(".trellis", ["I16"])
    if ".signs" in layer:
        return _embedding_table(layer, rings)
    if len(rings.shape) != 3:
        raise rings.invalid()
    inputs, outputs = (TILE * length for length in rings.shape[:2])
    coding = TrellisCoding(rings.shape[2] // 8, _codebook(layer))
    rates = [*range(2, 17, 2), *(_HALF_RATES if coding.codebook == "mul1" else ())]
    if rings.shape[2] / 8 not in rates or inputs % ROTATION or outputs % ROTATION:
        raise rings.invalid()
    rings = rings.scattered()

    def part(rows: range, columns: range) -> StoredMatrix:
        own = rings.scattered(divided(columns, TILE), divided(rows, TILE))

        def read(start: int, stop: int) -> Trellis:
            tiles = own.columns(start // TILE, stop // TILE).view(np.uint32)
            return Trellis(coding, tiles.swapaxes(0, 1))

        return StoredMatrix((len(rows), len(columns)), coding, read, (own.span,))

    layer.ignore(".scale")
    # The inputs' scales are about as small as weights, and would take them below float16's range.
    input_scales = _scales(layer, ".su", inputs)
    moved = np.ldexp(np.float32(4), np.frexp(np.median(np.abs(input_scales)))[1])
    return Wrapped(
        (outputs, inputs),
        input_scales=input_scales / moved,
        input_rotation=ROTATION,
        parts=[sliceable(part, (outputs, inputs), (TILE, TILE))],
        output_rotation=ROTATION,
        output_scales=_scales(layer, ".sv", outputs) * moved,
        granules=(ROTATION, ROTATION),
    )


def layer_tensors(
    inner: Trellis, input_scales: NDArray[np.float32], output_scales: NDArray[np.float32]
) -> dict[str, NDArray[Any]]:
    """The tensors that store a layer, by the suffixes of their names. `read_layer` reads them."""
    marker = np.array(inner.coding.multiplier, np.uint32).view(np.int32)
    return {
        ".trellis": np.ascontiguousarray(inner.words.swapaxes(0, 1)).view(np.int16),
        ".suh": input_scales.astype(np.float16),
        ".svh": output_scales.astype(np.float16),
        **({f".{inner.coding.codebook}": marker} if inner.coding.codebook in _MARKED else {}),
    }


def _codebook(layer: LayerReader) -> str:
    for name in _MARKED:
        if f".{name}" in layer:
            marker = layer.take(f".{name}", ["I32"])
            if marker.size != 1 or marker.load().item() != HASHES[name][0]:
                raise marker.invalid("holds an unknown multiplier")
            return name
    return "3inst"


def _scales(layer: LayerReader, name: str, length: int) -> NDArray[np.float32]:
    """The inputs' or the outputs' scales. Old files have only their signs, a bit for each."""
    if name not in layer or f"{name}h" in layer:
        layer.ignore(name)
        return layer.floats(f"{name}h", length)
    signs = layer.take(name, ["I16"], length // 16).load().view(np.uint8)
    return 1 - 2 * np.unpackbits(signs, bitorder="little").astype(np.float32)


def _embedding_table(layer: LayerReader, records: Tensor) -> StoredMatrix:
    signs = layer.take(".signs", FLOATS, None, RING).load().astype(np.float32)
    rings = len(signs)
    bits = (records.shape[1] / rings - 1) / 16 if len(records.shape) == 2 else 0
    if bits not in range(1, 9):
        raise records.invalid()
    coding, shape = RowTrellisCoding(int(bits)), (records.shape[0], rings * RING)

    def read(start: int, stop: int) -> RowTrellis:
        return RowTrellis(coding, records.rows(start, stop).reshape(stop - start, rings, -1))

    table = StoredMatrix(shape, coding, read, (records.span,))
    return Wrapped(
        shape, input_scales=signs.ravel(), input_rotation=RING, parts=[table], granules=(1, RING)
    )
