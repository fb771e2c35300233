"""Sharing out a budget of bytes."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Option(NamedTuple):
    bits: int
    nbytes: int
    loss: float


def allot(
    options: Mapping[_Key, Sequence[Option]], budget: float, guest: _Key | None = None
) -> dict[_Key, Option]:
    """Each starts at its first option, and bytes go to where they save the most loss.

    The guest's bytes are not counted. It gets those that save as much as the others' do.
    """
    chosen = {key: own[0] for key, own in options.items()}
    spare = budget - sum(option.nbytes for key, option in chosen.items() if key != guest)
    steps = [(key, *pair) for key, own in options.items() for pair in pairwise(own)]
    steps.sort(key=lambda step: (step[2].loss - step[1].loss) / (step[2].nbytes - step[1].nbytes))
    is_short = False
    for key, old, new in steps:
        if chosen[key] != old or (key == guest and is_short):
            continue
        cost = 0 if key == guest else new.nbytes - old.nbytes
        if cost <= max(0, spare):
            chosen[key], spare = new, spare - cost
        else:
            is_short = True
    return chosen
