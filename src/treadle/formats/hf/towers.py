"""The vision towers of Hugging Face folders, brought to one set of settings and names.

A layer's names are Llama's, under `layers.N`. The others are `patch_embedding`,
`position_embedding`, `pre_norm`, `post_norm`, `projector`, and a few that one family has alone.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from treadle.formats.hf.architectures import TOWER_PARTS, section
from treadle.formats.transforms import renamed, transposed
from treadle.weights import Matrix, StoredMatrix
from treadle.weights.stored import map_rows

Settings = dict[str, Any]
_T = TypeVar("_T")

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
PROJECTION = "projector.linear_1.weight"  # which Gemma 3 stores as `[in, out]`
# Multimodal types, each with the type of its tower.
_TOWER_TYPES = {
    **{name: name for name in ("idefics3", "gemma3", "gemma4", "gemma4_unified", "mistral3")},
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], "qwen3_vl"),
    "qwen2_5_vl": "qwen2_5_vl",
    "smolvlm": "idefics3",
}
_SPELLINGS = {
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "image_token_index": "image_token_id",
    "mm_embed_dim": "hidden_size",
    "hidden_activation": "hidden_act",
    "layer_norm_eps": "layer_norm_epsilon",
    **dict.fromkeys(["scale_factor", "spatial_merge_size", "pooling_kernel_size"], "merge_size"),
}
# What counts of the whole model's settings, and of its image processor's.
_OUTER_SETTINGS = ["scale_factor", "spatial_merge_size", "mm_tokens_per_image"]
_OUTER_SETTINGS += ["projector_hidden_act", "vision_feature_layer"]
_OUTER_SETTINGS += ["image_token_id", "image_token_index"]
_PROCESSOR_SETTINGS = ["image_mean", "image_std", "rescale_factor", "resample"]
_PROCESSOR_SETTINGS += ["min_pixels", "max_pixels", "max_soft_tokens", "do_image_splitting"]
_QWEN3_5_SECTION = [11, 11, 10]

_TOWER = re.compile(rf"(model\.)*({TOWER_PARTS})\.")
# SigLIP's pooling head, and buffers that the config implies.
_UNNEEDED = re.compile(r".*(\.head\.|\.(inv_freq|position_ids)$)")
# Regexes and their replacements, which apply in order.
_NAMES = {
    r"^(model\.)*(vision_(tower|model|embedder)\.|visual\.|embed_vision\.)*": "",
    r"^(encoder\.layers|transformer\.layers|blocks)\.": "layers.",
    r"\.(layer_norm1|norm1|attention_norm)\.": ".input_layernorm.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".post_attention_layernorm.",
    r"\.(attn|attention)\.": ".self_attn.",
    r"\.qkv\.": ".qkv_proj.",
    r"self_attn\.(out_)?proj\.": "self_attn.o_proj.",
    r"\.feed_forward\.": ".mlp.",
    r"\.mlp\.(linear_)?fc1\.": ".mlp.up_proj.",
    r"\.mlp\.(linear_)?fc2\.": ".mlp.down_proj.",
    r"\.linear\.": ".",
    r"^(embeddings|patch_embedder)\.": "",
    r"^(patch_embed\.proj|patch_conv|input_proj|patch_dense)\.": "patch_embedding.",
    r"^(pos_embed\.weight|position_embedding_table|pos_embedding)$": "position_embedding.weight",
    r"^patch_ln(\d)\.": r"patch_norm.\1.",
    r"^pos_norm\.": "patch_norm.3.",
    r"^ln_pre\.": "pre_norm.",
    r"^(post_layernorm|merger\.(norm|ln_q))\.": "post_norm.",
    r"^(multi_modal_projector|merger)\.": "projector.",
    r"^deepstack_merger_list\.": "deepstack.",
    r"\.(linear_fc1|mlp\.0)\.": ".linear_1.",
    r"\.(linear_fc2|mlp\.2)\.": ".linear_2.",
    r"\.patch_merger\.merging_layer\.": ".merger.",
    r"\.mm_soft_emb_norm\.": ".norm.",
    r"\.mm_input_projection_weight$": ".linear_1.weight",
    r"^connector\.modality_projection\.proj\.": "projector.linear_1.",
    r"^(multimodal_embedder\.)?embedding_projection\.": "projector.linear_1.",
}


def tower_tensors(tensors: Mapping[str, _T]) -> dict[str, _T]:
    """Those of a folder's tensors that an image's rows depend on, under the common names."""
    own = {n: each for n, each in tensors.items() if _TOWER.match(n) and not _UNNEEDED.match(n)}
    return renamed(own, _NAMES)


def tower_config(config: Settings, text: Settings, processor: Settings) -> Settings:
    """The tower's settings, given the folder's, its text model's and its image processor's."""
    model_type, own = str(config.get("model_type")), section(config, "vision_config")
    kind = _TOWER_TYPES.get(model_type, model_type)
    settings = own | _given(section(own, "rope_parameters"), "rope_theta")
    settings |= _given(config, *_OUTER_SETTINGS) | _sizes(kind, section(processor, "size"))
    settings |= _given(processor, *_PROCESSOR_SETTINGS)
    if processor.get("do_normalize") is False:
        settings |= {"image_mean": 0, "image_std": 1}
    settings = {_SPELLINGS.get(name, name): value for name, value in _given(settings).items()}
    if model_type.startswith("qwen3_5"):
        settings |= {"mrope_section": _QWEN3_5_SECTION, "deepstack_visual_indexes": []}
    return settings | _of_text_model(kind, settings, text) | {"model_type": kind}


def _given(settings: Settings, *names: str) -> Settings:
    """These settings, or else all, less any that are missing or null."""
    return {name: settings[name] for name in names or settings if settings.get(name) is not None}


def _sizes(kind: str, size: Settings) -> Settings:
    """A processor's `size`. Qwen's gives areas under the names of lengths."""
    if not kind.startswith("qwen"):
        return _given(size, "longest_edge")
    areas = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    return areas | _given(size, *areas)


def _of_text_model(kind: str, settings: Settings, text: Settings) -> Settings:
    """What a family has in its text model's settings, or in its code."""
    if kind.startswith("qwen"):
        rope = section(text, "rope_parameters") | section(text, "rope_scaling")
        return _given(rope, "mrope_section")
    if kind.startswith("gemma4"):
        spans = "sliding" if text.get("use_bidirectional_attention") == "vision" else None
        own: Settings = {"bidirectional_layers": spans, "channels_last": True}
        if text.get("hidden_size_per_layer_input") != 0:  # its per-layer embedding is the padding's
            own["image_token_id"] = text.get("pad_token_id") or 0
        return own | (unified_settings(settings) if kind == "gemma4_unified" else {})
    if kind == "gemma3":
        return {"rms_norm_eps": settings.get("layer_norm_epsilon", 1e-6)}
    return {"text_norm_eps": text.get("rms_norm_eps", 1e-6)} if kind == "mistral3" else {}


def unified_settings(settings: Settings) -> Settings:
    """Gemma 4 Unified merges pixels, and not the rows of patches: a token is one large patch."""
    size, merge = settings.get("patch_size"), settings.get("merge_size", 3)
    whole = size * merge if isinstance(size, int) and isinstance(merge, int) else None
    return {"patch_size": whole, "merge_size": 1, "layer_norm_epsilon": 1e-5}


def standard_layout(config: Settings, tensors: dict[str, StoredMatrix]) -> dict[str, StoredMatrix]:
    """The tensors, laid out as the definitions of towers take them."""
    kind = config["model_type"]
    if kind == "gemma3" and (projection := tensors.get(PROJECTION)):
        return tensors | {PROJECTION: transposed(projection)}
    if kind == "gemma4_unified" and (table := tensors.get("position_embedding.weight")):
        return tensors | {"position_embedding.weight": _even_rows_first(table)}
    return tensors


def _even_rows_first(table: StoredMatrix) -> StoredMatrix:
    def read(start: int, stop: int) -> Matrix:
        whole = table.read(0, table.shape[0])
        return map_rows(lambda rows: np.concatenate([rows[::2], rows[1::2]])[start:stop], whole)

    return replace(table, read=read)
