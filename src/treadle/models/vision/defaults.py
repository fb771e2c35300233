"""Each vision family's settings where its files give none, as a GGUF's gives few."""

from typing import Any

Settings = dict[str, Any]

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's filters
_USUAL: Settings = {
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": _BICUBIC,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_epsilon": 1e-6,
    "rms_norm_eps": 1e-6,
}
_SIGLIP = _USUAL | {"intermediate_size": 3072, "num_hidden_layers": 12}
_CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

IDEFICS3 = _SIGLIP | {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "merge_size": 2,
    "resample": _LANCZOS,
}
GEMMA3 = _SIGLIP | {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "resample": _BILINEAR,
    "norms_add_one": True,
    "bidirectional_layers": "all",
}
GEMMA4 = _USUAL | {"image_mean": 0, "image_std": 1, "merge_size": 3, "rope_theta": 100}
MISTRAL3 = _USUAL | {
    **_CLIP_COLOURS,
    "hidden_act": "gelu",
    "merge_size": 2,
    "rms_norm_eps": 1e-5,
    "text_norm_eps": 1e-6,
}
QWEN2_5_VL = _USUAL | {
    **_CLIP_COLOURS,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "patch_size": 14,
    "merge_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "min_pixels": 56**2,
    "max_pixels": 3584**2,
    "mrope_section": [16, 24, 24],
}
QWEN3_VL = _USUAL | {
    "merge_size": 2,
    "min_pixels": 256**2,
    "max_pixels": 4096**2,
    "mrope_section": [24, 20, 20],
    "mrope_interleaved": True,
}
