"""The encoder of EXL3 layers.

Scales with random signs, and a rotation on each side, make a matrix's weights all but Gaussian,
which is what the trellis is made for. Bands of 16 inputs are then rounded by LDLQ.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import Step, ThreadPool
from treadle.backends.packing import round_up
from treadle.errors import TreadleError
from treadle.formats.quant.exl3 import ROTATION, layer_tensors
from treadle.quantize.gpu import gpu_for
from treadle.quantize.hessians import cholesky, ldl_lower, ldlq, rotated_hessian
from treadle.util import machine
from treadle.util.checks import check_whole
from treadle.weights.trellis import (
    MUL1_SLOPE,
    MUL1_START,
    RING,
    TILE,
    Trellis,
    TrellisCoding,
    codebook,
)
from treadle.weights.wrapped import Floats, rotated

# By bits, the size at which Gaussian weights are matched best. More bits need more headroom.
_BEST_RMS = {1: 1.05, 2: 0.97, 3: 0.93, 4: 0.9, 5: 0.87, 6: 0.85, 7: 0.83, 8: 0.82}
_SLAB = 8192  # outputs that are worked on at once
_DAMPING = 0.05  # of a usual input's mean square
_HALF = np.finfo(np.float16)
_LEAD = 32  # positions on each side of the seam that the first search sees
_MEAN_BYTE_SUM = 510
_RINGS_AT_ONCE = 4

Ints = NDArray[np.int32]
Search = Callable[[Ints], Ints]  # from `[rings, 256]` targets to their symbols
RingFinder = Callable[[Floats], NDArray[np.uint32]]


class Encoded(NamedTuple):
    """A quantized layer's tensors, and the weights that they stand for."""

    tensors: dict[str, NDArray[Any]]  # by what follows the layer's name, as in ".trellis"
    dequantized: Floats  # `[out, in]`


def encode_trellis(
    weights: Floats,
    hessian: Floats,
    bits: int,
    device: str | None = "cpu",
    threads: int | None = None,
) -> Encoded:
    """Quantize `[out, in]` weights, given the `[in, in]` Hessian of their inputs."""
    check_whole("the number of bits of an EXL3 layer", bits, min(_BEST_RMS), max(_BEST_RMS))
    if not (np.isfinite(weights).all() and np.isfinite(hessian).all()):
        raise TreadleError("a layer's weights or inputs are not finite; use an undamaged model")
    coding, (outputs, inputs) = TrellisCoding(2 * bits, "mul1"), weights.shape
    usual = np.median(hessian.diagonal()) or hessian.diagonal().mean() or 1
    hessian = np.pad(hessian / usual, (0, -inputs % ROTATION))
    rng = np.random.default_rng(0)
    input_scales = _stored(_input_scales(weights, hessian.diagonal(), _BEST_RMS[bits]), rng)
    lower = _ldl_lower(hessian, input_scales)

    words, output_scales, dequantized = [], [], np.empty_like(weights)
    with ring_finder(bits, _SLAB // TILE, device, threads) as find:
        for first in range(0, outputs, _SLAB):
            slab = weights[first : first + _SLAB]
            scaled = np.pad(slab, [(0, -n % ROTATION) for n in slab.shape]) / input_scales
            scales = _stored(_output_scales(scaled, _BEST_RMS[bits]), rng)
            inner = _round(_rotated_both_ways(_divided(scaled, scales)), lower, coding, find)
            restored = _rotated_both_ways(inner.dequantize()) * input_scales * scales[:, None]
            dequantized[first : first + _SLAB] = restored[: len(slab), :inputs]
            words.append(inner.words)
            output_scales.append(scales)
    whole = Trellis(coding, np.concatenate(words))
    return Encoded(layer_tensors(whole, input_scales, np.concatenate(output_scales)), dequantized)


def _input_scales(weights: Floats, mean_squares: Floats, target: float) -> Floats:
    """Scales for the inputs that even out the weights' columns and tame the largest inputs.

    They also carry the weights' size. Kernels that keep sums in float16 count on that.
    """
    row_sizes = _rms(weights)
    sizes = _rms(_divided(weights, row_sizes).T)
    sizes = np.pad(sizes, (0, len(mean_squares) - len(sizes)))
    scales = np.hypot(sizes, 0.1) / (mean_squares + 1) ** 0.1
    scales[weights.shape[1] :] = 1  # padding
    scales *= _rms_by_rotation(sizes / scales) * row_sizes.mean() / target
    return np.asarray(np.maximum(scales, _HALF.smallest_normal))


def _output_scales(weights: Floats, target: float) -> Floats:
    """Scales for the outputs. Where rows of zeros share a rotation, the others can be larger."""
    sizes = _rms(weights)
    return sizes * _rms_by_rotation(np.sign(sizes)) / target


def _ldl_lower(hessian: Floats, scales: Floats) -> Floats:
    """LDLQ's factor. Errors in the padding cost only the damping, so the others move there."""
    diagonal = np.diag_indices_from(hessian)
    hessian[diagonal] += _DAMPING
    hessian = rotated_hessian(hessian, scales / np.abs(scales).max(), ROTATION)
    hessian[diagonal] *= 1 + 2e-5  # a rotation with a huge input is near the limit of float32
    return ldl_lower(cholesky(hessian), TILE)


def _round(weights: Floats, lower: Floats, coding: TrellisCoding, find: RingFinder) -> Trellis:
    outputs, inputs = weights.shape
    words = np.empty((outputs // TILE, inputs // TILE, 4 * coding.pair_bits), np.uint32)

    def nearest(band: Floats, index: int) -> Floats:
        # These axes are the binary digits of a position, which `Trellis` describes.
        by_position = band.reshape(2, 4, 2, -1, 2, 8).transpose(3, 5, 1, 4, 0, 2)
        words[:, index] = rings = find(by_position.reshape(-1, RING))
        return Trellis(coding, rings[:, None]).dequantize().T

    ldlq(np.ascontiguousarray(weights.T), lower, TILE, nearest)
    return Trellis(coding, words)


def _rotated_both_ways(weights: Floats) -> Floats:
    return rotated(rotated(weights, ROTATION).T, ROTATION).T


def _rms(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1]))


def _rms_by_rotation(values: Floats) -> Floats:
    return _rms(values.reshape(-1, ROTATION)).repeat(ROTATION)


def _divided(rows: Floats, scales: Floats) -> Floats:
    return np.asarray(rows / np.where(scales, scales, np.inf)[:, None])


def _stored(scales: Floats, rng: np.random.Generator) -> Floats:
    """The scales with random signs, and as float16 has them."""
    halves = np.minimum(scales, _HALF.max).astype(np.float16)
    return np.asarray(halves * rng.choice([-1, 1], len(scales)), np.float32)


@contextmanager
def ring_finder(
    bits: int, most_rings: int, device: str | None = "cpu", threads: int | None = None
) -> Iterator[RingFinder]:
    """Yields a function from `[rings, 256]` weights, in order of position, to the rings' words.

    It finds the ring of bits whose mul1 weights are nearest. Each position adds a symbol of `bits`
    bits to a 16-bit state. A node is the part of a state that the next one keeps, and Viterbi's
    algorithm holds the cheapest path to each. A ring's path must end at the node where it starts.
    So a first, short search runs across the seam to choose that node, and a second goes from there
    all the way round.

    Searches work on integers. A state's level is the sum of its hash's bytes, less their mean, and
    targets count quarters of a level.
    """

    def find(search: Search, weights: Floats) -> NDArray[np.uint32]:
        targets = np.rint(4 * _levels(weights)).clip(-4 * _MEAN_BYTE_SUM, 4 * _MEAN_BYTE_SUM)
        return packed(search(targets.astype(np.int32)), bits)

    if gpu := gpu_for(device):
        from treadle.quantize.trellis_cuda import cuda_search

        yield partial(find, partial(cuda_search, gpu, bits, _LEAD))
    else:
        with closing(_CpuSearch(bits, most_rings, threads or machine.usable_cores())) as search:
            yield partial(find, search)


def packed(symbols: Ints, bits: int) -> NDArray[np.uint32]:
    """The words of rings, from each position's symbol or its whole state."""
    digits = np.unpackbits(symbols.astype(np.uint8)[..., None], axis=-1)[..., -bits:]
    return np.packbits(digits.reshape(len(symbols), -1), -1).view(">u4").astype(np.uint32)


def _levels(weights: Floats) -> Floats:
    return (weights - MUL1_START) / MUL1_SLOPE - _MEAN_BYTE_SUM


class _CpuSearch:
    def __init__(self, bits: int, most_rings: int, threads: int) -> None:
        shape = (round_up(most_rings, _RINGS_AT_ONCE), RING)
        self._targets, self._symbols = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self._items = np.zeros(1, np.int64)
        levels = np.rint(_levels(codebook("mul1").astype(np.float32))).astype(np.int32)
        arguments = {"levels": levels, "targets": self._targets, "symbols": self._symbols}
        spec = Spec("viterbi.search", (bits, _RINGS_AT_ONCE, _LEAD))
        step = Step(spec, self._items, 1, arguments)
        scratch_bytes = _RINGS_AT_ONCE * RING * (len(levels) >> bits) + (2 << 20)
        self._pool = ThreadPool([step], chosen_isa(), threads, scratch_bytes // 4)
        self.close = self._pool.close

    def __call__(self, targets: Ints) -> Ints:
        self._targets[: len(targets)] = targets
        self._items[0] = -(-len(targets) // _RINGS_AT_ONCE)
        self._pool.run(0, 1)
        return self._symbols[: len(targets)]
