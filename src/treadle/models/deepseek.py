"""DeepSeek-V3: latent attention, and a mixture of experts."""

import numpy as np

from treadle.graph.ops import Attention, Concat, Gather, Linear, Op, Rope
from treadle.models.builder import MAX_HEAD_SIZE, Blocks, split
from treadle.models.config import Config, invalid
from treadle.models.moe import feed_forward
from treadle.models.rope import rope_from, yarn_score_factor
from treadle.weights import Weights

_MAX_TURNING = 64


def deepseek_v3(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(routed_scaling_factor=2.5, n_group=8, topk_group=4)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    for name, most in ("kv_lora_rank", MAX_HEAD_SIZE), ("qk_rope_head_dim", _MAX_TURNING):
        if (size := config.count(name)) > most or size % 2:
            raise invalid(name, size, f"an even number up to {most}")
    blocks, rope = Blocks(config, weights), rope_from(config, config.count("qk_rope_head_dim"))

    embedding = blocks.embedding()
    x: Op = embedding
    for _, layer in blocks.layers():
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        x = x + _latent_attention(blocks, f"{layer}.self_attn", normed, rope)
        normed = blocks.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = x + feed_forward(blocks, f"{layer}.mlp", normed)
    return blocks.head(blocks.rms_norm("model.norm", x), embedding)


def _latent_attention(blocks: Blocks, name: str, x: Op, rope: Rope) -> Op:
    """All heads attend to one latent row a token, so only that is cached.

    What would expand it to each head's keys and values applies to the queries and results instead.
    """
    config = blocks.config
    blocks = Blocks(config.with_settings(rms_norm_eps=1e-6), blocks.weights)
    heads, latent_size = config.count("num_attention_heads"), config.count("kv_lora_rank")
    still, turning = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    is_paired = config.flag("rope_interleave", True)
    halves = np.arange(turning).reshape(-1, 2).T.ravel() if is_paired else np.arange(turning)

    def by_head(part: str, x: Op, size: int) -> Op:
        matrix = blocks.weights.matrix(f"{name}.{part}.weight", heads * size, x.width // heads)
        return Linear(x, matrix, blocks=heads)

    both = blocks.linear(f"{name}.kv_a_proj_with_mqa", x, latent_size + turning)
    latent, turning_key = split(both, latent_size, turning)
    latent = blocks.rms_norm(f"{name}.kv_a_layernorm", latent)
    keys = Concat(Gather(turning_key, halves), latent)

    queries = _queries(blocks, name, x, heads * (still + turning))
    places = np.arange(queries.width).reshape(heads, -1)
    absorbed = by_head("k_b_proj", Gather(queries, places[:, :still].ravel()), latent_size)
    absorbed_places = queries.width + np.arange(absorbed.width).reshape(heads, -1)
    sources = np.hstack([places[:, still + halves], absorbed_places]).ravel()
    queries = Gather(Concat(queries, absorbed), sources)

    scale = (still + turning) ** -0.5 * yarn_score_factor(config)
    mixed = Attention(queries, keys, latent, keys.width, rope, scale=scale)
    values = by_head("v_b_proj", mixed, config.count("v_head_dim"))
    return blocks.linear(f"{name}.o_proj", values, x.width)


def _queries(blocks: Blocks, name: str, x: Op, width: int) -> Op:
    if not blocks.config.get("q_lora_rank"):
        return blocks.linear(f"{name}.q_proj", x, width)
    narrow = blocks.linear(f"{name}.q_a_proj", x, blocks.config.count("q_lora_rank"))
    return blocks.linear(
        f"{name}.q_b_proj", blocks.rms_norm(f"{name}.q_a_layernorm", narrow), width
    )
