"""The CUDA back end."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from treadle.backends.base import DeviceBackend, Footprint, Outcomes, Resources, SampleSpec
from treadle.backends.batch import ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.backends.cuda.check import check_kernels
from treadle.backends.cuda.device import current_device
from treadle.backends.cuda.failures import gpu_failures
from treadle.backends.cuda.kv_cache import cache_layouts, layer_halves, rows_and_scales
from treadle.backends.cuda.program import working_bytes
from treadle.backends.cuda.runner import CudaRunner, packed_matrices
from treadle.backends.draft_head import DRAFT_ROWS
from treadle.backends.kv_cache import kind_of, page_layout, state_layout
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.passes import optimize_all

_RESERVE = 600_000_000  # bytes for autotuning, cuBLAS, CUDA graphs and the kernels' own code
_INTERPRETERS = 4  # stand in for this many GPUs


class CudaBackend(DeviceBackend):
    """The back end for one NVIDIA GPU. It checks its kernels, and `CudaRunner` runs its steps."""

    page_format = "cuda-1"
    has_sampler = True
    default_rows, is_gpu = 4096, True

    @gpu_failures("load the model")
    def __init__(
        self,
        logits: Op,
        resources: Resources,
        communicator: Communicator | None = None,
        heads: Sequence[Op] = (),
    ) -> None:
        super().__init__(logits, resources)
        graph, *heads = optimize_all(logits, *heads)
        self._device = current_device(resources.gpu)
        self._layers = ops.attention_layers(graph)
        self._shares, _ = page_layout(graph, layer_halves)
        try:
            # Tensors made in the caller's inference mode could be written only in that mode.
            with self._device.selected(), torch.inference_mode(False):
                if self._device.is_gpu:
                    for each in graph, *heads:
                        check_kernels(each, self._device, resources)
                    self._device.release()
                self._runner = CudaRunner(graph, self._device, resources, communicator, heads)
                if self._device.is_gpu:  # torch keeps what packing took, and CUDA graphs need room
                    self._device.release()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the tensors made so far
            self._device.release()
            raise
        # Other ranks would have no tokens, and a draft head's features would be overwritten.
        self.runs_ahead = resources.graphs and not (communicator or heads)

    @staticmethod
    def footprint(
        logits: Op, rows: int, outputs: int, length: int, heads: Sequence[Op] = ()
    ) -> Footprint:
        graph, *_ = graphs = optimize_all(logits, *heads)
        # Only the model's graph counts RoPE's tables, which a head's graphs share.
        working = working_bytes(graph, rows, outputs, length) + _RESERVE
        working += sum(working_bytes(head, DRAFT_ROWS, DRAFT_ROWS, 0) for head in graphs[1:])
        weights = sum(matrix.nbytes for matrix in packed_matrices(*graphs))
        pages = [2 * halves for halves in page_layout(graph, layer_halves)[1]]
        return Footprint(weights, pages, 4 * state_layout(graph)[1], working)

    @staticmethod
    def free_memory(gpu: int | None = None) -> int:
        return current_device(gpu).free_memory()

    @staticmethod
    @gpu_failures("start")
    def gpu_count() -> int:
        return _INTERPRETERS if triton.knobs.runtime.interpret else torch.cuda.device_count()

    @staticmethod
    def facts() -> dict[str, Any]:
        device = current_device()
        kernels = f"Triton {triton.__version__}, sm_{device.capability}"
        return {"processor": device.name, "kernels": kernels}

    @classmethod
    @gpu_failures("copy memory")
    def read_bandwidth(cls, threads: int) -> float:
        """The bytes a second of a copy on the GPU, counting those read and those written."""
        device = current_device()
        if not device.is_gpu:
            return super().read_bandwidth(threads)
        size = min(1 << 30, device.free_memory() // 4)
        source = torch.randint(256, (size,), dtype=torch.uint8, device=device.place)
        target = torch.empty_like(source)
        milliseconds = triton.testing.do_bench(lambda: target.copy_(source), return_mode="median")
        source = target = torch.empty(0)
        torch.cuda.empty_cache()
        return float(2e3 * size / milliseconds)

    @gpu_failures("run the model")
    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._runner.step(batch)

    @gpu_failures("run the model")
    def sample(
        self, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec | None]
    ) -> Outcomes:
        return self._runner.sample(batch, specs, self.following)

    @property
    def is_ahead(self) -> bool:
        return self._runner.is_ahead

    @gpu_failures("warm up")
    def warmup(self) -> None:
        if not triton.knobs.runtime.interpret:
            self._runner.warmup()

    @gpu_failures("run the draft head")
    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._runner.step_head(graph, batch)

    @gpu_failures("copy memory")
    def last_columns(self, outputs: int, count: int) -> NDArray[np.float32]:
        return self._runner.last_columns(outputs, count)

    def random_page(self, kind: int, rng: np.random.Generator) -> NDArray[np.float16]:
        halves = self._runner.caches[kind].shape[1]
        return rng.standard_normal(halves, np.float32).astype(np.float16)

    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        for layer in self._layers:
            if kind_of(layer) == kind:
                for layout in cache_layouts(layer):
                    for part in rows_and_scales(layer, layout, page[None, self._shares[layer]]):
                        part[:, :, kept:] = 0

    # Page by page, as the GPU may have no room for a second copy of a long sequence.
    @gpu_failures("copy memory")
    def read_pages(self, kind: int, pages: Sequence[int]) -> NDArray[Any]:
        cache = self._runner.caches[kind]
        content = np.empty((len(pages), cache.shape[1]), np.float16)
        for page, target in zip(pages, content, strict=True):
            torch.from_numpy(target).copy_(cache[page])
        return content

    @gpu_failures("copy memory")
    def write_pages(self, kind: int, pages: Sequence[int], content: NDArray[Any]) -> None:
        self._runner.drop_step_ahead()
        sources = torch.from_numpy(content).expand(len(pages), -1)
        for page, source in zip(pages, sources, strict=True):
            self._runner.caches[kind][page].copy_(source)

    @gpu_failures("copy memory")
    def copy_page(self, kind: int, source: int, target: int) -> None:
        self._runner.drop_step_ahead(on_page=(kind, target))
        cache = self._runner.caches[kind]
        cache[target] = cache[source]

    @gpu_failures("copy memory")
    def read_state(self, slot: int) -> NDArray[np.float32]:
        return np.array(self._runner.states[slot].cpu().numpy())

    @gpu_failures("copy memory")
    def write_state(self, slot: int, content: NDArray[np.float32]) -> None:
        self._runner.drop_step_ahead()
        self._runner.states[slot].copy_(torch.from_numpy(content))

    def close(self) -> None:
        with suppress(RuntimeError):  # a GPU that has failed fails every later call
            self._device.wait()  # a step launched ahead may still be running
        del self._runner
        self._device.release()
