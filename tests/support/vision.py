"""A small random model of each vision family, and transformers' own processor as the judge."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from support import tiny
from support.families import config_of

PROJECTOR_SPECIMENS = Path(__file__).parents[1] / "projector_specimens"  # by freeze_projectors.py
_TURNS = ["<pad>", "<|im_start|>", "<|im_end|>"]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{row + 1}_col_{column + 1}>" for row, column in np.ndindex(6, 6)]
VOCABULARY = 256 + len(_TURNS) + len(_IDEFICS_TOKENS)
IMAGE_TOKEN = len(_TURNS)  # the id of each family's first token, whose places take the image's rows

_TOWER = {"hidden_size": 32, "intermediate_size": 56, "patch_size": 4}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_TOWER = _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 210}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}
_QWEN_SIZES = _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2560}}
_GEMMA4_SIZES = {"patch_size": 4, "max_soft_tokens": 70}
_TILES = _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
_SEES_AHEAD = {"use_bidirectional_attention": "vision"}


def _mrope(*section):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [*section],
        }
    }


def _family(text, tower, processors, settings, tokens, outer=None, **changes):
    """`text` is one of `families`, with these changes. `processors` starts their classes' names."""
    image_processor, _, processor = processors.partition(" ")
    return SimpleNamespace(
        text=text,
        changes=changes,
        tower=tower,
        outer=outer or {},
        image_processor=f"{image_processor}ImageProcessorPil",
        processor=f"{processor or image_processor}Processor",
        settings=settings,
        tokens=tokens,
    )


def _qwen(text, tower, **changes):
    return _family(text, tower, "Qwen2VL", _QWEN_SIZES, _QWEN_TOKENS, **changes)


def _gemma4(text, tower, **changes):
    return _family(text, tower, "Gemma4", _GEMMA4_SIZES, _GEMMA4_TOKENS, pad_token_id=0, **changes)


# A name is the model type, and perhaps a word for the variant.
VISION_FAMILIES = {
    "idefics3": _family("llama", _LAYERS | {"image_size": 16}, "Idefics3", _TILES, _IDEFICS_TOKENS),
    "smolvlm": _family(  # the tiles have pixels to spare, as those of the largest SmolVLM do
        "llama",
        _LAYERS | {"image_size": 18},
        "SmolVLM Idefics3",
        _COLOURS | {"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 18}},
        _IDEFICS_TOKENS,
    ),
    "gemma3": _family(
        "gemma3_text",
        _LAYERS | {"image_size": 32},
        "Gemma3",
        _COLOURS | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": _gemma4(
        "gemma4_text small",
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "gemma4 large": _gemma4(
        "gemma4_text large", _GEMMA4_TOWER | {"standardize": True}, **_SEES_AHEAD
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified_text",
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        **_SEES_AHEAD,
    ),
    "mistral3": _family(
        "mistral",
        _LAYERS | {"image_size": 48, "hidden_act": "silu"},
        "Pixtral",
        _COLOURS | {"size": {"longest_edge": 48}, "patch_size": 8},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        sliding_window=10**5,
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl_text",
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        **_mrope(2, 3, 3),
    ),
    "qwen3_vl": _qwen("qwen3_vl_text", _DEEPSTACK, num_hidden_layers=3, **_mrope(6, 3, 3)),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe_text", _DEEPSTACK, **_mrope(4, 2, 2)),
    "qwen3_5": _qwen("qwen3_5_text", _QWEN3_TOWER),
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def photo(width, height, seed=0):
    """An image with detail at every scale."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) // 2 + rng.integers(0, 128, (height, width, 3), "u1"))


@cache
def vision_model(name):
    """transformers' model. It is shared, so no test may change it."""
    return new_vision_model(name)


def new_vision_model(name, tower_changes=(), **text_changes):
    torch.manual_seed(0)
    family, model_type = VISION_FAMILIES[name], name.split()[0]
    text = config_of(family.text, vocab_size=VOCABULARY, **family.changes | text_changes)
    text.pad_token_id = family.changes.get("pad_token_id")
    parts = {"text_config": text, "vision_config": family.tower | dict(tower_changes)}
    parts |= {"audio_config": {"audio_embed_dim": 8}} if model_type == "gemma4_unified" else {}
    config = AutoConfig.for_model(model_type, **parts, **family.outer)
    config.image_token_id = IMAGE_TOKEN
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for path, tensor in model.named_buffers():
        if path.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(-1 if path.endswith("_min") else 1)
        elif path.endswith(("std_bias", "std_scale")):
            tensor.normal_(1, 0.3)
    return tiny.randomized(model)


def specimen_prompt(name):
    """The text and the images whose last logits are kept with a specimen."""
    return f"<|im_start|>{image_text(name)}What?", [photo(200, 30)]


def image_text(name):
    """What the family's template writes for an image."""
    tokens = VISION_FAMILIES[name].tokens
    if tokens is _QWEN_TOKENS:
        return tokens[1] + tokens[0] + tokens[2]
    return tokens[1] if name == "gemma3" else tokens[0]


def vision_tokenizer(name):
    """A token for each byte, and the family's special ones."""
    special = [*_TURNS, *VISION_FAMILIES[name].tokens]
    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"<unused{n}>" for n in range(VOCABULARY - len(words))]
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    template = _TEMPLATE.replace("IMAGE", image_text(name))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_TURNS[2], chat_template=template
    )


def image_processor(name):
    family = VISION_FAMILIES[name]
    return getattr(transformers, family.image_processor)(**family.settings)


def tiny_vision_folder(name, folder, model=None):
    """Write the family's model, tokenizer, template and image settings, and give the folder."""
    (model or vision_model(name)).save_pretrained(folder)
    vision_tokenizer(name).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(image_processor(name).to_json_string())
    return folder


def as_published(name, folder):
    """Lay a folder's tensors out as the family's real models have them, where that differs."""
    tensors = load_file(file := folder / "model.safetensors")
    if name == "gemma3":
        tensors = {n.replace("_tower.", "_tower.vision_model."): t for n, t in tensors.items()}
    elif name == "qwen3_vl_moe":
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors, file)
    return folder


def processed(name, images):
    """The tensors that transformers' model takes for these images, and the text for each."""
    family, pixels = VISION_FAMILIES[name], image_processor(name)
    extra = {"return_row_col_info": True} if family.tokens is _IDEFICS_TOKENS else {}
    inputs = pixels([images], return_tensors="pt", **extra)
    texts = [_text_for(family, pixels, inputs, index) for index in range(len(images))]
    for helper in "rows", "cols", "num_crops", "num_soft_tokens_per_image":
        inputs.pop(helper, None)
    return (_merged(inputs) if name == "gemma4_unified" else dict(inputs)), texts


def _text_for(family, pixels, inputs, index):
    """The whole processors need torchvision, so each is only asked for this text."""
    image, first, second, *_ = family.tokens
    if family.processor == "PixtralProcessor":  # which cannot even be imported without it
        down, across = (inputs.image_sizes[index] // 8).tolist()
        return first.join([image * across] * down) + second
    processor = SimpleNamespace(
        image_processor=pixels,
        image_token=image,
        **dict.fromkeys(["fake_image_token", "boi_token"], first),
        **dict.fromkeys(["global_image_tag", "eoi_token"], second),
        image_seq_len=4,
        full_image_sequence=f"\n\n{first}{image * 16}{second}\n\n",
    )
    return getattr(transformers, family.processor).replace_image_token(processor, inputs, index)


def _merged(inputs):
    """Gemma 4's patches, merged 3 by 3 as the unified model's processor does with torchvision."""
    pixels, places = torch.zeros(len(inputs.pixel_values), 70, 432), []
    for own, patches, spots in zip(
        pixels, inputs.pixel_values, inputs.image_position_ids, strict=True
    ):
        across, down = ((spots.max(0).values + 1) // 3).tolist()
        grid = patches[: 9 * down * across].reshape(down, 3, across, 3, 4, 4, 3)
        own[: down * across] = grid.permute(0, 2, 1, 4, 3, 5, 6).reshape(-1, 432)
        used = [(column, row) for row, column in np.ndindex(down, across)]
        places.append(used + [(-1, -1)] * (70 - len(used)))
    return {"pixel_values": pixels, "image_position_ids": torch.tensor(places)}


def judged_with_images(name, text, images, model=None):
    """transformers' token ids for a text with the family's markers, and its logits for them."""
    inputs, texts = processed(name, images)
    marker = "<start_of_image>" if name == "gemma3" else VISION_FAMILIES[name].tokens[0]
    pieces = zip(text.split(marker), [*texts, ""], strict=True)
    ids = vision_tokenizer(name).encode("".join(before + image for before, image in pieces))
    inputs["input_ids"] = torch.tensor([ids])
    if name.startswith(("gemma", "qwen")):
        key = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        inputs[key] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    model = model or vision_model(name)
    if name == "gemma4_unified":  # as it generates: its `forward` lets full layers see ahead too
        blank, kinds = torch.zeros(1, len(ids), 1), inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, blank, None, None, None, mm_token_type_ids=kinds
        )
    with torch.no_grad():
        return ids, model(**inputs).logits[0].numpy()
