"""As much of `benchmarks/gpu.py` as runs without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

pytest.importorskip("triton")
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_a_section_that_fails_hides_no_other():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--only", "limits,int4", "--minutes", "0.001"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.count(": STOPPED") == 3


def test_the_model_check_needs_only_torch_and_triton():
    absent = "numba llvmlite tokenizers safetensors ml_dtypes gguf psutil platformdirs rich jinja2"
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        "import gpu, gpu_treadle; sys.exit(not gpu_treadle.model_error() < 0.01)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=BENCHMARKS).returncode == 0


def test_the_transformers_baseline_can_repeat_its_step(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_baselines

    model = gpu_baselines.random_llama(tiny.SETTINGS | {"model_type": "llama"}, "cpu")
    with torch.no_grad():
        step = gpu_baselines.decode_step(model, 2)
        assert len({tuple(step().ravel().tolist()) for _ in range(200)}) == 1
