"""Matrices of floating-point numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

FLOAT8_GROUP = 128  # inputs that share a scale


@dataclass(frozen=True)
class FloatCoding:
    """A floating-point type, by its name in NumPy."""

    name: str
    bits: int

    @property
    def dtype(self) -> np.dtype[Any]:
        if self not in (F32, F16):
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        return np.dtype(self.name)

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (32 / FLOAT8_GROUP if self == F8 else 0)


F32, F16 = FloatCoding("float32", 32), FloatCoding("float16", 16)
BF16, F8 = FloatCoding("bfloat16", 16), FloatCoding("float8_e4m3fn", 8)


# NumPy has no bfloat16, and importing the library that adds it can take longer than loading a
# small model. So a matrix holds them as opaque pairs of bytes.
_OPAQUE = np.dtype("V2")


@dataclass(frozen=True)
class Dense:
    """Rows of floats."""

    values: NDArray[Any]
    scales: NDArray[np.float32] | None = None  # of 8-bit floats, as [out, groups]

    @classmethod
    def from_bytes(cls, data: NDArray[Any], coding: FloatCoding) -> Self:
        return cls(data.view(_OPAQUE if coding == BF16 else coding.dtype))

    @classmethod
    def rounded(cls, values: NDArray[Any], coding: FloatCoding) -> Self:
        return cls.from_bytes(values.astype(coding.dtype, "C"), coding)

    @property
    def coding(self) -> FloatCoding:
        dtype = self.values.dtype
        return BF16 if dtype == _OPAQUE else FloatCoding(dtype.name, 8 * dtype.itemsize)

    def dequantize(self) -> NDArray[np.float32]:
        if self.values.dtype == _OPAQUE:
            return np.left_shift(self.values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        values = self.values.astype(np.float32)
        return values if self.scales is None else values * self.scales.repeat(FLOAT8_GROUP, 1)
