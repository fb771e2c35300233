"""The warm-up: compiling, autotuning and capturing every shape of step before a request comes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.backends.batch import ScheduledChunk
from treadle.backends.cuda.buckets import StepShape, all_shapes
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.launcher import Launcher
from treadle.backends.kv_cache import BLANK_STATE, pages_for
from treadle.util.progress import progress_bar


class _Step(NamedTuple):
    """One shape of one program's steps."""

    launcher: Launcher
    shape: StepShape


def warm_up(device: CudaDevice, model: Launcher, heads: Sequence[Launcher], tokens: int) -> None:
    """Make all steps ready. It uses the token ids below `tokens`, and writes only spare memory."""
    steps = [
        _Step(launcher, shape)
        for launcher in (model, *heads)
        for shape in all_shapes(launcher.program.resources)
        if launcher is model or shape.is_decode
        if not all(map(launcher.is_ready, launcher.stages(shape)))
    ]
    if not steps:
        return
    untuned = _compile(device, steps)
    if model.has_peers:  # all ranks must run the same steps, whatever each has in its cache
        for step in steps:
            if step.shape.rows.bit_count() == 1 and not step.launcher.captures(step.shape):
                _rehearse(step, tokens)
    elif untuned:
        with progress_bar("Tuning GPU kernels, only this once", len(untuned)) as advance:
            for step, works in untuned.items():
                if not all(map(device.cached_result, works)):
                    _rehearse(step, tokens)
                advance(1)
    if untuned:  # a winner may have forms that were not among those tried
        _compile(device, steps)
    with progress_bar("Capturing GPU steps", len(steps)) as advance:
        for step in steps:
            if step.launcher.captures(step.shape):
                _rehearse(step, tokens)
            for stage in step.launcher.stages(step.shape):
                step.launcher.keep(stage)
            advance(1)
    device.wait()


def _compile(device: CudaDevice, steps: Sequence[_Step]) -> Mapping[_Step, set[str]]:
    """Compile the steps' kernels. Gives those that have work to autotune, with its names."""
    untuned = {}
    with device.dry_run() as needed:
        for step in steps:
            known = needed.untuned.copy()
            for stage in step.launcher.stages(step.shape):
                step.launcher.rehearse(stage)
            if works := {work for work, _ in needed.untuned - known}:
                untuned[step] = works
    with progress_bar("Preparing GPU kernels", len(needed.kernels)) as advance:
        device.compile(needed, advance)
    return untuned


def _rehearse(step: _Step, tokens: int) -> None:
    launcher, shape = step
    launcher.program.batch.upload(_made_up_batch(step, tokens), shape)
    if sampler := launcher.program.sampler:
        sampler.upload([], shape.outputs)
    for stage in launcher.stages(shape):
        launcher.rehearse(stage)
    if sampler:
        sampler.send_back()
        sampler.collect()


def _made_up_batch(step: _Step, tokens: int) -> list[ScheduledChunk]:
    """New sequences that fill a shape. Their tokens differ, so that they go to many experts."""
    shape, resources = step.shape, step.launcher.program.resources
    length = 1 if shape.is_decode else min(shape.rows, resources.length)
    pages = [[spare] * pages_for(length) for spare in resources.pages]
    ids = [row % tokens for row in range(shape.rows)]
    chunks = [ids[first : first + length] for first in range(0, shape.rows, length)][: shape.chunks]
    outputs = shape.outputs // len(chunks)
    return [
        ScheduledChunk(own, 0, pages, min(outputs, len(own)), BLANK_STATE, resources.states)
        for own in chunks
    ]
