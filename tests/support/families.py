"""A small random model of each transformer and hybrid family, made by transformers."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support import tiny

GGUF_SPECIMENS = Path(__file__).parents[1] / "gguf_specimens"  # written by freeze_ggufs.py
LENGTH, WINDOW = 600, 70
_SLIDING = {"sliding_window": WINDOW}
_GEMMA = _SLIDING | {"head_dim": 24, "query_pre_attn_scalar": 24}
_GEMMA4 = _SLIDING | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 48}
_GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_LATENT = _GROUPED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "kv_lora_rank": 32}
_LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 150}
_YARN |= {"factor": 4.0, "mscale": 0.8, "mscale_all_dim": 0.8}
_GROWING = {"llama_4_scaling_beta": 0.4, "factor": 30.0, "original_max_position_embeddings": 20}
_GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# A name is the model type, and perhaps a word for the variant.
FAMILIES = {
    "mistral": _SLIDING | {"head_dim": 24},
    "qwen2": _SLIDING | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 24, "tie_word_embeddings": True},
    "phi3": _SLIDING | {"original_max_position_embeddings": 400, "rope_parameters": _LONG_ROPE},
    "smollm3": {"num_hidden_layers": 4},
    "gpt2": {"n_ctx": LENGTH, "intermediate_size": None, "num_key_value_heads": None},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gemma4_text small": _GEMMA4
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 203}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text large": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text experts": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
    | {"num_experts": 5, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0], "num_hidden_layers": 3},
    "glm4_moe": _GROUPED
    | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "num_nextn_predict_layers": 0},
    "deepseek_v3": _LATENT | {"q_lora_rank": 48, "rope_parameters": _YARN},
    "gpt_oss": _SLIDING | {"num_local_experts": 6, "head_dim": 16, "intermediate_size": 96},
    "qwen3_5_text": _DELTA | {"rope_parameters": _MROPE},
    "qwen3_5_moe_text": _DELTA | _SHARED | {"rope_parameters": _MROPE},
    "qwen3_next": _DELTA | _SHARED,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "nemotron_h": {
        "hybrid_override_pattern": "M*-M",
        "num_hidden_layers": 4,
        "head_dim": 24,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 12,
    },
}
ALIASES = {
    "ministral": _SLIDING | {"head_dim": 24, "layer_types": _GEMMA4["layer_types"][:2]},
    "ministral3": {"head_dim": 24, "rope_parameters": _YARN | _GROWING},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
# Text models that exist only within a vision model.
_WITHIN_VISION = {
    "qwen2_5_vl_text": {},
    "qwen3_vl_text": {"head_dim": 24},
    "qwen3_vl_moe_text": _EXPERTS | {"moe_intermediate_size": 48},
}
# Each multimodal type, and a family for its text model.
WRAPPERS = {
    "mistral3": "mistral",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text small",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "lfm2_vl": "lfm2",
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 4}
_TOWER |= {"patch_size": 2, "image_size": 32, "position_embedding_size": 4, "out_hidden_size": 8}
_TOWER |= {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8, "audio_embed_dim": 8}


def breadth(usual, every):
    """Parameters for a test: the usual cases, and for the exhaustive run all the others."""
    others = [case if isinstance(case, tuple) else (case,) for case in every if case not in usual]
    return [*usual, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in others)]


def config_of(family, **changes):
    own = ({"llama": {}} | FAMILIES | ALIASES | _WITHIN_VISION)[family]
    settings = tiny.SETTINGS | {"max_position_embeddings": LENGTH} | own | changes
    settings = {name: value for name, value in settings.items() if value is not None}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return AutoConfig.for_model(family.split()[0], **settings | ids)


def model_of(family, **changes):
    torch.manual_seed(0)
    config = config_of(family, **changes)
    return tiny.randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def multimodal_of(wrapper, family, **changes):
    """The family's text model, with every tower that the wrapper can have."""
    torch.manual_seed(0)
    towers = ["vision_config", "audio_config"] if "gemma4" in wrapper else ["vision_config"]
    parts = {tower: dict(_TOWER) for tower in towers}
    text = config_of(family, **changes)
    text.pad_token_id = 0  # Gemma 4 needs one, to put in the place of images
    config = AutoConfig.for_model(wrapper, text_config=text, **parts)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return tiny.randomized(model)


def specimen(name):
    """A frozen GGUF's path, and transformers' model of the checkpoint that it was made from."""
    folder = GGUF_SPECIMENS / name
    loader = AutoModelForImageTextToText if name.split("-")[0] in WRAPPERS else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return folder / "m.gguf", model.requires_grad_(False)
