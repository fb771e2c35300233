"""Gemma 2, 3 and 4: a norm on each side of every block, and mostly sliding attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.draft_head import DraftHead
from treadle.graph.maths import soft_cap
from treadle.graph.model import Model
from treadle.graph.ops import Attention, ExpertLookup, Op
from treadle.models.attention import (
    FULL,
    SLIDING,
    Heads,
    bidirectional,
    layer_type,
    self_attention,
    window_of,
)
from treadle.models.builder import ModelBuilder, split
from treadle.models.config import Config, invalid
from treadle.models.moe import Experts, softmax_router
from treadle.models.rope import rope_from, settings_for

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


def gemma2(net: ModelBuilder) -> Model:
    net.set_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    net.set_defaults(sliding_window_pattern=2, max_position_embeddings=8192)
    return _gemma2_or_3(net, qk_norm=False)


def gemma3_text(net: ModelBuilder) -> Model:
    net.set_defaults(vocab_size=262208, rope_theta=1e6, rope_local_base_freq=1e4)
    return _gemma2_or_3(net, qk_norm=True)


def _gemma2_or_3(net: ModelBuilder, qk_norm: bool) -> Model:
    config = _configure(net, norms_add_one=True)
    size = Heads.from_config(config).size
    rope_of = cache(lambda kind: rope_from(settings_for(config, kind), size))
    scale, cap = config.number("query_pre_attn_scalar") ** -0.5, _cap(config, "attn")
    attend: Callable[..., Op] = partial(Attention, scale=scale, cap=cap)
    if is_encoder := config.get("use_bidirectional_attention") is True:  # as in EmbeddingGemma
        config.require("attn_logit_softcapping", None)
        attend = partial(bidirectional, scale=scale)

    x = net.stream(net.embedding() * config.count("hidden_size") ** 0.5)
    for index, layer in net.layers():
        kind, normed = _type(config, index), net.rms_norm(f"{layer}.input_layernorm", x)
        rope, window = rope_of(kind), window_of(config, kind, sides=2 if is_encoder else 1)
        mixed = self_attention(net, f"{layer}.self_attn", normed, rope, window, qk_norm, attend)
        x = net.block(x + net.rms_norm(f"{layer}.post_attention_layernorm", mixed))
        x = net.block(x + _feed_forward(net, layer, x))
    return _with_head(net, x)


def gemma4_text(net: ModelBuilder) -> Model:
    config = _configure_gemma4(net)
    count = config.count("num_hidden_layers")
    kv_shared = config.count("num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
    rope_of = cache(lambda kind, size: rope_from(settings_for(config, kind), size))
    last_kv: dict[str, tuple[Op, Op]] = {}

    def attention(index: int, name: str, x: Op) -> Op:
        kind = _gemma4_type(config, index)
        heads = _gemma4_heads(config, index, kind)
        is_own = index < count - kv_shared or kind not in last_kv
        has_values = kind == SLIDING or not config.flag("attention_k_eq_v", False)
        widths = {"q_proj": heads.queries * heads.size}
        if is_own or f"{name}.qkv_proj.weight" in net.weights:
            parts = ("k_proj", "v_proj") if has_values else ("k_proj",)
            widths |= dict.fromkeys(parts, heads.kv * heads.size)
        queries, *kv = net.linears(name, "qkv_proj", x, widths)
        if is_own:
            keys = net.rms_norm(f"{name}.k_norm", kv[0], heads.size)
            last_kv[kind] = keys, net.plain_norm(kv[-1], heads.size)
        net.ignore([f"{name}.{part}" for part in ("k_proj", "v_proj", "k_norm")])
        if last_kv[kind][0].width != heads.kv * heads.size:
            raise invalid("per_layer_config", config.get("per_layer_config"), "alike where shared")
        queries = net.rms_norm(f"{name}.q_norm", queries, heads.size)
        rope, window = rope_of(kind, heads.size), window_of(config, kind)
        mixed = Attention(queries, *last_kv[kind], heads.size, rope, window, scale=1.0, name=kind)
        return net.linear(f"{name}.o_proj", mixed, x.width)

    x = net.stream(net.embedding() * config.count("hidden_size") ** 0.5)
    return _with_head(net, _gemma4_layers(net, x, attention, _layer_inputs(net, x, count)))


def gemma4_assistant(net: ModelBuilder, model: Model) -> DraftHead:
    """Gemma 4's assistant: a narrow Gemma that attends to its model's last keys and values."""
    config, tap = _configure_gemma4(net), model.outputs["hidden"]
    theirs = {layer.name: layer for layer in ops.attention_layers(model.logits)}

    @cache
    def reader(kind: str) -> Attention:
        if kind not in theirs or theirs[kind].window == 1:
            raise TreadleError("the head is a Gemma 4 assistant; use it with its own Gemma 4")
        layer = theirs[kind]
        keys, values = (ops.Constant(np.zeros(x.width, "f4")) for x in (layer.keys, layer.values))
        # Its token is not cached yet, so it runs in the slot before, and sees one fewer.
        return replace(layer, keys=keys, values=values, window=max(0, layer.window - 1))

    def attention(index: int, name: str, x: Op) -> Op:
        layer = reader(_gemma4_type(config, index))
        heads = _gemma4_heads(config, index, layer.name)
        if heads.size != layer.head_size or heads.queries % layer.kv_heads:
            raise TreadleError("the assistant's attention does not fit the model; use its own")
        queries: Op = net.linear(f"{name}.q_proj", x, heads.queries * heads.size)
        queries = net.rms_norm(f"{name}.q_norm", queries, heads.size)
        return net.linear(f"{name}.o_proj", replace(layer, queries=queries, writes=False), x.width)

    embedding, features = ops.Embed(model.embedding.table), ops.InputRows(tap.width)
    both = ops.Concat(embedding * embedding.width**0.5, features)
    x = net.stream(net.linear("pre_projection", both, config.count("hidden_size")))
    normed = net.rms_norm("model.norm", _gemma4_layers(net, x, attention))
    is_tied = "lm_head.weight" not in net.weights
    head = net.linear("model.embed_tokens" if is_tied else "lm_head", normed, model.vocabulary)
    net.ignore(["model.embed_tokens"])
    hidden = net.linear("post_projection", normed, tap.width)
    outputs = {"logits": head, "hidden": hidden, "features": features}
    # Gemma's single characters, and so all digits and most punctuation, have the highest ids.
    network = Model(embedding, [], head, head.width, outputs)
    return DraftHead(network, [tap], common_tokens_first=False)


def _gemma4_layers(
    net: ModelBuilder, x: Op, attention: Callable[[int, str, Op], Op], per_layer: Sequence[Op] = ()
) -> Op:
    """The residual stream after all layers. `attention` takes a layer's index, name and input."""
    for index, layer in net.layers():
        normed = net.rms_norm(f"{layer}.input_layernorm", x)
        mixed = attention(index, f"{layer}.self_attn", normed)
        x = net.block(x + net.rms_norm(f"{layer}.post_attention_layernorm", mixed))
        x = net.block(x + _feed_forward(net, layer, x, net.stored_width(f"{layer}.mlp")))
        if per_layer:
            gate = net.linear(f"{layer}.per_layer_input_gate", x, per_layer[index].width)
            gated = net.activation(gate) * per_layer[index]
            y = net.linear(f"{layer}.per_layer_projection", gated, x.width)
            x = net.block(x + net.rms_norm(f"{layer}.post_per_layer_input_norm", y))
        x = net.stream(x * net.flat(f"{layer}.layer_scalar", 1).repeat(x.width))
    return x


def _configure_gemma4(net: ModelBuilder) -> Config:
    net.config.require("use_bidirectional_attention", False, "vision")
    rope = net.config.get("rope_parameters", _GEMMA4_ROPE)
    net.config = net.config.with_settings(rope_parameters=rope)
    return _configure(net, sliding_window=512, global_head_dim=512)


def _gemma4_type(config: Config, index: int) -> str:
    return FULL if index == config.count("num_hidden_layers") - 1 else _type(config, index)


def _gemma4_heads(config: Config, index: int, kind: str) -> Heads:
    own: Any = {}
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        matching = (v for k, v in by_layer.items() if k.lstrip("0") == str(index).lstrip("0"))
        own = next(matching, {})
        if not isinstance(own, dict) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise invalid("per_layer_config", own, "only head_dim and num_key_value_heads")
    elif kind == FULL:
        own = {"head_dim": config.get("global_head_dim")}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return Heads.from_config(config.with_settings(**own))


def _layer_inputs(net: ModelBuilder, x: Op, layers: int) -> list[Op]:
    """Gemma 4's per-layer embeddings of the token, if the model has them."""
    if net.config.get("hidden_size_per_layer_input") == 0:
        return []
    size = net.config.count("hidden_size_per_layer_input", 256)
    table = net.table("model.embed_tokens_per_layer", layers * size)
    projected = net.linear("model.per_layer_model_projection", x, table.width) * x.width**-0.5
    normed = net.rms_norm("model.per_layer_projection_norm", projected, size)
    return split((normed + table * size**0.5) * 0.5**0.5, *[size] * layers)


def _configure(net: ModelBuilder, **defaults: object) -> Config:
    activation = net.config.get("hidden_activation", "gelu_pytorch_tanh")
    net.config = net.config.with_settings(hidden_act=activation)
    return net.set_defaults(**_USUAL | defaults)


def _type(config: Config, index: int) -> str:
    is_sliding = (index + 1) % config.count("sliding_window_pattern", 6)
    return layer_type(config, index, SLIDING if is_sliding else FULL)


def _cap(config: Config, which: str) -> float:
    name = f"{which}_logit_softcapping"
    return config.number(name) if config.get(name) else 0.0


def _feed_forward(net: ModelBuilder, layer: str, x: Op, width: int = 0) -> Op:
    y = net.gated_mlp(f"{layer}.mlp", net.rms_norm(f"{layer}.pre_feedforward_layernorm", x), width)
    if net.config.flag("enable_moe_block", False):
        y = net.rms_norm(f"{layer}.post_feedforward_layernorm_1", y) + _moe(net, layer, x)
    return net.rms_norm(f"{layer}.post_feedforward_layernorm", y)


def _moe(net: ModelBuilder, layer: str, x: Op) -> Op:
    scaled = net.plain_norm(x) * (net.flat(f"{layer}.mlp.gate.scale", x.width) * x.width**-0.5)
    router = softmax_router(net, f"{layer}.mlp", scaled)
    by_expert = net.flat(f"{layer}.mlp.gate.per_expert_scale", router.experts)
    scales = ExpertLookup(router, by_expert[:, None].repeat(x.width, 1))
    normed = net.rms_norm(f"{layer}.pre_feedforward_layernorm_2", x)
    mixed = Experts(net, f"{layer}.mlp.experts", router).gated_mlp(normed, scales)
    return net.rms_norm(f"{layer}.post_feedforward_layernorm_2", mixed)


def _with_head(net: ModelBuilder, x: Op) -> Model:
    model, cap = net.with_head(net.rms_norm("model.norm", x)), _cap(net.config, "final")
    return model.with_outputs(logits=soft_cap(model.logits, cap)) if cap else model
