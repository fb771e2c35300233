"""The kernels at their real tile sizes, compiled for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytest.importorskip("triton")
import triton
from cuda_assembly import GPUS

KERNELS = {"product", "expand", "finish_product", "attend", "write_heads", "sample"}
KERNELS |= {"embed", "select", "map_rows", "shift", "recur", "wkv4", "gather", "embed_rings"}
KERNELS |= {"choose", "place", "combine", "search"}
# Bytes. Older compilers put a register or two of a few kernels on the stack.
MOST_SPILLED = 8 if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) else 0
# For the tensor cores, in a chunk. Triton 3.6 waits after each of the eight multiplications.
MOST_WAITS = 8 if triton.__version__.startswith("3.6.") else 2


CAPABILITIES = [n if n == 90 else pytest.param(n, marks=pytest.mark.exhaustive) for n in GPUS]


@cache
def reports(capability, *flags):
    command = [sys.executable, Path(__file__).parents[1] / "cuda_assembly.py", str(capability)]
    command += flags
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_fits(capability):
    assert {report["kernel"] for report in reports(capability)} == KERNELS
    for report in reports(capability):
        assert report["shared"] <= GPUS[capability][1], report
        assert report["spilled"] <= MOST_SPILLED, report


@pytest.mark.exhaustive
def test_every_family_compiles():
    compiled = reports(90, "--families")
    assert {"attend", "choose", "recur", "search"} <= {report["kernel"] for report in compiled}
    assert max(report["shared"] for report in compiled) <= GPUS[90][1]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_hot_loops_use_wide_loads_and_tensor_cores(capability):
    for report in reports(capability):
        if report["kernel"] in ("product", "attend"):
            loop = report["loop"]
            # Each run of a trellis fetches its own words, and one tiling of 8-bit floats 8 bytes.
            coding = report["constants"].get("CODING", "")
            widths = ("",) if "Trellis" in coding else (".128", ".64")[: 1 + (coding == "None")]
            assert any(
                width in name for name in loop if name.startswith("LDG") for width in widths
            ), report
            assert any("MMA" in name for name in loop) == (capability > 75), report


@pytest.mark.parametrize("capability", CAPABILITIES[1:])
def test_decode_unpacks_four_bits_in_registers_with_few_instructions(capability):
    decodes = [
        (report["constants"], report["loop"])
        for report in reports(capability)
        if report["kernel"] == "product"
        and "bits=4, zero=8" in report["constants"]["CODING"]
        and int(report["constants"]["TOKENS"]) <= 16
    ]
    assert decodes
    for constants, loop in decodes:
        weights_a_thread = int(constants["FEATURES"]) * 128 / (32 * int(constants["num_warps"]))
        assert sum(loop.values()) / weights_a_thread < 4.5
        assert sum(n for name, n in loop.items() if "WARPGROUP.DEPBAR" in name) <= MOST_WAITS
        assert not any(name.startswith("STS") for name in loop)
