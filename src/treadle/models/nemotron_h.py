"""Nemotron-H: each layer is a Mamba-2 mixer, attention without positions, or an MLP."""

import math

import numpy as np

from treadle.graph import maths
from treadle.graph.maths import pick_groups, repeat
from treadle.graph.ops import LinearAttention, Op
from treadle.models.attention import FULL, layer_type, self_attention
from treadle.models.builder import Blocks, split
from treadle.models.config import Config
from treadle.models.rope import NO_ROPE
from treadle.models.state_space import decay_rates, head_size, sharers, time_steps
from treadle.weights import Weights

_MAMBAS, _ATTENTIONS = ("M", "mamba", "linear_attention"), ("*", "attention", FULL)


def nemotron_h(config: Config, weights: Weights) -> Op:
    config.require("mamba_hidden_act", "silu")
    config.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    kinds = config.get("layer_types") or list(str(config.get("hybrid_override_pattern", "")))
    config = config.with_defaults(hidden_act="relu2", rms_norm_eps=1e-5, head_dim=128)
    if isinstance(kinds, list):
        config = config.with_settings(layer_types=kinds, num_hidden_layers=len(kinds))
    blocks = Blocks(config, weights)

    embedding = blocks.embedding()
    x: Op = embedding
    for index, layer in blocks.layers():
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        kind = layer_type(config, index, FULL, *_MAMBAS, *_ATTENTIONS, "-", "mlp")
        if kind in _MAMBAS:
            x = x + _mamba(blocks, f"{layer}.linear_attn", normed)
        elif kind in _ATTENTIONS:
            x = x + self_attention(blocks, f"{layer}.self_attn", normed, NO_ROPE)
        else:
            x = x + blocks.mlp(f"{layer}.mlp", normed, blocks.stored_width(f"{layer}.mlp"))
    return blocks.head(blocks.rms_norm("model.norm", x), embedding)


def _mamba(blocks: Blocks, name: str, x: Op) -> Op:
    config = blocks.config
    heads, size = config.count("mamba_num_heads"), head_size(config, "mamba_head_dim")
    share, key_size = sharers(config, "n_groups", heads), head_size(config, "ssm_state_size")
    width, key_width = heads * size, heads // share * key_size

    widths = width, width + 2 * key_width, heads
    gates, joined, steps = split(blocks.linear(f"{name}.in_proj", x, sum(widths)), *widths)
    mixed = maths.silu(blocks.convolution(f"{name}.conv1d", joined, "conv_kernel", 4))
    values, *shared = split(mixed, width, key_width, key_width)
    keys, queries = (pick_groups(each, key_size, np.arange(heads) // share) for each in shared)
    steps = time_steps(blocks, name, steps)
    decays = repeat(maths.exp(steps * decay_rates(blocks, name, heads)), key_size)
    y: Op = LinearAttention(queries, keys, values * repeat(steps, size), decays, heads)
    y = (y + values * blocks.flat(f"{name}.D", heads).repeat(size)) * maths.silu(gates)
    normed = blocks.plain_norm(y, share * size) * blocks.flat(f"{name}.norm.weight", width)
    return blocks.linear(f"{name}.out_proj", normed, x.width)
