"""Stacks of experts that treadle has stored one by one, as EXL3 needs them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.weights import StoredMatrix
from treadle.weights.wrapped import stack_experts

_MEMBER = re.compile(r"(?P<stack>.+)\.expert\.(?P<number>\d{1,4})\.weight")


def member_names(stack: str, count: int) -> list[str]:
    return [f"{stack}.expert.{number}.weight" for number in range(count)]


def restacked(tensors: Mapping[str, StoredMatrix]) -> dict[str, StoredMatrix]:
    found: dict[str, StoredMatrix] = {}
    members: dict[str, dict[int, StoredMatrix]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if member := _MEMBER.fullmatch(name):
            members[member["stack"]][int(member["number"])] = tensor
        else:
            found[name] = tensor
    for name, by_number in members.items():
        experts = [by_number[number] for number in sorted(by_number)]
        whole = stack_experts(experts)
        found[name] = _Padded(whole.shape, whole.coding, whole.read, whole.spans, experts)
    return found


@dataclass(frozen=True, eq=False)
class _Padded(StoredMatrix):
    """Each expert has padding of its own."""

    experts: Sequence[StoredMatrix] = ()

    def as_shape(self, rows: int, columns: int) -> Any:
        each, left_over = divmod(rows, len(self.experts))
        fitted = [m for expert in self.experts if (m := expert.as_shape(each, columns))]
        return stack_experts(fitted) if len(fitted) == len(self.experts) and not left_over else None
