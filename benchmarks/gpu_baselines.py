"""The baselines of `gpu.py`, on random weights of the same shapes."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import triton
from gpu_treadle import BATCH, PREFILL

from treadle.load.plan import LoadPlan
from treadle.measure.synthetic import synthetic_checkpoint
from treadle.options import LoadOptions

_CACHE_TOKENS = 128


def replayed_seconds(run: Callable[[], object]) -> float:
    """The time of one call, as a CUDA graph."""
    return float(triton.testing.do_bench_cudagraph(run, rep=100, return_mode="median")) / 1e3


def is_installed(package: str) -> bool:
    if not find_spec(package):
        print(f"skipped: {package} is not installed")
    return bool(find_spec(package))


def time_matmuls(shape: str, make: Callable[[int, int], Callable[[Any], Any]], dtype: Any) -> None:
    """Only the layers' and head's matmuls, so a whole engine on these kernels would be slower."""
    plan = LoadPlan(synthetic_checkpoint(shape), LoadOptions(device="cuda", threads=1))
    matmuls = [(make(*op.matrix.shape), op.matrix.shape[1]) for op in plan.model.linears]
    for rows in (1, BATCH):
        x = {n: torch.randn(rows, n, dtype=dtype, device="cuda") for _, n in matmuls}
        seconds = replayed_seconds(lambda x=x: [matmul(x[n]) for matmul, n in matmuls])  # type: ignore[misc]
        print(f"decode, batch {rows}, matmuls alone: {rows / seconds:.0f} tokens/s")


def time_int4(shape: str, group: int = 32) -> None:
    def make(outputs: int, inputs: int) -> Callable[[Any], Any]:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes, 8)
        terms = torch.rand(inputs // group, outputs, 2, dtype=torch.bfloat16, device="cuda") / 100
        return lambda x: torch._weight_int4pack_mm(x, packed, group, terms)

    time_matmuls(shape, make, torch.bfloat16)


def time_exllamav3(shape: str, bits: int = 4) -> None:
    if not is_installed("exllamav3"):
        return
    from exllamav3.modules.quant.exl3 import LinearEXL3

    def make(outputs: int, inputs: int) -> Callable[[Any], Any]:
        size = inputs // 16, outputs // 16, 16 * bits
        trellis = torch.randint(-(2**15), 2**15, size, dtype=torch.int16, device="cuda")
        suh, svh = (torch.randn(n, dtype=torch.half, device="cuda") / 8 for n in (inputs, outputs))
        layer = LinearEXL3(None, inputs, outputs, suh=suh, svh=svh, trellis=trellis)
        return lambda x: layer.forward(x, {})

    time_matmuls(shape, make, torch.half)


def time_transformers(shape: str) -> None:
    """In bf16, with a static cache, and each decode step replayed as a CUDA graph."""
    if not is_installed("transformers"):
        return
    torch.set_grad_enabled(False)
    model = random_llama(synthetic_checkpoint(shape).config, "cuda")
    for batch in (1, BATCH):
        seconds = replayed_seconds(decode_step(model, batch))
        print(f"decode, batch {batch}: {batch / seconds:.0f} tokens/s")
    prompt = torch.randint(1000, (1, PREFILL), device="cuda")
    milliseconds = triton.testing.do_bench(
        lambda: model(prompt, logits_to_keep=1), rep=500, return_mode="median"
    )
    print(f"prefill of {PREFILL}: {1e3 * PREFILL / milliseconds:.0f} tokens/s")


def random_llama(config: dict[str, Any], device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()  # type: ignore[no-untyped-call]


def decode_step(model: Any, batch: int) -> Callable[[], Any]:
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=_CACHE_TOKENS)
    tokens = torch.ones(batch, 1, dtype=torch.long, device=model.device)
    # With a mask made in advance, nothing in a step waits for the GPU.
    mask = torch.ones(batch, 1, 1, _CACHE_TOKENS, dtype=torch.bool, device=model.device)
    inputs = {"attention_mask": mask, "position_ids": tokens, "past_key_values": cache}

    def step() -> Any:
        chosen = model(tokens, **inputs).logits.argmax(-1)
        for layer in cache.layers:  # or replays would run off the end of the cache
            layer.cumulative_length.zero_()  # type: ignore[union-attr]
        return chosen

    return step
