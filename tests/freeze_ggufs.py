"""Writes `gguf_specimens`: tiny random checkpoints, each with llama.cpp's GGUF of it.

Run it with the names of the specimens to write, or none for all that are missing, and with
llama.cpp's source and its `gguf-py` on PYTHONPATH.
"""

import json
import runpy
import sys
from unittest.mock import patch

import conversion
import torch
from support import tiny
from support.families import FAMILIES, GGUF_SPECIMENS, model_of, multimodal_of

_SMALL = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
_WINDOW = {"sliding_window": 20}
_NO_WINDOW = {"sliding_window": 10**5}  # the converter records none
_EXPERTS = {"moe_intermediate_size": 8}
_GEMMA = _WINDOW | {"query_pre_attn_scalar": 8}
_GEMMA4 = _WINDOW | {"global_head_dim": 16}
_DELTA = {"head_dim": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 64}
_LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3},
    "mistral": _NO_WINDOW,
    "qwen2": _NO_WINDOW,
    "phi3": _WINDOW
    | {"hidden_size": 32, "head_dim": None, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt2": {"head_dim": None, "intermediate_size": None},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text small": _GEMMA4 | {"hidden_size_per_layer_input": 4},
    "gemma4_text large": _GEMMA4,
    "gemma4_text experts": _GEMMA4 | _EXPERTS,
    "gemma4_unified_text": _GEMMA4,
    # The converter takes these as every published model has them.
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": []},
    "glm4_moe": _EXPERTS,
    "deepseek_v3": _EXPERTS | {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6},
    "gpt_oss": _WINDOW | {"intermediate_size": 12},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 12},
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 12},
    "lfm2": {"block_multiple_of": 8},
    "nemotron_h": {"mamba_head_dim": 8},
}
_NO_MTP, _FUSED = "--no-mtp", "--fuse-qkv"
_FLAGS = {family: [_NO_MTP] for family in FAMILIES if family.startswith(("qwen3_5", "qwen3_next"))}
# Each specimen's family, the wrapper around it if any, its settings and the converter's flags.
SPECIMENS = {family.replace(" ", "-"): (family, None, {}, []) for family in ["llama", *FAMILIES]}
SPECIMENS |= {
    "mistral3": ("mistral", "mistral3", {}, []),
    "mistral3-ministral3": ("ministral3", "mistral3", {}, []),
    "gemma4_unified": ("gemma4_unified_text", "gemma4_unified", {}, []),
    "gemma3_text-no_window": (
        "gemma3_text",
        None,
        {"sliding_window_pattern": 1, "num_hidden_layers": 2},
        [],
    ),
    "smollm3-other_rope_layers": ("smollm3", None, {"no_rope_layers": [0, 1, 0, 1]}, []),
    "llama-fused": ("llama", None, {}, [_FUSED]),
    "gemma4_text-fused": ("gemma4_text small", None, {}, [_FUSED]),
    "qwen3_5_moe_text-fused": ("qwen3_5_moe_text", None, {}, [_FUSED, "--fuse-gate-up-exps"]),
}


def _without_tokenizer(*arguments, get=conversion.get_model_class, **keywords):
    """The random models have no tokenizer for the converter to read."""
    model = get(*arguments, **keywords)
    writer = getattr(model, "Ministral3Model", model)  # Mistral 3's class hands its work to this
    writer.set_vocab = lambda self: self._set_vocab_none()
    return model


def freeze(name):
    family, wrapper, changes, flags = SPECIMENS[name]
    folder, changes = GGUF_SPECIMENS / name, _SMALL | _CHANGES.get(family, {}) | changes
    model = multimodal_of(wrapper, family, **changes) if wrapper else model_of(family, **changes)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    convert(folder, folder / "m.gguf", *flags, *_FLAGS.get(family, []))


def convert(folder, file, *flags):
    """Run llama.cpp's converter on a folder that has no tokenizer."""
    words = {"model": {"vocab": dict.fromkeys(range(tiny.SETTINGS["vocab_size"]))}}
    (folder / "tokenizer.json").write_text(json.dumps(words | {"added_tokens": []}))
    run_converter(folder, file, *flags)
    (folder / "tokenizer.json").unlink()


def run_converter(folder, file, *flags):
    flags = [*flags, "--outtype", "bf16", "--outfile", file]
    with (
        patch.object(sys, "argv", ["", *map(str, [folder, *flags])]),
        patch.object(conversion, "get_model_class", _without_tokenizer),
    ):
        runpy.run_module("convert_hf_to_gguf", run_name="__main__")


if __name__ == "__main__":
    for name in sys.argv[1:] or [n for n in SPECIMENS if not (GGUF_SPECIMENS / n).exists()]:
        freeze(name)
