"""The functions of `backends/probabilities.py` as kernels, each loaded when it is first needed."""

from collections.abc import Callable
from functools import cache

import numpy as np

from treadle.backends import probabilities
from treadle.backends.cpu.isa import ISAS, chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import single_call
from treadle.backends.probabilities import Floats, Ids

_OVERRUN = 4 * max(isa.lanes for isa in ISAS.values())


def relative_probs(logits: Floats, top: float, inverse_temperature: float) -> Floats:
    probs = np.empty(len(logits), np.float32)
    settings = {"top": float(top), "inverse_temperature": float(inverse_temperature)}
    _kernel("relative_probs")(probs, logits=_contiguous(logits), count=len(logits), **settings)
    return probs


def mean_depth(logits: Floats, probs: Floats, top: float) -> float:
    logits, probs, result = _contiguous(logits), _contiguous(probs), np.empty(1, np.float32)
    _kernel("mean_depth")(result, logits=logits, probs=probs, count=len(logits), top=float(top))
    return float(result[0])


def nearest(probs: Floats, centre: float, share: float) -> tuple[Ids, Floats]:
    places, kept, spare = np.empty((3, len(probs) + _OVERRUN), np.float32)
    count = np.empty(1, np.int32)
    _kernel("nearest")(
        count,
        probs=_contiguous(probs),
        count=len(probs),
        centre=float(centre),
        share=float(share),
        kept_places=places,
        kept_probs=kept,
        spare=spare,
    )
    return places[: count[0]].view(np.int32), kept[: count[0]]


def race(probs: Floats, ids: Ids | None, key: int) -> int:
    starts, count = np.empty(len(probs) // 4 + _OVERRUN, np.int32), np.empty(1, np.int32)
    own = None if ids is None else np.ascontiguousarray(ids, np.int32).view(np.float32)
    given = {"ids": own, "has_ids": int(ids is not None), "key": key, "starts": starts}
    _kernel("contenders")(count, probs=_contiguous(probs), count=len(probs), **given)
    few = np.minimum(starts[: count[0], None] + np.arange(_OVERRUN), len(probs) - 1).ravel()
    return probabilities.race(probs[few], few if ids is None else ids[few], key)


def _contiguous(numbers: Floats) -> Floats:
    return np.ascontiguousarray(numbers, np.float32)


@cache
def _kernel(name: str) -> Callable[..., None]:
    return single_call(Spec(f"probabilities.{name}"), chosen_isa())
