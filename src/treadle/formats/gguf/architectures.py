"""GGUF's architectures: what llama.cpp's converter does to names and settings, undone.

To add an architecture, give it a row in `ARCHITECTURES`, at the end of this file, with whatever
differs from the common tables. The model definition itself is in `treadle.models`.

Throughout, `own` is the metadata under the architecture's name, and `names` are the tensors'.
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from treadle.errors import TreadleError

Settings = dict[str, Any]
_T = TypeVar("_T")

# Each table gives GGUF's names with Hugging Face's.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.temperature_scale": "attention_temperature_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.dimension_count": "rotary_dim",
}
_ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "position_embd": "model.embed_positions",
    "output_norm": "model.norm",
    "token_embd_norm": "model.norm",
    "output": "lm_head",
    "cls": "head",
    **{f"dense_{n}": f"module_{n}" for n in (2, 3)},
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{
        f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")
    },
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b": "mlp.gate.e_score_correction",
    "attn_sinks": "self_attn.sinks",
    "shortconv": "conv",
    **{f"ssm_{part}": f"linear_attn.{part}_proj" for part in ("in", "out")},
    **{f"ssm_{part}": f"linear_attn.{part}" for part in ("conv1d", "norm", "dt")},
    **{f"ssm_{part}": f"linear_attn.{part.upper()}" for part in "ad"},
}
_GEMMA_MODULES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
}
_BERT_MODULES = {
    "token_embd_norm": "model.embed_norm",
    "token_types": "model.embed_types",
    "attn_output_norm": "post_attention_layernorm",
    "layer_output_norm": "post_feedforward_layernorm",
}
_MTP_MODULES = {f"shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")}
_EAGLE_MODULES = {"attn_norm_2": "hidden_norm"}
_DELTA_MODULES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_ba": "linear_attn.in_proj_ba",
}
# Tensors that are no module's weight or bias in a checkpoint.
_ENDINGS = {
    r"(\.dt|_correction|\.experts\.\w+)\.bias$": r"\1_bias",
    r"(layer_scalar|sinks|\.experts\.\w+)\.weight$": r"\1",
    r"(^|(?<=\.))nextn\.": "",
    r"^head\.lm_head\.": "score.",
    r"^enc\.model\.norm\.": "input_norm.",
    r"experts\.down_proj\.scale$": "gate.per_expert_scale",
    r"mlp\.(\w+)\.(\d+)\.weight$": r"mlp.experts.\2.\1.weight",  # as Mixtral was first converted
}
# RoPE's frequencies, and scales for engines that quantize activations and the KV cache.
_UNNEEDED = re.compile(r".*\.(attn_rot_embd(\.weight)?|(input|k|v)_scale)")
_POOLING_MODES, _RANK = {1: "mean", 2: "cls", 3: "lasttoken"}, 4  # llama.cpp's pooling types
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


@dataclass(frozen=True)
class Architecture:
    """How the GGUF files of one architecture differ from the common tables."""

    model_type: str = ""  # Hugging Face's name for it, where that is another
    # Gives further settings, from `own`, the config so far and `names`.
    settings: Callable[[Settings, Settings, list[str]], Settings] = lambda *_: {}
    modules: dict[str, str] = field(default_factory=dict)  # beside or instead of `_MODULES`
    permutes_qk: bool = False  # the converter interleaves the rows of queries and keys for RoPE


def describe(architecture: str) -> Architecture:
    """Its row of `ARCHITECTURES`. One that differs in nothing needs none."""
    return ARCHITECTURES.get(architecture, Architecture())


def is_needed(own: Settings, config: Settings, name: str) -> bool:
    """Whether the logits depend on a tensor. Those of multi-token prediction come last."""
    layer = _LAYER.match(name)
    if layer and own.get("nextn_predict_layers") and int(layer[1]) >= config["num_hidden_layers"]:
        return False
    return not _UNNEEDED.fullmatch(name)


def mtp_tensors(config: Settings, tensors: Mapping[str, _T]) -> dict[str, _T]:
    """The tensors of the first MTP layer, which follows the model's last, named as block 0."""
    block = f"blk.{config['num_hidden_layers']}."
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(block)}
    own = {"blk.0." + name.removeprefix(block): tensor for name, tensor in own.items()}
    return own if "blk.0.nextn.eh_proj.weight" in own else {}


def tensor_name(architecture: str, names: Container[str], name: str) -> str:
    """The name that a checkpoint has for one of a file's `names`."""
    modules = _MODULES | _MTP_MODULES | describe(architecture).modules
    if (layer := _LAYER.match(name)) and f"{layer[0]}attn_output.weight" in names:
        modules["attn_qkv"] = _MODULES["attn_qkv"]  # also among layers of the gated delta rule
    name = ".".join(modules.get(part, part) for part in name.split("."))
    for pattern, replacement in _ENDINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def picked(values: Mapping[str, Any], names: Mapping[str, str]) -> Settings:
    """The values that `names` has, under the names that it gives them."""
    return {ours: values[theirs] for theirs, ours in names.items() if theirs in values}


def config_of(architecture: str, own: Settings, rope: Settings, names: list[str]) -> Settings:
    """The model's config, as Hugging Face spells it. `rope` is what tensors said of RoPE."""
    rope = picked(own, _ROPE_SETTINGS) | rope
    rope.setdefault("rope_type", "linear" if rope.get("factor") else "none")
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    config = {"sliding_window": None, "norm_topk_prob": True} | picked(own, _SETTINGS)
    config |= {
        "model_type": describe(architecture).model_type or architecture,
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in names,
        "norms_add_one": False,  # the converter has added it
    }
    try:
        config["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
        return config | describe(architecture).settings(own, config, names)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise TreadleError(
            f"the GGUF's {architecture:.40} settings are missing or malformed ({error}); "
            "convert the model again"
        ) from error


def pooling_of(own: Settings, names: Container[str]) -> Settings:
    """The settings of `Checkpoint.pooling`. As llama.cpp does, it normalizes every embedding."""
    dense = {"type": "Dense", "activation_function": "Identity"}
    modules = [dense | {"name": f"module_{n}"} for n in (2, 3) if f"dense_{n}.weight" in names]
    settings: Settings = {
        "modules": [*modules, {"type": "Normalize"}],
        "labels": own.get("classifier.output_labels"),
    }
    kind = own.get("pooling_type")
    if kind == _RANK or "cls.output.weight" in names:
        kind, settings["task"] = own.get("classifier.pooling_type"), "rerank"
    mode = _POOLING_MODES.get(kind) if isinstance(kind, int) else None
    return settings | {"modes": mode and [mode]}


def _modern_bert(own: Settings, config: Settings, names: list[str]) -> Settings:
    pattern = own.get("attention.sliding_window_pattern", 3)
    spellings = {
        "attention.sliding_window": "local_attention",
        "rope.freq_base_swa": "rope_local_base_freq",
        "hidden_activation": "hidden_act",
        "classifier.activation": "classifier_activation",
    }
    settings = picked(own, spellings) | {"classifier_pooling": "mean"}  # unless its type is given
    if isinstance(pattern, list):
        return settings | {"layer_types": _sliding_types(pattern)}
    return settings | {"global_attn_every_n_layers": pattern}


def _gemma_embedding(own: Settings, config: Settings, names: list[str]) -> Settings:
    scalar = {"query_pre_attn_scalar": config["head_dim"]}
    return _gemma(own, config, names) | scalar | {"use_bidirectional_attention": True}


def _llama(own: Settings, config: Settings, names: list[str]) -> Settings:
    return {"model_type": "mixtral"} if own.get("expert_count") else {}


def _glm4_moe(own: Settings, config: Settings, names: list[str]) -> Settings:
    return {"use_qk_norm": "blk.0.attn_q_norm.weight" in names}


def _gpt_oss(own: Settings, config: Settings, names: list[str]) -> Settings:
    return {"rope_parameters": {"truncate": False} | config["rope_parameters"]}


def _gemma(own: Settings, config: Settings, names: list[str]) -> Settings:
    """Gemma 2 and 3. The files lack the queries' scale, which differs only in the 27B models."""
    is_largest = config["num_hidden_layers"] in (46, 62)
    plain = config["hidden_size"] // config["num_attention_heads"]
    settings = {"query_pre_attn_scalar": plain if is_largest else config["head_dim"]}
    pattern = own.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        settings["layer_types"] = _sliding_types(pattern)
    elif pattern is not None:
        settings["sliding_window_pattern"] = pattern
    if not config["sliding_window"]:  # the first Gemma 2 files lack it; in Gemma 3, none slides
        is_second = config["model_type"] == "gemma2"
        settings |= {"sliding_window": 4096} if is_second else {"sliding_window_pattern": 1}
    return settings | picked(own, {"rope.freq_base_swa": "rope_local_base_freq"})


def _sliding_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _gemma4(own: Settings, config: Settings, names: list[str]) -> Settings:
    slides, kv_heads = own["attention.sliding_window_pattern"], config["num_key_value_heads"]
    layers = {
        str(index): {
            "head_dim": own["attention.key_length_swa" if is_sliding else "attention.key_length"],
            "num_key_value_heads": kv_heads[index] if isinstance(kv_heads, list) else kv_heads,
        }
        for index, is_sliding in enumerate(slides)
    }
    values = {f"blk.{slides.index(False)}.attn_{part}.weight" for part in ("v", "qkv")}
    return {
        "layer_types": _sliding_types(slides),
        "per_layer_config": layers,
        "rotary_dim": None,
        "rope_local_base_freq": own.get("rope.freq_base_swa", 1e4),
        "attention_k_eq_v": values.isdisjoint(names),
        "num_kv_shared_layers": own.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(own.get("expert_count")),
    }


def _gemma4_assistant(own: Settings, config: Settings, names: list[str]) -> Settings:
    """The file counts all of its layers as MTP layers."""
    return _gemma4(own, config, names) | {"num_hidden_layers": own["block_count"]}


def _eagle3(own: Settings, config: Settings, names: list[str]) -> Settings:
    flags = {name: own.get(name, False) for name in ("norm_before_residual", "norm_before_fc")}
    layers = own["target_layers"]
    return flags | {"eagle_aux_hidden_state_layer_ids": layers, "d2t_is_relative": False}


def _mistral3(own: Settings, config: Settings, names: list[str]) -> Settings:
    settings = {"mscale": 1, "mscale_all_dim": own.get("rope.scaling.yarn_log_multiplier")}
    if beta := config.get("attention_temperature_scale"):  # which others are refused for
        settings |= {"llama_4_scaling_beta": beta, "attention_temperature_scale": 0}
    return settings


def _smollm3(own: Settings, config: Settings, names: list[str]) -> Settings:
    """Which layers have RoPE. The usual pattern is left out, as saved sessions hold the config."""
    pattern = own.get("attention.rope_pattern", [])
    is_usual = all(has_rope == (index % 4 != 3) for index, has_rope in enumerate(pattern))
    return {} if is_usual else {"no_rope_layers": pattern}


def _qwen35(own: Settings, config: Settings, names: list[str]) -> Settings:
    heads = own["ssm.time_step_rank"]
    return {
        "layer_types": _layer_types(config, names, {"ssm_out": "linear_attention"}),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_value_head_dim": own["ssm.inner_size"] // heads,
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "value_heads_in_turn": True,  # value head n has key head n modulo their number
    }


def _qwen3_next(own: Settings, config: Settings, names: list[str]) -> Settings:
    return _qwen35(own, config, names) | {"value_heads_in_turn": False}


def _lfm2(own: Settings, config: Settings, names: list[str]) -> Settings:
    return {
        "layer_types": _layer_types(config, names, {"shortconv.conv": "conv"}),
        "num_key_value_heads": max(config["num_key_value_heads"]),
        "conv_L_cache": own["shortconv.l_cache"],
    }


def _nemotron_h(own: Settings, config: Settings, names: list[str]) -> Settings:
    heads = own["ssm.time_step_rank"]
    signs = {"ssm_out": "mamba", "ffn_up": "mlp", "ffn_gate_inp": "moe"}
    return {
        "layer_types": _layer_types(config, names, signs),
        "num_key_value_heads": max(config["num_key_value_heads"]),
        "mamba_num_heads": heads,
        "mamba_head_dim": own["ssm.inner_size"] // heads,
        "n_groups": own["ssm.group_count"],
        "ssm_state_size": own["ssm.state_size"],
        "conv_kernel": own["ssm.conv_kernel"],
    }


def _deepseek(own: Settings, config: Settings, names: list[str]) -> Settings:
    key_size, value_size = (
        own.get(f"attention.{part}_length_mla") or own[f"attention.{part}_length"]
        for part in ("key", "value")
    )
    mscale = 10 * own.get("rope.scaling.yarn_log_multiplier", 0)
    has_router_bias = any("exp_probs_b" in name for name in names)  # unlike DeepSeek-V2
    groups, kept = (8, 4) if config.get("num_local_experts") == 256 else (1, 1)  # if unrecorded
    return {
        "n_group": config.get("n_group", groups),
        "topk_group": config.get("topk_group", kept),
        "q_lora_rank": own.get("attention.q_lora_rank"),
        "kv_lora_rank": own["attention.kv_lora_rank"],
        "qk_rope_head_dim": config["rotary_dim"],
        "qk_nope_head_dim": key_size - config["rotary_dim"],
        "v_head_dim": value_size,
        "mscale": mscale,
        "mscale_all_dim": mscale,
        "norm_topk_prob": own.get("expert_weights_norm", False),
        "scoring_func": "sigmoid" if has_router_bias else "softmax",
    }


def _layer_types(config: Settings, names: list[str], signs: dict[str, str]) -> list[str]:
    """The type of each layer. `signs` has the modules that only one type of layer has."""
    present, types = set(names), []
    for layer in range(min(config["num_hidden_layers"], len(names))):
        found = [kind for sign, kind in signs.items() if f"blk.{layer}.{sign}.weight" in present]
        types.append(found[0] if found else "full_attention")
    return types


# By `general.architecture`. RWKV's files are translated by `formats/rwkv` instead.
ARCHITECTURES = {
    "bert": Architecture(modules=_BERT_MODULES),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "eagle3": Architecture(settings=_eagle3, modules=_EAGLE_MODULES, permutes_qk=True),
    "gemma-embedding": Architecture("gemma3_text", _gemma_embedding, _GEMMA_MODULES),
    "gemma2": Architecture(settings=_gemma, modules=_GEMMA_MODULES),
    "gemma3": Architecture("gemma3_text", _gemma, _GEMMA_MODULES),
    "gemma4": Architecture("gemma4_text", _gemma4, _GEMMA_MODULES),
    "gemma4-assistant": Architecture("gemma4_assistant", _gemma4_assistant, _GEMMA_MODULES),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "lfm2": Architecture(settings=_lfm2),
    "llama": Architecture(settings=_llama, permutes_qk=True),
    "mistral3": Architecture("mistral", _mistral3, permutes_qk=True),
    "modern-bert": Architecture(
        "modernbert", _modern_bert, _BERT_MODULES | {"ffn_up": "mlp.gate_up_proj"}
    ),
    "nemotron_h": Architecture(settings=_nemotron_h),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h),  # a dense model may be called that
    "phi3": Architecture(modules={"ffn_up": "mlp.gate_up_proj"}),
    "qwen2vl": Architecture("qwen2"),
    "qwen35": Architecture("qwen3_5_text", _qwen35, _DELTA_MODULES),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35, _DELTA_MODULES),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_next", _qwen3_next, _DELTA_MODULES),
    "qwen3vl": Architecture("qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe"),
    "smollm3": Architecture(settings=_smollm3, permutes_qk=True),
}
