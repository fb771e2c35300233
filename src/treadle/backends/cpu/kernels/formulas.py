"""The kernel of an elementwise op, put together from its formula."""

from treadle.backends.cpu.kernels import maths
from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    inline,
    rows_at,
)
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    butterflies,
    keep,
    lane,
    load,
    maximum,
    minimum,
    row_sum,
    sqrt,
    store,
    store_bytes,
    store_shorts,
    to_float,
    widen,
    zeros,
)
from treadle.backends.cpu.kernels.winograd import input_correction
from treadle.backends.cpu.layouts import (
    KNOWN_WORDS,
    MAX_KNOWN,
    RUN,
    FloatInputs,
    Inputs,
    ShortInputs,
)
from treadle.graph.ops import IDENTITY, Formula

COLS = 2
AT_ONCE = COLS * LANES

_FUNCTIONS: dict[str, Function] = {
    "add": inline(lambda x, y: x + y),
    "subtract": inline(lambda x, y: x - y),
    "multiply": inline(lambda x, y: x * y),
    "maximum": inline(lambda x, y: maximum(y, x)),
    "minimum": inline(lambda x, y: minimum(y, x)),
    "square": inline(lambda x: x * x),
    "rsqrt": inline(lambda x: 1.0 / sqrt(x)),
    "exp": maths.exp,
    "tanh": maths.tanh,
    "sigmoid": maths.sigmoid,
    "softplus": maths.softplus,
    "silu": maths.silu,
}


def _group_wide(formula: Formula) -> bool:
    """Whether it has one value for a whole group."""
    name, *parts = formula
    return name in ("mean", "number") or (
        name not in ("operand", "rotate") and all(map(_group_wide, parts))
    )


def _evaluator(formula: Formula, known: list[Formula], is_part: bool = True) -> Function:
    """(rows of the operands, start of the group, feature in it, values known for the group).

    `known` gains the parts that are to be worked out once for each group, in a workable order.
    """
    name, *parts = formula
    if name == "operand":
        index = parts[0]
        return inline(lambda rows, start, at, values: load(rows[index] + start + at, COLS))
    if name == "number":
        number = parts[0]
        return inline(lambda rows, start, at, values: number)
    if is_part and (name == "rotate" or _group_wide(formula)):
        if formula not in known:
            _evaluator(formula, known, is_part=False)
            known.append(formula)
        place = known.index(formula) * KNOWN_WORDS
        if name == "rotate":
            return inline(lambda rows, start, at, values: load(values + place + at, COLS))
        return inline(lambda rows, start, at, values: load(values + place))
    first, last = _evaluator(parts[0], known), _evaluator(parts[-1], known)
    if name in ("mean", "rotate"):
        return first
    function = _FUNCTIONS[name]

    @inline
    def of_one(rows: Tile, start: int, at: int, values: Floats) -> Tile:
        return function(first(rows, start, at, values))

    @inline
    def of_two(rows: Tile, start: int, at: int, values: Floats) -> Tile:
        return function(first(rows, start, at, values), last(rows, start, at, values))

    return of_one if len(parts) == 1 else of_two


def _precomputer(known: list[Formula]) -> Function:
    """(rows of the operands, start of the group, its size, values): works out the known values."""
    if not known:
        return inline(lambda rows, start, group, values: None)
    *earlier, formula = known
    precompute_earlier, evaluate = (
        _precomputer(earlier),
        _evaluator(formula, earlier, is_part=False),
    )
    place = len(earlier) * KNOWN_WORDS

    @inline
    def take_mean(rows: Tile, start: int, group: int, values: Floats) -> None:
        precompute_earlier(rows, start, group, values)
        total = zeros(1, COLS)
        for at in range(0, group, AT_ONCE):
            total = total + keep(evaluate(rows, start, at, values), group - at, 0.0)
        store(values + place, row_sum(total) / group)

    @inline
    def rotate(rows: Tile, start: int, group: int, values: Floats) -> None:
        precompute_earlier(rows, start, group, values)
        own, scale = values + place, 1.0 / sqrt(zeros(1, 1) + group)
        for at in range(0, group, AT_ONCE):
            store(own + at, butterflies(evaluate(rows, start, at, values) * scale))
        gap = AT_ONCE
        while gap < group:
            for index in range(0, group // 2, AT_ONCE):
                at = index + (index & -gap)
                low, high = load(own + at, COLS), load(own + at + gap, COLS)
                store(own + at, low + high)
                store(own + at + gap, low - high)
            gap *= 2

    @inline
    def derive(rows: Tile, start: int, group: int, values: Floats) -> None:
        precompute_earlier(rows, start, group, values)
        store(values + place, evaluate(rows, start, 0, values))

    return {"mean": take_mean, "rotate": rotate}.get(formula[0], derive)


def _record_writer(inputs: Inputs) -> Function:
    """(record, a group of activations): writes them in the form that a matmul reads."""
    if isinstance(inputs, FloatInputs):
        return inline(lambda record, x: store(record, x))
    scale_at = inputs.scale_at

    @inline
    def write_shorts(record: Words, x: Tile) -> None:
        codes, scale = maths.round_by_length(x)
        store_shorts(record, codes)
        floats_at(record)[scale_at] = lane(scale)

    if isinstance(inputs, ShortInputs):
        return write_shorts
    store_codes = store_bytes if inputs.code_bytes == 1 else store_shorts
    zero, has_sums = inputs.zero, inputs.has_sums
    start_at, sum_at = inputs.start_at, inputs.sum_at
    limit, uses_winograd = inputs.limit, inputs.headroom > 0
    winograd_start_at = inputs.winograd_start_at
    correction = input_correction(inputs)

    @inline
    def write_bytes(record: Words, x: Tile) -> None:
        codes, scale = maths.round_by_peak(x, limit)
        store_codes(record, codes)
        floats_at(record)[scale_at] = lane(scale)
        total = row_sum(codes)
        if zero:
            record[start_at] = -zero * lane(total)
        if uses_winograd:
            record[winograd_start_at] = -zero * lane(total) - correction(codes)
        if has_sums:
            floats_at(record)[sum_at] = lane(to_float(total) * scale)

    return write_bytes


def elementwise(formula: Formula, operand_count: int, form: Inputs | None) -> Function:
    """Writes floats, or the form that a matmul reads. Each group overruns into the next."""
    known: list[Formula] = []
    evaluate = _evaluator(formula, known)
    precompute = _precomputer(known)
    assert len(known) <= MAX_KNOWN

    @inline
    def compute(rows: Tile, width: int, group: int, values: Floats, target: Floats) -> Floats:
        for start in range(0, width, group):
            precompute(rows, start, group, values)
            for at in range(0, group, AT_ONCE):
                store(target + start + at, widen(evaluate(rows, start, at, values), zeros(1, COLS)))
        return target

    @inline
    def as_floats(rows: Tile, width: int, group: int, values: Floats, out: Words) -> None:
        compute(rows, width, group, values, floats_at(out))

    write_row = as_floats
    if form:
        write, size, words, cols = _record_writer(form), form.group, form.words, form.group // LANES
        stage = inline(lambda rows, w, g, v, t: rows[0]) if formula == IDENTITY else compute

        @inline
        def write_row(rows: Tile, width: int, group: int, values: Floats, out: Words) -> None:
            floats = stage(rows, width, group, values, values + MAX_KNOWN * KNOWN_WORDS)
            for at in range(0, width + -width % RUN, size):
                write(out + at // size * words, keep(load(floats + at, cols), width - at, 0.0))

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        operands: Longs,
        width: int,
        group: int,
        out: Words,
        out_stride: int,
    ) -> None:
        for row in rows_of(item, rows):
            sources = rows_at(operands, operand_count, row)
            write_row(sources, width, group, floats_at(scratch), out + row * out_stride)

    return kernel
