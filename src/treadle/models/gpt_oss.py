"""gpt-oss: attention with sinks, sliding in every other layer, and clamped experts."""

from functools import partial

import numpy as np

from treadle.graph.maths import maximum, minimum, pick_groups, sigmoid
from treadle.graph.model import Model
from treadle.graph.ops import Attention, Op
from treadle.models.attention import FULL, SLIDING, Heads, layer_type, self_attention, window_of
from treadle.models.builder import ModelBuilder
from treadle.models.moe import Experts, softmax_router
from treadle.models.rope import rope_from

_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def gpt_oss(net: ModelBuilder) -> Model:
    config = net.set_defaults(rope_theta=150000, rms_norm_eps=1e-5, head_dim=64, sliding_window=128)
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = net.config = config.with_settings(rope_parameters=_YARN)
    heads = Heads.from_config(config)
    rope = rope_from(config, heads.size)

    x = net.embedding()
    for index, layer in net.layers():
        window = window_of(config, layer_type(config, index, FULL if index % 2 else SLIDING))
        attend = partial(Attention, sinks=net.flat(f"{layer}.self_attn.sinks", heads.queries))
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        attended = self_attention(net, f"{layer}.self_attn", normed, rope, window, attend=attend)
        x = net.block(x + attended)
        normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + _moe(net, f"{layer}.mlp", normed))
    return net.with_head(net.rms_norm("model.norm", x))


def _moe(net: ModelBuilder, name: str, x: Op) -> Op:
    config = net.config
    experts = Experts(net, f"{name}.experts", softmax_router(net, name, x))
    width, limit = config.count("intermediate_size"), config.number("swiglu_limit", 7)
    if f"{experts.name}.gate_up_proj" in net.weights:  # here, their features alternate
        both = experts.linear("gate_up_proj", x, 2 * width)
        gate, up = (pick_groups(both, 1, 2 * np.arange(width) + n) for n in (0, 1))
    else:
        gate, up = experts.gate_and_up(x, width)
    gate, up = minimum(gate, limit), maximum(minimum(up, limit), -limit)
    hidden = gate * sigmoid(gate * config.number("swiglu_alpha", 1.702)) * (up + 1)
    return experts.finish(hidden, x.width)
