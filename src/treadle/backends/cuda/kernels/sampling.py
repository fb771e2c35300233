"""Drawing a token from each row of logits, by the rules of the engine's sampler, with no sort."""

import triton
import triton.language as tl

DRAW_CELLS = tl.constexpr(7)
NOT_FINITE = tl.constexpr(-1)
_ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _best(logits, size, BLOCK: tl.constexpr):
    """The largest logit and its token. A NaN counts as infinite."""
    lanes = tl.arange(0, BLOCK)
    tops, starts = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for at in tl.range(0, size, BLOCK, num_stages=3):
        values = tl.load(logits + at + lanes, at + lanes < size, float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        starts = tl.where(values > tops, at, starts)
        tops = tl.maximum(values, tops)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, starts + lanes, size))


@triton.jit
def _shortlist(logits, size, top, inverse_temperature, cut, weights, ids, BLOCK: tl.constexpr):
    """List the tokens whose weight reaches the cut. Gives how many, and the weight of all."""
    lanes, listed, total = tl.arange(0, BLOCK), 0, tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, size, BLOCK):
        values = tl.load(logits + at + lanes, at + lanes < size, float("-inf"))
        weight = tl.exp((values - top) * inverse_temperature)
        kept = (weight >= cut) & (weight > 0)
        places = listed + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(weights + places, weight, kept)
        tl.store(ids + places, at + lanes, kept)
        listed += tl.sum(kept.to(tl.int32))
        total += weight
    tl.debug_barrier()
    return listed, tl.sum(total)


@triton.jit
def _amount(weights, listed, floor, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The sum, or the number, of the listed weights that reach the floor."""
    lanes, amounts = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, listed, BLOCK):
        weight = tl.load(weights + at + lanes, at + lanes < listed, -1.0)
        amounts += tl.where(weight >= floor, 1.0 if BY_COUNT else weight, 0.0)
    return tl.sum(amounts)


@triton.jit
def _floor(weights, listed, wanted, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor that leaves the amount wanted. Weights order as their bits do."""
    bits = 0
    for step in tl.range(30):
        trial = tl.minimum(bits + (1 << 29 >> step), _ONE_AS_BITS)
        amount = _amount(weights, listed, trial.to(tl.float32, bitcast=True), BY_COUNT, BLOCK)
        bits = tl.where(amount >= wanted, trial, bits)
    return tl.cast(bits, tl.float32, bitcast=True)


@triton.jit
def _sharpen(weights, listed, floor, inverse_temperature, BLOCK: tl.constexpr):
    """Raise the weights that reach the floor to a power, and zero the rest."""
    lanes = tl.arange(0, BLOCK)
    tl.debug_barrier()
    for at in tl.range(0, listed, BLOCK):
        weight = tl.load(weights + at + lanes, at + lanes < listed, 1.0)
        raised = tl.where(weight == 1, 1.0, tl.exp(tl.log(weight) * inverse_temperature))
        tl.store(weights + at + lanes, tl.where(weight >= floor, raised, 0.0), at + lanes < listed)
    tl.debug_barrier()


@triton.jit
def _pick(weights, listed, floor, uniform, BLOCK: tl.constexpr):
    """The last entry that starts at or before this fraction of the weight above the floor."""
    point = uniform * _amount(weights, listed, floor, False, BLOCK)
    lanes, passed, chosen = tl.arange(0, BLOCK), 0.0, 0
    for at in tl.range(0, listed, BLOCK):
        weight = tl.load(weights + at + lanes, at + lanes < listed, 0.0)
        weight = tl.where(weight >= floor, weight, 0.0)
        starts = passed + tl.cumsum(weight) - weight
        chosen = tl.maximum(
            chosen, tl.max(tl.where((weight > 0) & (starts <= point), at + lanes, 0))
        )
        passed += tl.sum(weight)
    return chosen


@triton.jit
def sample(logits, stride, samples, weights, ids, drawn, BLOCK: tl.constexpr):
    """`samples` has each row's first fields of a `SampleSpec`; `weights` and `ids` are scratch."""
    row = tl.program_id(0).to(tl.int64)
    logits, weights, ids = logits + row * stride, weights + row * stride, ids + row * stride
    cells = samples + row * DRAW_CELLS
    size, inverse_temperature, top_k = (
        tl.load(cells).to(tl.int32),
        tl.load(cells + 1),
        tl.load(cells + 2),
    )
    top_p, min_p = tl.load(cells + 3), tl.load(cells + 4)
    late_inverse_temperature, uniform = tl.load(cells + 5), tl.load(cells + 6)
    top, token = _best(logits, size, BLOCK)
    if tl.abs(top) == float("inf"):
        token = NOT_FINITE
    elif inverse_temperature > 0:
        # Lower the cut until the list holds all that the first stage could keep.
        cut = tl.where((top_k > 0) | (top_p < 1), 1e-2, min_p)
        listed, total, is_short = 0, 0.0, True
        while is_short:
            listed, total = _shortlist(
                logits, size, top, inverse_temperature, cut, weights, ids, BLOCK
            )
            lacks_mass = (top_p < 1) & (_amount(weights, listed, 0.0, False, BLOCK) < top_p * total)
            is_short = tl.where(top_k > 0, listed < top_k, lacks_mass) & (cut > 0)
            cut = tl.where(cut > 2e-8, cut * 1e-3, 0.0)
        floor = 0.0
        if top_k > 0:
            floor = _floor(weights, listed, top_k, True, BLOCK)
            total = _amount(weights, listed, floor, False, BLOCK)
        if top_p < 1:
            floor = tl.maximum(floor, _floor(weights, listed, top_p * total, False, BLOCK))
        floor = tl.maximum(floor, min_p)
        if late_inverse_temperature != 1:
            _sharpen(weights, listed, floor, late_inverse_temperature, BLOCK)
            floor = 0.0
        token = tl.load(ids + _pick(weights, listed, floor, uniform, BLOCK))
    tl.store(drawn + row, token)
