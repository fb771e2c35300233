"""Draft heads with one decoder layer: multi-token prediction (MTP) and EAGLE-3.

A head's definition takes a `ModelBuilder` on the head's own checkpoint, and the model that it
drafts for. Gemma 4's assistant is in gemma.py.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.graph.draft_head import DraftHead
from treadle.graph.model import Model
from treadle.graph.ops import Concat, Embed, InputRows, Linear, Op, Rope, attention_layers
from treadle.models import deepseek, llama, qwen3_5
from treadle.models.attention import Heads, self_attention
from treadle.models.builder import ModelBuilder
from treadle.models.config import Config, invalid
from treadle.models.moe import feed_forward
from treadle.models.rope import rope_from
from treadle.weights import StoredMatrix

_LAYER = "model.layers.0"
_OTHER_ATTENTION = "the MTP layer's attention is not like the model's; use the model's own"
_COMPARED_ROWS, _ROUNDING = 256, 0.2  # of two embeddings; how far a quantized copy may be off


def _mtp(
    configure: Callable[[ModelBuilder], Config],
    attention: Callable[[ModelBuilder, str, Op, Rope], Op],
    net: ModelBuilder,
    model: Model,
) -> DraftHead:
    """An MTP layer: one more of the family's layers, with the model's embedding and output."""
    configure(net)
    if not (layers := attention_layers(model.logits)):
        raise TreadleError(_OTHER_ATTENTION)
    net.ignore([f"{_LAYER}.embed_tokens", f"{_LAYER}.shared_head.head"])  # copies of those two
    embedding, features = Embed(model.embedding.table), InputRows(model.outputs["hidden"].width)

    both = net.rms_norm(f"{_LAYER}.enorm", embedding), net.rms_norm(f"{_LAYER}.hnorm", features)
    x: Op = net.linear(f"{_LAYER}.eh_proj", Concat(*both), features.width)
    normed = net.rms_norm(f"{_LAYER}.input_layernorm", x)
    x = x + attention(net, f"{_LAYER}.self_attn", normed, layers[-1].rope)
    if attention_layers(x)[0].head_size != layers[-1].head_size:  # whose RoPE it has taken
        raise TreadleError(_OTHER_ATTENTION)
    normed = net.rms_norm(f"{_LAYER}.post_attention_layernorm", x)
    x = x + feed_forward(net, f"{_LAYER}.mlp", normed)
    hidden = net.rms_norm(f"{_LAYER}.shared_head.norm", x)

    head = Linear(hidden, model.head.matrix)
    outputs = {"logits": head, "hidden": hidden, "features": features}
    return DraftHead(Model(embedding, [], head, head.width, outputs), [model.outputs["hidden"]])


def _glm_attention(net: ModelBuilder, name: str, x: Op, rope: Rope) -> Op:
    return self_attention(net, name, x, rope, qk_norm=f"{name}.q_norm.weight" in net.weights)


qwen3_5_mtp = partial(_mtp, qwen3_5.configure, qwen3_5.gated_attention)
glm4_moe_mtp = partial(_mtp, llama.configure_glm, _glm_attention)
deepseek_v3_mtp = partial(_mtp, deepseek.configure, deepseek.latent_attention)


def eagle3(net: ModelBuilder, model: Model) -> DraftHead:
    """EAGLE-3: a Llama layer on the residual stream at three of the model's layers."""
    config, taps = net.config, _eagle_taps(net.config, model)
    config.require("norm_output", False)
    width, rope = config.count("hidden_size"), rope_from(config, Heads.from_config(config).size)
    tapped: Op = InputRows(sum(tap.width for tap in taps))
    if config.flag("norm_before_fc", False):
        tapped = net.rms_norm("input_norm", tapped)
    features = net.linear("fc", tapped, width)

    embedding, previous = Embed(_eagle_table(net, model, width)), InputRows(width)
    normed = net.rms_norm(f"{_LAYER}.hidden_norm", previous)
    both = Concat(net.rms_norm(f"{_LAYER}.input_layernorm", embedding), normed)
    x = normed if config.flag("norm_before_residual", False) else previous
    x = x + self_attention(net, f"{_LAYER}.self_attn", both, rope, width=width)
    x = x + net.gated_mlp(f"{_LAYER}.mlp", net.rms_norm(f"{_LAYER}.post_attention_layernorm", x))

    normed, token_ids = net.rms_norm("model.norm", x), _eagle_token_ids(net, model.vocabulary)
    if "lm_head.weight" in net.weights or token_ids is not None or width != model.head.x.width:
        size = model.vocabulary if token_ids is None else len(token_ids)
        head = net.linear("lm_head", normed, size)
    else:
        head = Linear(normed, model.head.matrix)
    outputs = {"logits": head, "hidden": x, "features": features}
    return DraftHead(Model(embedding, [], head, head.width, outputs), taps, token_ids)


def _eagle_taps(config: Config, model: Model) -> list[Op]:
    name, count = "eagle_aux_hidden_state_layer_ids", len(model.layer_inputs) - 1
    layers = config.get(name, [2, count // 2, count - 3])
    is_list = isinstance(layers, list) and layers and all(type(n) is int for n in layers)
    if not is_list or not 0 <= min(layers) <= max(layers) <= count:
        raise invalid(name, layers, f"some of the model's {max(0, count)} layers")
    return [model.layer_inputs[index] for index in layers]


def _eagle_table(net: ModelBuilder, model: Model, width: int) -> StoredMatrix:
    """The head's embedding. That is the model's, unless the head has one that is no copy of it."""
    name, shared = "model.embed_tokens.weight", model.embedding.table
    if name in net.weights or width != shared.shape[1]:
        own = net.weights.matrix(name, model.vocabulary, width)
        if own.shape != shared.shape:
            return own
        rows = min(_COMPARED_ROWS, model.vocabulary)
        ours, theirs = (table.read(0, rows).dequantize() for table in (own, shared))
        if np.linalg.norm(ours - theirs) > _ROUNDING * np.linalg.norm(ours):
            return own
        del net.weights.taken[name]  # so that a conversion leaves it out
    return shared


def _eagle_token_ids(net: ModelBuilder, vocabulary: int) -> NDArray[np.intp] | None:
    """The id of each token in the head's own vocabulary. Folders store each less its index."""
    if "d2t" not in net.weights:
        return None
    ids = net.weights.vector("d2t", net.weights.shape("d2t")[1])
    if net.config.flag("d2t_is_relative", True):
        ids = (ids + np.arange(len(ids))).astype(np.float32)
    if not 0 <= ids.min() <= ids.max() < vocabulary:
        raise TreadleError("the head has tokens that the model lacks; use one made for this model")
    return ids.astype(np.intp)
