"""The GPU, or Triton's interpreter standing in for one, and what is remembered about it."""

import gc
import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import triton

from treadle.backends.cuda.failures import gpu_failure, gpu_failures
from treadle.backends.cuda.interpreter import repair_loop_bounds
from treadle.errors import DeviceError, TreadleError
from treadle.util import machine
from treadle.util.files import cache_folder, replacing

TURING, HOPPER = 75, 90
TOLERANCE = 0.01  # of a result's size; float16 rounding comes to about a tenth of this

ChunkRows = Callable[[], None]
Way = Callable[[int], None]  # to do some work on this many rows

_TURN = threading.RLock()


@dataclass
class Device:
    name: str
    capability: int  # 90 is sm_90
    processors: int
    shared_bytes: int  # the most that a block can have
    place: torch.device
    _notes: dict[str, str] | None = field(default=None, repr=False)

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def selected(self) -> AbstractContextManager[Any]:
        """Each thread has its own current GPU, and any thread may run a step."""
        return torch.cuda.device(self.place) if self.is_gpu else nullcontext()

    def graph_pool(self) -> Any:
        """Memory for captured graphs to share."""
        return torch.cuda.graph_pool_handle() if self.is_gpu else None

    def capture(self, run: ChunkRows, pool: Any = None) -> torch.cuda.CUDAGraph:
        return _capture(run, pool, self._capturing)

    @cached_property
    def _capturing(self) -> torch.cuda.Stream:
        """The stream that steps are captured on. A pool's memory is reused only within a stream."""
        return torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    @cached_property
    def _tuning(self) -> torch.cuda.Stream:
        """The stream that autotuning captures on.

        cuBLAS has a workspace for each stream, and a step's must not lie in a graph that is gone.
        """
        return torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self.is_gpu:
            with _undisturbed():
                torch.cuda.synchronize(self.place)

    def release(self) -> None:
        """Give the driver back all memory that is no longer used, if the GPU still works."""
        gc.collect()
        if self.is_gpu:
            with _undisturbed(), suppress(RuntimeError):
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    @gpu_failures("start")
    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.place)[0] if self.is_gpu else machine.free_memory()

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """A tensor in the host's memory, whatever default device the user's program has set."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.is_gpu)

    def upload(self, array: Any) -> torch.Tensor:
        """Through pinned memory, which torch reuses once the copy has ended."""
        dtype = getattr(torch, array.dtype.name)
        with self.selected():  # or a loading thread might start a context on the first GPU
            staged = self.pinned(*array.shape, dtype=dtype)
            staged.numpy()[...] = array
            return staged.to(self.place, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if not all(grid):
            return
        try:
            self._start(kernel, grid, arguments, constants | {"enable_fp_fusion": True})
        except Exception as error:
            action = f"compile or launch `{kernel.__name__}` with Triton {triton.__version__}"
            raise gpu_failure(action, error) from error

    def _start(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        kernel[grid](*arguments, **constants)

    @gpu_failures("multiply with cuBLAS")
    def matmul(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        """The float32 product of two float16 matrices."""
        if self.place.type == "cpu":  # where torch has no mixed types
            torch.mm(left.float(), right.float(), out=out)
        else:
            torch.mm(left, right, out_dtype=torch.float32, out=out)

    def fastest(
        self, work: str, ways: Mapping[str, Way], rows: int, error_of: Callable[[Way, int], float]
    ) -> Way:
        """The fastest of several ways that does the work right. It is autotuned the first time."""
        if self.recall(work) not in ways:
            self.remember(work, self._autotune(work, ways, rows, error_of))
        return ways[self.recall(work)]

    def _autotune(
        self, work: str, ways: Mapping[str, Way], rows: int, error_of: Callable[[Way, int], float]
    ) -> str:
        """A way that fails to compile, to launch or to pass its check gives place to the next."""
        times, failure = {}, f"the {self.name} has no kernel for the {work}; use --device cpu"
        for name, way in ways.items():
            try:
                times[name] = self._time(partial(way, rows))
            except DeviceError as error:
                failure = str(error)
        for name in sorted(times, key=times.__getitem__):
            try:
                self.require_close(f"{work}, by {name},", error_of(ways[name], rows))
                return name
            except DeviceError as error:
                failure = str(error)
        raise DeviceError(failure)

    def require_close(self, what: str, error: float) -> None:
        if not error <= TOLERANCE:
            raise DeviceError(
                f"on the {self.name}, the {what} is off by {error:.2g} of its size; "
                "use --device cpu, or another version of Triton"
            )

    def _time(self, run: ChunkRows) -> float:
        """The GPU's milliseconds for a run, as a CUDA graph: Python takes longer than a kernel.

        `do_bench` clears the L2 cache before each replay, as a step's other weights would. That
        also keeps the GPU busy until the replay is queued.
        """
        if not self.is_gpu:
            return 0.0
        run()  # compiling, loading and starting cuBLAS must not be captured
        with _undisturbed():
            bench = partial(triton.testing.do_bench, warmup=2, rep=10, return_mode="median")
            return float(bench(_capture(run, None, self._tuning).replay))

    def recall(self, topic: str) -> str:
        if self._notes is None:
            self._notes = self._stored_notes()
        return self._notes.get(topic, "")

    def remember(self, topic: str, note: str) -> None:
        self._notes = self._stored_notes() | (self._notes or {}) | {topic: note}
        with suppress(OSError):  # without a cache, the next start finds out again
            self._notes_path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._notes_path) as draft:
                draft.write_text(json.dumps(self._notes, indent=0))

    def _stored_notes(self) -> dict[str, str]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._notes_path.read_bytes()))
        return {}

    @cached_property
    def _notes_path(self) -> Path:
        """Notes hold for one kind of GPU, and one version of Triton, torch and this back end."""
        sources = map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))
        setting = f"{self.name} {self.capability} {triton.__version__} {torch.__version__}"
        digest = hashlib.sha256(b"".join([setting.encode(), *sources])).hexdigest()
        return cache_folder() / "cuda" / f"{digest[:24]}.json"


def _capture(run: ChunkRows, pool: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with (
        _undisturbed(),
        torch.cuda.stream(stream),  # `graph` would leave it the current one if the capture failed
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
    ):
        run()
    return graph


class _CollectorPause:
    """Keeps the garbage collector off from when the first thread enters until the last leaves."""

    def __init__(self) -> None:
        self._lock, self._entries, self._was_collecting = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._entries:
                self._was_collecting = gc.isenabled()
                gc.disable()
            self._entries += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries and self._was_collecting:
                gc.enable()


_COLLECTOR_PAUSE = _CollectorPause()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture is spoilt if another model's thread waits for the GPU or frees its memory.

    The collector stays off for all the time that the lock is held. It might free a kernel, or wait
    for a dropped model to close, which takes the lock.
    """
    with _COLLECTOR_PAUSE, _TURN:
        yield


@gpu_failures("start")
def current_device(index: int | None = None) -> Device:
    if triton.knobs.runtime.interpret:
        if triton.__version__.startswith("3.6."):
            repair_loop_bounds()
        return Device("Triton's interpreter", HOPPER, 4, 227 << 10, torch.device("cpu"))
    if not torch.cuda.is_available() or torch.version.hip:
        raise DeviceError(
            f"torch {torch.__version__} finds no NVIDIA GPU; check the driver and that torch is a "
            "CUDA build, or use --device cpu"
        )
    if index is not None and index >= torch.cuda.device_count():
        raise TreadleError(f"there is no GPU {index}, counting from 0; give -gs fewer sizes")
    place = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    gpu = torch.cuda.get_device_properties(place)
    if (capability := 10 * gpu.major + gpu.minor) < TURING:
        raise DeviceError(f"the {gpu.name} is older than Turing; use --device cpu")
    # Triton builds a small stub for the driver when it first runs.
    with gpu_failures("start Triton", "install gcc and Python's headers"):
        limits = triton.runtime.driver.active.utils.get_device_properties(place.index)
    return Device(gpu.name, capability, gpu.multi_processor_count, limits["max_shared_mem"], place)
