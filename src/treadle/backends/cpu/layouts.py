"""How weights, activations and the KV cache lie in memory. Sizes count 32-bit words.

docs/kernels-cpu.md defines the terms.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from treadle.backends.cpu.isa import Isa, has_spare_adders
from treadle.backends.kv_cache import PAGE
from treadle.backends.packing import round_up
from treadle.weights import Coding, FloatCoding, GroupCoding
from treadle.weights.dense import F8, FLOAT8_GROUP
from treadle.weights.trellis import RING, RowTrellisCoding, TrellisCoding

RUN = 32  # inputs are padded to whole runs, and codes are packed a run at a time
COLS = 2  # panels that an item of a matmul reads side by side
SUM_VECTORS = 3 * COLS  # of scratch memory, for each of that item's rows
ROWS_PER_ITEM = 4  # in kernels that work row by row
# A formula may have this many means or rotations, each of which gets this many words.
MAX_KNOWN, KNOWN_WORDS = 24, 256
JOB_CELLS = 3  # a matmul's job is an expert, its first row, and how many rows it has
WKV_FEATURES = 256  # features in an item of RWKV-4's WKV
SPAN = 4 * PAGE  # slots under one softmax; spans are then merged in order
ENCODER_QUERIES, ENCODER_SPAN = 512, 128  # the most in a task of an encoder, and keys in its spans
SHORT_LIMIT = 32000  # what int16 numbers are scaled to, with room for rounding
WEIGHT_LENGTH = 65000  # times SHORT_LIMIT, it fits in int32
# The largest value, times the sum of a span's probabilities, fits in int32.
VALUE_LIMIT, PROB_SUM_LIMIT = 4096, 500_000


class NarrowSums(NamedTuple):
    """What AVX2's sums in 16 bits ask of the inputs. Each takes half of each of its quads."""

    quads: int
    limit: int  # that its positive codes may add up to, and likewise its negative ones


@dataclass(frozen=True)
class GroupInputs:
    """A record for each group: integer codes, their scale, and what the weights' coding needs.

    That is the bits of ROUNDER less `zero * sum(codes)`, to start the integer sum from, and
    `scale * sum(codes)` to multiply the weights' offsets by. With headroom, a start for
    `kernels/winograd.py` follows.
    """

    group: int
    zero: int
    has_sums: bool
    limit: int = 127  # the largest code
    code_bytes: int = 1  # 2 for matmuls that multiply 16-bit numbers
    is_interleaved: bool = False  # whether a quad's codes are in the order 0, 2, 1, 3
    headroom: int = 0  # that codes leave in a byte, for matmuls that add weights to them
    narrow_sums: NarrowSums | None = None

    @property
    def scale_at(self) -> int:
        return self.group * self.code_bytes // 4

    @property
    def start_at(self) -> int:
        return self.scale_at + 1

    @property
    def sum_at(self) -> int:
        return self.start_at + 1

    @property
    def winograd_start_at(self) -> int:
        return self.sum_at + (1 if self.has_sums else 0)

    @property
    def words(self) -> int:
        return self.winograd_start_at + (1 if self.headroom else 0)


@dataclass(frozen=True)
class ShortInputs:
    """A record for each group: int16 of a Euclidean length of SHORT_LIMIT, and their scale."""

    group: int

    @property
    def scale_at(self) -> int:
        return self.group // 2

    @property
    def words(self) -> int:
        return self.scale_at + 1


@dataclass(frozen=True)
class FloatInputs:
    """A matmul's inputs as plain float32."""

    group = words = RUN


Inputs = GroupInputs | ShortInputs | FloatInputs


class _ByLane:
    """Panels with an output feature in each lane."""

    lanes: int
    multiple = COLS  # of panels in a matrix

    @property
    def height(self) -> int:
        return self.lanes


@dataclass(frozen=True)
class GroupedPanels(_ByLane):
    """A panel is `lanes` output features, one in each lane, over the whole input.

    Each block holds its vectors of float16, then the factors without gaps or a vector of bytes,
    then each run's codes in planes of bits. A lane's word of codes serves four consecutive inputs,
    one in each byte.
    """

    coding: GroupCoding
    lanes: int
    signed: bool = False  # whether levels are stored less 128, for dot products of signed bytes
    uses_winograd: bool = False  # for more than one row
    narrow_quads: int = 0  # under AVX2, how many quads are summed in 16 bits before widening
    is_wide: bool = False  # whether bytes are multiplied as int16, as AVX2 would saturate on them

    @property
    def block(self) -> int:
        return self.coding.block

    @property
    def step(self) -> int:
        """Inputs in a round of a matmul's inner loop. No more than these share a scale."""
        return self.coding.group if self.coding.is_rotated else RUN

    @property
    def inputs(self) -> GroupInputs:
        coding, group = self.coding, min(self.coding.group, self.step)
        inputs = GroupInputs(group, coding.zero - 128 * self.signed, coding.has_offsets)
        if self.uses_winograd:
            headroom = 2 ** (coding.level_bits - 1)
            return replace(inputs, limit=128 - headroom, headroom=headroom)
        if self.is_wide:  # a group's sum has 22 bits beside ROUNDER
            return replace(inputs, limit=2**14 // group - 1, code_bytes=2, is_interleaved=True)
        limit = (2**15 - 1) // max(coding.table or [2**coding.bits - 1])
        if 2 * self.narrow_quads * inputs.limit > limit:
            return replace(inputs, narrow_sums=NarrowSums(self.narrow_quads, limit))
        return inputs

    @property
    def factors(self) -> int:
        return self.coding.terms * self.coding.block // self.coding.group

    @property
    def factors_at(self) -> int:
        return self.coding.halves * self.lanes // 2

    @property
    def codes_at(self) -> int:
        vectors = -(-self.factors * self.coding.factor_bits // 32)
        return self.factors_at + vectors * self.lanes + self.coding.has_byte * self.lanes // 4

    @property
    def block_words(self) -> int:
        return self.codes_at + self.coding.block // RUN * self.coding.bits * self.lanes

    def panel_words(self, depth: int) -> int:
        return depth // self.coding.block * self.block_words

    def fields(self) -> list[tuple[int, int]]:
        """Where each of a block's vectors starts, and the size of its numbers, both in bytes."""
        sizes = [2] * self.coding.halves + [1] * self.coding.has_byte
        sizes += [4] * (self.block_words // self.lanes - sum(sizes) // 4)
        return [(self.lanes * sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@dataclass(frozen=True)
class DensePanels(_ByLane):
    """Panels with a vector for each input."""

    coding: FloatCoding
    lanes: int
    block, inputs = 8, FloatInputs()

    @property
    def block_words(self) -> int:
        return self.block * self.coding.bits // 32 * self.lanes

    def panel_words(self, depth: int) -> int:
        return round_up(depth, RUN) // self.block * self.block_words


@dataclass(frozen=True)
class ShortPanels(_ByLane):
    """16-bit floats as int16, which multiply twice as fast as float32.

    A panel has a vector for each pair of inputs, and last one of scales. A scale is the least power
    of two under which its output's weights fit, and no run of them is longer than WEIGHT_LENGTH.
    """

    lanes: int
    block, inputs = RUN, ShortInputs(RUN)

    @property
    def block_words(self) -> int:
        return RUN // 2 * self.lanes

    def panel_words(self, depth: int) -> int:
        return round_up(depth, RUN) // RUN * self.block_words + self.lanes


@dataclass(frozen=True)
class Float8Panels(_ByLane):
    """8-bit floats that turn into int16 cheaply: five signed bits, over three of a left shift.

    A block has a vector of scales, and then for each pair of inputs two bytes in each lane.
    """

    lanes: int
    block, inputs = FLOAT8_GROUP, ShortInputs(FLOAT8_GROUP)

    @property
    def block_words(self) -> int:
        return (1 + self.block // 4) * self.lanes

    def panel_words(self, depth: int) -> int:
        return depth // self.block * self.block_words


@dataclass(frozen=True)
class TrellisPanels:
    """Panels of a trellis (EXL3), each of `4 * lanes` output features.

    A ring is the circular bit stream that codes 16 outputs by 16 inputs. Each lane has an eighth of
    a ring, which holds the weights of outputs c and c + 8. A block serves a run of inputs: a lane's
    bits for its two rings follow one another, a word in each pair of vectors.
    """

    coding: TrellisCoding
    lanes: int
    multiple = 1
    inputs = GroupInputs(128, 0, True, code_bytes=2)  # rotated inputs have no outliers

    @property
    def height(self) -> int:
        return 4 * self.lanes

    @property
    def block_words(self) -> int:
        return self.coding.pair_bits * 2 * self.lanes

    def panel_words(self, depth: int) -> int:
        return depth // RUN * self.block_words


@dataclass(frozen=True)
class RowRecords:
    """A table's rows as they are stored."""

    coding: RowTrellisCoding
    height = multiple = 1

    def panel_words(self, depth: int) -> int:
        return depth // RING * (1 + 16 * self.coding.bits) // 2 + 1


Panels = GroupedPanels | ShortPanels | Float8Panels | DensePanels
Layout = Panels | TrellisPanels | RowRecords


def panels_for(coding: Coding, isa: Isa) -> Layout:
    """The layout that a matrix of this coding is repacked into."""
    if coding == F8:
        return Float8Panels(isa.lanes)
    if isinstance(coding, FloatCoding):
        is_short = coding.bits == 16 and isa.machine == "x86_64"
        return ShortPanels(isa.lanes) if is_short else DensePanels(coding, isa.lanes)
    if isinstance(coding, TrellisCoding):
        return TrellisPanels(coding, isa.lanes)
    if isinstance(coding, RowTrellisCoding):
        return RowRecords(coding)
    return _grouped_panels(coding, isa)


def _grouped_panels(coding: GroupCoding, isa: Isa) -> GroupedPanels:
    """Narrow sums and Winograd take a little range from the inputs, so fine weights go without."""
    panels, bits = GroupedPanels(coding, isa.lanes), coding.level_bits
    if isa.name == "avx2" and coding.bits == 8:
        return replace(panels, is_wide=True)
    if isa.name == "avx2":
        return replace(panels, narrow_quads={8: 1, 7: 2}.get(bits, min(coding.group, RUN) // 4))
    if has_spare_adders(isa) and _can_spare_headroom(coding):
        return replace(panels, uses_winograd=True)
    return replace(panels, signed=bits == 8 and not isa.has_vnni)


def _can_spare_headroom(coding: GroupCoding) -> bool:
    """Whether the inputs may be a little coarser, to leave room in a byte for a weight."""
    if coding.is_rotated:
        return coding.bits < 6
    if coding.factor_bits:  # they stay finer than llama.cpp's, which share a scale over a block
        return coding.level_bits <= 5
    return coding.level_bits <= 4 and not coding.has_offsets  # or rwkv.cpp would be more exact


@dataclass(frozen=True)
class CacheCoding:
    """How a head's keys or values are coded: as signed fields in the two halves of words.

    A lane's pairs of codes follow one another, low bits first, from one row of words to the next.
    """

    size: int  # features, padded to whole runs
    bits: int
    rotation: int  # features in a block of the Hadamard matrix

    @property
    def bundle(self) -> int:
        """The fewest pairs that fill whole words."""
        return 16 // gcd(16, self.bits)

    @property
    def bundle_words(self) -> int:
        return self.bundle * self.bits // 16

    @property
    def words(self) -> int:
        return PAGE * self.size * self.bits // 32


@dataclass(frozen=True)
class HeadLayout:
    """One head's share of a page: codes, and a float32 scale for each token's key and value.

    Keys are `[size / 2, PAGE]` pairs of features, and values `[PAGE / 2, size]` pairs of tokens,
    so both of attention's matmuls run across lanes with no horizontal sums.
    """

    keys: CacheCoding
    values: CacheCoding

    @property
    def key_scales_at(self) -> int:
        return self.keys.words

    @property
    def value_scales_at(self) -> int:
        return self.key_scales_at + PAGE

    @property
    def values_at(self) -> int:
        return self.value_scales_at + PAGE

    @property
    def words(self) -> int:
        return self.values_at + self.values.words

    @property
    def query_words(self) -> int:
        """Pairs of int16, then their scale."""
        return self.keys.size // 2 + 1

    @property
    def partial_words(self) -> int:
        """A softmax so far: the weighted sum of values, the top score, and the denominator."""
        return self.values.size + 16


LINE = 16  # int64 cells between counters that threads write: prefetchers pair cache lines


class _StepCells(NamedTuple):
    """The cells of a row of the step table."""

    kernel: int = 0
    count_address: int = 1
    items: int = 2
    upcoming: int = 3  # three cells: the next weights that any step streams, as a `Streams`
    arguments: int = 6
    length: int = 32


class _ControlCells(NamedTuple):
    """The cells that a pool's threads share. No two items of a pool ever have the same number."""

    first: int = 0  # the steps of this run
    last: int = 1
    begin: int = 2  # the items of this run
    end: int = 3
    closed: int = 4
    done: int = LINE  # how many items are finished
    claims: int = 2 * LINE  # for each thread, a line with the next item of its share


class Task(NamedTuple):
    """A piece of attention: some consecutive tokens of a sequence, over some spans of it."""

    row: int
    tokens: int
    slot: int  # of the first token
    pages_at: int  # in the batch's page tables
    first_span: int
    end_span: int
    is_split: bool  # whether each span has a partial result of its own


class EncoderTask(NamedTuple):
    """A piece of an encoder's attention: some consecutive rows of a chunk, and all of its rows."""

    row: int
    tokens: int
    chunk_start: int
    chunk_end: int


def encoder_scratch(size: int) -> tuple[int, ...]:
    """Where each part of an encoder's scratch memory ends, for heads of this padded size."""
    queries, keys = ENCODER_QUERIES, ENCODER_SPAN + 16  # tiles run past the last key
    of_queries = 5 * queries, queries * size // 2, queries * size  # states, codes and sums
    of_keys = keys * size // 2, keys * size // 2, keys * size  # codes, values' codes and floats
    return tuple(accumulate([*of_queries, *of_keys, keys * RUN]))  # the last has scores


STEP, CONTROL = _StepCells(), _ControlCells()
