"""Writing a group of activations in the form that a product reads."""

from treadle.backends.cpu.kernels import maths
from treadle.backends.cpu.kernels.language import Function, Tile, Words, floats_at, inline
from treadle.backends.cpu.kernels.tiles import (
    lane,
    maximum,
    row_sum,
    store,
    store_bytes,
    store_shorts,
    to_float,
)
from treadle.backends.cpu.kernels.winograd import input_surplus
from treadle.backends.cpu.layouts import FloatInputs, Inputs, ShortInputs


def record_writer(inputs: Inputs) -> Function:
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
    limit, is_traded, traded_start_at = inputs.limit, bool(inputs.headroom), inputs.traded_start_at
    surplus = input_surplus(inputs)

    @inline
    def write_bytes(record: Words, x: Tile) -> None:
        scale = maximum(maths.TINY, maths.peak(x) * (1 / limit))
        codes = maths.scale_and_round(x, 1.0 / scale)
        store_codes(record, codes)
        floats_at(record)[scale_at] = lane(scale)
        total = row_sum(codes)
        if zero:
            record[start_at] = -zero * lane(total)
        if is_traded:
            record[traded_start_at] = -zero * lane(total) - surplus(codes)
        if has_sums:
            floats_at(record)[sum_at] = lane(to_float(total) * scale)

    return write_bytes
