"""The kernels at their real tile sizes, compiled for GPUs that need not be there."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytest.importorskip("triton")
import triton
from cuda_assembly import GPUS, HOT_KERNELS

KERNELS = {"matmul", "dequantize", "finish", "paged_attention", "rope_and_cache", "pick"}
KERNELS |= {"embed", "embed_rings", "elementwise", "search"}
KERNELS |= {"token_shift", "scan_tokens", "wkv4", "route_top_k", "sort_by_expert", "combine"}
KERNELS |= {"previous_rows", "decode_attention", "summarize", "summarize_blocks", "scan_blocks"}
KERNELS |= {"decode_token", "encoder_attention", "rope_and_round"}
# Bytes. Older compilers put up to four registers of a few kernels on the stack.
MOST_SPILLED = {"3.6.": 8, "3.7.": 16, "3.8.": 8}.get(triton.__version__[:4], 0)
# A matmul of few rows is held to 128 registers, so that two programs fit on a multiprocessor.
MOST_SPILLED_IF_HELD = 192
# For the tensor cores, in a K tile. Triton 3.6 waits after each of the eight multiplications.
MOST_WAITS = 8 if triton.__version__.startswith("3.6.") else 2


def runs(capabilities, *more):
    """A quick run for sm_90 by default. The whole run for each of these GPUs is exhaustive."""
    whole = [pytest.param(n, [], marks=pytest.mark.exhaustive, id=f"sm_{n}") for n in capabilities]
    quick = pytest.param(90, ["--quick"], id="quick")
    return pytest.mark.parametrize(("capability", "flags"), [quick, *whole, *more])


@cache
def reports(capability, *flags):
    command = [sys.executable, Path(__file__).parents[1] / "cuda_assembly.py", str(capability)]
    command += flags
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


# .ci/run asks for the last under other Tritons, as it takes half as long as the whole run.
@runs(GPUS, pytest.param(90, ["--no-loops"], marks=pytest.mark.exhaustive, id="no_loops"))
def test_every_kernel_fits(capability, flags):
    need_tf32 = {"summarize_blocks", "scan_blocks"} if capability == 75 else set()
    assert {report["kernel"] for report in reports(capability, *flags)} == KERNELS - need_tf32
    for report in reports(capability, *flags):
        assert report["shared"] <= GPUS[capability][1], report
        is_held = report["kernel"] == "matmul" and report["constants"]["maxnreg"] == "128"
        assert report["spilled"] <= (MOST_SPILLED_IF_HELD if is_held else MOST_SPILLED), report


@pytest.mark.exhaustive
def test_every_family_compiles():
    compiled = reports(90, "--families", "--no-loops")
    kernels = {report["kernel"] for report in compiled}
    assert {"paged_attention", "route_top_k", "scan_tokens", "search"} <= kernels
    assert max(report["shared"] for report in compiled) <= GPUS[90][1]


@runs(GPUS)
def test_hot_loops_use_wide_loads_and_tensor_cores(capability, flags):
    for report in reports(capability, *flags):
        if report["kernel"] in HOT_KERNELS:
            loop = report["loop"]
            assert any(name.startswith("LDG") and ".128" in name for name in loop), report
            assert any("MMA" in name for name in loop) == (capability > 75), report


@runs([86, 90, 120])
def test_decode_unpacks_four_bits_in_registers_with_few_instructions(capability, flags):
    decodes = [
        (report["constants"], report["loop"])
        for report in reports(capability, *flags)
        if report["kernel"] == "matmul"
        and all(
            "bits=4, zero=8" in each for each in report["constants"]["FORMS"].split("codings")[1:]
        )
        and re.search(r"tokens=(8|16),", report["constants"]["TILE"])
    ]
    assert decodes
    for constants, loop in decodes:
        _, features, warps, slices = map(int, re.findall(r"\d+", constants["TILE"]))
        weights_a_thread = features * 128 * max(1, slices) / (32 * warps)
        assert sum(loop.values()) / weights_a_thread < (3.5 if slices else 4.5)
        assert sum(n for name, n in loop.items() if "WARPGROUP.DEPBAR" in name) <= MOST_WAITS
        # Without slices, only the inputs pass through shared memory.
        assert sum(n for name, n in loop.items() if name.startswith("STS")) <= (0 if slices else 8)


@pytest.mark.exhaustive
def test_decode_attention_has_a_short_loop_with_a_quantized_cache_too():
    decodes = [report for report in reports(90) if report["kernel"] == "decode_attention"]
    assert any("bits=8" in report["constants"]["LAYER"] for report in decodes)
    assert max(sum(report["loop"].values()) for report in decodes) < 700
