"""Reading weights from panels. Each reader takes `cols` panels that lie `stride` words apart."""

from typing import NamedTuple

from treadle.backends.cpu.kernels.dots import table_lookup
from treadle.backends.cpu.kernels.language import LANES, Function, Tile, Words, floats_at, inline
from treadle.backends.cpu.kernels.tiles import (
    as_float,
    from_half,
    load,
    load_bytes,
    load_float8s,
    load_shorts,
    store,
    to_float,
)
from treadle.backends.cpu.kernels.winograd import weight_preparer
from treadle.backends.cpu.layouts import (
    RUN,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Panels,
    ShortPanels,
    plane_words,
)
from treadle.backends.packing import planes
from treadle.weights.dense import BF16, F16, F32

QUADS = RUN // 4  # vectors of codes in a run


class GroupReader(NamedTuple):
    """The functions that read within a block. Unrolled loops make the indices constants."""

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
    """The reader that unpacks codes and scales in registers, each time they are needed."""
    coding = layout.coding
    codes_at, run_words = layout.codes_at, coding.bits * LANES
    read_quad = _field_reader(coding.bits, QUADS, 8, cols)
    table = [level ^ 128 * layout.signed for level in coding.table]
    levels: Function = table_lookup(table) if table else inline(lambda codes: codes)

    @inline
    def codes(block: Words, stride: int, run: int, quad: int) -> Tile:
        return levels(read_quad(block + codes_at + run * run_words, stride, quad))

    return GroupReader(codes, _term_reader(layout, cols), coding.block // RUN, layout.block_words)


def _term_reader(layout: GroupedPanels, cols: int) -> Function:
    """Reads a group's scales or offsets as float32, by the rule of the coding."""
    coding, factors_at = layout.coding, layout.factors_at
    unit, factor_zero, groups = coding.unit, coding.factor_zero, coding.block // coding.group

    @inline
    def half(block: Words, stride: int, group: int, which: int) -> Tile:
        return from_half(load_shorts(block + which * (LANES // 2), cols, stride)) * unit

    @inline
    def zero_point(block: Words, stride: int, group: int, which: int) -> Tile:
        scale = half(block, stride, 0, 0)
        if which == 0:
            return scale
        return scale * -1.0 * to_float(load_bytes(block + factors_at, cols, stride))

    @inline
    def square(block: Words, stride: int, group: int, which: int) -> Tile:
        root = to_float(load_bytes(block, cols, stride) + 1)
        return root * root * unit

    @inline
    def power(block: Words, stride: int, group: int, which: int) -> Tile:
        return as_float(load_bytes(block, cols, stride) << 23) * unit

    if not coding.factor_bits:
        rules = {"halves": half, "zero point": zero_point, "square": square, "power": power}
        return rules[coding.rule]
    read_factor = _field_reader(coding.factor_bits, layout.factors, 32, cols)

    @inline
    def two_levels(block: Words, stride: int, group: int, which: int) -> Tile:
        factor = read_factor(block + factors_at, stride, which * groups + group) - factor_zero
        return half(block, stride, group, which) * to_float(factor)

    return two_levels


def expansion(layout: GroupedPanels, cols: int) -> tuple[Function, GroupReader]:
    """Unpacks panels to whole bytes and float32 terms, once for many rows; and reads that.

    Under Winograd's inner product, the weights' correction is one more term, of integers.
    """
    packed_codes, packed_term, runs, block_words = packed_reader(layout, cols)
    terms, groups = layout.coding.terms, layout.step // layout.inputs.group
    uses_winograd, prepare = layout.uses_winograd, weight_preparer(layout.inputs, cols)
    step_runs, row_words = layout.step // RUN, cols * LANES
    steps, corrections = runs // step_runs, 1 if uses_winograd else 0
    step_words = (step_runs * QUADS + groups * terms + corrections) * row_words

    @inline
    def quad_at(run: int, quad: int) -> int:
        return (run * QUADS + quad) * row_words

    @inline
    def term_at(group: int, which: int) -> int:
        return quad_at(step_runs, group * terms + which)

    @inline
    def expand(panel: Words, stride: int, depth: int, scratch: Words) -> Words:
        for index in range(depth // (runs * RUN)):
            block = panel + index * block_words
            for step in range(steps):
                target = scratch + (index * steps + step) * step_words
                for run in range(step_runs):
                    for quad in range(QUADS):
                        unpacked = packed_codes(block, stride, step * step_runs + run, quad)
                        store(target + quad_at(run, quad), unpacked)
                for group in range(groups):
                    for which in range(terms):
                        values = packed_term(block, stride, step * groups + group, which)
                        store(target + term_at(group, which), values)
                if uses_winograd:
                    store(target + term_at(0, terms), prepare(target))
        return scratch

    @inline
    def codes(block: Words, stride: int, run: int, quad: int) -> Tile:
        return load(block + quad_at(run, quad), cols)

    @inline
    def term(block: Words, stride: int, group: int, which: int) -> Tile:
        return load(floats_at(block + term_at(group, which)), cols)

    return expand, GroupReader(codes, term, step_runs, step_words)


def float_reader(layout: DensePanels, cols: int) -> Function:
    """(block, stride, input feature within it): the weights as float32."""

    @inline
    def singles(panel: Words, stride: int, feature: int) -> Tile:
        return as_float(load(panel + feature * LANES, cols, stride))

    @inline
    def halves(panel: Words, stride: int, feature: int) -> Tile:
        return from_half(load_shorts(panel + feature * (LANES // 2), cols, stride))

    @inline
    def bfloats(panel: Words, stride: int, feature: int) -> Tile:
        return as_float(load_shorts(panel + feature * (LANES // 2), cols, stride) << 16)

    readers = {F32: singles, F16: halves, BF16: bfloats}
    return readers[layout.coding]


def pair_reader(layout: ShortPanels | Float8Panels, cols: int) -> Function:
    """(block, stride, pair of input features within it): two int16 in each lane."""
    if isinstance(layout, ShortPanels):
        return inline(lambda block, stride, pair: load(block + pair * LANES, cols, stride))
    return inline(
        lambda block, stride, pair: load_float8s(block + LANES + pair * (LANES // 2), cols, stride)
    )


def _short_weight(layout: ShortPanels | Float8Panels) -> Function:
    read, step, step_words = pair_reader(layout, 1), layout.step, layout.step_words
    has_row_scales = isinstance(layout, ShortPanels)

    @inline
    def decode(panel: Words, panel_words: int, feature: int) -> Tile:
        block = panel + feature // step * step_words
        scales = panel + (panel_words - LANES) if has_row_scales else block
        on_top = read(block, 0, feature % step // 2) >> feature % 2 * 16 << 16
        return to_float(on_top) * 2.0**-16 * load(floats_at(scales))

    return decode


def weight_reader(layout: Panels) -> Function:
    """(panel, its words, input feature): one panel's weights as float32, whatever their kind."""
    if isinstance(layout, ShortPanels | Float8Panels):
        return _short_weight(layout)
    if isinstance(layout, DensePanels):
        read = float_reader(layout, 1)
        return inline(lambda panel, _, feature: read(panel, 0, feature))
    codes, term, runs, block_words = packed_reader(layout, 1)
    group, zero, has_offsets = layout.coding.group, layout.coding.zero, layout.coding.has_offsets
    sign_flip = 128 * layout.signed

    @inline
    def decode(panel: Words, panel_words: int, feature: int) -> Tile:
        block, at = panel + feature // (runs * RUN) * block_words, feature % (runs * RUN)
        quad = codes(block, 0, at // RUN, at % RUN // 4)
        code = ((quad >> at % 4 * 8) + sign_flip) & 255
        weight = to_float(code - zero) * term(block, 0, at // group, 0)
        if has_offsets:
            weight = weight + term(block, 0, at // group, 1)
        return weight

    return decode
