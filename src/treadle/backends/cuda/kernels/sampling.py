"""The sampler: greedy, top-k, top-p and min-p by the rules of `backends/sampler.py`, with no sort.

Probabilities here are relative: that of the top logit is 1.
"""

import triton
import triton.language as tl

from treadle.backends import probabilities

SPEC_CELLS = tl.constexpr(7)  # a `SampleSpec`'s settings as floats, and then the bits of its key
NOT_FINITE = tl.constexpr(-1)
_ONE_AS_BITS = tl.constexpr(0x3F800000)
_HASH_STRIDE = tl.constexpr(probabilities.HASH_STRIDE)
_HASH_FIRST = tl.constexpr(probabilities.HASH_FIRST)
_HASH_SECOND = tl.constexpr(probabilities.HASH_SECOND)


@triton.jit
def _argmax(logits, size, BLOCK: tl.constexpr):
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
def _shortlist(logits, size, top, inverse_temperature, cut, probs, ids, BLOCK: tl.constexpr):
    """List the tokens whose probability reaches the cut. Gives how many, and the mass of all."""
    lanes, listed, total = tl.arange(0, BLOCK), 0, tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, size, BLOCK):
        values = tl.load(logits + at + lanes, at + lanes < size, float("-inf"))
        prob = tl.exp((values - top) * inverse_temperature)
        kept = (prob >= cut) & (prob > 0)
        places = listed + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(probs + places, prob, kept)
        tl.store(ids + places, at + lanes, kept)
        listed += tl.sum(kept.to(tl.int32))
        total += prob
    tl.debug_barrier()
    return listed, tl.sum(total)


@triton.jit
def _amount(probs, listed, floor, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The sum, or the number, of the listed probabilities that reach the floor."""
    lanes, amounts = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, listed, BLOCK):
        prob = tl.load(probs + at + lanes, at + lanes < listed, -1.0)
        amounts += tl.where(prob >= floor, 1.0 if BY_COUNT else prob, 0.0)
    return tl.sum(amounts)


@triton.jit
def _floor(probs, listed, wanted, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor that leaves the amount wanted. Positive floats order as their bits do."""
    bits = 0
    for step in tl.range(30):
        trial = tl.minimum(bits + (1 << 29 >> step), _ONE_AS_BITS)
        amount = _amount(probs, listed, trial.to(tl.float32, bitcast=True), BY_COUNT, BLOCK)
        bits = tl.where(amount >= wanted, trial, bits)
    return tl.cast(bits, tl.float32, bitcast=True)


@triton.jit
def _sharpen(probs, listed, floor, inverse_temperature, BLOCK: tl.constexpr):
    """Raise the probabilities that reach the floor to a power, and zero the rest."""
    lanes = tl.arange(0, BLOCK)
    tl.debug_barrier()
    for at in tl.range(0, listed, BLOCK):
        prob = tl.load(probs + at + lanes, at + lanes < listed, 1.0)
        raised = tl.where(prob == 1, 1.0, tl.exp(tl.log(prob) * inverse_temperature))
        tl.store(probs + at + lanes, tl.where(prob >= floor, raised, 0.0), at + lanes < listed)
    tl.debug_barrier()


@triton.jit
def _race_times(ids, key):
    """As `probabilities.race_times`."""
    bits = ids.to(tl.uint32) * _HASH_STRIDE + key
    bits = (bits ^ bits >> 16) * _HASH_FIRST
    bits = (bits ^ bits >> 13) * _HASH_SECOND
    uniform = tl.minimum(((bits ^ bits >> 16) >> 1 | 1).to(tl.float32) * 2.0**-31, 1 - 2.0**-24)
    # The series keeps the precision of small ones, with which unlikely tokens win.
    series = uniform * (1 + uniform * (1 / 2 + uniform / 3))
    return tl.where(uniform < 0.02, series, -tl.log(1 - uniform))


@triton.jit
def _pick(probs, ids, listed, floor, key, BLOCK: tl.constexpr):
    """The token that wins the race among the listed ones that reach the floor."""
    lanes = tl.arange(0, BLOCK)
    tops, winners = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for at in tl.range(0, listed, BLOCK):
        prob = tl.load(probs + at + lanes, at + lanes < listed, 0.0)
        token = tl.load(ids + at + lanes, at + lanes < listed, 0)
        scores = tl.where(prob >= floor, prob / _race_times(token, key), 0.0)
        winners = tl.where(scores > tops, token, winners)
        tops = tl.maximum(scores, tops)
    return tl.max(tl.where(tops == tl.max(tops), winners, 0))


@triton.jit
def sample(logits, stride, specs, probs, ids, sampled, BLOCK: tl.constexpr):
    """A program samples a token from one row of logits. `probs` and `ids` are scratch memory."""
    row = tl.program_id(0).to(tl.int64)
    logits, probs, ids = logits + row * stride, probs + row * stride, ids + row * stride
    cells = specs + row * SPEC_CELLS
    size, inverse_temperature = tl.load(cells).to(tl.int32), tl.load(cells + 1)
    top_k, top_p, min_p = tl.load(cells + 2), tl.load(cells + 3), tl.load(cells + 4)
    late_inverse_temperature = tl.load(cells + 5)
    key = tl.load(cells + 6).to(tl.uint32, bitcast=True)
    top, token = _argmax(logits, size, BLOCK)
    if tl.abs(top) == float("inf"):
        token = NOT_FINITE
    elif inverse_temperature > 0:
        # Lower the cut until the list holds all that the first filter could keep.
        cut = tl.where((top_k > 0) | (top_p < 1), 1e-2, min_p)
        listed, total, is_short = 0, 0.0, True
        while is_short:
            listed, total = _shortlist(
                logits, size, top, inverse_temperature, cut, probs, ids, BLOCK
            )
            lacks_mass = (top_p < 1) & (_amount(probs, listed, 0.0, False, BLOCK) < top_p * total)
            is_short = tl.where(top_k > 0, listed < top_k, lacks_mass) & (cut > 0)
            cut = tl.where(cut > 2e-8, cut * 1e-3, 0.0)
        floor = 0.0
        if top_k > 0:
            floor = _floor(probs, listed, top_k, True, BLOCK)
            total = _amount(probs, listed, floor, False, BLOCK)
        if top_p < 1:
            floor = tl.maximum(floor, _floor(probs, listed, top_p * total, False, BLOCK))
        floor = tl.maximum(floor, min_p)
        if late_inverse_temperature != 1:
            _sharpen(probs, listed, floor, late_inverse_temperature, BLOCK)
            floor = 0.0
        token = _pick(probs, ids, listed, floor, key, BLOCK)
    tl.store(sampled + row, token)
