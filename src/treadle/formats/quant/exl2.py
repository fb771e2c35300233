"""EXL2 layers: the inputs in order of importance, in groups of fewer and fewer bits."""

from itertools import groupby

import numpy as np

from treadle.formats.quant.bit_packing import (
    NO_INPUT,
    WORD_CODES,
    EvenGroups,
    Indices,
    transpose_words,
    unpack_columns,
    words_of,
)
from treadle.formats.quant.layer_reader import LayerReader
from treadle.formats.safetensors import Tensor
from treadle.weights import GroupCoding, Matrix, StoredMatrix, Wrapped
from treadle.weights.stored import sliceable

_WIDTHS = (2, 3, 4, 5, 6, 8)
_PADDING = 32  # of the outputs


def read_layer(layer: LayerReader) -> StoredMatrix:
    """The layer, with a part for each run of groups that have the same number of bits."""
    words = layer.take(".q_weight", ["I32"], None, None)
    if (outputs := words.shape[1]) % _PADDING:
        raise words.invalid()
    scale_codes = layer.take(".q_scale", ["I32"], None, outputs // 8)
    count = scale_codes.shape[0]
    # The rounding is part of the format: the quantizer chose its codes against it.
    steps = (layer.floats(".q_scale_max", count) / 256).astype(np.float16).astype(np.float32)
    widths, edges, lengths = _groups(layer, count, words.shape[0])
    order = _order(layer, int(lengths.sum()))

    parts, sources, input_scales, first = [], [], [], 0
    for bits, run in groupby(widths.tolist()):
        end = first + len(list(run))
        inputs = order[lengths[:first].sum() :][: lengths[first:end].sum()]
        groups = EvenGroups.of(lengths[first:end], np.arange(len(inputs)))
        # All outputs share a group's step, so it scales the inputs. The unit keeps that near 1.
        unit, size = 2.0 ** -(bits + 12), groups.size
        coding = GroupCoding(bits, 1 << bits - 1, group=size, block=size, rule="square", unit=unit)
        own_words = words.scattered(range(edges[first], edges[end]))
        parts.append(_run(coding, groups, own_words, scale_codes.scattered(range(first, end))))
        sources.append(np.append(inputs, NO_INPUT).take(groups.sources, mode="clip"))
        input_scales.append((steps[first:end][groups.owners] / unit).repeat(groups.size))
        first = end
    return Wrapped(
        (outputs, len(order)),
        order=np.concatenate(sources),
        input_scales=np.concatenate(input_scales),
        parts=parts,
        granules=(_PADDING, 1),
    )


def _groups(layer: LayerReader, count: int, word_rows: int) -> tuple[Indices, Indices, Indices]:
    """Each group's bits, its first row of words (and the end of the last), and its length."""
    table = layer.take(".q_groups", ["I16"], 2 * count)
    widths, starts = table.load().astype(np.intp).reshape(-1, 2).T
    edges = np.append(starts, word_rows)
    if not np.isin(widths, _WIDTHS).all() or (np.diff(widths) > 0).any():
        raise table.invalid("has impossible numbers of bits")
    lengths, rest = np.divmod(32 * np.diff(edges), widths)
    if starts[0] or rest.any() or (lengths <= 0).any() or (lengths % 16).any():
        raise table.invalid("does not cut the weights into groups")
    return widths, edges, lengths


def _order(layer: LayerReader, inputs: int) -> Indices:
    """The input that each stored column belongs to."""
    layer.ignore(".q_perm")
    table = layer.take(".q_invperm", ["I32"], inputs)
    places = table.load()
    order = places.argsort()
    if (places[order] != np.arange(inputs)).any():
        raise table.invalid("is not a permutation")
    return order


def _run(coding: GroupCoding, groups: EvenGroups, words: Tensor, scales: Tensor) -> StoredMatrix:
    """The matrix of one run of groups."""

    def part(outputs: range, places: range) -> StoredMatrix:
        own, inputs, owners = groups.within(places)
        own_words = words.scattered(words_of(inputs, coding.bits), outputs)
        own_scales = scales.scattered(owners, words_of(outputs, 4))

        def read(start: int, stop: int) -> Matrix:
            streams = transpose_words(own_words.columns(start, stop))
            return own.matrix(coding, streams, None, unpack_columns(own_scales, 4, start, stop))

        spans = own_words.span, own_scales.span
        return StoredMatrix((len(outputs), len(places)), coding, read, spans)

    return sliceable(part, (words.shape[1], len(groups.sources)), (WORD_CODES, groups.size))
