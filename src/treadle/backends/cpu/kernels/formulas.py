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
from treadle.backends.cpu.kernels.records import record_writer
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    butterflies,
    butterflies_within,
    keep,
    load,
    maximum,
    minimum,
    prefetch,
    row_sum,
    sqrt,
    store,
    widen,
    zeros,
)
from treadle.backends.cpu.layouts import (
    KNOWN_WORDS,
    MAX_KNOWN,
    RUN,
    GroupInputs,
    Inputs,
)
from treadle.graph.ops import IDENTITY, Formula

COLS = 2
AT_ONCE = COLS * LANES
_LOOKAHEAD = 512  # words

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
    "exact_gelu": maths.exact_gelu,
}


def _group_wide(formula: Formula) -> bool:
    """Whether it has one value for a whole group."""
    name, *parts = formula
    return name in ("mean", "number") or (
        name not in ("operand", "rotate") and all(map(_group_wide, parts))
    )


def _evaluator(
    formula: Formula, known: list[Formula], is_part: bool = True, cols: int = COLS
) -> Function:
    """(rows of the operands, start of the group, feature in it, values known for the group).

    `known` gains the parts that are to be worked out once for each group, in a workable order.
    """
    name, *parts = formula
    if name == "operand":
        index = parts[0]
        return inline(lambda rows, start, at, values: load(rows[index] + start + at, cols))
    if name == "number":
        number = parts[0]
        return inline(lambda rows, start, at, values: number)
    if is_part and (name == "rotate" or _group_wide(formula)):
        if formula not in known:
            _evaluator(formula, known, is_part=False)
            known.append(formula)
        place = known.index(formula) * KNOWN_WORDS
        if name == "rotate":
            return inline(lambda rows, start, at, values: load(values + place + at, cols))
        return inline(lambda rows, start, at, values: load(values + place))
    first, last = (_evaluator(parts[n], known, cols=cols) for n in (0, -1))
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
        write, size, words, cols = record_writer(form), form.group, form.words, form.group // LANES
        stage = inline(lambda rows, w, g, v, t: rows[0]) if formula == IDENTITY else compute

        @inline
        def write_row(rows: Tile, width: int, group: int, values: Floats, out: Words) -> None:
            floats = stage(rows, width, group, values, values + MAX_KNOWN * KNOWN_WORDS)
            for at in range(0, width + -width % RUN, size):
                # Rounding is a long chain, which keeps the processor from reading ahead itself.
                for line in range(0, size, 16):
                    prefetch(floats + at + line + _LOOKAHEAD)
                prefetch(out + at // size * words + _LOOKAHEAD)
                write(out + at // size * words, keep(load(floats + at, cols), width - at, 0.0))

    return _row_by_row(write_row, operand_count)


def rotated_inputs(formula: Formula, operand_count: int, form: GroupInputs) -> Function:
    """The same for a formula that ends by rotating the groups of the form, and has no other group.

    Each group then stays in registers, from its operands to its record.
    """
    size, words, cols, write = form.group, form.words, form.group // LANES, record_writer(form)
    evaluate, rotate = _evaluator(formula[1], [], cols=cols), butterflies_within(size)

    @inline
    def write_row(rows: Tile, width: int, group: int, values: Floats, out: Words) -> None:
        scale = 1.0 / sqrt(zeros(1, 1) + size)
        for at in range(0, width, size):
            for line in range(0, size, 16):
                prefetch(rows[0] + at + line + _LOOKAHEAD)
            write(out + at // size * words, rotate(evaluate(rows, 0, at, values) * scale))

    return _row_by_row(write_row, operand_count)


def _row_by_row(write_row: Function, operand_count: int) -> Function:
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
