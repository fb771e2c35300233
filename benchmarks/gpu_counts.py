"""Count what a GPU would do, with no GPU: launches, instructions and busy programs.

    python benchmarks/gpu_counts.py

It compiles for an H100, and so needs a process of its own, without Triton's interpreter.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import triton

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gpu_formats
from cuda_assembly import DECODE, AbsentDriver, Compiler, X, compile_graph, describe

from treadle.backends.cuda.attention_tasks import busy_programs
from treadle.backends.cuda.device import HOPPER, AutotuneConfig
from treadle.backends.cuda.packing import K_TILE
from treadle.graph import ops
from treadle.models import build_model
from treadle.models.config import Config
from treadle.weights import Coding

_SHAPE, _LONG = "llama-3.1-8b", 32768
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {},
    "Qwen3": {"model_type": "qwen3", "head_dim": 128},
    "Qwen3-MoE": {"model_type": "qwen3_moe", "head_dim": 128, **_EXPERTS},
}
CODINGS = {name: getattr(gpu_formats, name) for name in ("Q4_0", "Q4_K", "IQ4_XS", "MXFP4", "EXL3")}


class _LaunchCounter(Compiler):  # type: ignore[misc]
    """Counts launches twice: for a tuner that takes the configs with the fewest, and the most."""

    def __init__(self) -> None:
        super().__init__(HOPPER)
        self.fewest = self.most = 0
        self.tunes = False  # or attention would launch its trials too

    def _start(self, *launch: Any) -> None:
        self.fewest += 1
        self.most += 1

    def autotune(self, work: str, configs: dict[str, AutotuneConfig], *_: Any) -> AutotuneConfig:
        def run_all(rows: int) -> None:
            fewest, most, counts = self.fewest, self.most, []
            for config in configs.values():
                self.most = 0
                config(rows)
                counts.append(self.most)
            self.fewest, self.most = fewest + min(counts), most + max(counts)

        return run_all


def _graph(format_name: str, **settings: Any) -> ops.Op:
    checkpoint = gpu_formats.checkpoint_in(format_name, _SHAPE, **settings)
    return build_model(Config(checkpoint.config), checkpoint.weights).logits


def step_launches(format_name: str, **settings: Any) -> tuple[int, int]:
    """The fewest and the most in a decode step of one sequence, sampling included."""
    counter = _LaunchCounter()
    compile_graph(counter, _graph(format_name, **settings), [DECODE])
    return counter.fewest, counter.most


def layer_launches(family: str) -> tuple[int, int]:
    """Those that one more layer adds, under `--quant q4`."""
    two, three = (step_launches("q4", num_hidden_layers=n, **FAMILIES[family]) for n in (2, 3))
    return three[0] - two[0], three[1] - two[1]


def instructions_a_weight(coding: Coding) -> float:
    """In the inner loop of a matmul's first tiling for one row."""
    compiler = Compiler(HOPPER, tries_all=False)
    compile_graph(compiler, ops.Linear(X, replace(X.table, coding=coding)), [DECODE])
    [(kernel, constants)] = (
        pair for pair in compiler.compiled.values() if pair[0].name == "matmul"
    )
    with tempfile.TemporaryDirectory() as folder:
        loop, tile = describe(kernel, constants, Path(folder))["loop"], constants["TILE"]
    return float(loop.total() * 32 * tile.warps / (tile.features * K_TILE * max(1, tile.slices)))


def main() -> None:
    triton.runtime.driver.set_active(AbsentDriver(HOPPER))
    print(f"for sm_90, with Triton {triton.__version__}; the tuner decides within a range")
    for family in FAMILIES:
        print("launches a layer, {} in q4: {} to {}".format(family, *layer_launches(family)))
    for name in gpu_formats.FORMATS:
        print("launches a step, 8B in {}: {} to {}".format(name, *step_launches(name)))
    for name, coding in CODINGS.items():
        print(f"instructions a weight, {name}: {instructions_a_weight(coding):.2f}")
    [layer] = ops.attention_layers(_graph("Q4_0", num_hidden_layers=1))
    for name, chunks in {
        f"4 drafts at {_LONG} tokens": [(_LONG, 5)],
        f"one sequence of {_LONG} among 31 of 128": [(_LONG, 1), *[(128, 1)] * 31],
    }.items():
        busy = busy_programs(layer, Compiler(HOPPER), chunks)
        print(f"busy programs of attention, {name}: {busy}")


if __name__ == "__main__":
    main()
