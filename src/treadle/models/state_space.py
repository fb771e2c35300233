"""What the gated delta rule and Mamba-2 have in common."""

import numpy as np

from treadle.graph.maths import softplus
from treadle.graph.ops import Op, Vector
from treadle.models.builder import MAX_HEAD_SIZE, Blocks
from treadle.models.config import Config, invalid


def head_size(config: Config, name: str) -> int:
    if (size := config.count(name)) > MAX_HEAD_SIZE:
        raise invalid(name, size, f"{MAX_HEAD_SIZE} or less")
    return size


def sharers(config: Config, name: str, heads: int) -> int:
    """How many of the heads share each of those that the setting counts."""
    if heads % config.count(name):
        raise invalid(name, config.get(name), f"a divisor of {heads}")
    return heads // config.count(name)


def time_steps(blocks: Blocks, name: str, x: Op) -> Op:
    return softplus(x + blocks.flat(f"{name}.dt_bias", x.width))


def decay_rates(blocks: Blocks, name: str, heads: int) -> Vector:
    """Each head's logarithm of its decay over a unit of time. GGUF files store just that."""
    if f"{name}.A" in blocks.weights:
        return blocks.flat(f"{name}.A", heads)
    return -np.exp(blocks.flat(f"{name}.A_log", heads))
