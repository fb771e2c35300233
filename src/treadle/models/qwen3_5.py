"""Qwen3-Next and Qwen3.5: the gated delta rule, with gated attention in every fourth layer."""

from collections.abc import Sequence

import numpy as np

from treadle.graph import maths
from treadle.graph.maths import pick_groups, repeat
from treadle.graph.ops import Attention, LinearAttention, Op, Rope
from treadle.models.attention import FULL, Heads, layer_type, project
from treadle.models.builder import Blocks, split
from treadle.models.config import Config
from treadle.models.moe import feed_forward
from treadle.models.rope import rope_from
from treadle.models.state_space import decay_rates, head_size, sharers, time_steps
from treadle.weights import Weights

LINEAR = "linear_attention"


def qwen3_5_text(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(norms_add_one=True, head_dim=256, partial_rotary_factor=0.25)
    blocks, heads = Blocks(config, weights), Heads.from_config(config)
    rope = rope_from(config, heads.size, partial_rotary=True)

    embedding = blocks.embedding()
    x: Op = embedding
    for index, layer in blocks.layers():
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        usual = LINEAR if (index + 1) % config.count("full_attention_interval", 4) else FULL
        if layer_type(config, index, usual, FULL, LINEAR) == FULL:
            x = x + _gated_attention(blocks, f"{layer}.self_attn", normed, heads, rope)
        else:
            x = x + _gated_delta(blocks, f"{layer}.linear_attn", normed)
        normed = blocks.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = x + feed_forward(blocks, f"{layer}.mlp", normed)
    return blocks.head(blocks.rms_norm("model.norm", x), embedding)


qwen3_5_moe_text = qwen3_next = qwen3_5_text


def _gated_attention(blocks: Blocks, name: str, x: Op, heads: Heads, rope: Rope) -> Op:
    pairs, keys, values = project(blocks, name, x, heads, gates=True)
    queries, gates = (
        pick_groups(pairs, heads.size, 2 * np.arange(heads.queries) + n) for n in (0, 1)
    )
    queries = blocks.rms_norm(f"{name}.q_norm", queries, heads.size)
    keys = blocks.rms_norm(f"{name}.k_norm", keys, heads.size)
    mixed = Attention(queries, keys, values, heads.size, rope)
    return blocks.linear(f"{name}.o_proj", mixed * maths.sigmoid(gates), x.width)


def _gated_delta(blocks: Blocks, name: str, x: Op) -> Op:
    config = blocks.config
    heads = config.count("linear_num_value_heads")
    share = sharers(config, "linear_num_key_heads", heads)
    key_size, value_size = (head_size(config, f"linear_{n}_head_dim") for n in ("key", "value"))
    key_width, value_width = heads // share * key_size, heads * value_size

    sizes = key_size, key_size, share * value_size, share * value_size
    if f"{name}.in_proj_qkvz.weight" in blocks.weights:
        joined, gates = split(
            _regrouped(blocks, f"{name}.in_proj_qkvz", x, heads // share, sizes),
            2 * key_width + value_width,
            value_width,
        )
    else:
        widths = {"in_proj_qkv": 2 * key_width + value_width, "in_proj_z": value_width}
        joined, gates = blocks.linears(name, "in_proj_qkv_z", x, widths)
    if f"{name}.in_proj_ba.weight" in blocks.weights:
        rates, steps = split(
            _regrouped(blocks, f"{name}.in_proj_ba", x, heads // share, (share, share)),
            heads,
            heads,
        )
    else:
        rates, steps = blocks.linears(
            name, "in_proj_b_a", x, {"in_proj_b": heads, "in_proj_a": heads}
        )
    mixed = blocks.activation(
        blocks.convolution(f"{name}.conv1d", joined, "linear_conv_kernel_dim", 4)
    )
    queries, keys, values = split(mixed, key_width, key_width, value_width)

    # GGUF files deal the value heads out to the key heads in turn.
    is_dealt = config.flag("value_heads_in_turn", False)
    owners = np.arange(heads) % (heads // share) if is_dealt else np.arange(heads) // share

    def unit(x: Op, length: float) -> Op:
        scaled = maths.rms_norm(x, 1e-6 / key_size, key_size) * (length * key_size**-0.5)
        return pick_groups(scaled, key_size, owners)

    queries, keys, rates = unit(queries, key_size**-0.5), unit(keys, 1), maths.sigmoid(rates)
    decays = maths.exp(time_steps(blocks, name, steps) * decay_rates(blocks, name, heads))
    written, delta_b = (
        values * repeat(rates, value_size),
        keys * repeat(-decays * rates, key_size),
    )
    y = LinearAttention(queries, keys, written, repeat(decays, key_size), heads, keys, delta_b)
    weight = np.resize(blocks.flat(f"{name}.norm.weight", value_size), value_width)
    gated = blocks.plain_norm(y, value_size) * weight * maths.silu(gates)
    return blocks.linear(f"{name}.out_proj", gated, x.width)


def _regrouped(blocks: Blocks, name: str, x: Op, key_heads: int, sizes: Sequence[int]) -> Op:
    """Qwen3-Next stores a product's parts for one key head after another. This joins each part."""
    whole = blocks.linear(name, x, key_heads * sum(sizes))
    parts = np.hsplit(np.arange(whole.width).reshape(key_heads, -1), np.cumsum(sizes)[:-1])
    return pick_groups(whole, 1, np.concatenate(parts, None))
