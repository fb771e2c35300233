"""GPT-2: learned positions, and layer norms with biases."""

from treadle.errors import TreadleError
from treadle.graph.model import Model
from treadle.graph.ops import Embed
from treadle.models.attention import self_attention
from treadle.models.builder import ModelBuilder
from treadle.models.rope import NO_ROPE


def gpt2(net: ModelBuilder) -> Model:
    config = net.set_defaults(hidden_act="gelu_new", tie_word_embeddings=True)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    if config.length > config.trained_length:
        raise TreadleError(f"the model knows {config.trained_length} positions; lower --length")

    x = net.embedding()
    table = net.weights.matrix("model.embed_positions.weight", config.trained_length, x.width)
    x = x + Embed(table, by="positions")
    for _, layer in net.layers():
        normed = net.layer_norm(f"{layer}.input_layernorm", x)
        x = net.block(x + self_attention(net, f"{layer}.self_attn", normed, NO_ROPE))
        normed = net.layer_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + net.mlp(f"{layer}.mlp", normed, net.stored_width(f"{layer}.mlp")))
    return net.with_head(net.layer_norm("model.norm", x))
