"""The GPU, or Triton's interpreter standing in for one, and what is remembered about it."""

import gc
import hashlib
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import triton

from treadle import machine
from treadle.errors import TreadleError
from treadle.files import cache_folder, replacing

TURING, HOPPER = 75, 90
TOLERANCE = 0.01  # of a result's size; float16 rounding comes to about a tenth of this

Run = Callable[[], None]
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

    def capture(self, run: Run, pool: Any = None) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with (
            _undisturbed(),
            torch.cuda.graph(graph, pool, self._capturing, capture_error_mode="thread_local"),
        ):
            run()
        return graph

    @cached_property
    def _capturing(self) -> torch.cuda.Stream:
        """A pool's memory is reused only within a stream."""
        return torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self.is_gpu:
            with _undisturbed():
                torch.cuda.synchronize(self.place)

    def release(self) -> None:
        """Give the driver back all memory that is no longer used."""
        gc.collect()
        if self.is_gpu:
            with _undisturbed():
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.place)[0] if self.is_gpu else machine.free_memory()

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def upload(self, array: Any) -> torch.Tensor:
        """Through pinned memory, which torch reuses once the copy has ended."""
        dtype = getattr(torch, array.dtype.name)
        with self.selected():  # or a loading thread might start a context on the first GPU
            staged = torch.empty(array.shape, dtype=dtype, pin_memory=self.is_gpu)
            staged.numpy()[...] = array
            return staged.to(self.place, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self._start(kernel, grid, arguments, constants | {"enable_fp_fusion": True})

    def _start(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        kernel[grid](*arguments, **constants)

    def fastest(
        self, work: str, ways: Mapping[str, Way], rows: int, error_of: Callable[[Way, int], float]
    ) -> Way:
        """One of several ways to do the work. The first time, they are timed and it is checked."""
        if self.recall(work) not in ways:
            name = min(ways, key=lambda name: self._time(partial(ways[name], rows)))
            self.require_close(f"{work}, by {name},", error_of(ways[name], rows))
            self.remember(work, name)
        return ways[self.recall(work)]

    def require_close(self, what: str, error: float) -> None:
        if not error <= TOLERANCE:
            raise TreadleError(
                f"on the {self.name}, the {what} is off by {error:.2g} of its size; "
                "use --device cpu, or another version of Triton"
            )

    def _time(self, run: Run) -> float:
        if not self.is_gpu:
            return 0.0
        try:
            with _undisturbed():
                return float(triton.testing.do_bench(run, warmup=2, rep=10, return_mode="median"))
        except triton.OutOfResources:
            return math.inf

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


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture is spoilt if another model's thread waits for the GPU or frees its memory.

    The collector stays out too. It might free a kernel, or wait for a dropped model to close.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with _TURN:
            yield
    finally:
        if was_collecting:
            gc.enable()


def current_device(index: int | None = None) -> Device:
    if triton.knobs.runtime.interpret:
        return Device("Triton's interpreter", HOPPER, 4, 227 << 10, torch.device("cpu"))
    if not torch.cuda.is_available() or torch.version.hip:
        raise TreadleError(
            f"torch {torch.__version__} finds no NVIDIA GPU; check the driver and that torch is a "
            "CUDA build, or use --device cpu"
        )
    if index is not None and index >= torch.cuda.device_count():
        raise TreadleError(f"there is no GPU {index}, counting from 0; give -gs fewer sizes")
    place = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    gpu = torch.cuda.get_device_properties(place)
    if (capability := 10 * gpu.major + gpu.minor) < TURING:
        raise TreadleError(f"the {gpu.name} is older than Turing; use --device cpu")
    try:
        limits = triton.runtime.driver.active.utils.get_device_properties(place.index)
    except Exception as error:  # Triton builds a small stub for the driver when it first runs
        raise TreadleError(
            f"Triton cannot start ({error}); install gcc and Python's headers, or use --device cpu"
        ) from error
    return Device(gpu.name, capability, gpu.multi_processor_count, limits["max_shared_mem"], place)
