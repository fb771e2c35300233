"""Loading and dequantizing weights in registers. `packing.py` describes the layout.

A span is 32 consecutive weights of a row, which one thread takes. Within a K tile, the spans are
numbered four to a row. Every tensor here leads with its spans, and no load takes more than 16 bytes
of one at a time. So Triton gives span n to thread n, and nothing has to move between threads.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.instructions import (
    masked_or,
    multiply,
    multiply_add,
    permute,
    subtract,
)

K_TILE, SPAN = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _column(x):
    """`x[:, None]`, across which Triton would not keep the order of threads."""
    return tl.reshape(x, (x.shape[0], 1))


@triton.jit
def load_pieces(firsts, live, COUNT: tl.constexpr, GAP: tl.constexpr, POLICY: tl.constexpr):
    """`[spans, COUNT]` numbers, which are zero for a span that is not live.

    They lie in pieces of 16 bytes, and each piece is GAP pieces after the last.
    """
    PIECE: tl.constexpr = 128 // firsts.dtype.element_ty.primitive_bitwidth
    if COUNT <= PIECE:
        pointers = firsts[:, None] + tl.arange(0, COUNT)[None, :]
        return tl.load(pointers, live[:, None], 0, eviction_policy=POLICY)
    else:
        first = load_pieces(firsts, live, COUNT // 2, GAP, POLICY)
        second = load_pieces(firsts + COUNT // 2 * GAP, live, COUNT // 2, GAP, POLICY)
        return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (firsts.shape[0], COUNT))


@triton.jit
def _load_run(array, starts, spans, live, COUNT: tl.constexpr):
    """COUNT numbers of each span. A row's four spans take turns, 16 bytes at a time."""
    PIECE: tl.constexpr = min(COUNT, 128 // array.dtype.element_ty.primitive_bitwidth)
    if COUNT > PIECE:
        spans = spans // 4 * (4 * COUNT // PIECE) + spans % 4
    return load_pieces(array + starts + spans * PIECE, live, COUNT, 4, "evict_first")


@triton.jit
def _load_record(array, k_tiles, features, spans, live, SHARED: tl.constexpr):
    """The number that each span has in an array, in which SHARED weights have one."""
    SPANS: tl.constexpr = max(1, min(4, SHARED // SPAN))
    first = (k_tiles // max(1, SHARED // K_TILE)).to(tl.int64) * (features * (4 // SPANS))
    return tl.load(array + first + spans // SPANS, live, 0)


@triton.constexpr_function
def _plane_count(coding):
    return sum(1 for width in (8, 4, 2, 1) if coding.bits & width)


@triton.jit
def load_spans(matrix, k_tiles, spans, live, CODING: tl.constexpr):
    """All that is stored of some spans, each in its own K tile, for `dequantized`."""
    starts, features = k_tiles.to(tl.int64) * matrix.features, matrix.features
    if CODING is None:
        WORDS: tl.constexpr = matrix.codes.dtype.element_ty.primitive_bitwidth
        floats = matrix.codes.to(tl.pointer_type(tl.int32))
        stored = [_load_run(floats, starts * (4 * WORDS), spans, live, WORDS)]
    else:
        stored = []
        for level in tl.static_range(4):
            if CODING.bits & 8 >> level:  # wider planes come first, and hold the low bits
                plane = matrix.codes + features * 4 * (CODING.bits >> 4 - level << 4 - level)
                words = _load_run(plane, starts * (4 * CODING.bits), spans, live, 8 >> level)
                stored = stored + [words]
    if matrix.scales is not None:
        stored = stored + [
            _load_record(matrix.scales, k_tiles, features, spans, live, _block(CODING))
        ]
    if matrix.factors is not None:
        stored = stored + [
            _load_record(matrix.factors, k_tiles, features, spans, live, factor_sharing(CODING))
        ]
    return stored


@triton.constexpr_function
def _block(coding):
    return coding.block if coding else K_TILE.value


@triton.constexpr_function
def factor_width(coding):
    """The bits of a packed factor, or of a rule's byte."""
    if coding.factor_bits == 4 or (coding.rule == "square" and coding.group < K_TILE.value):
        return 4
    return 8 if coding.has_byte or coding.factor_bits else 0


@triton.constexpr_function
def factor_sharing(coding):
    """How many weights have one record of factors: a span or a group, or two to fill a byte."""
    is_nibble = coding.group >= SPAN.value and factor_terms(coding) * factor_width(coding) == 4
    return max(SPAN.value, coding.group) * (2 if is_nibble else 1)


@triton.constexpr_function
def factor_terms(coding):
    return coding.terms if coding.factor_bits else 1


@triton.jit
def split_halves(words):
    """The two float16 in each word."""
    both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return tl.reshape(both, (words.shape[0], 2 * words.shape[1]))


@triton.constexpr_function
def _field_mask(width, below, lane):
    return sum(((1 << width) - 1) << below + start for start in range(0, 32, lane))


@triton.jit
def _with_plane(codes, words, places, BITS: tl.constexpr, LANE: tl.constexpr):
    """The codes with a bit plane's fields added, one in each LANE bits."""
    SPANS: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = words.shape[1]
    BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)
    if WIDTH == LANE:
        return words
    else:
        words = tl.broadcast_to(tl.reshape(words, (SPANS, WIDTH, 1)), (SPANS, WIDTH, LANE // WIDTH))
        down = tl.arange(0, LANE)[None, :] * WIDTH % LANE - BELOW - places
        words = tl.reshape(words, (SPANS, LANE)) >> tl.maximum(down, 0) << tl.maximum(-down, 0)
        return masked_or(words, _field_mask(WIDTH, BELOW, LANE) << places, codes)


@triton.jit
def _codes(stored, others, places, CODING: tl.constexpr, LANE: tl.constexpr):
    """Words with a code in each LANE bits, `places` bits up, and with the other bits given."""
    for n in tl.static_range(_plane_count(CODING)):
        others = _with_plane(others, stored[n], places, CODING.bits, LANE)
    return others


@triton.constexpr_function
def _has_table(coding):
    return bool(coding.table)


@triton.constexpr_function
def _table_word(coding, index):
    return int.from_bytes(coding.table[4 * index : 4 * index + 4], "little", signed=True)


@triton.jit
def _look_up(nibbles, table, SHIFT: tl.constexpr, CODING: tl.constexpr):
    """The levels of four codes, as the bytes of a word. A byte permute holds half of the table."""
    if CODING.bits < 4:
        levels = permute(table[0], table[1], nibbles >> SHIFT)
    elif CODING.level_bits < 8:  # the half that a code is not in gives a sign, which is zero
        levels = permute(table[0], table[1], nibbles >> SHIFT)
        levels += permute(table[2], table[3], (nibbles ^ ~0x77777777) >> SHIFT)
    else:
        within = (nibbles & 0x77777777) >> SHIFT
        halves = masked_or(nibbles >> 1, 0x44444444, 0x32103210)
        low, high = permute(table[0], table[1], within), permute(table[2], table[3], within)
        levels = permute(low, high, halves >> SHIFT)
    return levels


@triton.jit
def _levels(stored, positive, CODING: tl.constexpr):
    """Each weight's level less the coding's zero, as float16. `positive` is any such argument.

    In the mantissa of the right power of two, a number counts ones and needs no conversion.
    """
    SPANS: tl.constexpr = stored[0].shape[0]
    if _has_table(CODING):
        # The assembler would fetch a constant anew for each permute, so it must not see these.
        zero, table = tl.arange(0, SPANS)[:, None] % 32 + positive >> 31, []
        for n in tl.static_range(4):
            table = table + [zero + _table_word(CODING, n)]
        nibbles = _codes(stored, 0, zero * 0, CODING, 4)
        top = zero[:, :, None] + 0x64  # the upper byte of 1024
        fours = tl.join(_look_up(nibbles, table, 0, CODING), _look_up(nibbles, table, 16, CODING))
        pairs = tl.join(permute(fours, top, 0x4140), permute(fours, top, 0x4342))
        zeros = tl.cast(1024 + CODING.zero, tl.float16)
        return subtract(split_halves(tl.reshape(pairs, (SPANS, SPAN // 2))), zeros)
    else:
        # The lowest plane's fields stay where they are in their byte, if the mantissa has room.
        STEP: tl.constexpr = 8 if CODING.bits > 6 else 4 if CODING.bits > 3 else 2
        places = tl.arange(0, SPAN // 2)[None, :] * STEP % 8
        powers = (25 - places << 10) * 0x10001
        zeros = split_halves(powers + (CODING.zero << places) * 0x10001)
        return subtract(split_halves(_codes(stored, powers, places, CODING, 16)), zeros)


@triton.jit
def _field(records, TERM: tl.constexpr, BITS: tl.constexpr, GROUPS: tl.constexpr):
    """`[spans, GROUPS, 1]` fields of one term."""
    fields = _column(records) >> (tl.arange(0, GROUPS)[None, :] + TERM * GROUPS) * BITS
    return tl.reshape(fields.to(tl.int32) & 2**BITS - 1, (records.shape[0], GROUPS, 1))


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _count(byte, ZERO: tl.constexpr):
    """A byte less ZERO, as float16."""
    return _half(byte | 0x6400) - (1024 + ZERO)


@triton.jit
def _factor(stored, spans, TERM: tl.constexpr, CODING: tl.constexpr):
    records = stored[len(stored) - 1].to(tl.int32)
    if factor_sharing(CODING) > max(SPAN, CODING.group):
        records >>= spans // (CODING.group // SPAN) % 2 * 4
    return _field(records, TERM, factor_width(CODING), max(1, SPAN // CODING.group))


@triton.jit
def _term(stored, spans, TERM: tl.constexpr, CODING: tl.constexpr):
    """`[spans, groups, 1]` scales (0) or offsets (1)."""
    if CODING.rule == "square":
        root = _factor(stored, spans, 0, CODING) + 1
        term = ((root * root).to(tl.float32) * CODING.unit).to(tl.float16)
    elif CODING.rule == "power":
        power = _factor(stored, spans, 0, CODING) << 23
        term = (power.to(tl.float32, bitcast=True) * CODING.unit).to(tl.float16)
    else:
        term = _half(_field(stored[_plane_count(CODING)], TERM, 16, max(1, SPAN // CODING.block)))
        if CODING.factor_bits:
            counts = _count(_factor(stored, spans, TERM, CODING), CODING.factor_zero)
            term *= counts if CODING.unit == 1 else counts * CODING.unit
    return term


@triton.jit
def _floats(stored, TYPE: tl.constexpr):
    """The weights of a float matrix. Types that older GPUs lack are given as integers."""
    words = stored[0]
    if tl.float32 == TYPE:
        return words.to(tl.float32, bitcast=True)
    elif tl.float16 == TYPE:
        return split_halves(words)
    elif tl.int16 == TYPE:  # bfloat16
        return tl.interleave(words << 16, words & ~0xFFFF).to(tl.float32, bitcast=True)
    else:  # of 8 bits, which make a 256th of the value as the top of a float16
        tops = tl.interleave(permute(words, 0, 0x1404), permute(words, 0, 0x3424))
        halves = split_halves(masked_or(tops >> 1, 0x3F803F80, tops & ~0x7FFF7FFF))
        return halves.to(tl.float32) * (_column(stored[1]) * 256)


@triton.jit
def dequantized(matrix, stored, spans, CODING: tl.constexpr):
    """`[spans, SPAN]` weights from `load_spans`: float16 if quantized, or else exact."""
    if CODING is None:
        weights = _floats(stored, matrix.codes.dtype.element_ty)
    else:
        GROUPS: tl.constexpr = max(1, SPAN // CODING.group)
        weights = _levels(stored, matrix.features, CODING)
        weights = tl.reshape(weights, (spans.shape[0], GROUPS, SPAN // GROUPS))
        scale = _term(stored, spans, 0, CODING)
        if CODING.rule == "zero point":
            points = _count(_factor(stored, spans, 0, CODING), 0)
            weights = multiply(subtract(weights, points), scale)
        elif CODING.has_offsets:
            weights = multiply_add(weights, scale, _term(stored, spans, 1, CODING))
        else:
            weights = multiply(weights, scale)
        weights = tl.reshape(weights, (spans.shape[0], SPAN))
    return weights
