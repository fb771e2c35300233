"""The GPU, or Triton's interpreter in its place: launches, CUDA graphs and autotuning."""

import gc
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
import triton

from treadle.backends.cuda.capture import Launches, capture, milliseconds, undisturbed
from treadle.backends.cuda.compilation import DryRun
from treadle.backends.cuda.failures import gpu_failure, gpu_failures
from treadle.errors import DeviceError, TreadleError
from treadle.util import machine
from treadle.util.files import cache_folder, replacing

TURING, HOPPER = 75, 90
TOLERANCE = 0.01  # of a result's size; float16 rounding comes to about a tenth of this

AutotuneConfig = Callable[[int], None]  # one means of doing some work, given the number of rows
ErrorOf = Callable[[AutotuneConfig, int], float]


class _PastEvent:
    """An event of the interpreter, whose launches end before they return."""

    def record(self) -> None: ...

    def synchronize(self) -> None: ...


@dataclass
class CudaDevice:
    """One GPU: its limits, its memory, its launches, and its autotune cache.

    The autotune cache is a file with the config that won for each piece of work, and with the
    first-use checks that have passed.
    """

    name: str
    capability: int  # 90 is sm_90
    multiprocessors: int
    shared_bytes: int  # the most that a program can have
    place: torch.device
    tunes: bool = True  # otherwise the first config of any work is taken
    _autotune_cache: dict[str, str] | None = field(default=None, repr=False)
    _dry_run: DryRun | None = field(default=None, repr=False)

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def selected(self) -> AbstractContextManager[Any]:
        """A context in which this is the current GPU. Each thread has its own, and any may step."""
        return torch.cuda.device(self.place) if self.is_gpu else nullcontext()

    def graph_pool(self) -> Any:
        """Memory for captured graphs to share, or None if nothing can be captured."""
        return torch.cuda.graph_pool_handle() if self.is_gpu else None

    def capture(self, run: Launches, pool: Any = None) -> torch.cuda.CUDAGraph:
        """Record these launches as a CUDA graph, without running them."""
        return capture(run, pool, self._capturing)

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

    def event(self) -> Any:
        """A mark to `record` among launches, and to `synchronize` with."""
        return torch.cuda.Event() if self.is_gpu else _PastEvent()  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self.is_gpu:
            with undisturbed():
                torch.cuda.synchronize(self.place)

    def release(self) -> None:
        """Give the driver back all memory that is no longer used, if the GPU still works."""
        gc.collect()
        if self.is_gpu:
            with undisturbed(), suppress(RuntimeError):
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
        """A copy of a NumPy array on the GPU, queued through pinned memory that torch reuses."""
        dtype = getattr(torch, array.dtype.name)
        with self.selected():  # or a loading thread might start a CUDA context on the first GPU
            staged = self.pinned(*array.shape, dtype=dtype)
            staged.numpy()[...] = array
            return staged.to(self.place, non_blocking=True)

    @contextmanager
    def dry_run(self) -> Iterator[DryRun]:
        """A context in which launches are only noted, those of all untried autotune configs too."""
        self._dry_run = DryRun()
        try:
            yield self._dry_run
        finally:
            self._dry_run = None

    @property
    def is_dry(self) -> bool:
        return self._dry_run is not None

    def compile(self, dry_run: DryRun, advance: Callable[[int], None] = lambda _: None) -> None:
        """Compile a dry run's kernels on all cores. `advance` counts them."""
        dry_run.compile(self.selected, advance)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Start a Triton kernel, compiling it if need be. An empty grid does nothing."""
        if not all(grid):
            return
        if "PDL" in kernel.arg_names:  # programmatic dependent launch
            overlaps = self.capability >= HOPPER and not triton.knobs.runtime.interpret
            constants |= {"PDL": overlaps, "launch_pdl": overlaps}
        try:
            start = self._dry_run.add if self._dry_run else self._start
            start(kernel, grid, arguments, constants | {"enable_fp_fusion": True})
        except Exception as error:
            action = f"compile or launch `{kernel.__name__}` with Triton {triton.__version__}"
            raise gpu_failure(action, error) from error

    def _start(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        kernel[grid](*arguments, **constants)

    @gpu_failures("multiply with cuBLAS")
    def matmul(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply two float16 matrices with cuBLAS, into float32."""
        if self.is_dry:
            return
        if self.place.type == "cpu":  # where torch has no mixed types
            torch.mm(left.float(), right.float(), out=out)
        else:
            torch.mm(left, right, out_dtype=torch.float32, out=out)

    def autotune(
        self, work: str, configs: Mapping[str, AutotuneConfig], rows: int, error_of: ErrorOf
    ) -> AutotuneConfig:
        """The fastest config that does the work right. They are timed only the first time."""
        if configs and not self.tunes:
            return next(iter(configs.values()))
        if self.cached_result(work) not in configs:
            if self.is_dry:
                return partial(self._run_untuned, work, configs, error_of)
            self.cache_result(work, self._fastest(work, configs, rows, error_of))
        return configs[self.cached_result(work)]

    def _run_untuned(
        self, work: str, configs: Mapping[str, AutotuneConfig], error_of: ErrorOf, rows: int
    ) -> None:
        """Stands in for the config that a dry run cannot choose, and chooses it in a real run."""
        if not self._dry_run or self.cached_result(work) in configs:
            self.autotune(work, configs, rows, error_of)(rows)
        elif (work, rows) not in self._dry_run.untuned:
            self._dry_run.untuned.add((work, rows))
            for config in configs.values():
                with suppress(DeviceError):
                    config(rows)

    def _fastest(
        self, work: str, configs: Mapping[str, AutotuneConfig], rows: int, error_of: ErrorOf
    ) -> str:
        """The name of the fastest config that compiles, launches and passes its check."""
        times, failure = {}, f"the {self.name} has no kernel for the {work}; use --device cpu"
        for name, config in configs.items():
            try:
                times[name] = self._time(partial(config, rows))
            except DeviceError as error:
                failure = str(error)
        for name in sorted(times, key=times.__getitem__):
            try:
                self.require_close(f"{work}, by {name},", error_of(configs[name], rows))
                return name
            except DeviceError as error:
                failure = str(error)
        raise DeviceError(failure)

    def require_close(self, what: str, error: float) -> None:
        """Raise a `DeviceError` if a relative error is too large, or is NaN."""
        if not error <= TOLERANCE:
            raise DeviceError(
                f"on the {self.name}, the {what} is off by {error:.2g} of its size; "
                "use --device cpu, or another version of Triton"
            )

    def _time(self, run: Launches) -> float:
        """A measure of the GPU's time for a run, to compare with those of others."""
        if not self.is_gpu:
            return 0.0
        run()  # compiling, loading and starting cuBLAS must not be captured
        return milliseconds(run, self._tuning)

    def cached_result(self, key: str) -> str:
        """The autotune cache's entry, or an empty string."""
        if self._autotune_cache is None:
            self._autotune_cache = self._stored_cache()
        return self._autotune_cache.get(key, "")

    def cache_result(self, key: str, result: str) -> None:
        self._autotune_cache = self._stored_cache() | (self._autotune_cache or {}) | {key: result}
        with suppress(OSError):  # without a cache, the next start finds out again
            self._cache_path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._cache_path) as draft:
                draft.write_text(json.dumps(self._autotune_cache, indent=0))

    def _stored_cache(self) -> dict[str, str]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._cache_path.read_bytes()))
        return {}

    @cached_property
    def _cache_path(self) -> Path:
        """The file for this kind of GPU, and this version of Triton, torch and this back end."""
        sources = map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))
        setting = f"{self.name} {self.capability} {triton.__version__} {torch.__version__}"
        digest = hashlib.sha256(b"".join([setting.encode(), *sources])).hexdigest()
        return cache_folder() / "cuda" / f"{digest[:24]}.json"


@cache
def _repair_interpreter() -> None:
    """Make loops work in the interpreter of Triton 3.6 under NumPy 2.4 and later.

    It holds a scalar as an array of one number, which NumPy no longer takes for an `int`.
    """
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


@gpu_failures("start")
def current_device(index: int | None = None) -> CudaDevice:
    """The GPU of this index, or torch's current one. With `TRITON_INTERPRET=1`, a stand-in."""
    if triton.knobs.runtime.interpret:
        if triton.__version__.startswith("3.6."):
            _repair_interpreter()
        return CudaDevice("Triton's interpreter", HOPPER, 4, 227 << 10, torch.device("cpu"))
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
    shared_bytes = limits["max_shared_mem"]
    return CudaDevice(gpu.name, capability, gpu.multi_processor_count, shared_bytes, place)
