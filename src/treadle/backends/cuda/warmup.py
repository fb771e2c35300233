"""The warm-up: compiling, autotuning and capturing every shape of step before a request comes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.backends.base import Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.cuda.buckets import StepShape, all_shapes
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.launcher import Launcher, Stage
from treadle.backends.kv_cache import BLANK_STATE, pages_for
from treadle.util.progress import progress_bar


class _Step(NamedTuple):
    """One shape of one program's steps."""

    launcher: Launcher
    shape: StepShape

    @property
    def stages(self) -> list[Stage]:
        """Those that are not ready yet."""
        stages = self.launcher.stages(self.shape)
        return [stage for stage in stages if not self.launcher.is_ready(stage)]

    @property
    def is_captured(self) -> bool:
        return self.launcher.captures(self.shape)

    def rehearse(self, vocabulary: int) -> None:
        """Run it on made-up sequences."""
        program = self.launcher.program
        program.batch.upload(_made_up_batch(self.shape, program.resources, vocabulary), self.shape)
        if program.sampler:
            program.sampler.upload([], self.shape.outputs)
        for stage in self.stages:
            self.launcher.rehearse(stage)
        if program.sampler:
            program.sampler.send_back()
            program.sampler.collect()


def warm_up(
    device: CudaDevice, model: Launcher, heads: Sequence[Launcher], vocabulary: int
) -> None:
    """Make all steps ready. It writes to no page and no state but the spare ones."""
    steps = [
        step
        for launcher in (model, *heads)
        for shape in all_shapes(launcher.program.resources)
        if (launcher is model or shape.is_decode) and (step := _Step(launcher, shape)).stages
    ]
    if not steps:
        return
    untuned = _compile(device, steps)
    if model.has_peers:  # all ranks must run the same steps, whatever each has in its cache
        for step in steps:
            if step.shape.rows.bit_count() == 1 and not step.is_captured:
                step.rehearse(vocabulary)
    elif untuned:
        with progress_bar("Tuning GPU kernels, only this once", len(untuned)) as advance:
            for step, works in untuned.items():
                if not all(map(device.cached_result, works)):
                    step.rehearse(vocabulary)
                advance(1)
    if untuned:  # other layers may need a winner in other variants
        _compile(device, steps)
    with progress_bar("Capturing GPU steps", len(steps)) as advance:
        for step in steps:
            if step.is_captured:
                step.rehearse(vocabulary)
            for stage in step.stages:
                step.launcher.keep(stage)
            advance(1)
    device.wait()


def _compile(device: CudaDevice, steps: Sequence[_Step]) -> Mapping[_Step, set[str]]:
    """Compile the steps' kernels. Gives those that have work to autotune, with its names."""
    untuned = {}
    with device.dry_run() as needed:
        for step in steps:
            known = needed.untuned.copy()
            for stage in step.stages:
                step.launcher.rehearse(stage)
            if works := {work for work, _ in needed.untuned - known}:
                untuned[step] = works
    with progress_bar("Preparing GPU kernels", len(needed.kernels)) as advance:
        device.compile(needed, advance)
    return untuned


def _made_up_batch(shape: StepShape, resources: Resources, vocabulary: int) -> list[ScheduledChunk]:
    """New sequences that fill a shape. Their tokens differ, so that they go to many experts."""
    length = 1 if shape.is_decode else min(shape.rows, resources.length)
    pages = [[spare] * pages_for(length) for spare in resources.pages]
    ids = [row % vocabulary for row in range(shape.rows)]
    chunks = [ids[first : first + length] for first in range(0, shape.rows, length)][: shape.chunks]
    outputs = shape.outputs // len(chunks)
    return [
        ScheduledChunk(own, 0, pages, min(outputs, len(own)), BLANK_STATE, resources.states)
        for own in chunks
    ]
