"""Qwen3-Next and Qwen3.5: the gated delta rule, with gated attention in every fourth layer."""

from collections.abc import Sequence

import numpy as np

from treadle.graph import maths
from treadle.graph.maths import pick_groups, repeat
from treadle.graph.model import Model
from treadle.graph.ops import LinearAttention, Op, Rope
from treadle.models.attention import (
    FULL,
    Heads,
    decay_rates,
    group_size,
    layer_type,
    self_attention,
    state_head_size,
    time_steps,
)
from treadle.models.builder import ModelBuilder, split
from treadle.models.config import Config
from treadle.models.moe import feed_forward
from treadle.models.rope import rope_from

LINEAR = "linear_attention"


def qwen3_5_text(net: ModelBuilder) -> Model:
    config = configure(net)
    rope = rope_from(config, Heads.from_config(config).size, partial_rotary=True)

    x = net.embedding()
    for index, layer in net.layers():
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        usual = LINEAR if (index + 1) % config.count("full_attention_interval", 4) else FULL
        if layer_type(config, index, usual, FULL, LINEAR) == FULL:
            y = gated_attention(net, f"{layer}.self_attn", normed, rope)
        else:
            y = _gated_delta(net, f"{layer}.linear_attn", normed)
        x = net.block(x + y)
        normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + feed_forward(net, f"{layer}.mlp", normed))
    return net.with_head(net.rms_norm("model.norm", x))


qwen3_5_moe_text = qwen3_next = qwen3_5_text


def configure(net: ModelBuilder) -> Config:
    return net.set_defaults(norms_add_one=True, head_dim=256, partial_rotary_factor=0.25)


def gated_attention(net: ModelBuilder, name: str, x: Op, rope: Rope) -> Op:
    return self_attention(net, name, x, rope, qk_norm=True, gated=True)


def _gated_delta(net: ModelBuilder, name: str, x: Op) -> Op:
    config = net.config
    heads = config.count("linear_num_value_heads")
    share = group_size(config, "linear_num_key_heads", heads)
    key_size = state_head_size(config, "linear_key_head_dim")
    value_size = state_head_size(config, "linear_value_head_dim")
    key_heads = heads // share
    key_width, value_width = key_heads * key_size, heads * value_size

    widths = {"in_proj_qkv": 2 * key_width + value_width, "in_proj_z": value_width}
    if f"{name}.in_proj_qkvz.weight" in net.weights:
        sizes = key_size, key_size, share * value_size, share * value_size
        whole = _regrouped(net, f"{name}.in_proj_qkvz", x, key_heads, sizes)
        joined, gates = split(whole, *widths.values())
    else:
        joined, gates = net.linears(name, "in_proj_qkv_z", x, widths)
    if f"{name}.in_proj_ba.weight" in net.weights:
        whole = _regrouped(net, f"{name}.in_proj_ba", x, key_heads, (share, share))
        rates, steps = split(whole, heads, heads)
    else:
        rates, steps = net.linears(name, "in_proj_b_a", x, {"in_proj_b": heads, "in_proj_a": heads})
    mixed = net.activation(net.convolution(f"{name}.conv1d", joined, "linear_conv_kernel_dim", 4))
    queries, keys, values = split(mixed, key_width, key_width, value_width)

    # GGUF files assign the value heads to the key heads round-robin.
    is_round_robin = config.flag("value_heads_in_turn", False)
    owners = np.arange(heads) % key_heads if is_round_robin else np.arange(heads) // share

    def unit(x: Op, length: float) -> Op:
        scaled = maths.rms_norm(x, 1e-6 / key_size, key_size) * (length * key_size**-0.5)
        return pick_groups(scaled, key_size, owners)

    queries, keys, rates = unit(queries, key_size**-0.5), unit(keys, 1), maths.sigmoid(rates)
    decays = maths.exp(time_steps(net, name, steps) * decay_rates(net, name, heads))
    written = values * repeat(rates, value_size)
    delta_b = keys * repeat(-decays * rates, key_size)
    y = LinearAttention(queries, keys, written, repeat(decays, key_size), heads, keys, delta_b)
    weight = np.resize(net.flat(f"{name}.norm.weight", value_size), value_width)
    gated = net.plain_norm(y, value_size) * weight * maths.silu(gates)
    return net.linear(f"{name}.out_proj", gated, x.width)


def _regrouped(net: ModelBuilder, name: str, x: Op, key_heads: int, sizes: Sequence[int]) -> Op:
    """A matmul with each of its parts in one piece. Qwen3-Next stores them head by head."""
    whole = net.linear(name, x, key_heads * sum(sizes))
    parts = np.hsplit(np.arange(whole.width).reshape(key_heads, -1), np.cumsum(sizes)[:-1])
    return pick_groups(whole, 1, np.concatenate(parts, None))
