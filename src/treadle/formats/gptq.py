"""GPTQ and AWQ layers: codes with a scale and a zero point for each group of inputs."""

from collections.abc import Callable

import numpy as np

from treadle.errors import TreadleError
from treadle.formats.bit_streams import fields, row_fields
from treadle.formats.groups import EvenGroups, Indices
from treadle.formats.layer import Layer, LayerReader
from treadle.formats.safetensors import FLOATS, Tensor
from treadle.spans import Bytes
from treadle.weights import GroupCoding, Grouped, StoredMatrix, Wrapped

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs, among a word's fields
# (first output, end): a byte for each, as [outputs, inputs or groups]
Reader = Callable[[int, int], Bytes]


def read_layer(layer: Layer) -> StoredMatrix:
    scales = layer.take(".scales", FLOATS, None, None).scattered()
    count, outputs = scales.shape
    zeros = layer.take(".qzeros", ["I32"], count, None).scattered()
    words = layer.take(".qweight", ["I32"], None, None).scattered()
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    if rest or bits not in (2, 3, 4, 8):
        raise zeros.invalid()
    unpack = _gptq if words.shape[1] == outputs else _awq
    inputs, read_codes, read_zeros = unpack(layer, words, zeros, bits)

    membership = _membership(layer, count, inputs)
    groups = EvenGroups.of(np.bincount(membership), membership.argsort(kind="stable"))
    if len(groups.sources) > 4 * inputs + 128:
        raise scales.invalid("makes groups that are too small to run")
    sizes, middle = {"group": groups.size, "block": groups.size}, 1 << bits - 1
    coding = GroupCoding(bits, has_offsets=True, rule="zero point", **sizes)  # type: ignore[arg-type]
    if (read_zeros(0, min(32, outputs)) == middle).all() and (
        read_zeros(0, outputs) == middle
    ).all():
        coding = GroupCoding(bits, zero=middle, **sizes)  # type: ignore[arg-type]
    zeros.span.release()

    def read(start: int, stop: int) -> Grouped:
        halves = scales.columns(start, stop).T[:, groups.owners, None].astype(np.float16)
        points = read_zeros(start, stop)[:, groups.owners, None, None] if coding.has_byte else None
        return Grouped(coding, groups.arrange(read_codes(start, stop)), halves, points)

    spans = words.span, scales.span, zeros.span
    matrix = StoredMatrix((outputs, len(groups.sources)), coding, read, spans)
    if groups.is_in_order:
        return matrix
    return Wrapped((outputs, inputs), order=groups.sources, parts=[matrix])


def _gptq(layer: Layer, words: Tensor, zeros: Tensor, bits: int) -> tuple[int, Reader, Reader]:
    """Each output's codes run down a column."""
    if 32 * words.shape[0] % bits:
        raise words.invalid()
    layout = layer.settings.get("checkpoint_format") or layer.settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or layer.settings.get("is_marlin_format"):
        raise _other_layout(words, layout if layout != "gptq" else "marlin")

    def read_zeros(start: int, stop: int) -> Bytes:
        # The first version stores one less, so its all-ones field stands for zero.
        stored = row_fields(zeros, bits, start, stop)
        return (stored + np.uint8(layout == "gptq")) & np.uint8((1 << bits) - 1)

    return (
        32 * words.shape[0] // bits,
        lambda *range: fields(words.columns(*range).T, bits),
        read_zeros,
    )


def _awq(layer: Layer, words: Tensor, zeros: Tensor, bits: int) -> tuple[int, Reader, Reader]:
    """Each input's codes run along a row, shuffled within each word."""
    if (layout := str(layer.settings.get("version", "gemm")).lower()) != "gemm":
        raise _other_layout(words, layout)
    if bits != 4 or words.shape[1] != zeros.shape[1]:
        raise words.invalid()

    def reader(tensor: Tensor) -> Reader:
        def read(start: int, stop: int) -> Bytes:
            by_word = np.ascontiguousarray(tensor.columns(start // 8, -(-stop // 8)).T)
            codes = np.empty((len(by_word), 8, tensor.shape[0]), np.uint8)
            for output, place in enumerate(_AWQ_PLACES.tolist()):
                codes[:, output] = by_word >> 4 * place
            codes &= 15
            return codes.reshape(-1, tensor.shape[0])[start % 8 :][: stop - start]

        return read

    return words.shape[0], reader(words), reader(zeros)


def _membership(layer: Layer, count: int, inputs: int) -> Indices:
    """Each input's group."""
    if ".g_idx" in layer:
        table = layer.take(".g_idx", ["I32", "I64"], inputs)
        if (membership := table.load()).max() >= count:
            raise table.invalid("names a group that is not there")
        if membership.any():
            return membership.astype(np.intp)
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


METHODS = ["gptq", "awq"]
READERS = [LayerReader(".qweight", "I32", read_layer)]
