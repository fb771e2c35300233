"""The encoder of EXL3 layers.

Scales with random signs, and a rotation on each side, make a matrix's weights all but Gaussian,
which is what the trellis is made for. Bands of 16 inputs are then rounded with error feedback.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.quant.exl3 import ROTATION, layer_tensors
from treadle.quantize.ldlq import cholesky, feedback, rotated_hessian, round_with_feedback
from treadle.quantize.trellis_search import RingFinder, ring_finder
from treadle.util.checks import check_whole
from treadle.weights.trellis import RING, TILE, Trellis, TrellisCoding
from treadle.weights.wrapped import Floats, rotated

# By bits, the size at which Gaussian weights are matched best. More bits need more headroom.
_BEST_RMS = {1: 1.05, 2: 0.97, 3: 0.93, 4: 0.9, 5: 0.87, 6: 0.85, 7: 0.83, 8: 0.82}
_SLAB = 8192  # outputs that are worked on at once
_DAMPING = 0.05  # of a usual input's mean square
_HALF = np.finfo(np.float16)


class Encoded(NamedTuple):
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
    lower = _feedback(hessian, input_scales)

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
    """They even out the weights' columns, and take the edge off the largest inputs.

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
    """Where rows of zeros share a rotation, the others can be larger."""
    sizes = _rms(weights)
    return sizes * _rms_by_rotation(np.sign(sizes)) / target


def _feedback(hessian: Floats, scales: Floats) -> Floats:
    """Errors in the padding cost only the damping, so the other inputs' are moved there."""
    diagonal = np.diag_indices_from(hessian)
    hessian[diagonal] += _DAMPING
    hessian = rotated_hessian(hessian, scales / np.abs(scales).max(), ROTATION)
    hessian[diagonal] *= 1 + 2e-5  # a rotation with a huge input is near the limit of float32
    return feedback(cholesky(hessian), TILE)


def _round(weights: Floats, lower: Floats, coding: TrellisCoding, find: RingFinder) -> Trellis:
    outputs, inputs = weights.shape
    words = np.empty((outputs // TILE, inputs // TILE, 4 * coding.pair_bits), np.uint32)

    def nearest(band: Floats, first: int) -> Floats:
        # These axes are the binary digits of a position, which `Trellis` describes.
        by_position = band.reshape(2, 4, 2, -1, 2, 8).transpose(3, 5, 1, 4, 0, 2)
        words[:, first // TILE] = rings = find(by_position.reshape(-1, RING))
        return Trellis(coding, rings[:, None]).dequantize().T

    round_with_feedback(np.ascontiguousarray(weights.T), lower, TILE, nearest)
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
    """With random signs, and as float16 has them."""
    halves = np.minimum(scales, _HALF.max).astype(np.float16)
    return np.asarray(halves * rng.choice([-1, 1], len(scales)), np.float32)
