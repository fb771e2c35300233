"""Synthetic checkpoints in the formats that people run on a GPU, for timing and for counting."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.formats import Checkpoint
from treadle.formats.quant.exl3 import ROTATION
from treadle.formats.quant.gguf_types import TYPES
from treadle.measure.synthetic import random_matrix, synthetic_checkpoint
from treadle.weights import StoredMatrix, Weights, Wrapped
from treadle.weights.dense import BF16
from treadle.weights.rounding import QUANTS, behind_rotation, group_for, rotated_coding, signs
from treadle.weights.trellis import TrellisCoding

Q4_0, Q4_K, Q6_K, IQ4_XS, MXFP4 = (TYPES[kind].coding for kind in (2, 12, 14, 23, 39))
EXL3 = TrellisCoding(8, "mul1")
_HEAD, _ROUTER = "lm_head.weight", ".mlp.gate.weight"


def _q4_0(name: str, *shape: int) -> StoredMatrix:
    return random_matrix(Q6_K if name == _HEAD else Q4_0, *shape)


def _iq4_xs(name: str, *shape: int) -> StoredMatrix:
    return random_matrix(Q6_K if name == _HEAD else IQ4_XS, *shape)


def _q4_k_m(name: str, *shape: int) -> StoredMatrix:
    """As in llama.cpp's, half of the value and down projections have six bits."""
    is_wider = name == _HEAD or re.search(r"[02468]\.\w+\.(v|down)_proj", name)
    return random_matrix(Q6_K if is_wider else Q4_K, *shape)


def _own_q4(name: str, rows: int, columns: int) -> StoredMatrix:
    """As under `--quant q4`, a dense matrix with fewer outputs than inputs has a bit more."""
    layer_bits, head_bits = QUANTS["q4"]
    bits = head_bits if name == _HEAD else layer_bits + (rows < columns and "expert" not in name)
    part = random_matrix(rotated_coding(bits, group_for(columns)), rows, columns)
    return behind_rotation(part, signs(columns))


def _exl3(name: str, rows: int, columns: int) -> StoredMatrix:
    """Each matrix has input scales of its own, and the head has six bits."""
    rng = np.random.default_rng(list(name.encode()))
    coding = replace(EXL3, pair_bits=12) if name == _HEAD else EXL3
    return Wrapped(
        (rows, columns),
        input_scales=rng.permutation(signs(columns)),
        input_rotation=ROTATION,
        parts=[random_matrix(coding, rows, columns)],
        output_rotation=ROTATION,
        output_scales=signs(rows) / np.float32(columns**0.5),
    )


# Each makes a random matrix of a given name and shape.
FORMATS: dict[str, Callable[..., StoredMatrix]] = {
    "Q4_0": _q4_0,
    "q4": _own_q4,
    "EXL3": _exl3,
    "Q4_K_M": _q4_k_m,
    "IQ4_XS": _iq4_xs,
}


class _Recoded(Weights):
    """Synthetic weights whose layers and head are in one of the `FORMATS`."""

    def __init__(self, usual: Weights, format_name: str, has_experts: bool) -> None:
        super().__init__({})
        self._usual, self._make = usual, FORMATS[format_name]
        self._has_experts = has_experts

    def __contains__(self, name: str) -> bool:
        return self._has_experts and name.endswith(_ROUTER)

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        if name == _HEAD or name.endswith("_proj.weight"):
            return self._make(name, rows, columns)
        if name.endswith(_ROUTER):
            return random_matrix(BF16, rows, columns)
        return self._usual.matrix(name, rows, columns)


def checkpoint_in(format_name: str, shape: str, **settings: Any) -> Checkpoint:
    """One of the synthetic shapes, with any of its settings changed."""
    usual = synthetic_checkpoint(shape)
    weights = _Recoded(usual.weights, format_name, "num_experts" in settings)
    return replace(usual, config=usual.config | settings, weights=weights)
