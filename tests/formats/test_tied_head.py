"""Checkpoints whose config ties the head to the embedding, and whose files store a head."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import families, rwkvs, tiny
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from treadle import TreadleError
from treadle.graph import ops
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.quantize.converting import Recipe, convert

TOKENS = tiny.some_tokens(12)


def graph_of(path, **options):
    return LoadPlan(path, LoadOptions(**options)).graph


def logits_of(path):
    return tiny.run_graph(graph_of(path), TOKENS, "reference")


def is_tied(path):
    graph = graph_of(path)
    tables = [op.table for op in ops.in_order(graph) if isinstance(op, ops.Embed)]
    return graph.matrix in tables


def claim_tied(folder):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "lfm2", "nemotron_h"])
@pytest.mark.parametrize("flag", [{"tie_word_embeddings": True}, {}], ids=["told", "by default"])
def test_a_head_of_its_own_is_used(tmp_path, family, flag):
    families.model_of(family, tie_word_embeddings=False).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config | flag))
    judge = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert tiny.error(logits_of(tmp_path), tiny.judged(judge, TOKENS)) < 1e-4


@pytest.mark.parametrize("wrapper", families.WRAPPERS)
def test_a_multimodal_models_own_head_is_used(tmp_path, wrapper):
    model = families.multimodal_of(wrapper, families.WRAPPERS[wrapper])
    model.config.tie_word_embeddings = True
    model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape) / 8)
    model.save_pretrained(tmp_path)
    judge = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    assert not torch.equal(judge.lm_head.weight, judge.get_input_embeddings().weight)
    assert tiny.error(logits_of(tmp_path), tiny.judged(judge, TOKENS)) < 1e-4


def test_an_rwkv_folders_own_head_is_used(tmp_path):
    rwkvs.write_folder(tmp_path / "m", "7", rwkvs.checkpoint("7"))
    expected = logits_of(tmp_path / "m")
    np.testing.assert_array_equal(logits_of(claim_tied(tmp_path / "m")), expected)


@pytest.mark.parametrize("head_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_only_an_exact_copy_is_held_once(folder, monkeypatch, head_type, file):
    monkeypatch.setattr("treadle.formats.hf.folder._SLAB_WEIGHTS", 1000)
    tensors = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    (claim_tied(folder) / "model.safetensors").unlink()
    save = torch.save if file.endswith(".bin") else save_file
    for changed_row in (None, 100, -1):
        head = tensors["model.embed_tokens.weight"].to(head_type, copy=True)
        if changed_row:
            head[changed_row, -1] *= 1.02
        save(tensors | {"lm_head.weight": head}, folder / file)
        assert is_tied(folder) == (changed_row is None)


def test_a_tied_matrix_may_be_saved_as_the_head_alone(folder):
    tensors = load_file(claim_tied(folder) / "model.safetensors")
    kept = {name: t.clone() for name, t in tensors.items() if "embed_tokens" not in name}
    save_file(kept, folder / "model.safetensors")
    judge = AutoModelForCausalLM.from_pretrained(folder)
    assert tiny.error(logits_of(folder), tiny.judged(judge, TOKENS)) < 1e-4


def test_a_conversion_keeps_the_head(folder, tmp_path):
    options = LoadOptions(device="reference", length=16)
    convert(claim_tied(folder), tmp_path / "out", Recipe(bits=8, windows=2), options)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    assert tiny.error(logits_of(tmp_path / "out"), tiny.judged(tiny.llama(), TOKENS)) < 0.1


def test_an_adapters_head_that_differs_in_a_middle_row_is_not_taken_for_a_copy(tmp_path):
    (model := tiny.llama(vocab_size=900)).save_pretrained(tmp_path / "m")
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "a")
    path, head = tmp_path / "a/adapter_model.safetensors", model.lm_head.weight.clone()
    head[450] *= -1
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"base_model.model.lm_head.weight": head}, path)
    with pytest.raises(TreadleError, match="replaces all of lm_head"):
        graph_of(tmp_path / "m", lora=tmp_path / "a")
