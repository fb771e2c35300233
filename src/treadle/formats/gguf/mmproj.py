"""GGUF's multimodal projectors: files that hold the vision tower of a model in another file.

They are translated to the settings and names that `hf/towers.py` gives a folder's tower.
"""

import re
from pathlib import Path

from treadle.errors import TreadleError
from treadle.formats.checkpoint import MAX_TENSORS, Checkpoint, spans_of
from treadle.formats.gguf.architectures import Settings, picked
from treadle.formats.gguf.model import read_shards, unpermuted
from treadle.formats.hf.towers import PROJECTION, unified_settings
from treadle.formats.transforms import renamed, transposed
from treadle.util.files import damaged
from treadle.weights import StoredMatrix, Weights

Tensors = dict[str, StoredMatrix]

# By GGUF's type of projector: the tower's type, and the types of the models that have such a one.
_TYPES = {
    "idefics3": ("idefics3", ["llama"]),
    "gemma3": ("gemma3", ["gemma3_text"]),
    "gemma4v": ("gemma4", ["gemma4_text"]),
    "gemma4uv": ("gemma4_unified", ["gemma4_text"]),
    "pixtral": ("mistral3", ["mistral", "llama"]),
    "qwen2.5vl_merger": ("qwen2_5_vl", ["qwen2"]),
    "qwen3vl_merger": ("qwen3_vl", ["qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"]),
}
SEEING_TYPES = {name for _, names in _TYPES.values() for name in names}
_SETTINGS = {
    f"clip.vision.{theirs}": ours
    for theirs, ours in {
        **{name: name for name in ("image_size", "patch_size", "image_mean", "image_std")},
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "projector.scale_factor": "merge_size",
        "spatial_merge_size": "merge_size",
        "preproc_image_size": "longest_edge",
        "image_min_pixels": "min_pixels",
        "image_max_pixels": "max_pixels",
        "window_size": "window_size",
    }.items()
}
# An audio tower, and a copy of one of the model's embeddings.
_UNNEEDED = re.compile(r"a\.|mm\.a\.|v\.token_embd\.")
# Regexes and their replacements, which apply in order.
_NAMES = {
    r"^blk\.": "layers.",
    r"\.ln1\.": ".input_layernorm.",
    r"\.(ln2|attn_post_norm)\.": ".post_attention_layernorm.",
    r"\.ffn_post_norm\.": ".post_feedforward_layernorm.",
    r"\.attn_([qk]_norm)\.": r".self_attn.\1.",
    r"\.attn_(qkv|[qkvo])(ut)?\.": r".self_attn.\1_proj.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"^(patch|position)_embd\.": r"\1_embedding.",
    r"^(pre|post)_ln\.": r"\1_norm.",
    r"^mm\.(0|1|model\.fc|input_projection)\.": "projector.linear_1.",
    r"^mm\.2\.": "projector.linear_2.",
    r"^mm\.(soft_emb|input)_norm\.": "projector.norm.",
    r"^mm\.patch_merger\.": "projector.merger.",
    r"\.fc(\d)\.": r".linear_\1.",
}
_GEMMA4_NAMES = {r"\.ln2\.": ".pre_feedforward_layernorm."}
_UP, _DOWN = "layers.0.mlp.up_proj.weight", "layers.0.mlp.down_proj.weight"


def open_tower(path: Path, model: Checkpoint) -> Checkpoint:
    """The tower in an mmproj file, if it can be this model's."""
    metadata, stored = read_shards(path)
    kind = _tower_type(path, metadata, model.config)
    config = {"model_type": kind} | picked(metadata, _SETTINGS)
    try:
        config |= _further_settings(config, metadata, model)
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(path, f"its settings are missing or malformed ({error})") from error

    tensors = {n.removeprefix("v."): each for n, each in stored.items() if not _UNNEEDED.match(n)}
    if kind == "mistral3":
        tensors = {name: unpermuted(path, config, name, each) for name, each in tensors.items()}
    tapped = enumerate(config.get("deepstack_visual_indexes", []))
    names = {rf"^deepstack\.{layer}\.": f"deepstack.{number}." for number, layer in tapped}
    tensors = renamed(tensors, names | (_GEMMA4_NAMES if kind == "gemma4" else {}) | _NAMES)
    if kind == "gemma3" and PROJECTION in tensors:
        tensors[PROJECTION] = transposed(tensors[PROJECTION])
    if _UP in tensors and _DOWN in tensors:
        tensors = _unswapped(tensors, config.get("hidden_size"))
        config["intermediate_size"] = tensors[_UP].shape[0]  # which some files record wrongly
    return Checkpoint(config, Weights(tensors), stored=spans_of(stored))


def _tower_type(path: Path, metadata: Settings, text: Settings) -> str:
    projector = metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type"))
    if str(projector) not in _TYPES:
        raise TreadleError(
            f"{path} has a projector of the type {projector!r:.40}; treadle runs those of "
            f"{', '.join(_TYPES)}"
        )
    kind, text_types = _TYPES[str(projector)]
    is_as_wide = metadata.get("clip.vision.projection_dim") == text.get("hidden_size")
    if text.get("model_type") not in text_types or not is_as_wide:
        raise TreadleError(f"{path} is another model's projector; name this one's with --mmproj")
    return kind


def _further_settings(config: Settings, metadata: Settings, model: Checkpoint) -> Settings:
    """The settings that a family spells in its own way, or leaves to the model's file."""
    kind, epsilon = config["model_type"], metadata["clip.vision.attention.layer_norm_epsilon"]
    norms = {"layer_norm_epsilon": epsilon, "rms_norm_eps": epsilon, "norms_add_one": False}
    if kind == "gemma3":
        return norms | {"merge_size": config.get("merge_size", 4)}
    if kind.startswith("gemma4"):
        # The files do not say, but the small models, with per-layer embeddings, are causal.
        is_small = model.config.get("hidden_size_per_layer_input")
        own: Settings = {"image_token_id": 0} if is_small else {"bidirectional_layers": "sliding"}
        return norms | own | (unified_settings(config) if kind == "gemma4_unified" else {})
    if kind == "mistral3":
        return norms | {
            "hidden_act": "gelu" if metadata.get("clip.use_gelu") else "silu",
            "merge_size": config.get("merge_size", 1),
            "text_norm_eps": model.config.get("rms_norm_eps", 1e-5),
        }
    return _qwen_settings(metadata, model) if kind.startswith("qwen") else norms


def _qwen_settings(metadata: Settings, model: Checkpoint) -> Settings:
    own = model.vocabulary if isinstance(model.vocabulary, dict) else {}  # all of its metadata
    sections = own.get(f"{own.get('general.architecture')}.rope.dimension_sections")
    if not sections:
        raise TreadleError("the model has no M-RoPE, so a Qwen's projector cannot be its own")
    is_tapped = metadata.get("clip.vision.is_deepstack_layers", [])
    settings = {
        "mrope_section": sections[:3],
        "deepstack_visual_indexes": [layer for layer, each in enumerate(is_tapped) if each],
    }
    if period := metadata.get("clip.vision.n_wa_pattern"):
        depth = min(metadata["clip.vision.block_count"], MAX_TENSORS)
        settings["fullatt_block_indexes"] = list(range(period - 1, depth, period))
    return settings


def _unswapped(tensors: Tensors, width: object) -> Tensors:
    """Early files have the names of an MLP's two matrices the wrong way round."""
    if tensors[_UP].shape[1] == width:
        return tensors
    return renamed(tensors, {r"\.up_": ".was_up_", r"\.down_": ".up_", r"\.was_up_": ".down_"})
