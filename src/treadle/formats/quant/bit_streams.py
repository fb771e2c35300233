"""Fields of 2 to 8 bits that follow one another without gaps, from the lowest bit up."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.formats.safetensors import Tensor
from treadle.weights.spans import Bytes


def fields(words: NDArray[Any], bits: int) -> Bytes:
    """The fields of each row, a byte for each."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    # Put the bits of `count` fields in one integer, then move halves, quarters, ... apart.
    count = 8 // int(np.gcd(bits, 8))
    size, integer = count * bits // 8, np.dtype(f"u{count}")
    if size == 1:
        spread = data.astype(integer)
    else:
        padded = np.concatenate([data.ravel(), np.zeros(8, np.uint8)])
        spread = np.ndarray(data.size // size, integer, padded, strides=size) & (1 << 8 * size) - 1
    while count := count // 2:
        low = sum(
            ((1 << count * bits) - 1) << at for at in range(0, 8 * integer.itemsize, 16 * count)
        )
        high = spread & integer.type(low << count * bits)
        spread ^= high
        spread |= high * integer.type(1 << count * (8 - bits))
    return spread.view(np.uint8).reshape(len(data), -1)


def stream(codes: Bytes, bits: int) -> Bytes:
    """What `fields` undoes. A row has a multiple of 8 codes."""
    eights = np.ascontiguousarray(codes).view(np.uint64)
    joined = np.zeros_like(eights)
    for index in range(8):
        joined |= (eights >> 8 * index & 255) << bits * index
    return joined[..., None].view(np.uint8)[..., :bits].reshape(len(codes), -1)


def as_rows(words: NDArray[Any]) -> NDArray[Any]:
    """Each column as a row. It goes by bands, as whole columns would miss the cache."""
    height = math.gcd(len(words), 16)
    bands = words.reshape(-1, height, words.shape[1]).swapaxes(1, 2).copy()
    return bands.view(f"V{height * words.itemsize}")[..., 0].T.copy().view(words.dtype)


def row_fields(words: Tensor, bits: int, start: int, stop: int) -> Bytes:
    """Some fields of each row of a scattered tensor of 32-bit words, as `[fields, rows]`."""
    first, end = start // 32, -(-stop // 32)
    return fields(words.columns(first * bits, end * bits), bits).T[start - 32 * first :][
        : stop - start
    ]
