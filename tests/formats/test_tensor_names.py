"""The names that checkpoints give their tensors, and the tensors that text does not need."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.families import FAMILIES, GGUF_SPECIMENS, WRAPPERS, model_of, multimodal_of

from treadle import TreadleError
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

TOKENS = tiny.some_tokens(80)  # past a window


def logits_of(path):
    return tiny.run_graph(LoadPlan(path, LoadOptions()).graph, TOKENS, "reference")


def copied(name, folder, change=lambda tensors: tensors, **settings):
    """A frozen checkpoint, with other tensors or settings."""
    folder.mkdir()
    tiny.edit_json(folder / shutil.copy(GGUF_SPECIMENS / name / "config.json", folder), **settings)
    tensors = load_file(GGUF_SPECIMENS / name / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def with_extra(*names):
    def ones(name):
        return torch.ones(16, dtype=torch.int64 if name.endswith("ids") else torch.float32)

    return lambda tensors: tensors | {name: ones(name) for name in names}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, wrapper):
    model = multimodal_of(wrapper, WRAPPERS[wrapper])
    expected = tiny.judged(model, TOKENS)
    for name, is_original in ("published", True), ("in memory", False):
        model.save_pretrained(tmp_path / name, save_original_format=is_original)
        assert tiny.error(logits_of(tmp_path / name), expected) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tied_model_saved_with_no_head_and_the_names_that_it_has_in_memory(tmp_path, family):
    model = model_of(family, tie_word_embeddings=True)
    model.lm_head.weight = model.get_input_embeddings().weight  # not every class ties it
    model.base_model.save_pretrained(tmp_path, save_original_format=False)
    assert tiny.error(logits_of(tmp_path), tiny.judged(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("text", "towers", "head"),
    [
        ("model.language_model.", "model.language_model.", ""),
        ("model.language_model.language_model.language_model.", "model.", ""),
        ("model.language_model.model.", "model.", "model.language_model."),
        ("language_model.model.model.", "", "language_model."),
        ("language_model.", "", "model."),
    ],
)
def test_names_nested_as_other_releases_of_transformers_saved_them(tmp_path, text, towers, head):
    def nested(name):
        if name.endswith("lm_head.weight"):
            return f"{head}lm_head.weight"
        name, count = re.subn(r"^language_model\.model\.", text, name)
        return name if count else towers + name

    changed = copied("mistral3", tmp_path / "a", lambda own: {nested(n): t for n, t in own.items()})
    assert np.array_equal(logits_of(changed), logits_of(copied("mistral3", tmp_path / "b")))


@pytest.mark.parametrize(
    ("name", "settings", "extra"),
    [
        ("llama", {}, "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", {}, "model.layers.0.self_attn.rotary_emb.cos_cached"),
        ("llama", {}, "model.position_ids v_head.summary.weight"),
        ("llama", {}, "model.layers.0.self_attn.k_scale model.layers.0.mlp.up_proj.input_scale"),
        ("mistral", {}, "model.layers.0.mlp.up_proj.activation_scale"),
        ("gpt2", {}, "transformer.h.0.attn.bias transformer.h.0.attn.masked_bias"),
        ("qwen3_next", {}, "mtp.fc.weight"),
        ("qwen3_5_text", {}, "model.language_model.mtp.fc.weight model.visual.pos_embed.weight"),
        ("nemotron_h", {}, "mtp.layers.0.eh_proj.weight"),
        ("gemma4_text-small", {}, "model.layers.3.self_attn.k_proj.weight"),
        (
            "deepseek_v3",
            {"num_nextn_predict_layers": 2},
            "model.layers.2.enorm.weight model.layers.3.enorm.weight",
        ),
        (
            "glm4_moe",
            {"num_nextn_predict_layers": 0},
            "model.layers.2.eh_proj.weight model.layers.2.input_layernorm.weight",
        ),
    ],
)
def test_a_tensor_of_no_use_for_text_is_left_alone(tmp_path, name, settings, extra):
    changed = copied(name, tmp_path / "a", with_extra(*extra.split()), **settings)
    assert np.array_equal(logits_of(changed), logits_of(copied(name, tmp_path / "b")))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", "model.layers.2.input_layernorm.weight"),  # of a layer that the config lacks
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.norm.bias"),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale"),
        ("qwen3", "value_head.weight"),
        ("qwen3", "model.language_model.norm.weight"),  # a second one
        ("glm4_moe", "model.layers.1.eh_proj.weight"),
    ],
)
def test_a_tensor_that_would_change_the_logits_is_refused_by_name(tmp_path, name, extra):
    with pytest.raises(TreadleError, match=extra):
        logits_of(copied(name, tmp_path / "m", with_extra(extra)))
