"""Reading weights from panels. Each reader takes `cols` panels that lie `stride` words apart."""

from typing import NamedTuple

from treadle.backends.cpu.kernels.language import LANES, Function, Tile, Words, floats_at, inline
from treadle.backends.cpu.kernels.tiles import (
    as_float,
    from_half,
    load,
    load_shorts,
    store,
    to_float,
)
from treadle.backends.cpu.layouts import (
    RUN,
    DensePanels,
    GroupedPanels,
    Panels,
    plane_words,
)
from treadle.backends.packing import planes
from treadle.weights.dense import BF16, F16, F32

QUADS = RUN // 4  # vectors of codes in a run


class GroupReader(NamedTuple):
    """Reads within a block. Unrolled loops make the indices constants."""

    codes: Function  # (block, stride, run, quad): four codes in each lane
    term: Function  # (block, stride, group, which): the scales (0) or the offsets (1)
    runs: int  # in a block
    block_words: int


def _field_reader(bits: int, fields: int, slot_bits: int, cols: int) -> Function:
    """Reads one of `fields` fields from each `slot_bits` wide slot of a lane."""
    width = planes(bits)[0]
    per_word = slot_bits // width
    mask = ((1 << width) - 1) * (0x01010101 if slot_bits == 8 else 1)

    @inline
    def low_plane(words: Words, stride: int, index: int) -> Tile:
        word = load(words + index // per_word * LANES, cols, stride)
        return word >> index % per_word * width & mask

    if width == bits:
        return low_plane
    higher = _field_reader(bits - width, fields, slot_bits, cols)
    higher_at = plane_words(width, fields * 32 // slot_bits) * LANES

    @inline
    def all_planes(words: Words, stride: int, index: int) -> Tile:
        return low_plane(words, stride, index) | higher(words + higher_at, stride, index) << width

    return all_planes


def packed_reader(layout: GroupedPanels, cols: int) -> GroupReader:
    coding = layout.coding
    codes_at, run_words = layout.codes_at, coding.bits * LANES
    read_quad = _field_reader(coding.bits, QUADS, 8, cols)

    @inline
    def codes(block: Words, stride: int, run: int, quad: int) -> Tile:
        return read_quad(block + codes_at + run * run_words, stride, quad)

    @inline
    def block_term(block: Words, stride: int, group: int, which: int) -> Tile:
        return from_half(load_shorts(block + which * (LANES // 2), cols, stride))

    reader = GroupReader(codes, block_term, coding.block // RUN, layout.block_words)
    if not coding.factor_bits:
        return reader
    read_factor = _field_reader(coding.factor_bits, layout.factors, 32, cols)
    factors_at, factor_zero = layout.factors_at, coding.factor_zero
    groups = coding.block // coding.group

    @inline
    def group_term(block: Words, stride: int, group: int, which: int) -> Tile:
        factor = read_factor(block + factors_at, stride, which * groups + group) - factor_zero
        return block_term(block, stride, group, which) * to_float(factor)

    return reader._replace(term=group_term)


def expansion(layout: GroupedPanels, cols: int) -> tuple[Function, GroupReader]:
    """Unpacks panels to whole bytes and float32 terms, once for many rows; and reads that."""
    packed_codes, packed_term, runs, block_words = packed_reader(layout, cols)
    terms, groups = layout.coding.terms, RUN // layout.coding.group
    row_words = cols * LANES
    run_words = (QUADS + groups * terms) * row_words

    @inline
    def term_at(group: int, which: int) -> int:
        return (QUADS + group * terms + which) * row_words

    @inline
    def expand(panel: Words, stride: int, depth: int, scratch: Words) -> Words:
        for index in range(depth // (runs * RUN)):
            block = panel + index * block_words
            for run in range(runs):
                target = scratch + (index * runs + run) * run_words
                for quad in range(QUADS):
                    store(target + quad * row_words, packed_codes(block, stride, run, quad))
                for group in range(groups):
                    for which in range(terms):
                        values = packed_term(block, stride, run * groups + group, which)
                        store(target + term_at(group, which), values)
        return scratch

    @inline
    def codes(block: Words, stride: int, run: int, quad: int) -> Tile:
        return load(block + quad * row_words, cols)

    @inline
    def term(block: Words, stride: int, group: int, which: int) -> Tile:
        return load(floats_at(block + term_at(group, which)), cols)

    return expand, GroupReader(codes, term, 1, run_words)


def float_reader(layout: DensePanels, cols: int) -> Function:
    """(panel, stride, input feature): the weights as float32."""

    @inline
    def singles(panel: Words, stride: int, feature: int) -> Tile:
        return as_float(load(panel + feature * LANES, cols, stride))

    @inline
    def halves(panel: Words, stride: int, feature: int) -> Tile:
        return from_half(load_shorts(panel + feature * (LANES // 2), cols, stride))

    @inline
    def bfloats(panel: Words, stride: int, feature: int) -> Tile:
        return as_float(load_shorts(panel + feature * (LANES // 2), cols, stride) << 16)

    @inline
    def paired(panel: Words, stride: int, feature: int) -> Tile:
        return as_float(load(panel + feature // 2 * LANES, cols, stride) >> feature % 2 * 16 << 16)

    return paired if layout.paired else {F32: singles, F16: halves, BF16: bfloats}[layout.coding]


def weight_reader(layout: Panels) -> Function:
    """(panel, input feature): one panel's weights as float32, whatever their kind."""
    if isinstance(layout, DensePanels):
        read = float_reader(layout, 1)
        return inline(lambda panel, feature: read(panel, 0, feature))
    codes, term, runs, block_words = packed_reader(layout, 1)
    group, zero, has_offsets = layout.coding.group, layout.coding.zero, layout.coding.has_offsets
    sign_flip = 128 * layout.signed

    @inline
    def decode(panel: Words, feature: int) -> Tile:
        block, at = panel + feature // (runs * RUN) * block_words, feature % (runs * RUN)
        quad = codes(block, 0, at // RUN, at % RUN // 4)
        code = ((quad >> at % 4 * 8) + sign_flip) & 255
        weight = to_float(code - zero) * term(block, 0, at // group, 0)
        if has_offsets:
            weight = weight + term(block, 0, at // group, 1)
        return weight

    return decode
