"""A model's predictions as log-probabilities, and a file that keeps a reference's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from treadle.backends.sampler import Floats
from treadle.errors import TreadleError
from treadle.util.files import CACHE_VARIABLE, cache_folder

# A logit is kept as its distance below the highest. Steps of this size add about 1e-8 to a KL
# divergence, and 16 bits of them reach a probability of 1e-14.
_STEP = np.float32(2**-11)
_FURTHEST = np.iinfo(np.uint16).max


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Predictions:
    """On disk, so that the reference runs once and never shares memory with another model."""

    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file, self.width = file, width

    def append(self, logits: Floats) -> None:
        logits = logits[: self.width]
        steps = np.ceil((logits.max() - logits) / _STEP)  # upwards, so that no other ties the top
        self._file.write(np.minimum(steps, _FURTHEST).astype(np.uint16).data)

    def __iter__(self) -> Iterator[Floats]:
        self._file.seek(0)
        while row := self._file.read(2 * self.width):
            yield log_softmax(np.frombuffer(row, np.uint16) * -_STEP)


@contextmanager
def temporary_predictions(count: int, width: int) -> Iterator[Predictions]:
    """In the cache folder, because the system's temporary one may be memory."""
    folder, size = cache_folder(), 2 * count * width
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free, file = shutil.disk_usage(folder).free, TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise TreadleError(
            f"cannot write to {folder} ({error.strerror}); set {CACHE_VARIABLE} to another folder"
        ) from error
    with file:
        if size > free:
            raise TreadleError(
                f"the reference's predictions take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is "
                f"free in {folder}; lower --windows, or set {CACHE_VARIABLE} to another folder"
            )
        yield Predictions(file, width)
