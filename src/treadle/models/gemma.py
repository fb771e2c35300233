"""Gemma 2, 3 and 4: a norm on each side of every block, and mostly sliding attention."""

from functools import cache, partial
from typing import Any

from treadle.graph.maths import soft_cap
from treadle.graph.ops import Attention, Embed, ExpertLookup, Op
from treadle.models.attention import FULL, SLIDING, Heads, layer_type, self_attention, window_of
from treadle.models.builder import Blocks, split
from treadle.models.config import Config, invalid
from treadle.models.moe import Experts, softmax_route
from treadle.models.rope import rope_from, settings_for
from treadle.weights import Weights

# Multimodal checkpoints leave out whatever has its usual value.
_USUAL = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA4_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma2(config: Config, weights: Weights) -> Op:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    config = config.with_defaults(**caps, sliding_window_pattern=2, max_position_embeddings=8192)
    return _second_or_third(_blocks(config.with_defaults(norms_add_one=True), weights), False)


def gemma3_text(config: Config, weights: Weights) -> Op:
    config = config.with_defaults(vocab_size=262208, rope_theta=1e6, rope_local_base_freq=1e4)
    return _second_or_third(_blocks(config.with_defaults(norms_add_one=True), weights), True)


def _second_or_third(blocks: Blocks, norms: bool) -> Op:
    config, size = blocks.config, Heads.from_config(blocks.config).size
    rope_of = cache(lambda kind: rope_from(settings_for(config, kind), size))
    scale, cap = config.number("query_pre_attn_scalar") ** -0.5, _cap(config, "attn")
    attend = partial(Attention, scale=scale, cap=cap)

    embedding = blocks.embedding()
    x = embedding * embedding.width**0.5
    for index, layer in blocks.layers():
        kind, normed = _type(config, index), blocks.rms_norm(f"{layer}.input_layernorm", x)
        looking = rope_of(kind), window_of(config, kind), norms, attend
        mixed = self_attention(blocks, f"{layer}.self_attn", normed, *looking)
        x = _feed_forward(blocks, layer, x, mixed)
    return _head(blocks, x, embedding)


def gemma4_text(config: Config, weights: Weights) -> Op:
    config = config.with_settings(rope_parameters=config.get("rope_parameters", _GEMMA4_ROPE))
    blocks = _blocks(config.with_defaults(sliding_window=512, global_head_dim=512), weights)
    config, count = blocks.config, blocks.config.count("num_hidden_layers")
    borrowers = config.count("num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
    rope_of = cache(lambda kind, size: rope_from(settings_for(config, kind), size))
    last_memories: dict[str, tuple[Op, Op]] = {}

    def attention(index: int, name: str, x: Op) -> Op:
        kind = FULL if index == count - 1 else _type(config, index)
        heads = _fourth_heads(config, index, kind)
        is_own = index < count - borrowers or kind not in last_memories
        has_values = kind == SLIDING or not config.flag("attention_k_eq_v", False)
        widths = {"q_proj": heads.queries * heads.size}
        if is_own or f"{name}.qkv_proj.weight" in weights:
            parts = ("k_proj", "v_proj") if has_values else ("k_proj",)
            widths |= dict.fromkeys(parts, heads.kv * heads.size)
        queries, *memories = blocks.linears(name, "qkv_proj", x, widths)
        if is_own:
            keys = blocks.rms_norm(f"{name}.k_norm", memories[0], heads.size)
            last_memories[kind] = keys, blocks.plain_norm(memories[-1], heads.size)
        blocks.ignore([f"{name}.{part}" for part in ("k_proj", "v_proj", "k_norm")])
        if last_memories[kind][0].width != heads.kv * heads.size:
            raise invalid("per_layer_config", config.get("per_layer_config"), "alike where shared")
        queries = blocks.rms_norm(f"{name}.q_norm", queries, heads.size)
        looking = rope_of(kind, heads.size), window_of(config, kind)
        mixed = Attention(queries, *last_memories[kind], heads.size, *looking, scale=1.0)
        return blocks.linear(f"{name}.o_proj", mixed, x.width)

    embedding = blocks.embedding()
    x = embedding * embedding.width**0.5
    hints = _layer_inputs(blocks, x, count)
    for index, layer in blocks.layers():
        mixed = attention(
            index, f"{layer}.self_attn", blocks.rms_norm(f"{layer}.input_layernorm", x)
        )
        x = _feed_forward(blocks, layer, x, mixed, blocks.stored_width(f"{layer}.mlp"))
        if hints:
            gate = blocks.linear(f"{layer}.per_layer_input_gate", x, hints[index].width)
            hint = blocks.linear(
                f"{layer}.per_layer_projection", blocks.activation(gate) * hints[index], x.width
            )
            x = x + blocks.rms_norm(f"{layer}.post_per_layer_input_norm", hint)
        x = x * blocks.flat(f"{layer}.layer_scalar", 1).repeat(x.width)
    return _head(blocks, x, embedding)


def _fourth_heads(config: Config, index: int, kind: str) -> Heads:
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        own: Any = next(
            (v for k, v in by_layer.items() if k.lstrip("0") == str(index).lstrip("0")), {}
        )
        if not isinstance(own, dict) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise invalid("per_layer_config", own, "only head_dim and num_key_value_heads")
    elif kind == FULL:
        own = {"head_dim": config.get("global_head_dim")}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    else:
        own = {}
    return Heads.from_config(config.with_settings(**own))


def _layer_inputs(blocks: Blocks, x: Op, layers: int) -> list[Op]:
    """What each layer is told of the token itself, if anything."""
    if blocks.config.get("hidden_size_per_layer_input") == 0:
        return []
    size = blocks.config.count("hidden_size_per_layer_input", 256)
    table = blocks.embedding("model.embed_tokens_per_layer", layers * size)
    projected = blocks.linear("model.per_layer_model_projection", x, table.width) * x.width**-0.5
    normed = blocks.rms_norm("model.per_layer_projection_norm", projected, size)
    return split((normed + table * size**0.5) * 0.5**0.5, *[size] * layers)


def _blocks(config: Config, weights: Weights) -> Blocks:
    config.require("use_bidirectional_attention", False, "vision")
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    return Blocks(config.with_defaults(**_USUAL).with_settings(hidden_act=activation), weights)


def _type(config: Config, index: int) -> str:
    is_sliding = (index + 1) % config.count("sliding_window_pattern", 6)
    return layer_type(config, index, SLIDING if is_sliding else FULL)


def _cap(config: Config, which: str) -> float:
    name = f"{which}_logit_softcapping"
    return config.number(name) if config.get(name) else 0.0


def _feed_forward(blocks: Blocks, layer: str, x: Op, mixed: Op, width: int = 0) -> Op:
    x = x + blocks.rms_norm(f"{layer}.post_attention_layernorm", mixed)
    normed = blocks.rms_norm(f"{layer}.pre_feedforward_layernorm", x)
    fed = blocks.gated_mlp(f"{layer}.mlp", normed, width)
    if blocks.config.flag("enable_moe_block", False):
        fed = blocks.rms_norm(f"{layer}.post_feedforward_layernorm_1", fed) + _mixture(
            blocks, layer, x
        )
    return x + blocks.rms_norm(f"{layer}.post_feedforward_layernorm", fed)


def _mixture(blocks: Blocks, layer: str, x: Op) -> Op:
    heard = blocks.plain_norm(x) * (blocks.flat(f"{layer}.mlp.gate.scale", x.width) * x.width**-0.5)
    router = softmax_route(blocks, f"{layer}.mlp", heard)
    scales = blocks.flat(f"{layer}.mlp.gate.per_expert_scale", router.experts)[:, None].repeat(
        x.width, 1
    )
    normed = blocks.rms_norm(f"{layer}.pre_feedforward_layernorm_2", x)
    mixed = Experts(blocks, f"{layer}.mlp.experts", router).gated_mlp(
        normed, ExpertLookup(router, scales)
    )
    return blocks.rms_norm(f"{layer}.post_feedforward_layernorm_2", mixed)


def _head(blocks: Blocks, x: Op, embedding: Embed) -> Op:
    logits = blocks.head(blocks.rms_norm("model.norm", x), embedding)
    return soft_cap(logits, cap) if (cap := _cap(blocks.config, "final")) else logits
