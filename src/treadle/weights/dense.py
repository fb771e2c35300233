"""Matrices of plain floating-point numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class FloatCoding:
    name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        return np.dtype(self.name)

    @property
    def bits_per_weight(self) -> int:
        return 32 if self.name == "float32" else 16


F32, F16, BF16 = FloatCoding("float32"), FloatCoding("float16"), FloatCoding("bfloat16")


@dataclass(frozen=True)
class Dense:
    values: NDArray[Any]

    @property
    def coding(self) -> FloatCoding:
        return FloatCoding(self.values.dtype.name)

    def dequantize(self) -> NDArray[np.float32]:
        return self.values.astype(np.float32)
