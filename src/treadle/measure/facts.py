"""What can be said of the machine and a model without loading it."""

from collections.abc import Sequence
from typing import Any

from treadle import machine
from treadle.backends import PAGE, backend_for
from treadle.backends.base import FULL, WINDOWED, window_of
from treadle.files import cache_folder
from treadle.graph import ops
from treadle.loading import Plan
from treadle.options import LoadOptions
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


def _bits_per_weight(matrices: Sequence[StoredMatrix]) -> float:
    return 8 * sum(matrix.nbytes for matrix in matrices) / sum(matrix.size for matrix in matrices)
