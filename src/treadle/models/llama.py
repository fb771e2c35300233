"""Llama 1 to 3, and the many models of the same design, such as SmolLM2 and TinyLlama."""

from treadle.graph.ops import Op
from treadle.models.blocks import Blocks, Heads
from treadle.models.config import Config
from treadle.models.rope import rope_from
from treadle.weights import Weights


def llama(config: Config, weights: Weights) -> Op:
    config.require("num_local_experts", 0)
    blocks = Blocks(config, weights)
    heads = Heads.from_config(config)
    rope = rope_from(config, heads.size)

    embedding = blocks.embedding("model.embed_tokens")
    x: Op = embedding
    for index in range(config.count("num_hidden_layers")):
        layer = f"model.layers.{index}"
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        x = x + blocks.attention(f"{layer}.self_attn", normed, heads, rope)
        normed = blocks.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = x + blocks.gated_mlp(f"{layer}.mlp", normed)
    return blocks.head("lm_head", blocks.rms_norm("model.norm", x), embedding)
