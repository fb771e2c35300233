"""Measuring's large matmuls on a GPU. The rest stays in NumPy, as does all that has no room."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.backends import backend_for
from treadle.backends.cuda.failures import gpu_failures
from treadle.weights.wrapped import Floats

if TYPE_CHECKING:
    from treadle.backends.cuda.device import CudaDevice

Gpu: TypeAlias = "CudaDevice | None"
Held = Any  # floats in NumPy or in torch, which index and multiply alike

_SPARE_BYTES = 2_000_000_000  # for a matmul's inputs and result


def gpu_for(device: str | None) -> Gpu:
    if not backend_for(device).is_gpu:
        return None
    from treadle.backends.cuda.device import current_device

    return current_device()


def held(array: Floats, gpu: Gpu) -> Held:
    """The array on the GPU, if there is one with room, or else as it is."""
    if not gpu:
        return array
    import torch

    with gpu_failures("copy memory"):
        torch.cuda.empty_cache()  # or what earlier blocks took would not count as free
        has_room = not gpu.is_gpu or array.nbytes + _SPARE_BYTES < gpu.free_memory()
        return torch.tensor(array, device=gpu.place) if has_room else array


def beside(other: Held, array: Floats) -> Held:
    """The array on the device where the other is."""
    if isinstance(other, np.ndarray):
        return array
    with gpu_failures("copy memory"):
        return other.new_tensor(array)


def fetched(values: Held) -> Floats:
    """The values on the host."""
    if isinstance(values, np.ndarray):
        return values
    with gpu_failures("copy memory"):
        return np.asarray(values.cpu())


def matmul(left: Held, right: Held) -> Held:
    if isinstance(left, np.ndarray):
        return left @ right
    with gpu_failures("multiply with cuBLAS"):
        return left @ right


class Factor:
    """Stands in for a matrix on the right of NumPy's `@`, wherever it is held."""

    __array_ufunc__ = None  # so that NumPy leaves the matmul to it

    def __init__(self, matrix: Held) -> None:
        self._matrix, self.shape = matrix, matrix.shape

    def __rmatmul__(self, x: Floats) -> Floats:
        return fetched(matmul(beside(self._matrix, x), self._matrix))

    def __getitem__(self, index: int) -> "Factor":
        return Factor(self._matrix[index])

    def reshape(self, *shape: int) -> "Factor":
        return Factor(self._matrix.reshape(shape))

    @property
    def T(self) -> "Factor":
        return Factor(self._matrix.T)
