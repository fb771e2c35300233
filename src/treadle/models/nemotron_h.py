"""Nemotron-H: each layer is a Mamba-2 mixer, attention without positions, or an MLP."""

import math

import numpy as np

from treadle.graph import maths
from treadle.graph.maths import pick_groups, repeat
from treadle.graph.model import Model
from treadle.graph.ops import LinearAttention, Op
from treadle.models.attention import (
    FULL,
    decay_rates,
    group_size,
    layer_type,
    self_attention,
    state_head_size,
    time_steps,
)
from treadle.models.builder import ModelBuilder, split
from treadle.models.rope import NO_ROPE

_MAMBAS, _ATTENTIONS = ("M", "mamba", "linear_attention"), ("*", "attention", FULL)


def nemotron_h(net: ModelBuilder) -> Model:
    config = net.set_defaults(hidden_act="relu2", rms_norm_eps=1e-5, head_dim=128)
    config.require("mamba_hidden_act", "silu")
    config.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    kinds = config.get("layer_types") or list(str(config.get("hybrid_override_pattern", "")))
    if isinstance(kinds, list):
        config = net.config = config.with_settings(layer_types=kinds, num_hidden_layers=len(kinds))

    x = net.embedding()
    for index, layer in net.layers():
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        kind = layer_type(config, index, FULL, *_MAMBAS, *_ATTENTIONS, "-", "mlp")
        if kind in _MAMBAS:
            x = net.block(x + _mamba(net, f"{layer}.linear_attn", normed))
        elif kind in _ATTENTIONS:
            x = net.block(x + self_attention(net, f"{layer}.self_attn", normed, NO_ROPE))
        else:
            x = net.block(x + net.mlp(f"{layer}.mlp", normed, net.stored_width(f"{layer}.mlp")))
    return net.with_head(net.rms_norm("model.norm", x))


def _mamba(net: ModelBuilder, name: str, x: Op) -> Op:
    config = net.config
    heads, size = config.count("mamba_num_heads"), state_head_size(config, "mamba_head_dim")
    share = group_size(config, "n_groups", heads)
    key_size = state_head_size(config, "ssm_state_size")
    width, key_width = heads * size, heads // share * key_size

    widths = width, width + 2 * key_width, heads
    gates, joined, steps = split(net.linear(f"{name}.in_proj", x, sum(widths)), *widths)
    mixed = maths.silu(net.convolution(f"{name}.conv1d", joined, "conv_kernel", 4))
    values, *shared = split(mixed, width, key_width, key_width)
    keys, queries = (pick_groups(each, key_size, np.arange(heads) // share) for each in shared)
    steps = time_steps(net, name, steps)
    decays = repeat(maths.exp(steps * decay_rates(net, name, heads)), key_size)
    y: Op = LinearAttention(queries, keys, values * repeat(steps, size), decays, heads)
    y = (y + values * net.flat(f"{name}.D", heads).repeat(size)) * maths.silu(gates)
    normed = net.plain_norm(y, share * size) * net.flat(f"{name}.norm.weight", width)
    return net.linear(f"{name}.out_proj", normed, x.width)
