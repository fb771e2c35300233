"""Access to the safetensors tensors that together store one quantized linear layer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.safetensors import FLOATS, Tensor


@dataclass(frozen=True)
class LayerReader:
    """The tensors whose names start with `prefix`, each checked as a format's decoder takes it."""

    prefix: str
    tensors: dict[str, Tensor]  # of the whole checkpoint; each is removed as it is taken
    settings: Mapping[str, Any]  # the folder's `quantization_config`

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def take(self, suffix: str, types: Collection[str], *shape: int | None) -> Tensor:
        """The tensor with this suffix, which must have one of these dtypes and this shape.

        A length of None may be any. With no shape given, so may the shape.
        """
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
        """Drop these tensors, if they are there."""
        for suffix in suffixes:
            self.tensors.pop(self.prefix + suffix, None)
