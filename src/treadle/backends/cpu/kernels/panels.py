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
    planes,
)
from treadle.weights.dense import BF16, F16, F32

QUADS = RUN // 4  # vectors of codes in a run


class GroupReader(NamedTuple):
    codes: Function  # (panel, stride, run, quad): four codes in each lane
    term: Function  # (panel, stride, group, which): the scales (0) or the offsets (1)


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
    coding, block_words = layout.coding, layout.block_words
    runs, groups = coding.block // RUN, coding.block // coding.group
    codes_at, run_words = layout.codes_at, coding.bits * LANES
    read_quad = _field_reader(coding.bits, QUADS, 8, cols)

    @inline
    def codes(panel: Words, stride: int, run: int, quad: int) -> Tile:
        block = panel + run // runs * block_words
        return read_quad(block + codes_at + run % runs * run_words, stride, quad)

    @inline
    def block_term(panel: Words, stride: int, group: int, which: int) -> Tile:
        block = panel + group // groups * block_words
        return from_half(load_shorts(block + which * (LANES // 2), cols, stride))

    if not coding.factor_bits:
        return GroupReader(codes, block_term)
    read_factor = _field_reader(coding.factor_bits, layout.factors, 32, cols)
    factors_at, factor_zero = layout.factors_at, coding.factor_zero

    @inline
    def group_term(panel: Words, stride: int, group: int, which: int) -> Tile:
        factors = panel + group // groups * block_words + factors_at
        factor = read_factor(factors, stride, which * groups + group % groups) - factor_zero
        return block_term(panel, stride, group, which) * to_float(factor)

    return GroupReader(codes, group_term)


def expansion(layout: GroupedPanels, cols: int) -> tuple[Function, GroupReader]:
    """Unpacks panels to whole bytes and float32 terms, once for many rows; and reads that."""
    packed_codes, packed_term = packed_reader(layout, cols)
    terms, groups = layout.coding.terms, RUN // layout.coding.group
    row_words = cols * LANES
    run_words = (QUADS + groups * terms) * row_words

    @inline
    def term_at(group: int, which: int) -> int:
        return group // groups * run_words + (QUADS + group % groups * terms + which) * row_words

    @inline
    def expand(panel: Words, stride: int, runs: int, target: Words) -> Words:
        for run in range(runs):
            for quad in range(QUADS):
                quad_at = run * run_words + quad * row_words
                store(target + quad_at, packed_codes(panel, stride, run, quad))
            for part in range(groups):
                group = run * groups + part
                for which in range(terms):
                    store(target + term_at(group, which), packed_term(panel, stride, group, which))
        return target

    @inline
    def codes(expanded: Words, stride: int, run: int, quad: int) -> Tile:
        return load(expanded + run * run_words + quad * row_words, cols)

    @inline
    def term(expanded: Words, stride: int, group: int, which: int) -> Tile:
        return load(floats_at(expanded + term_at(group, which)), cols)

    return expand, GroupReader(codes, term)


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
    codes, term = packed_reader(layout, 1)
    group, zero, has_offsets = layout.coding.group, layout.coding.zero, layout.coding.has_offsets
    sign_flip = 128 * layout.signed

    @inline
    def decode(panel: Words, feature: int) -> Tile:
        quad = codes(panel, 0, feature // RUN, feature % RUN // 4)
        code = ((quad >> feature % 4 * 8) + sign_flip) & 255
        weight = to_float(code - zero) * term(panel, 0, feature // group, 0)
        if has_offsets:
            weight = weight + term(panel, 0, feature // group, 1)
        return weight

    return decode
