"""Facts: named values that describe the machine, or a model that need not be loaded.

Their names are the keys of `--json`, and `print_facts` shows them to people.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.backends import PAGE, backend_for
from treadle.backends.kv_cache import FULL, WINDOWED, window_of
from treadle.graph import ops
from treadle.load.placement import DeviceMap, Role
from treadle.load.plan import LoadPlan
from treadle.load.vision import FoundTower
from treadle.options import LoadOptions
from treadle.util import machine
from treadle.util.files import cache_folder
from treadle.weights import StoredMatrix

_ROLES: dict[Role, str] = {
    "embedding": "the embedding",
    "block": "{} of {} blocks",
    "experts": "the experts of {} of {} layers",
    "head": "the head",
}


def machine_facts(options: LoadOptions) -> dict[str, Any]:
    """The processor, the kernels chosen for it, the threads and the free memory."""
    backend = backend_for(options.device)
    return backend.facts() | {
        "kernel_cache": str(cache_folder()),
        "threads": options.threads or machine.usable_cores(),
        "free_bytes": backend.free_memory(),
    }


def model_facts(plan: LoadPlan) -> dict[str, Any]:
    """A model's size and precision, and the memory for its weights, KV cache and states."""
    head = plan.model.head.matrix
    layers = [op.matrix for op in plan.model.linears if op is not plan.model.head]
    paged = {
        "cache_size": plan.resources.pages[FULL] * PAGE,
        "cache_bytes_per_token": plan.footprint.pages[FULL] // PAGE,
    }
    windowed = {
        "window": window_of(plan.graph),
        "window_bytes_per_token": plan.footprint.pages[WINDOWED] // PAGE,
    }
    recurrent = {"states": plan.resources.states - 1, "bytes_per_state": plan.footprint.state}
    return {
        "architecture": plan.config.get("model_type"),
        **({"task": plan.task} if plan.pooling else {}),
        "parameters": sum(matrix.size for matrix in ops.matrices(plan.graph)),
        "layer_bits_per_weight": _bits_per_weight(layers),
        "head_bits_per_weight": _bits_per_weight([head]),
        "length": plan.resources.length,
        "weight_bytes": plan.footprint.weights,
        **(paged if plan.footprint.pages[FULL] else {}),
        **(windowed if plan.footprint.pages[WINDOWED] else {}),
        **(recurrent if plan.footprint.state else {}),
        **({"draft_head": plan.head_status} if plan.head_status else {}),
        **(_vision_facts(plan.tower) if plan.tower else {}),
        "needed_bytes": plan.needed_bytes,
        "fits": plan.fits,
    }


def _vision_facts(tower: FoundTower) -> dict[str, Any]:
    """Its type and file, and its size as stored. No other figure counts it."""
    spans = tower.checkpoint.stored
    files = ", ".join(sorted({span.path.name for span in spans}))
    return {
        "vision_tower": f"{tower.checkpoint.config['model_type']}, in {files}",
        "vision_tower_bytes": sum(span.size for span in spans),
    }


def placement_facts(plan: LoadPlan) -> dict[str, Any]:
    """What each device would hold and send. Empty unless the options divide the model."""
    device_map = plan.device_map
    if not device_map.parts:
        return {}
    all_gathers = [ops.all_gathers(share.graph) for share in device_map.shares]
    return {
        "chunk_size": plan.resources.rows,
        "exchanges_per_token": len(all_gathers[0]),
        "exchanged_bytes_per_token": sum(_sent_bytes(op) for own in all_gathers for op in own),
        "devices": [_device_facts(device_map, rank) for rank in range(len(device_map.shares))],
    }


def _sent_bytes(op: ops.AllGather) -> int:
    """What a rank sends to the others for one token: in float32, or float16 around a ring."""
    if isinstance(op, ops.AllReduce):
        ranks = len(op.receivers)
        return 2 * 2 * (ranks - 1) * op.width // ranks
    rows = op.router.top_k if op.router else 1
    width = op.edges[op.rank + 1] - op.edges[op.rank]
    return 4 * rows * width * len(set(op.receivers) - {op.rank})


def _device_facts(device_map: DeviceMap, rank: int) -> dict[str, Any]:
    share = device_map.shares[rank]
    return {
        "device": share.device.name,
        "holds": _holdings(device_map, rank),
        "weight_bytes": share.footprint.weights,
        "cache_bytes": device_map.sizing.cache_bytes(share.footprint),
        "working_bytes": share.footprint.working,
        "needed_bytes": share.needed_bytes,
        "free_bytes": share.device.free_bytes,
    }


def _holdings(device_map: DeviceMap, rank: int) -> str:
    """The parts that a rank holds, in words. It has the same share of each of them."""
    shares = [each[rank] for each in device_map.placement]
    totals = Counter(part.role for part in device_map.parts)
    own = Counter(part.role for part, share in zip(device_map.parts, shares, strict=True) if share)
    listed = ", ".join(name.format(own[r], totals[r]) for r, name in _ROLES.items() if own[r])
    return f"{max(shares):.0%} of {listed}" if 0 < max(shares) < 1 else listed or "nothing"


def _bits_per_weight(matrices: Sequence[StoredMatrix]) -> float:
    return 8 * sum(matrix.nbytes for matrix in matrices) / sum(matrix.size for matrix in matrices)


def print_facts(facts: dict[str, Any]) -> None:
    """Print a line for each fact, with its name in words and its value in readable units."""
    rows = dict(_label_and_text(name, value) for name, value in facts.items())
    width = max(map(len, rows))
    for label, text in rows.items():
        print(f"{label:{width}}  {text}", flush=True)


def _label_and_text(name: str, value: Any) -> tuple[str, str]:
    label = name.replace("_", " ").replace("gb per second", "GB/s")
    if "bytes" in label:
        from rich.filesize import decimal

        return label.replace("bytes", "memory"), decimal(value)
    if isinstance(value, bool):
        return label, "yes" if value else "no"
    return label, format(value, {float: ".2f", int: ","}.get(type(value), ""))
