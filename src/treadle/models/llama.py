"""Llama 1 to 3, and the families that differ from it only in their attention or by experts."""

from collections.abc import Callable

from treadle.graph.ops import Op
from treadle.models.attention import FULL, SLIDING, Heads, layer_type, self_attention, window_of
from treadle.models.builder import Blocks
from treadle.models.config import Config, invalid
from treadle.models.moe import feed_forward
from treadle.models.rope import NO_ROPE, rope_from
from treadle.weights import Weights


def llama(config: Config, weights: Weights) -> Op:
    return _model(Blocks(config, weights), lambda index: FULL)


def mistral(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return _model(Blocks(config, weights), lambda index: SLIDING)


def phi3(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    return _model(Blocks(config, weights), lambda index: SLIDING, partial_rotary=True)


def qwen2(config: Config, weights: Weights) -> Op:
    return _model(Blocks(config.with_defaults(attention_bias=True), weights), _qwen_layers(config))


def qwen3(config: Config, weights: Weights) -> Op:
    blocks = Blocks(config.with_defaults(head_dim=128), weights)
    return _model(blocks, _qwen_layers(config), norms=True)


def qwen3_moe(config: Config, weights: Weights) -> Op:
    blocks = Blocks(config.with_defaults(norm_topk_prob=False), weights)
    kind = SLIDING if config.flag("use_sliding_window", False) else FULL
    return _model(blocks, lambda index: kind, norms=True)


def mixtral(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2)
    config = config.with_settings(moe_intermediate_size=config.get("intermediate_size"))
    return _model(Blocks(config, weights), lambda index: SLIDING)


def glm4_moe(config: Config, weights: Weights) -> Op:
    blocks = Blocks(config.with_defaults(rms_norm_eps=1e-5, partial_rotary_factor=0.5), weights)
    return _model(
        blocks, lambda index: FULL, norms=config.flag("use_qk_norm", False), partial_rotary=True
    )


def smollm3(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    listed, period = config.get("no_rope_layers"), config.count("no_rope_layer_interval", 4)
    if listed is not None and not isinstance(listed, list):
        raise invalid("no_rope_layers", listed, "a list")

    def turns(index: int) -> bool:
        return bool((index + 1) % period if listed is None else any(listed[index : index + 1]))

    def usual_type(index: int) -> str:
        return SLIDING if config.flag("use_sliding_window", False) and not turns(index) else FULL

    return _model(Blocks(config, weights), usual_type, turns)


def _qwen_layers(config: Config) -> Callable[[int], str]:
    first = config.get("max_window_layers", 28)
    is_used = config.flag("use_sliding_window", False) and isinstance(first, int)
    return lambda index: SLIDING if is_used and index >= first else FULL


def _model(
    blocks: Blocks,
    usual_type: Callable[[int], str],
    turns: Callable[[int], bool] = lambda index: True,
    norms: bool = False,
    partial_rotary: bool = False,
) -> Op:
    config = blocks.config
    rope = rope_from(config, Heads.from_config(config).size, partial_rotary)

    embedding = blocks.embedding()
    x: Op = embedding
    for index, layer in blocks.layers():
        window = window_of(config, layer_type(config, index, usual_type(index)))
        normed = blocks.rms_norm(f"{layer}.input_layernorm", x)
        positions = rope if turns(index) else NO_ROPE
        x = x + self_attention(blocks, f"{layer}.self_attn", normed, positions, window, norms)
        normed = blocks.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = x + feed_forward(blocks, f"{layer}.mlp", normed)
    return blocks.head(blocks.rms_norm("model.norm", x), embedding)
