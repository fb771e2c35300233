"""Matrices of plain floating-point numbers."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class FloatCoding:
    name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.dtype.itemsize


F32, F16, BF16 = FloatCoding("float32"), FloatCoding("float16"), FloatCoding("bfloat16")


@dataclass(frozen=True)
class Dense:
    values: NDArray[Any]

    @property
    def coding(self) -> FloatCoding:
        return FloatCoding(self.values.dtype.name)

    def dequantize(self) -> NDArray[np.float32]:
        return self.values.astype(np.float32)
