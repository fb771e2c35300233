"""What the ops of one graph share while each is turned into launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.cuda.batch import Counts, DeviceBatch
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import Fused, FusionPlan
from treadle.backends.cuda.kernels.common import Strided, strided
from treadle.backends.cuda.kernels.elementwise import elementwise
from treadle.backends.cuda.kernels.formula import Formula, FormulaMemory, Source
from treadle.graph import ops
from treadle.graph.ops import Op

BLOCK = 1024  # numbers for one program of a kernel that does little with each
_COMPARED_CELLS = 1 << 20

Launch = Callable[[StepShape], None]


class Formulas(NamedTuple):
    """A sequence of formulas with its memory, as `kernels.formula.evaluate` takes them."""

    sequence: Formula
    memory: FormulaMemory


def launch_elementwise(
    device: CudaDevice, formulas: Formulas, group: int, width: int, rows: int
) -> None:
    group = group or min(width, BLOCK)
    padded = next_power_of_2(group)
    groups = max(1, BLOCK // padded)
    device.launch(
        elementwise,
        (cdiv(rows * cdiv(width, group), groups),),
        rows,
        formulas.memory,
        width,
        FORMULAS=formulas.sequence,
        GROUP=group,
        GROUPS=groups,
        PADDED=padded,
        num_warps=min(16, groups * padded // 256),
    )


def rerun_error(results: Sequence[torch.Tensor], run: Callable[[], None]) -> float:
    """The relative error of a run that writes these results again.

    Of large ones it compares evenly spaced rows, as the KV cache leaves little memory for copies.
    """
    step = sum(map(torch.numel, results)) // _COMPARED_CELLS | 1  # odd, to meet all rows of a tile
    results = [result[(len(result) - 1) % step :: step] for result in results]
    expected = torch.cat(list(results), 1).double()
    for result in results:
        result.zero_()
    run()
    # Rows that pad a batch hold anything, and generating reports damaged weights.
    is_finite = expected.isfinite().all(1)
    actual, expected = torch.cat(list(results), 1).double()[is_finite], expected[is_finite]
    return float(torch.dist(actual, expected) / (expected.norm() + 1e-30))


@dataclass
class Lowering:
    """A plan's memory, and the launches so far. No launch may refer back to it."""

    plan: FusionPlan
    device: CudaDevice
    resources: Resources
    batch: DeviceBatch
    values: dict[Op, torch.Tensor]  # the buffer of each op that is stored
    routings: dict[Op, Any] = field(default_factory=dict)  # each router's `moe.Routing`
    launches: list[Launch] = field(default_factory=list)
    uncapturable: set[Launch] = field(default_factory=set)  # those that wait for the GPU

    def buffer(self, op: Op) -> Strided:
        return strided(self.values[op])

    def count(self, name: str) -> torch.Tensor:
        """Where kernels find one of the step's `Counts`."""
        return self.batch.arrays["counts"][Counts._fields.index(name) :]

    def add(self, op: Op, launch: Callable[[int], None]) -> None:
        """Add a launch that is given the number of the op's rows in each step."""
        space = self.plan.spaces[op]
        self.launches.append(lambda shape: launch(space.rows(shape.rows, shape.outputs)))

    def add_by_row(self, op: Op, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """Add a kernel with a program for each BLOCK of each row. It takes the op's width last."""
        launch, tiles, arguments = self.device.launch, cdiv(op.width, BLOCK), (*arguments, op.width)
        self.add(
            op, lambda rows: launch(kernel, (rows, tiles), *arguments, **constants, BLOCK=BLOCK)
        )

    def add_elementwise(self, op: Op, formulas: Formulas, group: int = 0, width: int = 0) -> None:
        """Add a launch for formulas alone, over the op's rows, and by default its width."""
        self.add(op, partial(launch_elementwise, self.device, formulas, group, width or op.width))

    def add_formula(
        self, op: Op, formula: ops.Formula, x: Op, target: torch.Tensor, group: int = 0
    ) -> None:
        """Add a launch that writes a formula of x to the target, over the op's rows."""
        step = ops.Elementwise(formula, (x,), group)
        formulas = self._formulas([], [step], {step: strided(target)})
        self.add_elementwise(op, formulas, group, x.width)

    def epilogue(self, fused: Fused) -> Formulas:
        """What a kernel does with its tiles of the anchors: all formulas, and all stores."""
        stored = {op: self.buffer(op) for op in fused.members if op in self.plan.stored}
        return self._formulas(fused.anchors, fused.epilogue, stored)

    def prologue(self, x: Op) -> Formulas:
        """How a kernel gets a tile of its input: by the inlined formula, or as it is stored."""
        is_inlined = isinstance(x, ops.Elementwise) and x in self.plan.inlined
        return self._formulas([], [x if is_inlined else ops.Elementwise(ops.IDENTITY, (x,))], {})

    def _formulas(
        self, given: Sequence[Op], computed: Sequence[Any], stored: Mapping[Op, Strided]
    ) -> Formulas:
        inputs = dict.fromkeys(x for op in computed for x in op.operands)
        sources = [x for x in inputs if x not in (*given, *computed)]
        operands = [*given, *sources, *computed]

        def operand(op: Op) -> Formula:
            return Formula("operand", (), operands.index(op))

        steps = [Formula.of(op, list(map(operand, op.operands))) for op in computed]
        steps += [Formula("store", (operand(op),), index) for index, op in enumerate(stored)]
        memory = FormulaMemory(tuple(map(self._source, sources)), tuple(stored.values()))
        return Formulas(Formula("sequence", tuple(steps)), memory)

    def _source(self, op: Op) -> Source:
        match op:
            case ops.InputRows():
                return Source(strided(self.batch.input_rows))
            case ops.OutputRows(x):
                return Source(self.buffer(x), self.batch.arrays["output_rows"])
            case ops.Dispatch(x, router):
                return Source(self.buffer(x), self.routings[router].tables.row_tokens)
            case ops.ExpertLookup(router, table):
                return Source(
                    strided(self.device.upload(table)), self.routings[router].tables.row_experts
                )
            case ops.Gather(x, sources, router):
                places = self.device.upload(np.where(sources < x.width, sources, -1).astype("i4"))
                if not router:
                    return Source(self.buffer(x), columns=Strided(places, 0))
                experts = self.routings[router].tables.row_experts
                return Source(self.buffer(x), columns=strided(places), column_rows=experts)
        return Source(self.buffer(op))
