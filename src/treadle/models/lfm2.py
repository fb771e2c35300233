"""LFM2: gated short convolutions, with attention in some layers."""

from treadle.graph.ops import Op
from treadle.models.attention import FULL, Heads, layer_type, self_attention
from treadle.models.builder import Blocks, split
from treadle.models.config import Config
from treadle.models.rope import rope_from
from treadle.weights import Weights


def lfm2(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, tie_word_embeddings=True)
    blocks, rope = Blocks(config, weights), rope_from(config, Heads.from_config(config).size)
    attending = config.get("full_attn_idxs")

    embedding = blocks.embedding()
    x: Op = embedding
    for index, layer in blocks.layers():
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        usual = "conv" if isinstance(attending, list) and index not in attending else FULL
        if layer_type(config, index, usual, FULL, "conv") == FULL:
            x = x + self_attention(blocks, f"{layer}.self_attn", normed, rope, norms=True)
        else:
            x = x + _gated_convolution(blocks, f"{layer}.conv", normed)
        normed = blocks.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = x + blocks.gated_mlp(f"{layer}.mlp", normed, blocks.stored_width(f"{layer}.mlp"))
    return blocks.head(blocks.rms_norm("model.norm", x), embedding)


def _gated_convolution(blocks: Blocks, name: str, x: Op) -> Op:
    before, after, values = split(blocks.linear(f"{name}.in_proj", x, 3 * x.width), *[x.width] * 3)
    mixed = blocks.convolution(f"{name}.conv", before * values, "conv_L_cache", 3)
    return blocks.linear(f"{name}.out_proj", after * mixed, x.width)
