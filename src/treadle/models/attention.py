"""Attention layers: GQA, sliding windows, and what the gated delta rule and Mamba-2 share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treadle.graph.maths import pick_groups, sigmoid, softplus
from treadle.graph.ops import Attention, EncoderAttention, Op, Rope, Vector
from treadle.models.builder import MAX_HEAD_SIZE, ModelBuilder
from treadle.models.config import Config, invalid

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Heads:
    """A GQA layer's heads: how many query and KV heads there are, and the size of each."""

    queries: int
    kv: int
    size: int

    @classmethod
    def from_config(cls, config: Config) -> "Heads":
        queries = config.count("num_attention_heads")
        kv = config.count("num_key_value_heads", queries)
        size = config.count("head_dim", config.count("hidden_size") // queries)
        if queries % kv:
            raise invalid("num_key_value_heads", kv, f"a divisor of {queries}")
        if size > MAX_HEAD_SIZE or size % 2:
            raise invalid("head_dim", size, f"an even number up to {MAX_HEAD_SIZE}")
        return cls(queries, kv, size)


def layer_type(config: Config, index: int, usual: str, *others: str) -> str:
    """A layer's type, from the config's `layer_types` if it has them, or else `usual`."""
    kinds = config.get("layer_types")
    if kinds is None:
        return usual
    allowed = others or (FULL, SLIDING)
    if not isinstance(kinds, list) or index >= len(kinds) or kinds[index] not in allowed:
        raise invalid("layer_types", kinds, f"one of {', '.join(allowed)} for each layer")
    return str(kinds[index])


def window_of(config: Config, kind: str, sides: int = 1) -> int:
    """A layer's sliding window, or 0 if it sees all tokens of even the longest sequence."""
    if kind != SLIDING or not config.get("sliding_window"):
        return 0
    window = config.count("sliding_window")
    return window if window < sides * config.length else 0


def bidirectional(
    queries: Op, keys: Op, values: Op, size: int, rope: Rope, window: int, scale: float = 0
) -> Op:
    """An encoder's `attend`. Half of the window lies on either side of a token."""
    if window == 1:
        raise invalid("the sliding window", window, "2 or more")
    return EncoderAttention(queries, keys, values, size, rope, window // 2, scale)


def self_attention(
    net: ModelBuilder,
    name: str,
    x: Op,
    rope: Rope,
    window: int = 0,
    qk_norm: bool = False,
    attend: Callable[..., Op] = Attention,
    gated: bool = False,
    width: int = 0,
) -> Op:
    """A GQA layer with its projections.

    `qk_norm` normalizes each head's query and key. With `gated`, each head's query is followed by a
    gate for its result. The layer's result has this `width`, or else that of x.
    """
    heads = Heads.from_config(net.config)
    q_width, kv_width = heads.queries * heads.size, heads.kv * heads.size
    widths = {"q_proj": 2 * q_width if gated else q_width, "k_proj": kv_width, "v_proj": kv_width}
    biased = net.config.flag("attention_bias", False)
    queries, keys, values = net.linears(name, "qkv_proj", x, widths, biased)
    if gated:
        evens = 2 * np.arange(heads.queries)
        queries, gates = [pick_groups(queries, heads.size, evens + n) for n in (0, 1)]
    if qk_norm:
        queries = net.rms_norm(f"{name}.q_norm", queries, heads.size)
        keys = net.rms_norm(f"{name}.k_norm", keys, heads.size)
    mixed = attend(queries, keys, values, heads.size, rope, window)
    mixed = mixed * sigmoid(gates) if gated else mixed
    return net.linear(f"{name}.o_proj", mixed, width or x.width)


def state_head_size(config: Config, name: str) -> int:
    """The setting for the size of a linear attention's heads."""
    if (size := config.count(name)) > MAX_HEAD_SIZE:
        raise invalid(name, size, f"{MAX_HEAD_SIZE} or less")
    return size


def group_size(config: Config, name: str, heads: int) -> int:
    """How many of the heads share each of those that the setting counts."""
    if heads % config.count(name):
        raise invalid(name, config.get(name), f"a divisor of {heads}")
    return heads // config.count(name)


def time_steps(net: ModelBuilder, name: str, x: Op) -> Op:
    """Each head's time step, which Mamba calls delta."""
    return softplus(x + net.flat(f"{name}.dt_bias", x.width))


def decay_rates(net: ModelBuilder, name: str, heads: int) -> Vector:
    """Each head's logarithm of its decay over a unit of time. GGUF files store just that."""
    if f"{name}.A" in net.weights:
        return net.flat(f"{name}.A", heads)
    return -np.exp(net.flat(f"{name}.A_log", heads))
