"""Getting a program's launches to the GPU: compiled beforehand, and as CUDA graphs if small."""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.capture import Launches
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.lowering import Launch
from treadle.backends.cuda.program import CudaProgram

MOST_CAPTURED_ROWS = 512  # a longer step keeps the GPU busy while Python launches it


class Stage(NamedTuple):
    """What is launched at one go: a step's forward pass, its sampling, or both."""

    shape: StepShape
    forward: bool
    sampling: bool


class Launcher:
    """Runs the stages of one program's steps.

    The first run of a stage compiles its kernels in parallel, autotunes them and captures them.
    Later runs replay the CUDA graph.
    """

    def __init__(
        self, program: CudaProgram, device: CudaDevice, pool: Any, has_peers: bool
    ) -> None:
        """`pool` is the memory for its CUDA graphs, or None if it is to capture none."""
        self.program, self.pool, self.has_peers = program, pool, has_peers
        self._device = device
        self._runs: dict[Stage, list[Launches]] = {}

    def stages(self, shape: StepShape, samples: bool = True) -> list[Stage]:
        """The stages of a step.

        Sampling stands apart in decode, where the forward pass may be launched a step ahead, and
        among ranks, since NCCL wants all to capture and replay alike.
        """
        forward = Stage(shape, forward=True, sampling=False)
        if not (samples and self.program.sampler):
            return [forward]
        if shape.is_decode or self.has_peers:
            return [forward, Stage(shape, forward=False, sampling=True)]
        return [Stage(shape, forward=True, sampling=True)]

    def run(self, stage: Stage) -> None:
        if stage in self._runs:
            for run in self._runs[stage]:
                run()
            return
        with self._device.dry_run() as needed:
            self.rehearse(stage)
        self._device.compile(needed)
        _launch(self._launches(stage), stage.shape, self._paced_by(stage))
        self.keep(stage)

    def is_ready(self, stage: Stage) -> bool:
        return stage in self._runs

    def captures(self, shape: StepShape) -> bool:
        return self.pool is not None and (shape.is_decode or shape.rows <= MOST_CAPTURED_ROWS)

    def rehearse(self, stage: Stage) -> None:
        """Launch all but the exchanges through the host, which other ranks would have to join."""
        own = [each for each in self._launches(stage) if each not in self.program.uncapturable]
        _launch(own, stage.shape)

    def keep(self, stage: Stage) -> None:
        """Settle how a stage runs from now on. One that is captured must have run before.

        There is a CUDA graph for each stretch of launches between exchanges through the host.
        """
        runs: list[Launches] = []
        for waits, own in groupby(self._launches(stage), self.program.uncapturable.__contains__):
            run = partial(_launch, list(own), stage.shape, self._paced_by(stage))
            is_direct = waits or not self.captures(stage.shape)
            runs.append(run if is_direct else self._device.capture(run, self.pool).replay)
        self._runs[stage] = runs

    def _launches(self, stage: Stage) -> list[Launch]:
        forward, sampler = self.program.launches if stage.forward else [], self.program.sampler
        return [*forward, sampler.launch] if stage.sampling and sampler else forward

    def _paced_by(self, stage: Stage) -> CudaDevice | None:
        """Among ranks, one wait for a whole long step would look like a hang."""
        is_long = not stage.shape.is_decode and stage.shape.rows > MOST_CAPTURED_ROWS
        return self._device if self.has_peers and is_long else None


def _launch(launches: list[Launch], shape: StepShape, paced_by: CudaDevice | None = None) -> None:
    for launch in launches:
        launch(shape)
        if paced_by:
            paced_by.wait()
