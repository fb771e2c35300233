"""Each architecture's config and tensor names, brought to Llama's and to the text model alone.

An architecture that spells these as Llama does needs nothing here.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from treadle.formats.transforms import renamed, split_kv_b_proj, transposed
from treadle.weights import StoredMatrix

_T = TypeVar("_T")

# Multimodal types, each with the type of its text model.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_TIED = "tie_word_embeddings"
_OUTER_SETTINGS = _TIED, "eos_token_id"  # these overrule the text model's
# Types that are another's in all but their name and these settings.
_ALIASES: dict[str, dict[str, Any]] = {
    "ministral": {"model_type": "mistral"},
    "ministral3": {"model_type": "mistral"},
    "gemma4_unified_text": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_text": {"model_type": "qwen3"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    **{
        name: {"model_type": "bert", "counts_from_padding": True}
        for name in ("roberta", "xlm-roberta", "camembert")
    },
}
# Where such a type's usual settings are not the other's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma4_unified_text": {"sliding_window": 1024, "max_position_embeddings": 262144},
    "ministral3": {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5},
    "qwen2_5_vl_text": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen3_vl_text": {"rope_theta": 5e5},
    "qwen3_vl_moe_text": {"rope_theta": 5e5},
}
_ASSISTANTS = "gemma4_assistant", "gemma4_unified_assistant"
_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"
# Releases of transformers have nested a text model's names under any number of these.
_WRAPPERS = r"(model\.|language_model\.|text_model\.)"
TOWER_PARTS = "visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector"
# Vision, audio, multi-token prediction (MTP) and value heads; then buffers that the config implies.
_NOT_TEXT = re.compile(
    rf"{_WRAPPERS}*({TOWER_PARTS}|audio_(tower|embedder)|embed_audio|mtp|v_head)\."
    r"|masked_embedding\.|t2d$"  # of draft heads: an index of the vocabulary, and a training mask
    r"|.*\.(attn\.(masked_)?bias|inv_freq|rotary_emb\w*\.\w+|position_ids)$"
)
_TEXT_NAMES = {
    rf"^{_WRAPPERS}*lm_head\.": "lm_head.",
    rf"^{_WRAPPERS}+": "model.",
    # Saved with no head around it.
    r"^(?=(layers|embed\w+|norm(_f)?|per_layer_\w+)\.)": "model.",
}
_LAYER = re.compile(r"model\.layers\.(?P<number>\d{1,9})\.(?P<mtp>eh_proj\.)?")
_MTP_NAMES = {
    r"^fc\.": "eh_proj.",
    r"^pre_fc_norm_embedding\.": "enorm.",
    r"^pre_fc_norm_hidden\.": "hnorm.",
    r"^norm\.": "shared_head.norm.",
    r"^": "model.layers.0.",
}
_SHARED_EXPERT = {r"\.shared_experts\.": ".shared_expert."}
# By model type: regexes and their replacements, which apply in order.
_NAMES = {
    "bert": {
        r"^(model|bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^embeddings\.word_embeddings\.": "model.embed_tokens.",
        r"^embeddings\.position_embeddings\.": "model.embed_positions.",
        r"^embeddings\.token_type_embeddings\.": "model.embed_types.",
        r"^embeddings\.LayerNorm\.": "model.embed_norm.",
        r"^encoder\.layer\.": "model.layers.",
        r"\.attention\.self\.([qkv])\w+": r".self_attn.\1_proj",
        r"\.attention\.output\.dense\.": ".self_attn.o_proj.",
        r"\.attention\.output\.LayerNorm\.": ".post_attention_layernorm.",
        r"\.intermediate\.dense\.": ".mlp.up_proj.",
        r"\.output\.dense\.": ".mlp.down_proj.",
        r"\.output\.LayerNorm\.": ".post_feedforward_layernorm.",
        r"^pooler\.dense\.": "pooler.",
        r"^classifier\.dense\.": "head.",
        r"^classifier\.(out_proj\.)?": "score.",
    },
    "modernbert": {
        r"^model\.embeddings\.tok_embeddings\.": "model.embed_tokens.",
        r"^model\.embeddings\.norm\.": "model.embed_norm.",
        r"^(model\.)?final_norm\.": "model.norm.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
        r"\.attn\.Wo\.": ".self_attn.o_proj.",
        r"\.mlp_norm\.": ".post_attention_layernorm.",
        r"\.Wi\.": ".gate_up_proj.",
        r"\.Wo\.": ".down_proj.",
        r"^head\.dense\.": "head.",
        r"^classifier\.": "score.",
    },
    "gpt2": {
        r"^transformer\.": "",
        r"^wte\.": "model.embed_tokens.",
        r"^wpe\.": "model.embed_positions.",
        r"^ln_f\.": "model.norm.",
        r"^h\.": "model.layers.",
        r"\.ln_1\.": ".input_layernorm.",
        r"\.ln_2\.": ".post_attention_layernorm.",
        r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
        r"\.attn\.c_proj\.": ".self_attn.o_proj.",
        r"\.c_fc\.": ".up_proj.",
        r"\.c_proj\.": ".down_proj.",
    },
    "mixtral": {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
    "glm4_moe": _SHARED_EXPERT,
    "deepseek_v3": _SHARED_EXPERT,
    "eagle3": {r"^(model\.)?midlayer\.": "model.layers.0.", r"^model\.(?=fc\.)": ""},
    "gpt_oss": {r"\.router\.": ".gate."},
    "gemma4_text": {r"\.router\.(proj\.)?": ".mlp.gate.", r"(\d)\.experts\.": r"\1.mlp.experts."},
    "lfm2": {
        r"\.embedding_norm\.": ".norm.",
        r"\.operator_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
        r"\.feed_forward\.w3\.": ".mlp.up_proj.",
        r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    },
    "nemotron_h": {
        r"^backbone\.": "model.",
        r"\.embeddings?\.": ".embed_tokens.",
        r"\.norm_f\.": ".norm.",
        r"(\d)\.norm\.": r"\1.input_layernorm.",
        r"\.mixer\.(?=[qkvo]_proj)": ".self_attn.",
        r"\.mixer\.(?=(up|down)_proj)": ".mlp.",
        r"\.mixer\.": ".linear_attn.",
    },
}
# By model type: its own spellings of settings, each with Llama's.
_SETTINGS = {
    "bert": {"layer_norm_eps": "layer_norm_epsilon"},
    "modernbert": {
        "norm_eps": "layer_norm_epsilon",
        "hidden_activation": "hidden_act",
        "global_rope_theta": "rope_theta",
        "local_rope_theta": "rope_local_base_freq",
    },
    "gpt2": {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
    },
    "gemma4_text": {"top_k_experts": "num_experts_per_tok"},
    "lfm2": {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
    "nemotron_h": {
        "layers_block_type": "layer_types",
        "mlp_hidden_act": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
        "attention_head_dim": "head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
    },
}


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, under Llama's names."""
    model_type, inner = str(config.get("model_type")), config.get("text_config")
    if model_type in _TEXT_TYPES:
        text_type = {"model_type": _TEXT_TYPES[model_type]}
        outer = {key: config[key] for key in _OUTER_SETTINGS if key in config}
        if model_type == "qwen2_5_vl" and section(config, "text_config").get(_TIED):
            outer[_TIED] = True  # some releases of transformers wrote a false one outside
        config = text_type | (inner if isinstance(inner, dict) else config | text_type) | outer
    model_type = str(config.get("model_type"))
    config = _DEFAULTS.get(model_type, {}) | config | _ALIASES.get(model_type, {})
    spellings = _SETTINGS.get(str(config.get("model_type")), {})
    return config | {
        ours: config[theirs] for theirs, ours in spellings.items() if config.get(theirs) is not None
    }


def draft_head_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of a draft head that has a folder of its own. None for any other folder."""
    if config.get("model_type") in _ASSISTANTS:
        return section(config, "text_config") | {"model_type": "gemma4_assistant"}
    names = config.get("architectures"), config.get("speculators_model_type")
    looks_like_one = "draft_vocab_size" in config and config.get("num_hidden_layers", 1) == 1
    if not looks_like_one and "eagle3" not in str(names).lower():
        return None
    # This section numbers the layers by their results, and the setting outside by their inputs.
    layers, inputs = section(config, "eagle_config").get(_EAGLE_LAYERS), {}
    if isinstance(layers, list) and all(isinstance(index, int) for index in layers):
        inputs = {_EAGLE_LAYERS: [index + 1 for index in layers] or None}
    return inputs | config | section(config, "transformer_layer_config") | {"model_type": "eagle3"}


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return found if isinstance(found := config.get(name), dict) else {}


def text_tensors(config: Mapping[str, Any], tensors: Mapping[str, _T]) -> dict[str, _T]:
    """The tensors that the text model's logits depend on, under Llama's names."""
    kept = {name: tensor for name, tensor in tensors.items() if not _NOT_TEXT.match(name)}
    kept = renamed(kept, _TEXT_NAMES | _NAMES.get(str(config.get("model_type")), {}))
    mtp = tuple(f"model.layers.{number}." for number in _mtp_layers(config, kept))
    return {name: tensor for name, tensor in kept.items() if not name.startswith(mtp)}


def mtp_tensors(config: Mapping[str, Any], tensors: Mapping[str, _T]) -> dict[str, _T]:
    """The tensors of a model's first MTP layer, named as DeepSeek's and as layer 0."""
    start = re.compile(rf"{_WRAPPERS}*(mtp\.(layers\.0\.|(?!layers))|layers\.(?P<number>\d+)\.)")
    numbers = None, str(config.get("num_hidden_layers"))
    found = ((start.match(name), name) for name in tensors)
    own = {
        name[match.end() :]: tensors[name]
        for match, name in found
        if match and match["number"] in numbers
    }
    return renamed(own, _MTP_NAMES | _NAMES.get(str(config.get("model_type")), {}))


def _mtp_layers(config: Mapping[str, Any], names: Iterable[str]) -> set[int]:
    """The MTP layers past the last layer. A fine-tune's config may not count those it keeps."""
    layers, counted = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if not isinstance(layers, int):
        return set()
    end = layers + (counted if isinstance(counted, int) else 0)
    found = [(int(each["number"]), each["mtp"]) for each in map(_LAYER.match, names) if each]
    return {number for number, is_mtp in found if number >= layers and (is_mtp or number < end)}


def standard_layout(
    config: Mapping[str, Any], tensors: dict[str, StoredMatrix]
) -> dict[str, StoredMatrix]:
    """The tensors, laid out as the model definitions take them.

    GPT-2 stores its layers as `[in, out]`, and gpt-oss and Qwen3-VL their experts.
    """
    model_type, experts = config.get("model_type"), config.get("num_local_experts")
    if model_type == "gpt2":
        return {n: transposed(t) if n.endswith("_proj.weight") else t for n, t in tensors.items()}
    if model_type == "gpt_oss" and isinstance(experts, int) and experts > 0:
        return {n: transposed(t, experts) if n.endswith("_proj") else t for n, t in tensors.items()}
    if model_type == "qwen3_moe":
        return _experts_by_output(config, tensors)
    return split_kv_b_proj(config, tensors)


def _experts_by_output(
    config: Mapping[str, Any], tensors: dict[str, StoredMatrix]
) -> dict[str, StoredMatrix]:
    """The tensors, with stacks of experts as `[out, in]`. Only their shapes tell if they are."""
    experts = config.get("num_experts", config.get("num_local_experts"))
    inputs = {"gate_up_proj": "hidden_size", "down_proj": "moe_intermediate_size"}
    stacks = {n: config.get(inputs[end]) for n in tensors if (end := n.split(".")[-1]) in inputs}
    if all(tensors[name].shape[1] == width for name, width in stacks.items()):
        return tensors
    count = experts if isinstance(experts, int) and experts > 0 else 1
    return tensors | {name: transposed(tensors[name], count) for name in stacks}
