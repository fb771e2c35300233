"""The sampler, by the rules of `backends/sampler.py` and `backends/edits.py`, with no sort.

`summarize` spreads a row over the whole GPU. It edits the logits, and notes a few numbers for each
group of consecutive tokens. `pick` has one program for a row, and reads only those groups whose
notes leave a doubt. Probabilities are relative: that of the top logit is 1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends import probabilities, sampler
from treadle.backends.cuda.kernels.common import ordered, row_of, wait_for_inputs


class Spec(NamedTuple):
    """A row's `SampleSpec`, in the order of its cells. With a vocabulary of 0 it is skipped."""

    vocabulary: Any
    top_k: Any
    alternatives: Any  # -1 for no log-probabilities
    edits_start: Any
    edits_end: Any
    key: Any
    inverse_temperature: Any
    late_inverse_temperature: Any
    top_p: Any
    min_p: Any


class Scratch(NamedTuple):
    """What `summarize` leaves for `pick`, as `Strided`s. All but the first have a cell a group."""

    edited: Any  # the logits, and minus infinity up to the end of the last group
    maxima: Any
    masses: Any  # the sum of the probabilities, relative to the group's largest
    scores: Any  # the best in the race, relative likewise
    raw_maxima: Any  # before any edit or temperature
    raw_masses: Any
    listed: Any  # the groups that `pick` is about to read


class Results(NamedTuple):
    """Two `Strided`s, whose rows have the sampled token and then any alternatives."""

    tokens: Any
    logprobs: Any


SPEC_CELLS = tl.constexpr(len(Spec._fields))
# An edit's cells are its kind, how many cells its content has, a penalty, and that content.
SHIFT, SCALE, ALLOW = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
EDIT_CELLS = tl.constexpr(3)
GROUP = tl.constexpr(128)

_NOT_FINITE = tl.constexpr(sampler.NOT_FINITE)
_ALL_FORBIDDEN = tl.constexpr(sampler.ALL_FORBIDDEN)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(float(sampler.LOWEST))
_LAST_ID = tl.constexpr(2**31 - 1)
_HASH_STRIDE = tl.constexpr(probabilities.HASH_STRIDE)
_HASH_FIRST = tl.constexpr(probabilities.HASH_FIRST)
_HASH_SECOND = tl.constexpr(probabilities.HASH_SECOND)


@triton.jit
def _float_at(cells):
    return tl.load(cells).to(tl.float32, bitcast=True)


@triton.jit
def _spec(cells, row):
    own = cells + row * SPEC_CELLS
    return Spec(
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
        tl.load(own + 4),
        tl.load(own + 5).to(tl.uint32, bitcast=True),
        _float_at(own + 6),
        _float_at(own + 7),
        _float_at(own + 8),
        _float_at(own + 9),
    )


@triton.jit
def _tokens_of(groups):
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def _race_times(ids, key):
    """As `probabilities.race_times`."""
    bits = ids.to(tl.uint32) * _HASH_STRIDE + key
    bits = (bits ^ bits >> 16) * _HASH_FIRST
    bits = (bits ^ bits >> 13) * _HASH_SECOND
    uniform = tl.minimum(((bits ^ bits >> 16) >> 1 | 1).to(tl.float32) * 2.0**-31, 1 - 2.0**-24)
    # The series keeps the precision of small ones, with which unlikely tokens win.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return tl.where(uniform < 0.02, series, -tl.log(1 - uniform))


@triton.jit
def _final_probs(depths, spec):
    """Those with which tokens race, from how far their logits lie below the top."""
    return tl.exp(depths * (spec.inverse_temperature * spec.late_inverse_temperature))


@triton.jit
def _maxima_and_depths(values):
    """Each group's largest logit, and the logits less that. A group may be forbidden whole."""
    maxima = tl.max(values, 1)
    return maxima, values - tl.where(tl.abs(maxima) == _INFINITY, 0.0, maxima)[:, None]


@triton.jit
def _shifted(values, tokens, first, content, count, edited):
    """Apply a `Shift` to the tokens from `first` on. Scattering has to go through memory."""
    tl.store(edited + tokens, values)
    tl.debug_barrier()
    for at in range(0, count, values.numel // 4):
        places = at + tl.arange(0, values.numel // 4)
        token = tl.load(content + places, places < count, -1)
        amount = tl.load(content + count + places, places < count).to(tl.float32, bitcast=True)
        is_own = (token >= first) & (token < first + values.numel)
        tl.store(edited + token, tl.load(edited + token, is_own, 0.0) + amount, is_own)
    tl.debug_barrier()
    values = tl.load(edited + tokens)
    tl.debug_barrier()
    return values


@triton.jit
def _bits(mask, size, first, GROUPS: tl.constexpr):
    """A mask's bits for the tokens from `first` on. A load for each would spoil the layout."""
    bits = tl.zeros((GROUPS, GROUP), tl.int32)
    places, lanes = first // 32 + tl.arange(0, GROUPS) * (GROUP // 32), tl.arange(0, GROUP)[None, :]
    for cell in tl.static_range(GROUP // 32):
        words = tl.load(mask + places + cell, places + cell < size, 0)
        bits = tl.where(lanes // 32 == cell, words[:, None], bits)
    return bits >> lanes % 32 & 1 != 0


@triton.jit
def _edit(values, tokens, first, cells, spec, edited):
    """The logits after each of a row's edits in turn."""
    at = spec.edits_start
    while at < spec.edits_end:
        kind, size, content = tl.load(cells + at), tl.load(cells + at + 1), cells + at + EDIT_CELLS
        if kind == SHIFT:
            values = _shifted(values, tokens, first, content, size // 2, edited)
        else:
            penalty, is_set = (
                _float_at(cells + at + 2),
                _bits(content, size, first, values.shape[0]),
            )
            if kind == SCALE:
                scaled = tl.where(values > 0, values / penalty, values * penalty)
                values = tl.where(is_set, scaled, values)
            else:
                values = tl.where(is_set, values, -_INFINITY)
        at += EDIT_CELLS + size
    return values


@triton.jit
def summarize(logits, width, cells, scratch, GROUPS: tl.constexpr, PDL: tl.constexpr):
    """A program edits some groups of a row, and fills their cells of the `Scratch`."""
    first_group, row = tl.program_id(0) * GROUPS, tl.program_id(1)
    spec = _spec(cells, row)
    wait_for_inputs(PDL)
    if first_group * GROUP < spec.vocabulary:
        groups = first_group + tl.arange(0, GROUPS)
        tokens, edited = _tokens_of(groups), row_of(scratch.edited, row)
        values = tl.load(row_of(logits, row) + tokens, tokens < width, 0.0)
        values = tl.where(values == values, values, _INFINITY)  # so that the maxima show a NaN
        values = tl.where(tokens < spec.vocabulary, values, -_INFINITY)
        maxima, depths = _maxima_and_depths(values)
        tl.store(row_of(scratch.raw_maxima, row) + groups, maxima)
        if spec.alternatives >= 0:
            tl.store(row_of(scratch.raw_masses, row) + groups, tl.sum(tl.exp(depths), 1))
        if spec.edits_start < spec.edits_end:
            values = _edit(values, tokens, first_group * GROUP, cells, spec, edited)
            maxima, depths = _maxima_and_depths(values)
        tl.store(edited + tokens, values)
        tl.store(row_of(scratch.maxima, row) + groups, maxima)
        if spec.inverse_temperature > 0:
            scores = _final_probs(depths, spec) / _race_times(tokens, spec.key)
            tl.store(row_of(scratch.scores, row) + groups, tl.max(scores, 1))
            if spec.top_p < 1:
                masses = tl.sum(tl.exp(depths * spec.inverse_temperature), 1)
                tl.store(row_of(scratch.masses, row) + groups, masses)


class _Row(NamedTuple):
    """What `pick` knows of its row."""

    spec: Any
    edited: Any
    listed: Any
    groups: Any  # their numbers
    maxima: Any
    top: Any


@triton.jit
def _leader(values, ids):
    """The largest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, _LAST_ID))


@triton.jit
def _list(row, is_chosen):
    """List the chosen groups for `_listed_tile`. Gives how many there are."""
    flags = is_chosen.to(tl.int32)
    tl.store(row.listed + tl.cumsum(flags) - 1, row.groups, is_chosen)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _listed_tile(row, at, listed, TILE: tl.constexpr):
    """The logits and tokens of some of the listed groups."""
    places = at + tl.arange(0, TILE)
    tokens = _tokens_of(tl.load(row.listed + places, places < listed, 0))
    return tl.load(row.edited + tokens, (places < listed)[:, None], -_INFINITY), tokens


@triton.jit
def _rank_of(value):
    return ordered(value.to(tl.int32, bitcast=True))


@triton.jit
def _value_of(rank):
    return ordered(rank).to(tl.float32, bitcast=True)


@triton.jit
def _count(row, floor, listed, TILE: tl.constexpr):
    """How many tokens of the listed groups reach the floor; with no `TILE`, how many groups do."""
    if TILE:
        counts = tl.zeros((TILE, GROUP), tl.int32)
        for at in range(0, listed, TILE):
            counts += (_listed_tile(row, at, listed, TILE)[0] >= floor).to(tl.int32)
    else:
        counts = (row.maxima >= floor).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _bisect(row, floor, slack, listed, TILE: tl.constexpr):
    """Raise the floor until `_count` finds at most `slack` more than `top_k`, ties apart."""
    low, high, count = _rank_of(floor), _rank_of(row.top), _count(row, floor, listed, TILE)
    while (count > row.spec.top_k + slack) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        found = _count(row, _value_of(middle), listed, TILE)
        if found >= row.spec.top_k:
            low, count = middle, found
        else:
            high = middle - 1
    return _value_of(low)


@triton.jit
def _top_k(row, TILE: tl.constexpr):
    """The floor that top-k sets, and the mass that it leaves if top-p needs that."""
    spec, floor = row.spec, tl.full((), _LOWEST, tl.float32)
    if _count(row, floor, 0, 0) >= spec.top_k:  # then k maxima are a bound, and a close one
        least = tl.min(tl.where(row.maxima >= floor, row.maxima, row.top))
        floor = _bisect(row, least, spec.top_k // 4, 0, 0)
    listed = _list(row, row.maxima >= floor)
    floor, mass = _bisect(row, floor, 0, listed, TILE), 0.0
    if spec.top_p < 1:
        for at in range(0, listed, TILE):
            values, _ = _listed_tile(row, at, listed, TILE)
            probs = tl.exp((values - row.top) * spec.inverse_temperature)
            mass += tl.sum(tl.where(values >= floor, probs, 0.0))
    return floor, mass


@triton.jit
def _winner(row, values, tokens, floor):
    """The best score among those of these tokens that reach the floor, and its token."""
    scores = _final_probs(values - row.top, row.spec) / _race_times(tokens, row.spec.key)
    return _leader(tl.where(values >= floor, scores, 0.0), tokens)


@triton.jit
def _race(row, scores, floor, TILE: tl.constexpr):
    """The winner among the tokens that reach the floor. A group's score bounds those in it."""
    scores = tl.where(row.maxima >= floor, scores, 0.0)
    _, group = _leader(scores, row.groups)
    own = group * GROUP + tl.arange(0, GROUP)
    best, winner = _winner(row, tl.load(row.edited + own), own, floor)
    scores = tl.where(row.groups == group, 0.0, scores)
    bound = tl.max(scores)
    while bound > best:
        is_chosen = scores > tl.maximum(best, bound * (2 / TILE))  # seldom more than a tile
        listed = _list(row, is_chosen)
        for at in range(0, listed, TILE):
            values, tokens = _listed_tile(row, at, listed, TILE)
            score, token = _winner(row, values, tokens, floor)
            best, winner = tl.maximum(score, best), tl.where(score > best, token, winner)
        scores = tl.where(is_chosen, 0.0, scores)
        bound = tl.max(scores)
    return winner


@triton.jit
def _is_outweighed(row, masses, logit, wanted, TILE: tl.constexpr):
    """Whether the larger logits have the mass wanted. It reads on only while they may."""
    has_larger = row.maxima > logit
    bound = tl.sum(tl.where(has_larger, masses, 0.0))
    if bound >= wanted:
        at, listed = 0, _list(row, has_larger)
        while (at < listed) & (bound >= wanted):
            values, _ = _listed_tile(row, at, listed, TILE)
            probs = tl.exp((values - row.top) * row.spec.inverse_temperature)
            bound -= tl.sum(tl.where(values > logit, 0.0, probs))
            at += TILE
    return bound >= wanted


@triton.jit
def _sample(row, scores, masses, TILE: tl.constexpr):
    """The winner of the race among the tokens that the filters keep.

    Top-p's floor is never found. If the winner lies below it, those above the winner race again.
    """
    spec, depths = row.spec, row.maxima - row.top
    scores *= _final_probs(depths, spec)
    floor, mass = tl.full((), _LOWEST, tl.float32), 0.0
    if spec.top_p < 1:
        masses *= tl.exp(depths * spec.inverse_temperature)
        mass = tl.sum(masses)
    if spec.top_k > 0:
        floor, mass = _top_k(row, TILE)
    if spec.min_p > 0:
        floor = tl.maximum(floor, row.top + tl.log(spec.min_p) / spec.inverse_temperature)
    wanted = tl.maximum(spec.top_p * mass, 0.5)  # which keeps the top token
    token = -1
    while token < 0:
        token = _race(row, scores, floor, TILE)
        if spec.top_p < 1:
            logit = tl.load(row.edited + token)
            if _is_outweighed(row, masses, logit, wanted, TILE):
                token, floor = -1, _value_of(_rank_of(tl.where(logit == 0, 0.0, logit)) + 1)
    return token


@triton.jit
def _score(logits, spec, token, groups, maxima, masses, tokens, logprobs):
    """Write the token's log-probability, and then the likeliest tokens with theirs."""
    top = tl.max(maxima)
    log_mass = tl.log(tl.sum(masses * tl.exp(maxima - top)))
    tl.store(logprobs, tl.load(logits + token) - top - log_mass)
    last_logit, last_token = top, -1
    for rank in range(1, 1 + spec.alternatives):
        logit, group = _leader(maxima, groups)  # they are those of the tokens that are left
        own = group * GROUP + tl.arange(0, GROUP)
        values = tl.load(logits + own, own < spec.vocabulary, -_INFINITY)
        is_next = (values == logit) & (own > tl.where(logit == last_logit, last_token, -1))
        last_logit, last_token = logit, tl.min(tl.where(is_next, own, _LAST_ID))
        tl.store(tokens + rank, last_token)
        tl.store(logprobs + rank, logit - top - log_mass)
        is_left = (values < logit) | ((values == logit) & (own > last_token))
        maxima = tl.where(groups == group, tl.max(tl.where(is_left, values, -_INFINITY)), maxima)


@triton.jit
def pick(
    logits,
    cells,
    scratch,
    sampled,
    results,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program samples one row's token. It reads `TILE` groups at a time, of at most `GROUPS`."""
    index = tl.program_id(0)
    spec = _spec(cells, index)
    wait_for_inputs(PDL)
    if spec.vocabulary > 0:
        groups = tl.arange(0, GROUPS)
        exists = groups * GROUP < spec.vocabulary
        maxima = tl.load(row_of(scratch.maxima, index) + groups, exists, -_INFINITY)
        raw_maxima = tl.load(row_of(scratch.raw_maxima, index) + groups, exists, -_INFINITY)
        scores = tl.load(row_of(scratch.scores, index) + groups, exists, 0.0)
        masses = tl.load(row_of(scratch.masses, index) + groups, exists, 0.0)
        edited, top = row_of(scratch.edited, index), tl.max(maxima)
        if tl.abs(tl.max(raw_maxima)) == _INFINITY:
            token = _NOT_FINITE
        elif tl.abs(top) == _INFINITY:
            token = _ALL_FORBIDDEN
        elif spec.inverse_temperature > 0:
            row = _Row(spec, edited, row_of(scratch.listed, index), groups, maxima, top)
            token = _sample(row, scores, masses, TILE)
        else:
            own = tl.min(tl.where(maxima == top, groups, GROUPS)) * GROUP + tl.arange(0, GROUP)
            token = tl.min(tl.where(tl.load(edited + own) == top, own, _LAST_ID))
        tokens = row_of(results.tokens, index)
        tl.store(sampled + index, token)
        tl.store(tokens, token)
        if (spec.alternatives >= 0) & (token >= 0):
            raw_masses = tl.load(row_of(scratch.raw_masses, index) + groups, exists, 0.0)
            own_logits, logprobs = row_of(logits, index), row_of(results.logprobs, index)
            _score(own_logits, spec, token, groups, raw_maxima, raw_masses, tokens, logprobs)
