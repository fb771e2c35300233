"""GPTQ and AWQ layers: codes with a scale and a zero point for each group of inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.quant.bit_packing import (
    WORD_CODES,
    EvenGroups,
    Indices,
    transpose_words,
    unpack_bits,
    unpack_columns,
    words_of,
)
from treadle.formats.quant.layer_reader import LayerReader
from treadle.formats.safetensors import FLOATS, Tensor
from treadle.weights import GroupCoding, Matrix, StoredMatrix, Wrapped
from treadle.weights.spans import Bytes
from treadle.weights.stored import sliceable

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs, among a word's nibbles
# For each output from `start` to `stop`: its codes as a bit stream, or a byte for each group.
_Read = Callable[[int, int], NDArray[Any]]


def read_layer(layer: LayerReader) -> StoredMatrix:
    """The layer. With act-order, its inputs are reordered so that each group lies together."""
    scales = layer.take(".scales", FLOATS, None, None).scattered()
    count, outputs = scales.shape
    zeros = layer.take(".qzeros", ["I32"], count, None).scattered()
    words = layer.take(".qweight", ["I32"], None, None).scattered()
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    if rest or bits not in (2, 3, 4, 8):
        raise zeros.invalid()
    unpack = _gptq if words.shape[1] == outputs else _awq
    inputs, _, read_zeros = unpack(layer, words, zeros, bits)

    g_idx = _group_of_inputs(layer, count, inputs)
    groups = EvenGroups.of(np.bincount(g_idx), g_idx.argsort(kind="stable"))
    if len(groups.sources) > 4 * inputs + 128:
        raise scales.invalid("makes groups that are too small to run")
    coding, middle = GroupCoding(bits, group=groups.size, block=groups.size), 1 << bits - 1
    # The first few outputs rule out most asymmetric layers, with less to unpack.
    if all((read_zeros(0, stop) == middle).all() for stop in (min(32, outputs), outputs)):
        coding = replace(coding, zero=middle)
    else:
        coding = replace(coding, has_offsets=True, rule="zero point")
    zeros.span.release()

    def part(rows: range, places: range) -> StoredMatrix:
        own, sources, owners = groups.within(places)
        own_scales = scales.scattered(owners, rows)
        own_zeros = zeros.scattered(owners, words_of(rows, bits))
        if unpack is _gptq:
            own_words = words.scattered(words_of(sources, bits), rows)
        else:
            own_words = words.scattered(sources, words_of(rows, bits))
        _, read_codes, read_points = unpack(layer, own_words, own_zeros, bits)

        def read(start: int, stop: int) -> Matrix:
            halves = own_scales.columns(start, stop).T.astype(np.float16)
            points = read_points(start, stop) if coding.has_byte else None
            return own.matrix(coding, read_codes(start, stop), halves, points)

        spans = own_words.span, own_scales.span, own_zeros.span
        return StoredMatrix((len(rows), len(places)), coding, read, spans)

    matrix = sliceable(part, (outputs, len(groups.sources)), (WORD_CODES, groups.size))
    if groups.is_in_order:
        return matrix
    return Wrapped((outputs, inputs), order=groups.sources, parts=[matrix])


def _gptq(layer: LayerReader, words: Tensor, zeros: Tensor, bits: int) -> tuple[int, _Read, _Read]:
    """The number of inputs, and readers of codes and zero points. An output's run down a column."""
    if 32 * words.shape[0] % bits:
        raise words.invalid()
    layout = layer.settings.get("checkpoint_format") or layer.settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or layer.settings.get("is_marlin_format"):
        raise _other_layout(words, layout if layout != "gptq" else "marlin")

    shortfall = np.uint8(1 if layout == "gptq" else 0)  # v1 stores one less, and all ones for 0

    def read_codes(start: int, stop: int) -> NDArray[Any]:
        return transpose_words(words.columns(start, stop))

    def read_zeros(start: int, stop: int) -> Bytes:
        return (unpack_columns(zeros, bits, start, stop) + shortfall) & np.uint8((1 << bits) - 1)

    return 32 * words.shape[0] // bits, read_codes, read_zeros


def _awq(layer: LayerReader, words: Tensor, zeros: Tensor, bits: int) -> tuple[int, _Read, _Read]:
    """As `_gptq`, but an input's codes run along a row, shuffled within each word."""
    if (layout := str(layer.settings.get("version", "gemm")).lower()) != "gemm":
        raise _other_layout(words, layout)
    if bits != 4 or words.shape[1] != zeros.shape[1] or words.shape[0] % 8:
        raise words.invalid()

    def read_codes(start: int, stop: int) -> NDArray[Any]:
        by_word = transpose_words(words.columns(start // 8, -(-stop // 8)))
        squares = by_word.reshape(len(by_word), -1, 8).swapaxes(1, 2).copy()
        _transpose_nibbles(squares)
        return squares[:, _AWQ_PLACES].reshape(8 * len(by_word), -1)[start % 8 :][: stop - start]

    def read_zeros(start: int, stop: int) -> Bytes:
        outputs = np.arange(start, stop)
        places = outputs // 8 * 8 + _AWQ_PLACES[outputs % 8] - start // 8 * 8
        return np.asarray(unpack_bits(zeros.columns(start // 8, -(-stop // 8)), 4).T[places])

    return words.shape[0], read_codes, read_zeros


def _transpose_nibbles(squares: NDArray[np.uint32]) -> None:
    """Transpose in place the 8 by 8 nibbles of the middle axis, by swapping quarters."""
    for size, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        pairs = squares.reshape(len(squares), -1, 2, size * squares.shape[2])
        upper, lower = pairs[:, :, 0], pairs[:, :, 1]
        changes = (upper >> 4 * size ^ lower) & mask
        lower ^= changes
        upper ^= changes << 4 * size


def _group_of_inputs(layer: LayerReader, count: int, inputs: int) -> Indices:
    """Each input's group."""
    if ".g_idx" in layer:
        table = layer.take(".g_idx", ["I32", "I64"], inputs)
        if (g_idx := table.load()).max() >= count:
            raise table.invalid("names a group that is not there")
        if g_idx.any():
            return g_idx.astype(np.intp)
    size = layer.settings.get("group_size")
    if not isinstance(size, int) or size < 1 or -(-inputs // size) != count:
        size = 1 << ((inputs - 1) // count).bit_length()
    if -(-inputs // size) != count:
        raise TreadleError(
            f"the layer {layer.prefix} has {count} groups of an unknown size; set group_size "
            "under quantization_config in config.json"
        )
    return np.arange(inputs) // size


def _other_layout(words: Tensor, layout: object) -> TreadleError:
    return TreadleError(
        f"{words.span.path} is packed for {layout!s:.30} kernels, which treadle does not read; use "
        "a plain GPTQ or AWQ GEMM checkpoint"
    )
