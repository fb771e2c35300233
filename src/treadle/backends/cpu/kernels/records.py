"""Rounding a matmul's inputs, and writing them as the records that `layouts.py` describes."""

from treadle.backends.cpu.kernels import maths
from treadle.backends.cpu.kernels.language import Function, Tile, Words, floats_at, inline
from treadle.backends.cpu.kernels.maths import ROUNDER_BITS, magnitudes, scale_and_round
from treadle.backends.cpu.kernels.tiles import (
    as_float,
    lane,
    maximum,
    rearranger,
    row_max,
    row_sum,
    store,
    store_bytes,
    store_shorts,
    sums_across,
    to_float,
)
from treadle.backends.cpu.kernels.winograd import input_correction
from treadle.backends.cpu.layouts import FloatInputs, GroupInputs, Inputs, ShortInputs

_interleaved = rearranger(lambda place, _: place & ~3 | (0, 2, 1, 3)[place & 3])


def record_writer(inputs: Inputs) -> Function:
    """(record, a group of activations): writes them in the form that a matmul reads."""
    if isinstance(inputs, FloatInputs):
        return inline(lambda record, x: store(record, x))
    return _short_writer(inputs) if isinstance(inputs, ShortInputs) else _group_writer(inputs)


def _short_writer(inputs: ShortInputs) -> Function:
    scale_at = inputs.scale_at

    @inline
    def write(record: Words, x: Tile) -> None:
        codes, scale = maths.round_by_length(x)
        store_shorts(record, codes)
        floats_at(record)[scale_at] = lane(scale)

    return write


def _rounder(inputs: GroupInputs) -> Function:
    """(a group of activations): its codes and their scale."""
    limit = inputs.limit
    if not inputs.narrow_sums:
        return inline(lambda x: maths.round_by_peak(x, limit))
    quads, sum_limit = inputs.narrow_sums
    sums = sums_across([1, *(4 << n for n in range(quads.bit_length() - 1))])
    room = sum_limit - quads  # rounding may add a half to each of a sum's codes

    @inline
    def round_for_narrow_sums(x: Tile) -> tuple[Tile, Tile]:
        # Twice the sum of the positive numbers or of the negative ones, whichever is larger.
        twofold = sums(as_float(magnitudes(x))) + as_float(magnitudes(sums(x)))
        scale = maximum(row_max(twofold) * (0.5 / room), maths.peak_scale(x, limit))
        return scale_and_round(x, 1.0 / scale), scale

    return round_for_narrow_sums


def _group_writer(inputs: GroupInputs) -> Function:
    store_codes = store_bytes if inputs.code_bytes == 1 else store_shorts
    rounded, correction = _rounder(inputs), input_correction(inputs)
    zero, has_sums, is_interleaved = inputs.zero, inputs.has_sums, inputs.is_interleaved
    scale_at, start_at, sum_at = inputs.scale_at, inputs.start_at, inputs.sum_at
    uses_winograd, winograd_start_at = inputs.headroom > 0, inputs.winograd_start_at

    @inline
    def write(record: Words, x: Tile) -> None:
        codes, scale = rounded(x)
        store_codes(record, _interleaved(codes) if is_interleaved else codes)
        floats_at(record)[scale_at] = lane(scale)
        total = row_sum(codes)
        record[start_at] = start = ROUNDER_BITS - zero * lane(total)
        if uses_winograd:
            record[winograd_start_at] = start - correction(codes)
        if has_sums:
            floats_at(record)[sum_at] = lane(to_float(total) * scale)

    return write
