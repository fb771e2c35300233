"""As much of `benchmarks/gpu.py` as runs without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import tiny

from treadle.measure.synthetic import SHAPES
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KERNELS = BENCHMARKS.parent / "src/treadle/backends/cuda/kernels"
SMALL = SHAPES["smollm2-135m"] | {"num_hidden_layers": 1, "vocab_size": 300, "hidden_size": 256}
SMALL |= {"intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.exhaustive
def test_a_section_that_fails_hides_no_other():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--only", "limits,int4", "--minutes", "0.001"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.count(": STOPPED") == 3


@pytest.fixture(autouse=True)
def no_earlier_notes(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))


def run_python(script):
    """In a process of its own, as the checks fork, and a GPU must not have started by then."""
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)


@pytest.mark.exhaustive
def test_checking_and_timing_need_only_torch_and_triton():
    absent = "numba llvmlite tokenizers safetensors ml_dtypes gguf psutil platformdirs rich jinja2"
    absent += " xxhash threadpoolctl llguidance"
    done = run_python(f"""
import sys
sys.modules.update(dict.fromkeys({absent.split()}))
import gpu, gpu_treadle
assert gpu.all_checks()["model"]() < 0.01

from treadle.backends.cuda.device import CudaDevice
from treadle.measure.synthetic import SHAPES
CudaDevice._start = CudaDevice.require_close = lambda *_: None
CudaDevice.pinned = CudaDevice.zeros
CudaDevice.free_memory = lambda _: 10**10
SHAPES["small"] = {SMALL}
gpu_treadle.time_format("small", "q4", tokens=2)
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.exhaustive
def test_the_checks_launch_every_kernel(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_checks

    from treadle.backends.cuda.device import CudaDevice

    launches = []
    monkeypatch.setattr(
        CudaDevice, "_start", lambda _, kernel, *rest: launches.append((kernel, rest))
    )
    monkeypatch.setattr(CudaDevice, "require_close", lambda *_: None)
    monkeypatch.setattr(CudaDevice, "pinned", CudaDevice.zeros)
    errors = {name: check() for name, check in gpu_checks.all_checks().items()}

    source = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    functions = re.findall(r"@triton.jit.*\ndef (\w+)", source)
    never_called = {name for name in functions if len(re.findall(rf"\b{name}\(", source)) == 1}
    assert {kernel.__name__ for kernel, _ in launches} == never_called
    for name in "decode_attention", "paged_attention":
        layers = [given[-1]["LAYER"] for kernel, given in launches if kernel.__name__ == name]
        assert {layer.value_layout.bits for layer in layers} == {4, 6, 8, 16}
    # As no kernel has run, only checks that compare the GPU with itself can pass.
    passed = {name for name, error in errors.items() if error < 0.01}
    assert passed <= {"graphs and the step ahead", "closing"}


@pytest.mark.exhaustive
def test_one_run_of_the_checks_reports_every_failure():
    done = run_python("""
import os, signal, sys
import gpu
from treadle.backends.cuda.device import CudaDevice
start = CudaDevice._start

def faulty(device, kernel, grid, arguments, constants):
    formula = repr(constants.get("FORMULAS"))
    if kernel.__name__ == "token_shift":
        raise RuntimeError("it does not compile")
    if "softplus" in formula:
        os.kill(os.getpid(), signal.SIGKILL)
    if "tanh" in formula:
        os.kill(os.getpid(), signal.SIGALRM)
    if kernel.__name__ != "wkv4":
        start(device, kernel, grid, arguments, constants)

CudaDevice._start = faulty
import gpu_checks
gpu_checks._STEPS, gpu_checks._WIDTH = (2,), 256
sys.argv[1:] = "--inside", "checks", "--jobs", "2", "--checks", "^formula|concat|^token shift$|WKV"
sys.exit(gpu.main())
""")
    assert done.returncode == 1
    assert re.search(r"(?m)^ok .* concatenation$", done.stdout), done.stdout + done.stderr
    summary = done.stdout.partition("4 of 5 checks failed")[2]
    for failure in "shift: .*does not compile", "exp: .* died", "formula: .*too long", "00 RWKV":
        assert re.search(failure, summary), done.stdout


@pytest.mark.parametrize(
    "name", ["Q4_K_M", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("q4", "EXL3"))]
)
def test_each_format_is_timed_with_and_without_sampling(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_formats
    import gpu_treadle

    from treadle.backends.cuda.device import CudaDevice

    monkeypatch.setitem(SHAPES, "small", SMALL)
    forms = set()
    monkeypatch.setattr(CudaDevice, "_start", lambda *given: forms.add(given[-1].get("FORMS")))
    monkeypatch.setattr(CudaDevice, "require_close", lambda *_: None)
    monkeypatch.setattr(CudaDevice, "pinned", CudaDevice.zeros)  # as no kernel writes the tokens
    gpu_treadle.time_format("small", name, tokens=2)
    matrix = gpu_formats.FORMATS[name]("up_proj.weight", 256, 256)
    codings = {branch[0] for form in forms - {None} for branch in form.branches}
    assert getattr(matrix, "parts", [matrix])[0].coding in codings
    assert capsys.readouterr().out.count("tokens/s") == 6


def test_the_transformers_baseline_can_repeat_its_step(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_baselines

    model = gpu_baselines.random_llama(tiny.SETTINGS | {"model_type": "llama"}, "cpu")
    with torch.no_grad():
        step = gpu_baselines.decode_step(model, 2)
        assert len({tuple(step().ravel().tolist()) for _ in range(200)}) == 1


@pytest.mark.exhaustive
def test_launches_instructions_and_busy_programs_are_within_their_targets():
    command = [sys.executable, BENCHMARKS / "gpu_counts.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    most = {"Llama in q4": 7, "Qwen3 in q4": 7, "Qwen3-MoE in q4": 10}
    most |= {"8B in Q4_K_M": 230, "8B in EXL3": 230}
    most |= {"Q4_0": 3, "Q4_K": 4.5, "IQ4_XS": 5, "MXFP4": 5, "EXL3": 5.5}
    counts = {name: float(n) for name, n in re.findall(r", ([^,]*): .*?([\d.]+)\n", output)}
    assert {name: counts[name] for name in most if counts[name] > most[name]} == {}
    assert [count >= 132 for name, count in counts.items() if "32768" in name] == [True, True]
