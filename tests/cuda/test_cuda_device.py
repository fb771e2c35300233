"""Choosing a GPU, autotuning on it and reporting its failures, with stand-ins for CUDA."""

import ctypes
import gc
import sys
import threading
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import tiny
from support.cases import floats

from treadle import LLM
from treadle.backends import Resources, ScheduledChunk, default_device
from treadle.cli.main import main
from treadle.errors import DeviceError
from treadle.graph import ops
from treadle.quantize import gpu
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")
import torch
import triton

from treadle.backends.cuda import capture
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.device import CudaDevice, current_device
from treadle.backends.cuda.lowering import rerun_error
from treadle.backends.cuda.sampler import CudaSampler
from treadle.quantize.trellis_cuda import cuda_search

REMEDY = "use --device cpu"
CUDA_ERROR = RuntimeError("CUDA error: an illegal memory access\nFor debugging consider passing")


@pytest.fixture(autouse=True)
def empty_autotune_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


@pytest.fixture
def cuda(monkeypatch):
    """In place of `torch.cuda`, with one H100."""
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    cuda.current_device.return_value = 0
    cuda.get_device_properties.return_value = MagicMock(major=9, minor=0)
    cuda.stream.return_value.__exit__.return_value = False
    return cuda


def h100():
    return CudaDevice("H100", 90, 132, 1, torch.device("cuda", 0))


def raising(error):
    return MagicMock(side_effect=error)


def set_driver(monkeypatch, status):
    load, driver = ctypes.CDLL, MagicMock(cuInit=lambda flags: status)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *a, **k: driver if "cuda" in str(name) else load(name, *a, **k)
    )


@pytest.mark.parametrize(("status", "chosen"), [(0, "cuda"), (803, "cuda"), (100, "cpu")])
def test_the_default_is_a_gpu_that_is_there_even_if_its_driver_fails(monkeypatch, status, chosen):
    set_driver(monkeypatch, status)
    assert default_device() == chosen


@pytest.mark.parametrize("fault", ["gcc", "driver", "old", "busy", "import"])
def test_a_gpu_that_cannot_start_is_one_line(fault, cuda, monkeypatch, tiny_folder, capsys):
    set_driver(monkeypatch, 0)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton.runtime, "driver", driver := MagicMock())
    if fault == "gcc":
        driver.active.utils.get_device_properties = raising(RuntimeError("no C compiler"))
    cuda.is_available.return_value = fault != "driver"
    cuda.get_device_properties.return_value.major = 6 if fault == "old" else 9
    cuda.mem_get_info = raising(CUDA_ERROR)
    if fault == "import":
        monkeypatch.setitem(sys.modules, "treadle.backends.cuda.backend", None)
    assert main(["generate", "-m", str(tiny_folder), "Hello"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    causes = {"gcc": "install gcc", "driver": "finds no NVIDIA GPU", "old": "older than Turing"}
    causes |= {"busy": "illegal memory access", "import": "reinstall"}
    assert causes[fault] in line and line.endswith(REMEDY)


def test_a_compilers_error_names_the_kernel_and_the_cause_without_the_source(monkeypatch):
    outer, inner = (
        triton.CompilationError("def attend():\n  source", MagicMock(lineno=2, col_offset=0), text)
        for text in (None, "'int' object has no attribute 'type'")
    )
    outer.__cause__ = inner
    monkeypatch.setattr(CudaDevice, "_start", raising(outer))
    with pytest.raises(DeviceError, match=rf"`embed`.*no attribute 'type'\); {REMEDY}$") as caught:
        tiny.run_graph(ops.Embed(tiny.stored(floats(9, 8))), [1], "cuda")
    assert "source" not in str(caught.value)


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (CudaDevice, "upload", CUDA_ERROR, "load the model"),
        (CudaDevice, "zeros", torch.OutOfMemoryError("CUDA out of memory"), "lower --cache-size"),
        (CudaDevice, "_start", OSError("ptxas is missing"), "ptxas is missing"),
        (CudaDevice, "_time", CUDA_ERROR, "illegal memory access"),
        (CudaSampler, "collect", CUDA_ERROR, "run the model"),
    ],
)
def test_a_failure_at_load_or_in_a_request_is_one_line(
    owner, name, error, message, monkeypatch, tiny_folder
):
    monkeypatch.setattr(owner, name, raising(error))
    monkeypatch.setattr(CudaDevice, "wait", raising(CUDA_ERROR))  # as after any fault of a kernel
    monkeypatch.setattr(threading, "excepthook", hook := MagicMock())
    with (
        pytest.raises(DeviceError, match=f"{message}.*{REMEDY}$"),
        LLM(tiny_folder, device="cuda", chunk_size=64, length=64) as llm,
    ):
        llm.generate([1], max_tokens=1)
    hook.assert_not_called()


def test_a_failure_in_converting_is_one_line(monkeypatch):
    factor, chosen = gpu.Factor(torch.ones(2, 2)), current_device()
    monkeypatch.setattr(torch.Tensor, "__matmul__", raising(CUDA_ERROR))
    monkeypatch.setattr(torch, "tensor", raising(CUDA_ERROR))
    monkeypatch.setattr(CudaDevice, "upload", raising(CUDA_ERROR))
    for work in (
        lambda: floats(2, 2) @ factor,
        lambda: gpu.held(floats(2, 2), chosen),
        lambda: cuda_search(chosen, 4, 32, np.zeros((1, 256), np.int32)),
    ):
        with pytest.raises(DeviceError, match=f"{REMEDY}$"):
            work()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_a_model_loaded_in_another_mode_of_torch_runs_outside_it(mode):
    table = floats(9, 8)
    with mode():
        backend = CudaBackend(ops.Embed(tiny.stored(table)), Resources([0, 0], 64, 1, 1, 1))
    np.testing.assert_array_equal(backend.step([ScheduledChunk([3], 0, [], 1)]), table[3:4])


def test_autotuning_takes_the_fastest_way_that_works(monkeypatch):
    times = {"slow": 4, "next": 3, "wrong": 2, "does not launch": 1, "does not compile": None}
    configs = {name: MagicMock(return_value=time) for name, time in times.items()}
    configs["does not compile"].side_effect = DeviceError("no kernel")

    def error_of(config, rows):
        if config is configs["does not launch"]:
            raise DeviceError("no launch")
        return float(config is configs["wrong"])

    monkeypatch.setattr(CudaDevice, "_time", lambda self, run: run())
    assert current_device().autotune("work", configs, 1, error_of) is configs["next"]
    assert current_device().cached_result("work") == "next"
    with pytest.raises(DeviceError, match=f"is off by.*{REMEDY}"):
        current_device().autotune("other work", configs, 1, lambda *_: float("nan"))


def test_autotuning_times_replays_of_a_way_that_has_run_before(cuda):
    events = []
    cuda.get_device_properties.return_value.L2_cache_size = 64
    cuda.CUDAGraph().capture_begin = lambda *_, **__: events.append("capture")
    cuda.Event.elapsed_time = MagicMock(side_effect=[0.9, 0.5, 0.7])
    cuda.Stream.return_value.device = "cpu"
    assert h100()._time(lambda: events.append("run")) == 0.5
    assert events == ["run", "capture", "run"]


@pytest.mark.parametrize("wrong", [slice(-1, None), slice(64), slice(5, None, 8)], ids=str)
def test_a_config_is_checked_all_over_a_large_result_in_little_memory(monkeypatch, wrong):
    logits = torch.ones(4096, 2048)
    monkeypatch.setattr(torch, "dist", dist := MagicMock(wraps=torch.dist))

    def run():
        logits[:] = 1
        logits[wrong] = 0

    assert rerun_error([logits], run) > 0.01
    assert sum(copy.nbytes for copy in dist.call_args.args) < logits.nbytes / 2


def test_a_capture_in_inference_mode_leaves_tensors_that_later_ones_can_write(cuda):
    seeds = []  # as torch keeps for its random numbers
    cuda.CUDAGraph.return_value.capture_begin = lambda *_, **__: seeds.append(torch.empty(1))
    with torch.inference_mode():
        h100().capture(lambda: None)
    assert seeds[0].fill_(1) == 1


def test_no_thread_waits_for_the_gpu_while_another_captures(cuda):
    """That would spoil the capture, and two models in one program have a thread each."""
    waiter = threading.Thread(target=h100().wait)

    def run():
        waiter.start()
        waiter.join(0.05)
        cuda.synchronize.assert_not_called()

    h100().capture(run)
    waiter.join()
    cuda.synchronize.assert_called_once()


def test_the_collector_stays_off_for_a_capture_that_waited_for_another(cuda, monkeypatch):
    has_come, has_left, collecting = threading.Event(), threading.Event(), []
    lock = MagicMock()

    def first():
        lock.__enter__ = lambda _: (has_come.set(), has_left.wait())
        second.start()
        has_come.wait()

    monkeypatch.setattr(capture, "_CAPTURE_LOCK", lock)
    second = threading.Thread(
        target=h100().capture, args=[lambda: collecting.append(gc.isenabled())]
    )
    h100().capture(first)
    has_left.set()
    second.join()
    assert collecting == [False]
    assert gc.isenabled()
