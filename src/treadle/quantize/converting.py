"""Converting a model: measure it, allocate its bits, round it, and write its folder.

All happens in a folder beside the output, which appears in one step at the end.
"""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.load.description import ModelDescription
from treadle.options import LoadOptions
from treadle.quantize import calibration
from treadle.quantize.bit_allocation import Allocation, Contents
from treadle.quantize.blocks import blocks_of, linear_sets_of
from treadle.quantize.gpu import gpu_for
from treadle.quantize.measuring import Measurement
from treadle.quantize.output import (
    claim,
    load_arrays,
    reporter,
    save_arrays,
    write_files,
    write_shards,
)
from treadle.quantize.side_parts import SidePart, side_parts
from treadle.quantize.targets import TARGETS, Target
from treadle.util import machine
from treadle.util.checks import check_choice, check_number, check_whole
from treadle.util.files import copy_permissions, read_text
from treadle.weights.rounding import WIDTHS

Facts = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """How to convert a model. Each field is a flag of `treadle convert`."""

    bits: float | None = None
    size: int | None = None
    head_bits: int | None = None
    format: str = "grouped"
    calibration: Path | None = None
    windows: int = 32
    measurement: Path | None = None

    def __post_init__(self) -> None:
        if (self.bits is None) == (self.size is None):
            raise TreadleError("say how large the result may be, with either --bits or --size")
        check_number("--bits", self.bits, WIDTHS[0], WIDTHS[-1])
        check_whole("--size", self.size, 1)
        check_whole("--head-bits", self.head_bits, WIDTHS[0], WIDTHS[-1])
        check_choice("--format", self.format, TARGETS)
        check_whole("--windows", self.windows, 1, 4096)


def convert(model: str | Path, output: Path, recipe: Recipe, options: LoadOptions) -> Facts:
    """Convert a model to a quantized folder, and return facts about the result."""
    if options.quant or options.lora:
        raise TreadleError("convert takes the model as it is stored; leave out --quant and --lora")
    threads = options.threads or machine.usable_cores()
    with machine.limit_blas(threads):
        source = ModelDescription(model, replace(options, image_tokens=0))  # text calibrates it
        source.check_generates()
        return _convert(source, side_parts(source, options), output.resolve(), recipe, threads)


def _convert(
    source: ModelDescription, parts: list[SidePart], output: Path, recipe: Recipe, threads: int
) -> Facts:
    options, checkpoint = source.options, source.checkpoint
    gpu = gpu_for(options.device)
    work = output.parent / f"{output.name}.unfinished"
    measured = recipe.measurement.resolve() if recipe.measurement else work / "measurement"
    assert source.path
    _check_places(source.path.resolve(), output, work, measured if recipe.measurement else None)
    blocks = blocks_of(source.model)
    linear_sets = linear_sets_of(source.model, blocks)
    target = TARGETS[recipe.format](checkpoint.weights, options)
    with source.sources.recording():  # it reads the tokenizer's files
        contents = Contents(source, target, linear_sets, recipe.head_bits, parts)
    measurement = Measurement(measured, blocks, linear_sets)

    # All that can be refused is refused before the long work.
    alike = {unit: 1.0 for linears in linear_sets for unit in linears.units}
    likely_bytes = contents.most_bytes(contents.allocate(alike, recipe.bits, recipe.size))
    text = read_text(recipe.calibration) if recipe.calibration else None
    tokens, count = measured / "tokens", recipe.windows + 1  # one more for the sensitivities
    make_tokens = None if tokens.exists() else calibration.source(source, text, count)
    _check_room({work: 2 * likely_bytes, measured: measurement.disk_bytes})
    digest = source.identity.digest(threads)
    purpose = {
        "model": _digest(digest, checkpoint.config, checkpoint.quantization),
        "calibration": _digest(text, recipe.windows, options.length),
        "RoPE or --experts-per-token": _digest(
            options.rope_scale, options.rope_alpha, options.experts_per_token
        ),
        "version of treadle": _digest(measurement.layout),
    }
    source.sources.check()
    for folder in (measured, work) if recipe.measurement else (work, measured):
        claim(folder, purpose)

    if make_tokens:
        windows = make_tokens()
        source.sources.check()  # from here on, only files that are held open are read
        save_arrays(tokens, tokens=windows)
    if not measurement.is_done:
        measurement.take(load_arrays(tokens)["tokens"], gpu)
    chosen = contents.allocate(measurement.sensitivities(), recipe.bits, recipe.size)
    pieces = _round(work, contents, target, measurement, chosen)

    draft = work / "model"
    shutil.rmtree(draft, ignore_errors=True)
    write_shards(draft, chain(contents.uncalibrated(chosen), map(load_arrays, pieces)))
    write_files(draft, contents.files | {"config.json": contents.config(chosen)})
    if output.exists():
        copy_permissions(output.stat(), draft)
        output.rmdir()
    draft.rename(output)
    shutil.rmtree(work)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return {"output": str(output), "format": target.name, **contents.rates(chosen), "size": size}


def _round(
    work: Path, contents: Contents, target: Target, measurement: Measurement, chosen: Allocation
) -> list[Path]:
    """Round each linear set into a file. Its name has its bits, so no other rate's is mistaken."""
    paths, costs = {}, {}
    for linears in contents.linear_sets:
        widths = "".join(str(chosen[unit].bits) for unit in linears.units)
        paths[linears] = work / f"{target.name}-{linears.number}-{widths}"
        costs[linears] = sum(op.matrix.size for op in linears.ops)
    done = sum(costs[linears] for linears, path in paths.items() if path.exists())
    advance = reporter("Rounding", sum(costs.values()), done)
    for linears, path in paths.items():
        if not path.exists():
            bits = {op: chosen[unit].bits for unit in linears.units for op in unit}
            save_arrays(path, **target.encode(linears, measurement.hessians(linears), bits))
            advance(costs[linears])
    return list(paths.values())


def _check_places(source: Path, output: Path, work: Path, kept: Path | None) -> None:
    for place in output, kept:
        if place and place.is_relative_to(source):
            raise TreadleError(f"{place} would change the model itself; name a place outside it")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise TreadleError(f"{output} exists already; delete it, or name another folder")
    if os.path.ismount(output) or output == Path.cwd():
        raise TreadleError(f"{output} cannot be replaced by the result; name a new folder in it")
    if kept and (kept.is_relative_to(output) or kept.is_relative_to(work)):
        raise TreadleError(
            f"the measurement cannot be kept in the output or in {work.name}; name another folder"
        )


def _check_room(needs: dict[Path, int]) -> None:
    """Refuse work that the disk has no room for. What an earlier run left counts toward it."""
    by_disk: dict[int, int] = {}
    for folder, size in needs.items():
        place = next(path for path in (folder, *folder.parents) if path.exists())
        size -= sum(path.stat().st_size for path in folder.glob("*"))
        by_disk[place.stat().st_dev] = needed = by_disk.get(place.stat().st_dev, 0) + size
        if needed > (free := shutil.disk_usage(place).free):
            raise TreadleError(
                f"converting needs {needed / 1e9:.1f} GB of disk at {place}, and {free / 1e9:.1f} "
                "GB is free; free some, or name other places with -o and --measurement"
            )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
