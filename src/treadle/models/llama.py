"""Llama 1 to 3, and the families that differ from it only in their attention or by experts."""

from collections.abc import Callable
from typing import Any

from treadle.graph.maths import repeat
from treadle.graph.model import Model
from treadle.graph.ops import Attention, Embed, Op
from treadle.models.attention import FULL, SLIDING, Heads, layer_type, self_attention, window_of
from treadle.models.builder import ModelBuilder
from treadle.models.config import Config, invalid
from treadle.models.moe import feed_forward
from treadle.models.rope import NO_ROPE, query_growth, rope_from
from treadle.weights import Dense
from treadle.weights.stored import in_memory


def llama(net: ModelBuilder) -> Model:
    return _model(net, lambda index: FULL)


def mistral(net: ModelBuilder) -> Model:
    net.set_defaults(sliding_window=4096, num_key_value_heads=8)
    if (growth := query_growth(net.config)) is None:
        return _model(net, lambda index: SLIDING)
    heads, table = Heads.from_config(net.config), in_memory(Dense(growth[:, None]))
    growths = repeat(Embed(table, "positions"), heads.queries * heads.size)

    def attend(queries: Op, *rest: Any) -> Op:
        return Attention(queries + queries * growths, *rest)

    return _model(net, lambda index: SLIDING, attend=attend)


def phi3(net: ModelBuilder) -> Model:
    net.set_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    return _model(net, lambda index: SLIDING, partial_rotary=True)


def qwen2(net: ModelBuilder) -> Model:
    return _model(net, _qwen_layers(net.set_defaults(attention_bias=True)))


def qwen3(net: ModelBuilder) -> Model:
    return _model(net, _qwen_layers(net.set_defaults(head_dim=128)), qk_norm=True)


def qwen3_moe(net: ModelBuilder) -> Model:
    config = net.set_defaults(norm_topk_prob=False)
    kind = SLIDING if config.flag("use_sliding_window", False) else FULL
    return _model(net, lambda index: kind, qk_norm=True)


def mixtral(net: ModelBuilder) -> Model:
    config = net.set_defaults(rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2)
    net.config = config.with_settings(moe_intermediate_size=config.get("intermediate_size"))
    return _model(net, lambda index: SLIDING)


def glm4_moe(net: ModelBuilder) -> Model:
    qk_norm = configure_glm(net).flag("use_qk_norm", False)
    return _model(net, lambda index: FULL, qk_norm=qk_norm, partial_rotary=True)


def configure_glm(net: ModelBuilder) -> Config:
    return net.set_defaults(rms_norm_eps=1e-5, partial_rotary_factor=0.5)


def smollm3(net: ModelBuilder) -> Model:
    config = net.set_defaults(rope_theta=2e6, tie_word_embeddings=True)
    listed, period = config.get("no_rope_layers"), config.count("no_rope_layer_interval", 4)
    if listed is not None and not isinstance(listed, list):
        raise invalid("no_rope_layers", listed, "a list")

    def has_rope(index: int) -> bool:
        return bool((index + 1) % period if listed is None else any(listed[index : index + 1]))

    def usual_type(index: int) -> str:
        return SLIDING if config.flag("use_sliding_window", False) and not has_rope(index) else FULL

    return _model(net, usual_type, has_rope)


def _qwen_layers(config: Config) -> Callable[[int], str]:
    first = config.get("max_window_layers", 28)
    is_used = config.flag("use_sliding_window", False) and isinstance(first, int)
    return lambda index: SLIDING if is_used and index >= first else FULL


def _model(
    net: ModelBuilder,
    usual_type: Callable[[int], str],
    has_rope: Callable[[int], bool] = lambda index: True,
    qk_norm: bool = False,
    partial_rotary: bool = False,
    attend: Callable[..., Op] = Attention,
) -> Model:
    """A Llama. `usual_type` and `has_rope` say, by a layer's index, how it attends."""
    config = net.config
    rope = rope_from(config, Heads.from_config(config).size, partial_rotary)

    x = net.embedding()
    for index, layer in net.layers():
        window = window_of(config, layer_type(config, index, usual_type(index)))
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        own_rope = rope if has_rope(index) else NO_ROPE
        name = f"{layer}.self_attn"
        attended = self_attention(net, name, normed, own_rope, window, qk_norm, attend)
        x = net.block(x + attended)
        normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
        x = net.block(x + feed_forward(net, f"{layer}.mlp", normed))
    return net.with_head(net.rms_norm("model.norm", x))
