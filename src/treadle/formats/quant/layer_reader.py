"""The tensors that together store one quantized layer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.safetensors import FLOATS, Tensor
from treadle.weights import StoredMatrix


@dataclass(frozen=True)
class Layer:
    prefix: str
    tensors: dict[str, Tensor]  # of the whole checkpoint; each is removed as it is taken
    settings: Mapping[str, Any]

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def take(self, suffix: str, types: Collection[str], *shape: int | None) -> Tensor:
        """A length of None may be any. With no shape given, so may the shape."""
        if suffix not in self:
            raise TreadleError(
                f"the model's files lack the tensor {self.prefix}{suffix}; download them again"
            )
        tensor = self.tensors.pop(self.prefix + suffix)
        lengths = zip(shape, tensor.shape, strict=False)
        fits = len(shape) in (0, len(tensor.shape)) and all(n in (None, m) for n, m in lengths)
        if not fits or not tensor.size or tensor.type not in types:
            raise tensor.invalid()
        return tensor

    def floats(self, suffix: str, *shape: int | None) -> NDArray[np.float32]:
        return self.take(suffix, FLOATS, *shape).load().astype(np.float32)

    def ignore(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self.tensors.pop(self.prefix + suffix, None)


class LayerReader(NamedTuple):
    """A tensor whose name ends in `suffix`, and which has this type, marks a layer."""

    suffix: str
    type: str
    read: Callable[[Layer], StoredMatrix]
    ending: str = ".weight"  # replaces the suffix in the name of the matrix
