"""GPT-2: learned positions, and layer norms with biases."""

from treadle.errors import TreadleError
from treadle.graph.ops import Embed, Op
from treadle.models.attention import self_attention
from treadle.models.builder import Blocks
from treadle.models.config import Config
from treadle.models.rope import NO_ROPE
from treadle.weights import Weights


def gpt2(config: Config, weights: Weights) -> Op:
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config = config.with_defaults(hidden_act="gelu_new", tie_word_embeddings=True)
    if config.length > config.trained_length:
        raise TreadleError(f"the model knows {config.trained_length} positions; lower --length")
    blocks = Blocks(config, weights)

    embedding = blocks.embedding()
    places = weights.matrix("model.embed_positions.weight", config.trained_length, embedding.width)
    x = embedding + Embed(places, by="positions")
    for _, layer in blocks.layers():
        normed = blocks.layer_norm(f"{layer}.input_layernorm", x)
        x = x + self_attention(blocks, f"{layer}.self_attn", normed, NO_ROPE)
        normed = blocks.layer_norm(f"{layer}.post_attention_layernorm", x)
        x = x + blocks.mlp(f"{layer}.mlp", normed, blocks.stored_width(f"{layer}.mlp"))
    return blocks.head(blocks.layer_norm("model.norm", x), embedding)
