"""DeepSeek-V3: multi-head latent attention (MLA), and a mixture of experts."""

from copy import copy

import numpy as np

from treadle.graph.model import Model
from treadle.graph.ops import Attention, Concat, Gather, Linear, Op, Rope
from treadle.models.builder import MAX_HEAD_SIZE, ModelBuilder, split
from treadle.models.config import Config, invalid
from treadle.models.moe import feed_forward
from treadle.models.rope import rope_from, yarn_score_factor

_MAX_ROPE_SIZE = 64


def configure(net: ModelBuilder) -> Config:
    config = net.set_defaults(routed_scaling_factor=2.5, n_group=8, topk_group=4)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    for name, most in ("kv_lora_rank", MAX_HEAD_SIZE), ("qk_rope_head_dim", _MAX_ROPE_SIZE):
        if (size := config.count(name)) > most or size % 2:
            raise invalid(name, size, f"an even number up to {most}")
    return config


def deepseek_v3(net: ModelBuilder) -> Model:
    config = configure(net)
    rope = rope_from(config, config.count("qk_rope_head_dim"))

    x = net.embedding()
    for _, layer in net.layers():
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        x = net.block(x + latent_attention(net, f"{layer}.self_attn", normed, rope))
        normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + feed_forward(net, f"{layer}.mlp", normed))
    return net.with_head(net.rms_norm("model.norm", x))


def latent_attention(net: ModelBuilder, name: str, x: Op, rope: Rope) -> Op:
    """MLA: all heads attend to one latent row a token, so only that is cached.

    The matrices that would expand it to each head's keys and values are absorbed: they apply to the
    queries and the results instead.
    """
    config, net = net.config, copy(net)
    net.config = config.with_settings(rms_norm_eps=1e-6)  # whatever the other norms have
    heads, latent_size = config.count("num_attention_heads"), config.count("kv_lora_rank")
    nope_size, rope_size = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    is_paired = config.flag("rope_interleave", True)
    halves = np.arange(rope_size).reshape(-1, 2).T.ravel() if is_paired else np.arange(rope_size)

    def by_head(part: str, x: Op, size: int) -> Op:
        matrix = net.weights.matrix(f"{name}.{part}.weight", heads * size, x.width // heads)
        return Linear(x, matrix, blocks=heads)

    both = net.linear(f"{name}.kv_a_proj_with_mqa", x, latent_size + rope_size)
    latent, rope_key = split(both, latent_size, rope_size)
    latent = net.rms_norm(f"{name}.kv_a_layernorm", latent)
    keys = Concat(Gather(rope_key, halves), latent)

    if config.get("q_lora_rank"):
        narrow = net.linear(f"{name}.q_a_proj", x, config.count("q_lora_rank"))
        normed = net.rms_norm(f"{name}.q_a_layernorm", narrow)
        queries: Op = net.linear(f"{name}.q_b_proj", normed, heads * (nope_size + rope_size))
    else:
        queries = net.linear(f"{name}.q_proj", x, heads * (nope_size + rope_size))
    places = np.arange(queries.width).reshape(heads, -1)
    absorbed = by_head("k_b_proj", Gather(queries, places[:, :nope_size].ravel()), latent_size)
    absorbed_places = queries.width + np.arange(absorbed.width).reshape(heads, -1)
    sources = np.hstack([places[:, nope_size + halves], absorbed_places]).ravel()
    queries = Gather(Concat(queries, absorbed), sources)

    scale = (nope_size + rope_size) ** -0.5 * yarn_score_factor(config)
    mixed = Attention(queries, keys, latent, keys.width, rope, scale=scale)
    values = by_head("v_b_proj", mixed, config.count("v_head_dim"))
    return net.linear(f"{name}.o_proj", values, x.width)
