"""Checking that all ranks have the same model. Only separate copies of it need hashing."""

import json

from treadle.errors import TreadleError
from treadle.load.description import ModelDescription

_REMEDY = "give all the same files and flags"


def summary(model: ModelDescription) -> list[str]:
    """What rank 0 tells the others: the settings of its graph, and which files it has open."""
    stamps = sorted({span.file.stamp for span in model.checkpoint.stored})
    return [json.dumps([model.settings, model.adapter_prints]), json.dumps(stamps)]


def proof(model: ModelDescription, leaders_summary: list[str], threads: int) -> bytes:
    """A worker's answer: the digest of its weights, or nothing if it has rank 0's very files."""
    (settings, files), (leaders_settings, leaders_files) = summary(model), leaders_summary
    if settings != leaders_settings:
        raise TreadleError(f"it has another model than rank 0; {_REMEDY}")
    return b"" if files == leaders_files else model.identity.digest(threads).encode()


def check_proofs(model: ModelDescription, proofs: list[bytes], threads: int) -> None:
    for rank, digest in enumerate(proofs, 1):
        if digest and digest != model.identity.digest(threads).encode():
            raise TreadleError(f"rank {rank} has another model than rank 0; {_REMEDY}")
