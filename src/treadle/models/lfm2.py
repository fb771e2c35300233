"""LFM2: gated short convolutions, with attention in some layers."""

from treadle.graph.model import Model
from treadle.graph.ops import Op
from treadle.models.attention import FULL, Heads, layer_type, self_attention
from treadle.models.builder import ModelBuilder, split
from treadle.models.rope import rope_from


def lfm2(net: ModelBuilder) -> Model:
    config = net.set_defaults(rope_theta=1e6, rms_norm_eps=1e-5, tie_word_embeddings=True)
    rope = rope_from(config, Heads.from_config(config).size)
    attending = config.get("full_attn_idxs")

    x = net.embedding()
    for index, layer in net.layers():
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        usual = "conv" if isinstance(attending, list) and index not in attending else FULL
        if layer_type(config, index, usual, FULL, "conv") == FULL:
            x = net.block(x + self_attention(net, f"{layer}.self_attn", normed, rope, qk_norm=True))
        else:
            x = net.block(x + _gated_convolution(net, f"{layer}.conv", normed))
        normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + net.gated_mlp(f"{layer}.mlp", normed, net.stored_width(f"{layer}.mlp")))
    return net.with_head(net.rms_norm("model.norm", x))


def _gated_convolution(net: ModelBuilder, name: str, x: Op) -> Op:
    before, after, values = split(net.linear(f"{name}.in_proj", x, 3 * x.width), *[x.width] * 3)
    mixed = net.convolution(f"{name}.conv", before * values, "conv_L_cache", 3)
    return net.linear(f"{name}.out_proj", after * mixed, x.width)
