"""BERT, RoBERTa and ModernBERT: encoders, in which each token sees the whole text."""

from functools import cache

from treadle.errors import TreadleError
from treadle.graph import maths
from treadle.graph.model import Model
from treadle.graph.ops import Embed, InputRows, Op, Vector
from treadle.models.attention import FULL, SLIDING, Heads, bidirectional, layer_type, self_attention
from treadle.models.builder import ModelBuilder
from treadle.models.config import Config, invalid
from treadle.models.rope import NO_ROPE, rope_from, settings_for
from treadle.weights.stored import row_range


def bert(net: ModelBuilder) -> Model:
    """BERT and RoBERTa, which have learned positions, and a norm after each residual sum."""
    config = net.set_defaults(hidden_act="gelu", layer_norm_epsilon=1e-12, attention_bias=True)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)

    x = net.embedding()
    x = x + _positions(net, x.width) + _segments(net, x.width)
    x = net.stream(net.layer_norm("model.embed_norm", x))
    for _, layer in net.layers():
        mixed = self_attention(net, f"{layer}.self_attn", x, NO_ROPE, attend=bidirectional)
        x = net.block(net.layer_norm(f"{layer}.post_attention_layernorm", x + mixed))
        fed = net.mlp(f"{layer}.mlp", x, config.count("intermediate_size"))
        x = net.block(net.layer_norm(f"{layer}.post_feedforward_layernorm", x + fed))
    return net.with_head(x)


def unused_positions(config: Config) -> int:
    """How many rows of the table of positions come before the first token's, as in RoBERTa."""
    if not config.get("counts_from_padding"):
        return 0
    if type(padding := config.get("pad_token_id", 1)) is not int or padding < 0:
        raise invalid("pad_token_id", padding, "a token id")
    if padding + 1 >= config.trained_length:
        raise invalid("max_position_embeddings", config.trained_length, f"over {padding + 1}")
    return padding + 1


def _positions(net: ModelBuilder, width: int) -> Op:
    first, end = unused_positions(net.config), net.config.trained_length
    table = net.weights.matrix("model.embed_positions.weight", end, width)
    return Embed(row_range(table, first, end) if first else table, by="positions")


def _segments(net: ModelBuilder, width: int) -> Op | Vector:
    """The embedding of each token's type. A reranker's input row is 1 in the second of a pair."""
    name = "model.embed_types.weight"
    table = net.weights.matrix(name, net.weights.shape(name)[0], width).dequantize()
    first: Vector = table[0]
    if len(table) == 1 or not net.config.get("takes_pairs"):
        return first
    step: Vector = table[1] - first
    return maths.repeat(InputRows(1), width) * step + first


def modernbert(net: ModelBuilder) -> Model:
    """ModernBERT: RoPE, a gated MLP, and a window on both sides in most layers."""
    config = net.set_defaults(hidden_act="gelu", rope_theta=160_000.0, rope_local_base_freq=1e4)
    size, period = Heads.from_config(config).size, config.count("global_attn_every_n_layers", 3)
    rope_of = cache(lambda kind: rope_from(settings_for(config, kind), size))

    x = net.stream(_norm(net, "model.embed_norm", net.embedding()))
    for index, layer in net.layers():
        kind = layer_type(config, index, SLIDING if index % period else FULL)
        window = config.count("local_attention", 128) if kind == SLIDING else 0
        normed = _norm(net, f"{layer}.input_layernorm", x) if index else x
        name, rope = f"{layer}.self_attn", rope_of(kind)
        x = net.block(x + self_attention(net, name, normed, rope, window, attend=bidirectional))
        normed = _norm(net, f"{layer}.post_attention_layernorm", x)
        x = net.block(x + net.gated_mlp(f"{layer}.mlp", normed))
    return net.with_head(_norm(net, "model.norm", x))


def classifier(net: ModelBuilder, x: Op) -> Op:
    """A sequence classifier's logits, from the pooled row. Encoders have a layer before them."""
    if "head.norm.weight" in net.weights:
        net.config = net.config.with_settings(
            hidden_act=net.config.get("classifier_activation", "gelu")
        )
        x = _norm(net, "head.norm", net.activation(net.linear("head", x, x.width)))
    elif name := next((n for n in ("head", "pooler") if f"{n}.weight" in net.weights), None):
        x = maths.tanh(net.linear(name, x, x.width))
    elif net.config.get("model_type") == "bert":
        raise TreadleError(
            "the reranker lacks its pooler layer, which llama.cpp's converter drops from BERT, so "
            "its scores would be wrong; use the model's Hugging Face folder"
        )
    return net.linear("score", x, net.weights.shape("score.weight")[0])


def _norm(net: ModelBuilder, name: str, x: Op) -> Op:
    """LayerNorm, with a bias only if one is stored."""
    if f"{name}.bias" in net.weights:
        return net.layer_norm(name, x)
    epsilon = net.config.number("layer_norm_epsilon", 1e-5)
    return maths.standardize(x, epsilon) * net.weights.vector(f"{name}.weight", x.width)
