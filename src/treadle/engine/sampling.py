"""What users ask of sampling, and the draws that follow from it."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.backends.drawing import Draw
from treadle.checks import check_flag, check_number, check_whole
from treadle.errors import TreadleError

_TUNABLE = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen, and when to stop. What is None comes from the model.

    The stages run in the order of these fields, unless the temperature is put last. A temperature
    of 0 is greedy; 0, 1 and 0 turn `top_k`, `top_p` and `min_p` off.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    temperature_last: bool = False
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_whole("seed", self.seed)
        check_flag("temperature_last", self.temperature_last)
        check_flag("ignore_eos", self.ignore_eos)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise TreadleError(f"stop is {self.stop!r:.60}; use a string or a list of strings")
        object.__setattr__(self, "stop", tuple(stops))

    def stopping_at(self, stops: Sequence[str]) -> "Sampling":
        return replace(self, stop=(*self.stop, *stops))

    def completed(self, generation_config: Mapping[str, Any], choices: int = 1) -> "Sampling":
        """With the model's defaults. Unless either side asks for chance, that is greedy."""
        theirs = {k: v for k in _TUNABLE if (v := generation_config.get(k)) is not None}
        ours = {k: v for k in _TUNABLE if (v := getattr(self, k)) is not None}
        asked = ours or self.seed is not None or choices > 1
        if not (asked or generation_config.get("do_sample", bool(theirs))):
            return replace(self, temperature=0)
        if theirs.get("top_k") == -1:  # another spelling of "off"
            del theirs["top_k"]
        settings: dict[str, Any] = {"temperature": 1.0} | theirs | ours
        try:
            return replace(self, **settings)
        except TreadleError as error:
            raise TreadleError(f"in the model's generation config, {error}") from error


def checked(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TreadleError(f"sampling is {sampling!r:.60}; use a treadle.Sampling")
    return sampling or Sampling()


class Sampler:
    """A draw depends only on the seed, the choice and the position, never on the batch."""

    def __init__(self, sampling: Sampling, vocabulary: int, choice: int = 0) -> None:
        self._key = f"{secrets.randbits(64) if sampling.seed is None else sampling.seed} {choice}"
        sharpness = 1 / min(max(sampling.temperature, 1e-20), 1e20) if sampling.temperature else 0.0
        is_late = sampling.temperature_last and sharpness
        self._settings = (
            vocabulary,
            1.0 if is_late else sharpness,
            min(sampling.top_k or 0, vocabulary) % vocabulary,
            1.0 if sampling.top_p is None else float(sampling.top_p),
            float(sampling.min_p or 0),
            sharpness if is_late else 1.0,
        )

    def draw(self, position: int, is_last: bool = True) -> Draw:
        following = None if is_last else self._fraction(position + 1)
        return Draw(*self._settings, self._fraction(position), following)

    def _fraction(self, position: int) -> float:
        digest = hashlib.blake2b(f"{self._key} {position}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48
