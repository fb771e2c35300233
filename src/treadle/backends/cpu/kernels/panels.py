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
    to_float,
)
from treadle.backends.cpu.layouts import (
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Panels,
    ShortPanels,
)
from treadle.backends.packing import planes
from treadle.weights.dense import BF16, F16, F32


class GroupReader(NamedTuple):
    """The functions that read within a block. Unrolled loops make the indices constants."""

    codes: Function  # (block, stride, quad): four codes in each lane
    term: Function  # (block, stride, group, which): the scales (0) or the offsets (1)


def _code_reader(bits: int, cols: int) -> Function:
    """Reads one of a run's quads, from its planes of bits."""
    width = planes(bits)[0]
    per_word, mask = 8 // width, ((1 << width) - 1) * 0x01010101

    @inline
    def low_plane(words: Words, stride: int, quad: int) -> Tile:
        word = load(words + quad // per_word * LANES, cols, stride)
        return word >> quad % per_word * width & mask

    if width == bits:
        return low_plane
    higher, higher_at = _code_reader(bits - width, cols), width * LANES

    @inline
    def all_planes(words: Words, stride: int, quad: int) -> Tile:
        return low_plane(words, stride, quad) | higher(words + higher_at, stride, quad) << width

    return all_planes


def half_reader(layout: GroupedPanels, cols: int) -> Function:
    """(block, stride, which): a block's float16 scales (0) or offsets (1), as float32."""
    unit = layout.coding.unit
    return inline(
        lambda block, stride, which: (
            from_half(load_shorts(block + which * (LANES // 2), cols, stride)) * unit
        )
    )


def factor_reader(layout: GroupedPanels, cols: int) -> Function:
    """(block, stride, index): one of its factors, which follow one another from word to word."""
    bits, factors_at = layout.coding.factor_bits, layout.factors_at

    @inline
    def read(block: Words, stride: int, index: int) -> Tile:
        word, shift = block + factors_at + (index * bits >> 5) * LANES, index * bits & 31
        field = load(word, cols, stride) >> shift
        if shift + bits > 32:
            field = field | load(word + LANES, cols, stride) << 32 - shift
        return field & (1 << bits) - 1

    return read


def group_reader(layout: GroupedPanels, cols: int) -> GroupReader:
    """The reader that unpacks codes and scales in registers."""
    coding = layout.coding
    codes_at, run_words = layout.codes_at, coding.bits * LANES
    read_quad = _code_reader(coding.bits, cols)
    table = [level ^ 128 * layout.signed for level in coding.table]
    levels: Function = table_lookup(table) if table else inline(lambda codes: codes)

    @inline
    def codes(block: Words, stride: int, quad: int) -> Tile:
        run = block + codes_at + (quad >> 3) * run_words  # shifts, which LLVM sees through
        return levels(read_quad(run, stride, quad & 7))

    return GroupReader(codes, _term_reader(layout, cols))


def _term_reader(layout: GroupedPanels, cols: int) -> Function:
    """Reads a group's scales or offsets as float32, by the rule of the coding."""
    coding, factors_at = layout.coding, layout.factors_at
    unit, factor_zero, groups = coding.unit, coding.factor_zero, coding.block // coding.group
    half, factor = half_reader(layout, cols), factor_reader(layout, cols)

    @inline
    def halves(block: Words, stride: int, group: int, which: int) -> Tile:
        return half(block, stride, which)

    @inline
    def zero_point(block: Words, stride: int, group: int, which: int) -> Tile:
        scale = half(block, stride, 0)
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
        rules = {"halves": halves, "zero point": zero_point, "square": square, "power": power}
        return rules[coding.rule]

    @inline
    def two_levels(block: Words, stride: int, group: int, which: int) -> Tile:
        own = factor(block, stride, which * groups + group) - factor_zero
        return half(block, stride, which) * to_float(own)

    return two_levels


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
    read, depth, block_words = pair_reader(layout, 1), layout.block, layout.block_words
    has_row_scales = isinstance(layout, ShortPanels)

    @inline
    def decode(panel: Words, panel_words: int, feature: int) -> Tile:
        block = panel + feature // depth * block_words
        scales = panel + (panel_words - LANES) if has_row_scales else block
        on_top = read(block, 0, feature % depth // 2) >> feature % 2 * 16 << 16
        return to_float(on_top) * 2.0**-16 * load(floats_at(scales))

    return decode


def weight_reader(layout: Panels) -> Function:
    """(panel, its words, input feature): one panel's weights as float32, whatever their kind."""
    if isinstance(layout, ShortPanels | Float8Panels):
        return _short_weight(layout)
    if isinstance(layout, DensePanels):
        read = float_reader(layout, 1)
        return inline(lambda panel, _, feature: read(panel, 0, feature))
    codes, term = group_reader(layout, 1)
    block_depth, block_words = layout.block, layout.block_words
    group, zero, has_offsets = layout.coding.group, layout.coding.zero, layout.coding.has_offsets
    sign_flip = 128 * layout.signed

    @inline
    def decode(panel: Words, panel_words: int, feature: int) -> Tile:
        block, at = panel + feature // block_depth * block_words, feature % block_depth
        quad = codes(block, 0, at // 4)
        code = ((quad >> at % 4 * 8) + sign_flip) & 255
        weight = to_float(code - zero) * term(block, 0, at // group, 0)
        if has_offsets:
            weight = weight + term(block, 0, at // group, 1)
        return weight

    return decode
