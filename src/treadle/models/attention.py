"""Grouped-query attention, and the settings that say which layers look how far back."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph.ops import Attention, Op, Rope
from treadle.models.builder import MAX_HEAD_SIZE, Blocks
from treadle.models.config import Config, invalid

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Heads:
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
    """From `layer_types` if there is that list. `usual` is what the family's own rule gives."""
    kinds = config.get("layer_types")
    if kinds is None:
        return usual
    allowed = others or (FULL, SLIDING)
    if not isinstance(kinds, list) or index >= len(kinds) or kinds[index] not in allowed:
        raise invalid("layer_types", kinds, f"one of {', '.join(allowed)} for each layer")
    return str(kinds[index])


def window_of(config: Config, kind: str) -> int:
    """0 for all tokens, which is also what a window as long as the longest sequence sees."""
    if kind != SLIDING or not config.get("sliding_window"):
        return 0
    window = config.count("sliding_window")
    return window if window < config.length else 0


def project(blocks: Blocks, name: str, x: Op, heads: Heads, gates: bool = False) -> list[Op]:
    """Queries, keys and values. With `gates`, each query is followed by its gate."""
    widths = {
        "q_proj": heads.queries * heads.size * (1 + gates),
        "k_proj": heads.kv * heads.size,
        "v_proj": heads.kv * heads.size,
    }
    return blocks.linears(name, "qkv_proj", x, widths, blocks.config.flag("attention_bias", False))


def self_attention(
    blocks: Blocks,
    name: str,
    x: Op,
    rope: Rope,
    window: int = 0,
    norms: bool = False,
    attend: Callable[..., Op] = Attention,
) -> Op:
    """`norms` normalizes each head's query and key."""
    heads = Heads.from_config(blocks.config)
    queries, keys, values = project(blocks, name, x, heads)
    if norms:
        queries = blocks.rms_norm(f"{name}.q_norm", queries, heads.size)
        keys = blocks.rms_norm(f"{name}.k_norm", keys, heads.size)
    mixed = attend(queries, keys, values, heads.size, rope, window)
    return blocks.linear(f"{name}.o_proj", mixed, x.width)
