"""What can be said of the machine and a model without loading it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle import machine
from treadle.backends import PAGE, backend_for
from treadle.backends.base import FULL, WINDOWED, window_of
from treadle.files import cache_folder
from treadle.graph import ops
from treadle.loading import Plan
from treadle.options import LoadOptions
from treadle.parallel.placing import Layout
from treadle.weights import StoredMatrix


def machine_facts(options: LoadOptions) -> dict[str, Any]:
    backend = backend_for(options.device)
    return backend.facts() | {
        "kernel_cache": str(cache_folder()),
        "threads": options.threads or machine.usable_cores(),
        "free_bytes": backend.free_memory(),
    }


def model_facts(plan: Plan) -> dict[str, Any]:
    *layers, head = plan.products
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
        "parameters": sum(matrix.size for matrix in ops.matrices(plan.graph)),
        "layer_bits_per_weight": _bits_per_weight(layers),
        "head_bits_per_weight": _bits_per_weight([head]),
        "length": plan.resources.length,
        "weight_bytes": plan.footprint.weights,
        **(paged if plan.footprint.pages[FULL] else {}),
        **(windowed if plan.footprint.pages[WINDOWED] else {}),
        **(recurrent if plan.footprint.state else {}),
        "needed_bytes": plan.needed_bytes,
        "fits": plan.fits,
    }


def placement_facts(plan: Plan) -> dict[str, Any]:
    """Nothing, unless the options divide the model."""
    layout = plan.layout
    if not layout.parts:
        return {}
    sent = sum(
        4
        * (op.route.chosen if op.route else 1)
        * len(range(*op.edges[op.rank : op.rank + 2]))
        * len(set(op.receivers) - {op.rank})
        for share in layout.shares
        for op in ops.exchanges(share.graph)
    )
    return {
        "chunk_size": plan.resources.rows,
        "exchanges_per_token": len(ops.exchanges(layout.shares[0].graph)),
        "exchanged_bytes_per_token": sent,
        "devices": [_device_facts(plan, rank) for rank in range(len(layout.shares))],
    }


def _device_facts(plan: Plan, rank: int) -> dict[str, Any]:
    layout, share = plan.layout, plan.layout.shares[rank]
    return {
        "device": share.device.name,
        "holds": _holdings(layout, rank),
        "weight_bytes": share.footprint.weights,
        "cache_bytes": layout.sizing.cache_bytes(share.footprint),
        "working_bytes": share.footprint.working,
        "needed_bytes": share.needed_bytes,
        "free_bytes": share.device.free_bytes,
    }


def _holdings(layout: Layout, rank: int) -> str:
    pairs = zip(layout.parts, layout.placement, strict=True)
    own = [(part.role, shares[rank]) for part, shares in pairs if shares[rank]]
    counts, totals = Counter(role for role, _ in own), Counter(part.role for part in layout.parts)
    names = {"block": "{} of {} blocks", "experts": "the experts of {} of {} layers"}
    listed = ", ".join(
        names.get(role, f"the {role}").format(n, totals[role]) for role, n in counts.items()
    )
    fraction = min((share for _, share in own), default=1)
    return f"{fraction:.0%} of {listed}" if fraction < 1 else listed or "nothing"


def _bits_per_weight(matrices: Sequence[StoredMatrix]) -> float:
    return 8 * sum(matrix.nbytes for matrix in matrices) / sum(matrix.size for matrix in matrices)
